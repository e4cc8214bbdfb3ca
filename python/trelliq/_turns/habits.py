"""What a chat template can render, found by giving it small conversations."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from trelliq._errors import Error
from trelliq._turns.formats import FORMATS, THINK, Format, to_json
from trelliq._turns.parser import Expectation, Parser
from trelliq._turns.turn import Arguments, Call

Message: TypeAlias = dict[str, Any]

# Words that no template has of its own.
_ASKED, _SAID, _RULE, _LATER, _FOUND, _MUSED, _ABOUT, _NAME = (f"probe{letter}x" for letter in "abcdefgh")
_ARGUMENTS = {"place": "Oslo"}
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "A"}}, "required": ["place"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": _ABOUT, "parameters": _PARAMETERS}}]
_USER = {"role": "user", "content": _ASKED}
_ASSISTANT = {"role": "assistant", "content": _SAID}
_SYSTEM = {"role": "system", "content": _RULE}
_EFFORTS = ("max", "xhigh", "high", "medium", "low", "minimal")  # Of two that are as near, the first is taken.


@dataclass(frozen=True)
class CallStyle:
    """How a template wants an assistant's calls."""

    arguments_as_text: bool = False
    no_content: str | None = ""


class Habits:
    def __init__(self, render: Callable[[Mapping[str, Any]], str]) -> None:
        self._render = render
        self.style = CallStyle()
        self.row: Format | None = None
        """The format in which it writes calls, if it is a known one."""
        for style in (CallStyle(text, content) for content in ("", None) for text in (False, True)):
            if row := self._format_of(self._exchange(style)):
                self.style, self.row = style, row
                break

    def _try(self, *messages: Message, tools: bool = False, **variables: object) -> str:
        """Gives no text if the template fails."""
        given = {"messages": list(messages), "tools": _TOOLS if tools else None, "add_generation_prompt": True}
        try:
            return self._render(given | variables)
        except Error:
            return ""

    def _exchange(
        self, style: CallStyle, ids: tuple[str, ...] = ("a1b2c3d4e",), result: object = _FOUND, **fields: object
    ) -> list[Message]:
        function = {"name": _NAME, "arguments": to_json(_ARGUMENTS) if style.arguments_as_text else _ARGUMENTS}
        calls = [{"id": id_, "type": "function", "function": function} for id_ in ids]
        results = [{"role": "tool", "tool_call_id": id_, "name": _NAME, "content": result} for id_ in ids]
        return [_USER, {"role": "assistant", "content": style.no_content, "tool_calls": calls, **fields}, *results]

    def _format_of(self, exchange: list[Message]) -> Format | None:
        """The format is the one in which the template's own call reads back."""
        header = self._try(_USER, tools=True).rpartition(_ASKED)[2]
        reply = self._try(*exchange, tools=True).rpartition(_ASKED)[2].removeprefix(header)
        for row in FORMATS.values():
            if _NAME in reply and (row.frames or row.triggers[0] in reply):
                parser = Parser(Expectation(row, THINK, tools={_NAME: _PARAMETERS}))
                parts = parser.feed(reply) + parser.finish()
                arguments = "".join(part.text for part in parts if isinstance(part, Arguments))
                if Call(_NAME) in parts and arguments == to_json(_ARGUMENTS):
                    return row
        return None

    @functools.cached_property
    def sample(self) -> str:
        """A conversation with all that the template can show."""
        return self._try(*self._exchange(self.style, reasoning_content=_MUSED), tools=True)

    @functools.cached_property
    def lists_tools(self) -> bool:
        return _ABOUT in self._try(_USER, tools=True)

    @functools.cached_property
    def shows_calls(self) -> bool:
        return _has_call_and_result(self.sample)

    @functools.cached_property
    def shows_calls_without_tools(self) -> bool:
        """Hermes has a second template for tools, and only that one does."""
        return _has_call_and_result(self._try(*self._exchange(self.style)))

    @functools.cached_property
    def shows_parallel_calls(self) -> bool:
        text = self._try(*self._exchange(self.style, ("a1b2c3d4e", "f5g6h7i8j")), tools=True)
        return text.count(_ARGUMENTS["place"]) >= 2

    @functools.cached_property
    def shows_calls_after_text(self) -> bool:
        return _ARGUMENTS["place"] in self._try(*self._exchange(self.style, content=_SAID), tools=True)

    @functools.cached_property
    def takes_any_id(self) -> bool:
        return bool(self._try(*self._exchange(self.style, ("call_1",)), tools=True))

    @functools.cached_property
    def shows_pictures_in_results(self) -> bool:
        text = {"type": "text", "text": _FOUND}
        without, shown = (
            self._try(*self._exchange(self.style, result=parts), tools=True).rpartition(_ASKED)[2]
            for parts in ([text], [text, {"type": "image", "image": ""}])
        )
        is_dumped = "'image'" in shown or '"image"' in shown
        return _FOUND in shown and shown != without and not is_dumped

    @functools.cached_property
    def takes_system(self) -> bool:
        return _RULE in self._try(_SYSTEM, _USER)

    @functools.cached_property
    def keeps_system_after_results(self) -> bool:
        return _RULE in self._try(_SYSTEM, *self._exchange(self.style), tools=True)

    @functools.cached_property
    def puts_system_last(self) -> bool:
        """Mistral Nemo's puts it in the last message, and only if that is a user's."""
        return _RULE in self._try(_SYSTEM, _USER, _ASSISTANT, _USER).partition(_SAID)[2]

    @functools.cached_property
    def takes_later_system(self) -> bool:
        text = self._try(_SYSTEM, _USER, _ASSISTANT, {"role": "system", "content": _LATER}, _USER)
        return _RULE in text and _LATER in text.partition(_SAID)[2]

    @functools.cached_property
    def alternates(self) -> bool:
        return not self._try(_USER, _USER) or not self._try(_ASSISTANT, _USER)

    @functools.cached_property
    def needs_user(self) -> bool:
        return not self._try(_SYSTEM, _ASSISTANT) or _RULE not in self._try(_SYSTEM)

    @functools.cached_property
    def needs_user_first(self) -> bool:
        """Llama's lists the tools in the first message, and takes that for a user's whatever it is."""
        _, *exchange = self._exchange(self.style)
        return _ARGUMENTS["place"] not in self._try(_SYSTEM, *exchange, _USER, tools=True)

    @functools.cached_property
    def takes_user_after_results(self) -> bool:
        return bool(self._try(*self._exchange(self.style), _USER, tools=True))

    @functools.cached_property
    def takes_empty_reply(self) -> bool:
        return bool(self._try(_USER, _ASSISTANT | {"content": ""}, _USER))

    @functools.cached_property
    def reasoning_field(self) -> str | None:
        """Where it reads an assistant's reasoning. "content" stands for a part of the type "thinking"."""
        fields: dict[str, Any] = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], _MUSED)
        fields["content"] = [{"type": "thinking", "thinking": _MUSED}]
        for name, value in fields.items():
            exchange = self._exchange(self.style, **{name: value})
            text = self._try(*exchange, tools=True, enable_thinking=True, thinking=True)
            if _MUSED in text and "'thinking'" not in text and '"thinking"' not in text:
                return name
        return None

    def effort_for(self, effort: str | None, thinks: bool) -> str | None:
        """What to give the template. Most know two or three levels, and for some they are the only switch."""
        if thinks and (effort is None or effort in _EFFORTS) and self._thinking_efforts:
            if effort in self._thinking_efforts:
                return effort
            wanted = _EFFORTS.index(effort or "medium")
            nearest = sorted(_EFFORTS, key=lambda level: abs(_EFFORTS.index(level) - wanted))
            return next((level for level in nearest if level in self._thinking_efforts), None)
        return effort if effort is not None and self._asked(thinks, effort) else None

    @functools.cached_property
    def _thinking_efforts(self) -> set[str | None]:
        """Those that it takes, and that leave thinking on."""
        thinking = self.row.thinking if self.row else THINK
        off = self._asked(False, "none")

        def thinks(prompt: str) -> bool:
            end = prompt.rstrip()
            return end.endswith(thinking.start) or (prompt not in ("", off) and not end.endswith(thinking.end))

        return {level for level in (None, *_EFFORTS) if thinks(self._asked(True, level))}

    def _asked(self, thinks: bool, effort: str | None) -> str:
        variables = {"enable_thinking": thinks, "thinking": thinks}
        return self._try(_USER, tools=False, **variables, **({} if effort is None else {"reasoning_effort": effort}))


def _has_call_and_result(text: str) -> bool:
    return _ARGUMENTS["place"] in text and _FOUND in text
