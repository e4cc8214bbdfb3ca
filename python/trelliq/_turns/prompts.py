"""A turn's prompt, and where it leaves the model."""

import re
from dataclasses import dataclass
from typing import Any

from trelliq import _checks
from trelliq._errors import ArgumentError
from trelliq._media import Prompt
from trelliq._messages import plain_messages
from trelliq._planning import Planner
from trelliq._turns import history
from trelliq._turns.formats import FORMATS, THINK, Format
from trelliq._turns.habits import Habits, Message
from trelliq._turns.parser import Place
from trelliq._turns.turn import Turn

_CUT = "\ufdd1"  # Another of the code points that Unicode sets aside for a program's internal use.


@dataclass(frozen=True)
class Rendered:
    prompt: Prompt
    place: Place
    may_reason: bool
    """Whether a reply that is at its start may open reasoning."""
    ends_reasoning: bool
    """The prompt ends with the marker, so the model has yet to write the empty line that follows it."""


class Prompter:
    def __init__(self, planner: Planner, habits: Habits, row: Format, *, chosen: bool) -> None:
        """The format is `chosen` if the user named it."""
        from trelliq._control_tokens import ControlTokenGuard

        self._planner = planner
        self._tokenizer = tokenizer = planner.tokenizer
        self._habits = habits
        self._row = row
        # Calls in a syntax that the parser doesn't read would teach the model to write more of them.
        self._native = habits.shows_calls and (habits.row is row or (chosen and habits.row is None))
        added = [token.content for token in tokenizer._backend.get_added_tokens_decoder().values()]
        known = " ".join([*tokenizer._template.sources.values(), habits.sample])
        candidates = [row.thinking, *(other.thinking for other in FORMATS.values() if not other.frames)]
        found = [thinking for thinking in candidates if thinking.end in known or thinking.end in added]
        self.thinking = row.thinking if row.frames else next(iter(found), THINK)
        self._reasons = bool(found)
        known += f"{row.call_syntax} {self.thinking.start} {self.thinking.end} <tool_response> </tool_response>"
        # Words and runs of spaces can be added tokens too.
        markers = {text for text in added if re.search(r"[<\[\uff5c]", text) and text in known}
        self._guard = ControlTokenGuard(tokenizer._backend, tokenizer._markers.reserved | markers)

    def render(self, turn: Turn) -> Rendered:
        continues = _checks.flag("continue_final_message", turn.continue_final_message)
        prefix = _checks.text("response_prefix", turn.response_prefix)
        plain, pictures = plain_messages(history.normalized(turn.messages))
        variables, _ = self._tokenizer._variables(
            plain, _listed(turn), self._template_vars(turn), turn.add_generation_prompt and not continues
        )
        messages = self._guarded(variables["messages"])
        begun = _cut_final(messages) if continues else ""
        # First, as the template of a model that takes no pictures would fail on them with a worse message.
        media = self._planner.encode_pictures(pictures)
        text = self._text(variables, messages, self._guard.mark(variables["tools"]))
        if continues:
            if _CUT not in text:
                raise ArgumentError("The model's chat template leaves out the final message, so it can't be continued.")
            text = text[: text.rindex(_CUT)]
        thinking, off = self.thinking, variables.get("enable_thinking") is False
        is_open = text.rstrip().endswith(thinking.start)
        if is_open and off and not continues:  # Some templates have no switch.
            padding = text[len(text.rstrip()) :]
            text, is_open = text + padding + thinking.end, False
        may_reason = self._reasons and not off and not text.rstrip().endswith(thinking.end)
        if prefix and self._row.frames and not continues and not prefix.startswith("<|"):
            prefix = self._row.frames[0] + prefix
        place = self._place(thinking.start * is_open + begun + prefix)
        prompt = self._planner.rendered_prompt(text + prefix, media, self._guard)
        return Rendered(prompt, place, may_reason or bool(self._row.frames), (text + prefix).endswith(thinking.end))

    def _place(self, begun: str) -> Place:
        if begun.lstrip().startswith(self.thinking.start):
            _, closed, begun = begun.partition(self.thinking.end)
            if not closed:
                return "reasoning"
        return "text" if begun.strip() else "start"

    def _template_vars(self, turn: Turn) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        thinking, effort = turn.thinking, turn.reasoning_effort
        if effort is not None:
            _checks.text("reasoning_effort", effort)
        given = _checks.json_data("template_vars", turn.template_vars)
        if not isinstance(given, dict):
            raise _checks.invalid("template_vars", "a dict", given)
        switches = [given.get("enable_thinking"), given.get("thinking"), thinking, effort and effort != "none"]
        if (switch := next((value for value in switches if isinstance(value, bool)), None)) is not None:
            variables |= {"enable_thinking": switch, "thinking": switch}
            if (level := self._habits.effort_for(effort, switch)) is not None:
                variables["reasoning_effort"] = level
        return variables | given

    def _guarded(self, messages: list[Message]) -> list[Message]:
        """The system prompt may teach the format's markers, and templates look for them in what an assistant said."""
        guarded = []
        leading = True
        for message in messages:
            leading = leading and message["role"] == "system"
            own = {"content": message["content"]} if leading or message["role"] == "assistant" else {}
            guarded.append(self._guard.mark(message | dict.fromkeys(own)) | own)
            if not own and isinstance(message["content"], list):
                self._guard.separate(guarded[-1]["content"])
        return guarded

    def _text(self, variables: dict[str, Any], messages: list[Message], tools: list[Message] | None) -> str:
        def render(listed: bool) -> str:
            instructions = history.describe_tools(tools, self._row) if tools and not listed else ""
            native = self._native and (listed or self._habits.shows_calls_without_tools)
            adapted = history.adapted(
                messages, self._habits, self._row, native=native, listed=listed, instructions=instructions
            )
            return self._tokenizer._render(variables | {"messages": adapted, "tools": tools if listed else None})

        if tools and self._native and self._habits.lists_tools:
            try:
                return render(listed=True)
            except ArgumentError:
                pass  # Templates that walk through a schema fail on those that they don't expect.
        return render(listed=False)


def _listed(turn: Turn) -> list[Message] | None:
    """Templates take a description and parameters for granted."""
    functions = [
        {
            "name": tool.name,
            "description": tool.description or "",
            "parameters": tool.parameters or {"type": "object", "properties": {}},
        }
        for tool in turn.tools
    ]
    return [{"type": "function", "function": function} for function in functions] or None


def _cut_final(messages: list[Message]) -> str:
    """Marks the end of the final message, and returns what the assistant has said in it."""
    final = messages[-1]
    if not isinstance(said := final["content"], str) or "tool_calls" in final:
        raise ArgumentError("continue_final_message needs a final message of text alone, without calls or pictures.")
    final["content"] = said + _CUT
    return said if final["role"] == "assistant" else "."
