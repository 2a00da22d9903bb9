"""Renders any sequence: plain text as it is, and a conversation through the chat template."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import BadExample, Refused, Undecided
from ..options import TextOptions, Unsaid
from ..parse.examples import Chat, Text
from ..parse.leftovers import matters
from ..parse.messages import ASSISTANT, Key, Message, is_parts
from .guard import Guard
from .markup import without_markup
from .shown import shows_reasoning
from .template import Template, marker, with_date
from .turns import ChatText, TextRange, TurnFinder, is_plain


class Rendered(NamedTuple):
    """One sequence as text."""

    text: str
    scored: list[TextRange] | None  # None is all of it.
    is_plain: bool  # It still needs the tokenizer's start and end tokens.


def render_text(sequence: Text, train_on: str) -> Rendered:
    text = sequence.prompt + sequence.answer
    is_masked = sequence.prompt and train_on != "all"
    return Rendered(text, [(len(sequence.prompt), len(text))] if is_masked else None, True)


class Renderer:
    """Renders conversations with the templates of a Transformers tokenizer.

    `can_be_text` says whether the encoder can take a special token's spelling for plain text.
    """

    def __init__(
        self, tokenizer: Any, options: TextOptions, can_be_text: Callable[[str], bool]
    ) -> None:
        self._tokenizer, self._options, self._can_be_text = tokenizer, options, can_be_text
        self._guard = functools.lru_cache(256)(self._make_guard)
        self._source = functools.cache(self._find_source)
        self._finder = functools.lru_cache(256)(self._make_finder)
        self._is_read: dict[tuple[TurnFinder, Key], bool] = {}

    def render(self, chat: Chat) -> tuple[list[Rendered], list[str]]:
        """The conversation as one text or several, and its keys that the template has not read."""
        if not chat.messages:
            raise BadExample("the conversation is empty")
        source, train_on = self._source(bool(chat.tools)), self._options.train_on
        finder = self._finder(
            source, json.dumps(chat.options, default=str) if chat.options else "{}"
        )
        chat = self._guard(finder)(without_markup(chat, source))
        layout = finder.lay_out(chat.messages, chat.tools, find=train_on != "all")
        unread = layout.lost
        if chat.unknown or chat.options:
            keys = (key for key in chat.unknown if key.matters)
            unread += (key.name for key in keys if not self._reads(finder, chat, key, layout))
            options = chat.options.items()
            unread += (
                name for name, value in options if name not in source and matters(name, value)
            )
        layout = self._with_stops(finder.template, chat.messages, layout)
        if train_on == "all":
            return [Rendered(layout.text, None, False)], unread
        scored = [_turn(chat, layout, number) for number in chat.scored]
        scored = scored[-1:] if train_on == "last" else scored
        if not any(start < stop for start, stop in scored):
            raise BadExample(
                'it has no assistant turn to train on; add one, or pass train_on="all"'
            )
        if isinstance(train_on, Unsaid):
            _check_reasoning(chat, layout)
        whole = Rendered(layout.text, scored, False)
        return self._by_turn(finder, chat, whole) if train_on == "each" else [whole], unread

    def _with_stops(
        self, template: Template, messages: list[Message], layout: ChatText
    ) -> ChatText:
        """The layout, with the token at which the model is to stop if no turn has an end."""
        if template.closing(False, None).end_of_turn:
            return layout
        text, turns = layout.text, dict(layout.turns)
        for number, (start, end) in layout.turns.items():
            role = messages[number + 1]["role"] if number + 1 < len(messages) else None
            stop = (
                "" if role == ASSISTANT else template.stop("tool_calls" in messages[number], role)
            )
            if role is None:
                stop = stop or self._tokenizer.eos_token or ""
                text = text[:end] + stop if stop else text
            turns[number] = start, end + len(stop) * text.startswith(stop, end)
        return layout._replace(text=text, turns=turns)

    def _by_turn(self, finder: TurnFinder, chat: Chat, whole: Rendered) -> list[Rendered]:
        """A sequence that ends with each scored turn, unless the `whole` shows each just so."""
        parts, is_rewritten = [], False
        for number, in_whole in zip(chat.scored, whole.scored or (), strict=True):
            messages = chat.messages[: number + 1]
            layout = self._with_stops(
                finder.template, messages, finder.lay_out(messages, chat.tools)
            )
            start, stop = _turn(chat, layout, number)
            is_rewritten |= (start, stop) != in_whole or not whole.text.startswith(
                layout.text[:stop]
            )
            parts.append(Rendered(layout.text, [(start, stop)], False))
        return parts if is_rewritten else [whole]

    def _make_guard(self, finder: TurnFinder) -> Guard:
        """A think tag or an image's placeholder in a message is meant as that token."""
        tokenizer, template = self._tokenizer, finder.template
        ends = [template.closing(False, "user").end_of_turn, tokenizer.eos_token]
        frame = template.between_messages() + "".join(filter(None, [*ends, tokenizer.bos_token]))
        before_results = template.closing(True, "tool").rest
        tokens = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.content in frame or (token.special and token.content in before_results)
            if token.content.strip() and "think" not in token.content.lower()
        ]
        return Guard(tokens, ends, self._can_be_text)

    def _reads(self, finder: TurnFinder, chat: Chat, key: Key, layout: ChatText) -> bool:
        """Whether another value under `key` would change the text. The first case settles it."""
        if (finder, key) not in self._is_read:
            changed = [_changed(m, key) if m["role"] == key.role else m for m in chat.messages]
            try:
                is_read = finder.lay_out(changed, chat.tools, find=False).text != layout.text
            except BadExample as error:
                is_read = isinstance(error, Refused)
            self._is_read[finder, key] = is_read
        return self._is_read[finder, key]

    def _find_source(self, has_tools: bool) -> str:
        # A tokenizer may have a second template for tools.
        tools: Any = [{}] if has_tools else None
        source = self._tokenizer.get_chat_template(self._options.chat_template, tools)
        return with_date(source, self._options.today) if self._options.today else source

    def _make_finder(self, source: str, options: str) -> TurnFinder:
        return TurnFinder(Template(_Jinja(self._tokenizer, source, json.loads(options)), source))


class _Jinja:
    """Applies a template as `apply_chat_template` does.

    For plain messages that function spends more time on checks and copies than on the template,
    so those go straight to the compiled template, once both have given the same text.
    """

    def __init__(self, tokenizer: Any, source: str, options: dict[str, Any]) -> None:
        self._apply = functools.partial(
            tokenizer.apply_chat_template, chat_template=source, tokenize=False
        )
        self._options, self._compiled = options, None
        sample = [{"role": role, "content": marker(0)} for role in ("user", "assistant")]
        try:
            from transformers.utils.chat_template_utils import _compile_jinja_template

            known = {"tools": None, "documents": None, "add_generation_prompt": False}
            compiled = _compile_jinja_template(source)
            variables = {**compiled.globals, **tokenizer.special_tokens_map, **known}

            def render(messages: list[Message]) -> str:
                context = compiled.new_context(variables | {"messages": messages}, shared=True)
                return "".join(compiled.root_render_func(context))

            if not options and render(sample) == self(sample):
                self._compiled = render
        except Exception:  # Then `apply_chat_template` does all, and raises what there is to raise.
            pass

    def __call__(self, messages: list[Message], tools: Any = None, **how: Any) -> str:
        try:
            if self._compiled and not (tools or how) and is_plain(messages):
                return self._compiled(messages)
            return self._apply(messages, tools=tools, **self._options, **how)
        except ImportError:
            raise
        except Exception as error:  # A template is a program, and fails in any way.
            raise Refused(
                f"the chat template refuses it ({type(error).__name__}: {error}); change the "
                "conversation, or pass another chat_template="
            ) from None


def _turn(chat: Chat, layout: ChatText, number: int) -> TextRange:
    """What is scored of the message with this number."""
    is_begun = chat.begun.strip() and number == chat.scored[0]
    return (
        _after(chat.begun, layout.text, *layout.turns[number]) if is_begun else layout.turns[number]
    )


def _check_reasoning(chat: Chat, layout: ChatText) -> None:
    for number in chat.scored:
        if not shows_reasoning(layout.text[slice(*layout.turns[number])], chat.messages[number]):
            raise Undecided(
                f"the chat template leaves out the reasoning of message {number}, since it is not "
                'the last answer. To learn each answer with its reasoning, pass train_on="each". '
                'To learn the earlier answers without their reasoning, pass train_on="assistant"'
            )


def _after(begun: str, text: str, start: int, stop: int) -> TextRange:
    """The rest of a turn, after the words with which the prompt has begun it."""
    found = text.find(begun.lstrip(), start, stop)
    shown = begun.lstrip() if found >= 0 else begun.strip()
    if (found := text.find(shown, start, stop)) < 0:
        raise BadExample(
            "the chat template rewrites the start of the answer that the prompt holds; pass "
            "another chat_template="
        )
    return found + len(shown), stop


def _changed(message: Message, key: Key) -> Message:
    """A copy of the message with another value under `key`."""

    # Where we read a key ourselves, it is not the unknown one, even if it is spelled the same.
    def changed(holder: Message, *ours: str) -> Message:
        value = holder.get(key.name)
        if value is None or key.name in ours:
            return holder
        return holder | {key.name: not value if isinstance(value, bool) else marker(0).upper()}

    if key.of == "message":
        return changed(message, "role", "content", "tool_calls")
    if key.of == "call" and "tool_calls" in message:
        calls = [
            changed(call) | {"function": changed(call["function"], "name", "arguments")}
            for call in message["tool_calls"]
        ]
        return message | {"tool_calls": calls}
    if key.of == "part" and is_parts(message["content"]):
        parts = [
            changed(part, *{"text", "thinking"} & {part["type"]}) for part in message["content"]
        ]
        return message | {"content": parts}
    return message
