"""Finds the kind of an example from its columns, and says what of it is prompt and what answer."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, product
from typing import Any, NamedTuple

import pyarrow as pa

from ..errors import BadExample, BlankExample, UnknownKind
from .advice import how_to_read
from .fields import Fields
from .leftovers import Beside, is_harmless, is_setting, matters, may_matter, sketched
from .messages import ASSISTANT, Key, Message, MessageParser, Turn, reasoning_of, texts_of
from .names import ANSWERS, CHATS, COLUMNS, PAIR, PROMPTS, Names
from .values import as_text, common_length, is_empty, is_missing, parsed, python_values

Kind = tuple[str, ...]  # The columns that make a row an example of this kind.

# The first that a row has counts. Any other prompt and answer count only if nothing else fits.
_ANSWERED = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("input", "output"),
    ("prompt", "response"),
    ("instruction", "response"),
    ("question", "answer"),
    ("problem", "solution"),
)


class Text(NamedTuple):
    """Plain text, of which the answer is scored."""

    prompt: str
    answer: str
    column: str = ""  # The prompt's, if the answer follows it with nothing put between them.


class Chat(NamedTuple):
    """A conversation, as the chat template is to get it."""

    messages: list[Message]
    scored: list[int]  # The numbers of the assistant's messages that are to be learned.
    tools: list[Any] | None
    options: dict[str, Any]  # For the template.
    unknown: list[Key]  # They are left over, unless the template reads them.
    begun: str = ""  # The start of the first scored message, if that belongs to the prompt.


class Example(NamedTuple):
    """A row once it is parsed: what to learn from it, and what was left over."""

    sequences: list[Text | Chat]  # One, or the two sides of a pair.
    unused: list[str]  # Columns that hold something which matters, and is in no sequence.
    passed: list[str]  # Columns that hold something else.
    reasoning: str | None  # The column that has become the answer's reasoning.


class Parser:
    """Turns rows into examples. With `chats`, an instruction becomes a user's turn.

    `column`, `rename` and `ignore` are those of `tokenize`. The `kept` columns are never unused.

    Attributes:
        accepted: Columns and keys that a sample has shown to be harmless.
    """

    def __init__(
        self,
        column: str | None,
        rename: Mapping[str, str],
        ignore: Sequence[str],
        kept: Iterable[str],
        chats: bool,
    ) -> None:
        self._names = Names(COLUMNS, rename, ignore)
        self._messages = MessageParser(rename, ignore)
        self._column, self._kept, self._chats = column, set(kept), chats
        self.accepted: set[str] = set()

    def reads(self, column: str) -> bool:
        """Whether a column of this name can be part of an example."""
        return bool(self._names.get(column)) or column.lower() == (self._column or "").lower()

    @property
    def columns(self) -> frozenset[str]:
        """Each name for which `reads` is true, in lower case."""
        return frozenset(filter(self.reads, [*self._names.spellings, (self._column or "").lower()]))

    def has_pairs(self, columns: Sequence[str]) -> bool:
        chosen = self._column and (self._names.get(self._column) or self._column)
        return set(PAIR) <= set(self._names.match(columns)) and chosen in (None, *PAIR)

    def document_column(self, columns: Sequence[str]) -> str | None:
        """The column in which any row with these columns is a document, if it holds plain text."""
        read = [name for name in columns if self.reads(name)]
        if len(read) > 1 and self._column in read and not self._names.get(self._column):
            read = [self._column]
        if len(read) != 1 or (self._column and self._column.lower() != read[0].lower()):
            return None
        ours = self._names.get(read[0])
        return read[0] if ours == "text" or (self._column and ours not in CHATS) else None

    def doubtful(self, table: pa.Table, used: Iterable[str], of: Beside) -> list[str]:
        """The columns besides the `used` ones that hold something which may matter."""
        passed = {*used, *self._kept, *self.accepted}
        others = (
            n for n in table.column_names if n not in passed and not self._names.is_ignored(n)
        )
        return [name for name in others if may_matter(name, table[name], of)]

    def may_hold_chats(self, column: str, texts: list[str]) -> bool:
        """Whether any of a `document_column`'s texts could be messages that were saved as text."""
        is_text = self._names.get(column) == "text" and not self._is_named(column)
        return not is_text and any(text.lstrip().startswith(("[", "{")) for text in texts)

    def _is_named(self, column: str) -> bool:
        """A column that the user has picked may hold messages, unless it is called `text`."""
        return column.lower() == (self._column or "").lower() != "text"

    def rows(self, table: pa.Table) -> Iterator[dict[str, Any]]:
        """The rows as `parse` takes them. Of a column that it cannot use, it needs little."""
        columns = [
            python_values(column) if self.reads(name) else sketched(column)
            for name, column in zip(table.column_names, table.columns, strict=True)
        ]
        rows = zip(*columns, strict=True) if columns else [()] * len(table)
        names = table.column_names
        return (dict(zip(names, values, strict=True)) for values in rows)

    def is_example(self, given: dict[str, Any]) -> bool:
        """Whether the row's columns fit a kind of example, and hold something."""
        try:
            row = Fields(given, self._names)
            return not all(is_empty(row.peek(name)) for name in self._kinds(row)[0])
        except BadExample:
            return False

    def parse(self, given: dict[str, Any]) -> Example:
        given = self._unwrapped(given)
        row = Fields(given, self._names)
        if self._is_blank(given, row):
            raise BlankExample("it is blank")
        kinds = self._kinds(row)
        if len(kinds) == 1:
            return self._example(row, kinds[0])
        # It is the fullest kind of which the others are only copies.
        columns = {row.spelling[name] for kind in kinds for name in kind} - self.accepted
        for kind in sorted(kinds, key=lambda kind: kind == ("text",)):
            with contextlib.suppress(BadExample):
                if columns.isdisjoint(
                    (found := self._example(Fields(given, self._names), kind)).unused
                ):
                    return found
        names = (row.spelling[kind[0 if kind == PAIR else -1]] for kind in kinds)
        choices = " or ".join(f"column={name!r}" for name in names)
        raise UnknownKind(f"its columns fit several kinds of example; pass {choices}")

    def _unwrapped(self, given: dict[str, Any]) -> dict[str, Any]:
        """The hosted fine-tuning services keep a pair's messages and tools inside of `input`."""
        request = parsed(given.get("input")) if "preferred_output" in given else None
        return given | {"input": None} | request if isinstance(request, dict) else given

    def _is_blank(self, given: dict[str, Any], row: Fields) -> bool:
        """Whether it is a document with no text, or has no value at all."""
        if any(row.peek(name) != "" for name in row.spelling):
            return False
        column = self._column and self._column.lower()
        texts = [
            value
            for name, value in given.items()
            if (name.lower() == column if column else self._names.get(name) == "text")
        ]
        if not (texts and all(is_missing(text) or text == "" for text in texts)):
            return not row.left_over()
        rest = {name: value for name, value in row.left_over().items() if name not in self.accepted}
        if "" in texts:
            return not any(matters(name, value, Beside.DOCUMENT) for name, value in rest.items())
        # A row with no text at all may be another kind of example, whose names we do not know.
        return all(is_harmless(name) or name in self._kept for name in rest)

    def _example(self, row: Fields, kind: Kind) -> Example:
        of, reasoning = Beside.PROMPT, None
        if kind == PAIR:
            sequences = self._pair(row)
            of = Beside.CONVERSATION if self._messages.is_chat(row.peek(kind[0])) else of
        elif len(kind) == 2:
            sequences = [answered := self._answered(row, *kind)]
            reasoning = _add_reasoning(answered, row)
        elif self._holds_chat(row, kind[0]):
            sequences = [self._chat(row, turns := self._turns(row, kind[0]), 0)]
            roles = [turn.role for turn in turns if turn.role != "system"]
            is_whole = roles[:1] != [ASSISTANT] and roles[-1:] == [ASSISTANT]
            of = Beside.CONVERSATION if is_whole else of
        elif text := _text(row, kind[0]):
            sequences, of = [Text("", text)], Beside.DOCUMENT
        else:
            name = row.spelling[kind[0]]
            raise BadExample(f"column {name!r} is empty, so there is nothing to train on")
        if len(row.taken) == len(row.given):
            return Example(sequences, [], [], reasoning)
        rest = {name: value for name, value in row.left_over().items() if name not in self._kept}
        left = {
            name: value
            for name, value in rest.items()
            if matters(name, value, of) or self._names.is_renamed(name)
        }
        if left and self._column and set(self._kinds_in(row, row.spelling)) - {kind}:
            # The user has chosen among several kinds, and so left the others out.
            left = {name: value for name, value in left.items() if not self._names.get(name)}
        if kind == ("problem", "solution"):  # An `answer` beside these is the solution's result.
            left.pop(row.spelling.get("answer", ""), None)
        unused = [name for name, value in left.items() if not self._is_copy(value, row, sequences)]
        return Example(sequences, unused, [name for name in rest if name not in unused], reasoning)

    def _is_copy(self, value: Any, row: Fields, sequences: list[Text | Chat]) -> bool:
        """Whether a value says nothing that the sequences lack, as a `prompt` beside `messages`."""
        if any(value == row.given[name] for name in row.taken):
            return True
        texts = [[text.strip() for text in _texts_in(sequence)] for sequence in sequences]
        if not self._messages.is_chat(value):
            if not isinstance(value, str) or value.strip() in chain.from_iterable(texts):
                return isinstance(value, str)
            # Or it is the whole example, written out in some template.
            own = [line for text in texts[0] for line in text.splitlines()]
            return len(texts[0]) > 1 and all(line in value for line in own)
        try:
            said = (
                text for turn in self._messages.turns(value, "") for text in texts_of(turn.message)
            )
            return {text.strip() for text in said} - {""} <= set(chain.from_iterable(texts))
        except BadExample:
            return False

    # The kind of a row

    def _kinds(self, row: Fields) -> list[Kind]:
        """Those that the row may be meant as. There is at least one."""
        kinds = self._kinds_in(row, row.spelling)
        if kinds == [("text",)] and "content" in row.given and self._messages.is_chat(row.given):
            kinds = []
        if self._column is not None:
            return [self._chosen_kind(row, self._column, kinds)]
        if len(kinds) > 1:  # Perhaps only through an empty cell, or a name in another letter case.
            exact = [ours for ours, name in row.spelling.items() if self._names.is_exact(name)]
            kinds = self._kinds_in(row, exact) or kinds
            kinds = [k for k in kinds if not all(is_empty(row.peek(n)) for n in k)] or kinds[:1]
        others = (kind for kind in product(PROMPTS, ANSWERS) if all(name in row for name in kind))
        if kinds := kinds or list(islice(others, 1)):
            return kinds
        if self._messages.is_chat(row.given):
            raise UnknownKind(
                "it is one message, and a row must hold a whole conversation; save each as an "
                'object such as {"messages": [...]}'
            )
        raise UnknownKind(
            f"its columns {list(row.rest())} fit no kind of example: text; messages; a prompt, "
            "instruction, question or input, with a completion, output, response or answer; "
            f"chosen and rejected. {how_to_read(row, self._messages.could_be_chat)}"
        )

    def _kinds_in(self, row: Fields, columns: Iterable[str]) -> list[Kind]:
        present = set(columns)
        kinds: list[Kind] = [(name,) for name in ("text", *CHATS) if name in present]
        answered = [kind for kind in _ANSWERED if present.issuperset(kind)][:1]
        # An answer that the user has renamed is the one that is meant.
        renamed = [n for n in ANSWERS if n in present and self._names.is_renamed(row.spelling[n])]
        kinds += [(prompt, [*renamed, answer][0]) for prompt, answer in answered]
        if present.issuperset(PAIR):
            kinds = [PAIR, *(kind for kind in kinds if not self._is_open_chat(row, kind[0]))]
        return kinds

    def _chosen_kind(self, row: Fields, column: str, kinds: list[Kind]) -> Kind:
        alike = (name for name in row.given if name.lower() == column.lower())
        given = column if column in row.given else next(alike, None)
        name = self._names.get(column) or column
        if given is not None:
            row.spelling[name] = given
        if name not in row:
            raise BadExample(f"it has nothing in column {column!r}")
        known = [*kinds, *_ANSWERED, *product(PROMPTS, ["solution"])]
        fitting = (kind for kind in known if all(other in row for other in kind))
        return next((kind for kind in fitting if name in kind), (name,))

    def _holds_chat(self, row: Fields, name: str) -> bool:
        value, is_named = row.peek(name), self._is_named(row.spelling[name])
        is_document = name == "text" and isinstance(value, str) and not is_named
        return name in CHATS or (not is_document and self._messages.is_chat(value))

    def _is_open_chat(self, row: Fields, name: str) -> bool:
        """Whether the column is a conversation that waits for its answer: the prompt of a pair."""
        turns = self._messages.turns(row.peek(name), name) if name in CHATS else []
        return bool(turns) and turns[-1].role != ASSISTANT

    # Its sequences

    def _turns(self, row: Fields, name: str, role: str | None = None) -> list[Turn]:
        """A column's messages. With a `role`, it may also be text, which is one message of that."""
        if role is None or name in CHATS or self._messages.is_chat(row.peek(name)):
            return self._messages.turns(row.take(name), row.spelling[name])
        text = _question(row, name) if role == "user" else _text(row, name)
        return [Turn({"role": role, "content": text})]

    def _history(self, row: Fields) -> list[Turn]:
        if self._messages.is_chat(row.peek("history")):
            return self._turns(row, "history")
        exchanges = parsed(row.take("history")) or []
        are_pairs = (isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges)
        if not (isinstance(exchanges, list) and all(are_pairs)):
            raise BadExample(
                f"the history must be messages, or pairs of a question and its answer, not "
                f"{exchanges!r:.60}; change it, or leave it out with ignore="
            )
        return [
            Turn({"role": role, "content": as_text(content, "the history")})
            for exchange in exchanges
            for role, content in zip(("user", ASSISTANT), exchange, strict=True)
        ]

    def _answered(self, row: Fields, prompt: str, answer: str) -> Text | Chat:
        as_turns = prompt in CHATS or any(
            self._messages.is_chat(row.peek(n)) for n in (prompt, answer)
        )
        # A `prompt` is taken as it stands: it is often in a template's form already.
        if as_turns or (self._chats and prompt != "prompt") or row.peek("history"):
            before = self._history(row) + self._turns(row, prompt, "user")
            after = self._turns(row, answer, ASSISTANT)
            begun = _join_if_begun(before, after)
            return self._chat(row, before + after, len(before))._replace(begun=begun)
        asked = _text(row, prompt) if prompt == "prompt" else _question(row, prompt)
        text = "\n\n".join(filter(None, [_text(row, "system"), asked]))
        if prompt == "prompt":
            return Text(text, _text(row, answer), row.spelling[prompt])
        return Text(f"{text}\n\n", _text(row, answer))

    def _pair(self, row: Fields) -> list[Text | Chat]:
        prompts = [n for n in CHATS if n in row and self._is_open_chat(row, n)]
        prompts += (n for n in PROMPTS if n in row and not is_empty(row.peek(n)))
        if all(self._messages.is_chat(row.peek(side)) for side in PAIR):
            sides = [self._turns(row, side) for side in PAIR]
            shared = common_length(*([turn.message for turn in side[:-1]] for side in sides))
            prompt = self._turns(row, prompts[0], "user") if prompts else []
            if (before := _missing_start(prompt, sides[0][:shared])) is not None:
                return [self._chat(row, before + side, len(before) + shared) for side in sides]
        elif not prompts:
            return _split_at_difference([_text(row, side) for side in PAIR])
        elif all(_repeats(row.peek(side), row.peek(prompts[0])) for side in PAIR):
            for side in PAIR:
                rest = row.peek(side)[len(row.peek(prompts[0])) :]
                row.given[row.spelling[side]] = rest if prompts[0] == "prompt" else rest.lstrip()
            # The sides show how the prompt and the answer are joined, so that is not in doubt.
            found = (self._answered(row, prompts[0], side) for side in PAIR)
            return [each._replace(column="") if isinstance(each, Text) else each for each in found]
        return [self._answered(row, prompts[0], side) for side in PAIR]

    def _chat(self, row: Fields, turns: list[Turn], first_scored: int) -> Chat:
        if row.peek("system") and not any(turn.role == "system" for turn in turns):
            turns = [Turn({"role": "system", "content": _text(row, "system")}), *turns]
            first_scored += 1
        options = parsed(row.take("chat_template_kwargs")) or {}
        if not isinstance(options, dict):
            raise BadExample(f"chat_template_kwargs must be an object, not {options!r:.60}")
        messages = [turn.message for turn in turns]
        for number, content in enumerate(message["content"] for message in messages):
            if isinstance(content, str) and not content.strip() and turns[number].role == "user":
                raise BadExample(f"message {number} is empty, so its answer has no question")
        answers = (n for n in range(first_scored, len(turns)) if messages[n]["role"] == ASSISTANT)
        scored = [number for number in answers if turns[number].scored]
        unknown = [key for turn in turns for key in turn.unknown]
        return Chat(messages, scored, _tools(row), options, unknown)


def _text(row: Fields, name: str) -> str:
    return as_text(row.take(name), f"column {row.spelling[name]!r}") if name in row else ""


def _add_reasoning(sequence: Text | Chat, row: Fields) -> str | None:
    """Give a column of reasoning to the last answer. Returns its name, if it was used."""
    thought = row.peek("reasoning")
    if not (isinstance(sequence, Chat) and isinstance(thought, str)) or is_setting(thought):
        return None
    last = sequence.messages[-1]
    has_its_own = reasoning_of(last) or "</think>" in "".join(texts_of(last))
    if has_its_own or last["role"] != ASSISTANT or not thought.strip():
        return None
    last["reasoning_content"] = row.take("reasoning")
    return row.spelling["reasoning"]


def _question(row: Fields, name: str) -> str:
    """What a user asks. What an instruction or a question is about comes after it."""
    parts = (name,) if name in ("prompt", "input") else (name, "input", "context")
    if not (text := "\n\n".join(filter(None, (_text(row, part) for part in parts)))).strip():
        raise BadExample(f"column {row.spelling[name]!r} is empty, so its answer has no question")
    return text


def _texts_in(sequence: Text | Chat) -> list[str]:
    if isinstance(sequence, Text):
        return list(filter(None, [sequence.prompt, sequence.answer]))
    return [text for message in sequence.messages for text in texts_of(message)]


def _tools(row: Fields) -> list[Any] | None:
    name = "tools" if parsed(row.peek("tools")) else "functions"
    given = parsed(row.take(name)) or []
    tools = list(map(parsed, given if isinstance(given, list) else [given]))
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadExample(
            f"column {row.spelling[name]!r} must be a list of JSON schemas, not {given!r:.60}; "
            "change it, or leave it out with ignore="
        )
    return (wrapped(tools) if name == "functions" else tools) or None


def wrapped(tools: list[Any]) -> list[Any]:
    """The tools, with each bare schema wrapped as OpenAI's format has it."""
    return [t if "function" in t else {"type": "function", "function": t} for t in tools]


def _join_if_begun(prompt: list[Turn], answer: list[Turn]) -> str:
    """If the prompt ends in the start of the answer, move that into the answer, and return it."""
    if not (prompt and answer and prompt[-1].role == answer[0].role == ASSISTANT):
        return ""
    start, rest = prompt[-1].message, answer[0].message
    contents = [
        part for m in (start, rest) if isinstance(m["content"], list) for part in m["content"]
    ]
    if len(start) > 2 or any(part["type"] != "text" for part in contents):
        return ""  # It is more than text, such as a call, and so a turn of its own.
    begun = "".join(texts_of(start))
    rest["content"] = begun + "".join(texts_of(rest))
    answer[0].unknown += prompt.pop().unknown
    return begun if answer[0].scored else ""


def _missing_start(prompt: list[Turn], shared: list[Turn]) -> list[Turn] | None:
    """The turns of a pair's prompt that its sides lack, if both begin with the `shared` ones.

    None if the sides do not hold the prompt's end, and so are only what follows it.
    """
    ours, theirs = (
        [(t.role, "".join(texts_of(t.message)).strip()) for t in turns]
        for turns in (prompt, shared)
    )
    spoken = [said for said in theirs if said[0] != "system"]
    if not ours:
        return []
    if len(ours) == 1 and ours[0] in spoken and spoken[0][0] != ASSISTANT:
        return []  # The sides are whole conversations, and the prompt is one of their questions.
    for start in range(len(ours)):
        holds_the_rest = theirs[: len(ours) - start] == ours[start:]
        if holds_the_rest or (not start and spoken[: len(ours)] == ours):
            return prompt[:start]
    return None


def _repeats(side: Any, prompt: Any) -> bool:
    """Whether a side's text begins with the whole prompt, and not only with the same letters."""
    if not (isinstance(side, str) and isinstance(prompt, str) and side.startswith(prompt)):
        return False
    seam = side[len(prompt) - 1 : len(prompt) + 1]
    return len(seam) == 2 and not (seam.isascii() and seam.isalnum())


def _split_at_difference(texts: list[str]) -> list[Text | Chat]:
    """Two texts, with what both begin with as their prompt, up to a header or a whole word."""
    common = texts[0][: common_length(*texts)]
    header = common.rfind(mark := "\n\nAssistant:")
    end = header + len(mark) if header >= 0 else max(0, common.rfind(" "), common.rfind("\n"))
    return [Text(text[:end], text[end:]) for text in texts]
