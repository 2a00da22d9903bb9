"""Every name that the parser knows, with its other spellings. All match in any letter case."""

from collections.abc import Collection, Iterable, Mapping

Table = Mapping[str, tuple[str, ...]]  # Our name, and what other tools call the same thing.

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "input", "problem")
ANSWERS = ("completion", "output", "response", "answer", "solution")
PAIR = ("chosen", "rejected")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

COLUMNS: Table = {
    **dict.fromkeys(("text", *CHATS, *PROMPTS, *ANSWERS, *PAIR, "context", "history"), ()),
    "text": ("content", "raw_content"),
    "question": ("query",),
    "chosen": ("preferred_output",),
    "rejected": ("non_preferred_output",),
    "reasoning": ("reasoning_content", "thinking"),
    "system": ("system_prompt",),
    "tools": (),
    "functions": (),
    "chat_template_kwargs": (),
}
MESSAGE_KEYS: Table = {
    "role": ("from",),
    "content": ("value", "text", "parts"),
    "tool_calls": ("function_call",),
    **dict.fromkeys((*REASONING_KEYS, "name", "tool_call_id"), ()),
    "weight": ("loss", "loss_mask", "loss_weight", "train", "training"),
}
ROLES: Table = {
    "system": (),
    "developer": (),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "model"),
    "function_call": (),
    "tool_call": (),
    "tool": ("observation", "function", "function_response", "tool_response", "tool_result"),
    "ipython": (),
}
PART_KEYS: Table = {"type": (), "content": ("text", "value", "thinking", "reasoning")}
PART_TYPES: Table = {
    "text": ("input_text", "output_text"),
    "thinking": ("reasoning",),
    "tool_call": ("tool_use", "function_call"),
    "tool_result": ("tool_response",),
}
CALL_KEYS: Table = {"function": (), "name": (), "arguments": ("parameters", "input", "args")}


def spelled(table: Table) -> dict[str, str]:
    """Our name for each spelling."""
    return {spelling: ours for ours, others in table.items() for spelling in (ours, *others)}


_TABLES = COLUMNS, MESSAGE_KEYS, ROLES, PART_KEYS, PART_TYPES, CALL_KEYS
OUR_NAMES = tuple(dict.fromkeys(name for table in _TABLES for name in spelled(table)))
NESTED_COLUMNS = (*CHATS, *PAIR, "prompt", "completion", "tools", "chat_template_kwargs")


class Names:
    """One of the tables, with the user's `rename` and `ignore`. It says what a name stands for.

    `ignore` does not hide the `needed` ones of our names, since a column may be spelled like one.
    """

    def __init__(
        self, table: Table, rename: Mapping[str, str], ignore: Iterable[str], *needed: str
    ) -> None:
        self._ours = spelled(table)
        renamed = {theirs.lower(): self._ours.get(ours.lower()) for theirs, ours in rename.items()}
        self._renamed = {theirs: ours for theirs, ours in renamed.items() if ours}
        self._ignored = {n.lower() for n in ignore if self._ours.get(n.lower()) not in needed}

    @property
    def spellings(self) -> list[str]:
        return [*self._ours, *self._renamed]

    def get(self, name: str) -> str | None:
        """Our name for `name`, if it has one and is not ignored."""
        name = name.lower()
        return None if name in self._ignored else self._renamed.get(name) or self._ours.get(name)

    def match(self, given: Collection[str]) -> dict[str, str]:
        """Which of the `given` names to read for each of ours. The closest spelling wins."""
        found: dict[str, str] = {}
        for name in given:
            ours = self.get(name)
            if ours and (ours not in found or self._rank(name) < self._rank(found[ours])):
                found[ours] = name
        return found

    def is_exact(self, name: str) -> bool:
        """Whether `name` is one of ours letter for letter, or one that the user has renamed."""
        return self.is_renamed(name) or self._ours.get(name) == name

    def is_renamed(self, name: str) -> bool:
        return name.lower() in self._renamed

    def is_ignored(self, name: str) -> bool:
        return name.lower() in self._ignored

    def _rank(self, name: str) -> tuple[int, bool]:
        lower = name.lower()
        return -1 if lower in self._renamed else list(self._ours).index(lower), name != lower
