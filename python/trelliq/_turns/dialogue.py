from collections.abc import Callable
from dataclasses import asdict, dataclass

from trelliq._llm import LLM
from trelliq._media import Prompt
from trelliq._options import Options
from trelliq._planning import Plan
from trelliq._turns.parser import Parser
from trelliq._turns.turn import Turn


@dataclass(frozen=True)
class TurnPlan:
    plan: Plan
    parser: Callable[[], Parser]


class Dialogue:
    def __init__(self, llm: LLM, *, tool_format: str | None = None) -> None:
        self._planner = llm._planner
        self.tool_format = tool_format or "hermes"
        self.template_source = llm.tokenizer._template.sources.get("default")

    def count_tokens(self, turn: Turn) -> int:
        return len(self.prompt(turn).token_ids)

    def prompt(self, turn: Turn) -> Prompt:
        tools = [{"type": "function", "function": asdict(tool)} for tool in turn.tools] or None
        return self._planner.chat_prompt(turn.messages, tools, turn.template_vars, local_files=False)

    def plan(self, turn: Turn, options: Options, n: int = 1) -> TurnPlan:
        return TurnPlan(self._planner.plan(lambda _: [self.prompt(turn)], options, n), Parser)
