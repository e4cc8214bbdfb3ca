"""Plans a chat turn for one model: its prompt, what guides its reply, and how to read that."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from trelliq import _checks
from trelliq._errors import ArgumentError
from trelliq._llm import LLM
from trelliq._media import Prompt
from trelliq._options import Options, given_options, settings_for
from trelliq._planning import Plan
from trelliq._turns.formats import FORMAT_NAMES, FORMATS, HERMES, NAME_CHARACTER
from trelliq._turns.guides import Guides
from trelliq._turns.habits import Habits
from trelliq._turns.parser import Expectation, Parser
from trelliq._turns.prompts import Prompter
from trelliq._turns.reader import MAX_NAME
from trelliq._turns.turn import Tool, Turn

_NAME = re.compile(f"{NAME_CHARACTER}{{1,{MAX_NAME}}}")


@dataclass(frozen=True)
class TurnPlan:
    plan: Plan
    parser: Callable[[], Parser]
    """Makes the parser for one choice."""


class Dialogue:
    """Any thread may use it. It reads no local file that a message names."""

    def __init__(self, llm: LLM, tool_format: str | None = None) -> None:
        if tool_format is not None and tool_format not in FORMAT_NAMES:
            raise _checks.invalid("tool_format", f"one of {', '.join(FORMAT_NAMES)}", tool_format)
        self._planner = planner = llm._planner
        self._info = llm.info
        self._habits = Habits(lambda given: planner.tokenizer._render(planner.tokenizer._named_tokens | dict(given)))
        self._is_chosen = tool_format is not None
        self._row = FORMATS[tool_format] if tool_format else self._habits.row or HERMES
        self.tool_format = self._row.name
        tokenizer = planner._tokenizer
        self.template_source = tokenizer._template.sources.get("default") if tokenizer else None

    @functools.cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self._planner, self._habits, self._row, chosen=self._is_chosen)

    @functools.cached_property
    def _guides(self) -> Guides:
        return Guides(self._planner, self._info, self._row, self._prompter.thinking)

    def count_tokens(self, turn: Turn) -> int:
        return len(self.prompt(turn).token_ids)

    def prompt(self, turn: Turn) -> Prompt:
        return self._prompter.render(_checked(turn)).prompt

    def plan(self, turn: Turn, options: Options, n: int = 1) -> TurnPlan:
        planner, guides, turn = self._planner, self._guides, _checked(turn)
        # The prompt is made last, so that a mistake elsewhere costs no run of the tower.
        given = given_options(options)
        settings_for(given, self._info.vocab_size)
        if "media" in given:
            raise ArgumentError("media goes with a prompt of text or ids. In messages, use image_url parts.")
        tools = _callable(turn)
        answer = planner.grammars.compile(given, lambda: planner.tokenizer)
        calls = guides.calls(turn, tools, answer is not None)
        if given.get("token_healing") and (calls or turn.reasoning_budget is not None):
            raise ArgumentError("token_healing can't be used with enforced tool calls or a reasoning budget.")
        rendered = self._prompter.render(turn)
        guide = guides.guide(turn, rendered, calls, answer)
        plan = planner.plan(lambda _: [rendered.prompt], options, n, grammar=guide)
        plan.settings.stop_tokens = [*plan.settings.stop_tokens, *guides.stops]
        # A space that a grammar asks for is part of the reply, and so is one that goes on from a text.
        strip_space = planner.tokenizer._strips_leading_space and not answer and not _goes_on(turn)
        plan = replace(plan, strip_space=strip_space)
        if not plan.settings.special_text and (hidden := self._hidden[bool(tools)]) is not None:
            plan.settings.special_text = True
            plan = replace(plan, hidden=hidden)
        required = turn.tool_choice == "required"
        expected = Expectation(
            self._row,
            self._prompter.thinking,
            "start" if required and rendered.place == "text" else rendered.place,
            {tool.name: tool.parameters or {} for tool in tools},
            calls_only_first=answer is not None,
            enforced=calls is not None,
            goes_on=_goes_on(turn),
            follows_reasoning=rendered.ends_reasoning,
        )
        return TurnPlan(plan, functools.partial(Parser, expected))

    @functools.cached_property
    def _hidden(self) -> dict[bool, dict[int, str] | None]:
        """With and without tools: the special tokens that the parser doesn't need, or None if it needs none."""
        added = self._planner.tokenizer._backend.get_added_tokens_decoder()
        special = {token: entry.content for token, entry in added.items() if entry.special}
        thinking = self._prompter.thinking
        always = " ".join([thinking.start, thinking.end, *self._row.frames])
        result: dict[bool, dict[int, str] | None] = {}
        for has_tools, syntax in ((False, always), (True, f"{always} {self._row.call_syntax}")):
            hidden = {token: text for token, text in special.items() if text not in syntax}
            result[has_tools] = hidden if len(hidden) < len(special) else None
        return result


def _goes_on(turn: Turn) -> bool:
    return turn.continue_final_message or bool(turn.response_prefix)


def _checked(turn: Turn) -> Turn:
    """With schemas of plain JSON data."""
    if turn.tool_choice not in ("auto", "none", "required"):
        raise _checks.invalid("tool_choice", "'auto', 'none' or 'required'", turn.tool_choice)
    if turn.reasoning_budget is not None:
        _checks.integer("reasoning_budget", turn.reasoning_budget, 0)
    tools = []
    for index, tool in enumerate(turn.tools):
        if not _NAME.fullmatch(_checks.text(f"The name of tools[{index}]", tool.name)) or not tool.name.isprintable():
            expected = f"1 to {MAX_NAME} characters without spaces, quotes or brackets"
            raise _checks.invalid(f"The name of tools[{index}]", expected, tool.name)
        parameters = _checks.json_data(f"tools[{index}]['parameters']", tool.parameters)
        if parameters is not None and not isinstance(parameters, dict):
            raise _checks.invalid(f"The parameters of tools[{index}]", "a JSON schema of an object", parameters)
        tools.append(replace(tool, parameters=parameters))
    if repeated := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
        raise ArgumentError(f"Two tools are named {repeated[0]!r}. Give each a name of its own.")
    return replace(turn, tools=tools)


def _callable(turn: Turn) -> list[Tool]:
    names = {tool.name for tool in turn.tools}
    allowed = names if turn.allowed_tools is None else set(_checks.texts("allowed_tools", turn.allowed_tools))
    if unknown := sorted(allowed - names):
        raise ArgumentError(f"tool_choice names {unknown[0][:MAX_NAME]!r}, which is not among the tools. Add it there.")
    if turn.tool_choice == "required" and not allowed:
        raise ArgumentError("tool_choice requires a call, but there is no tool to call. Give at least one.")
    return [tool for tool in turn.tools if tool.name in allowed and turn.tool_choice != "none"]
