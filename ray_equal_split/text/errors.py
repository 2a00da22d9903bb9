"""What can be wrong with an example."""


class BadExample(ValueError):
    """An example cannot be used as it is. The message gives the cause and the way out."""


class BlankExample(BadExample):
    """A blank document, or a row with nothing in it. To leave it out loses nothing."""


class LostReasoning(BadExample):
    """The chat template does not show the reasoning of the last answer."""


class UnknownKind(BadExample):
    """A row's columns fit no kind of example, or several. That mostly holds for a whole file."""


class Refused(BadExample):
    """The chat template raised an error."""


class Undecided(ValueError):
    """An example can be read in two ways. That holds for its like too, so it is never dropped."""
