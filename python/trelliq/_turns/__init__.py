"""Everything between a chat protocol's request and the engine: prompts, tool calls, reasoning and their grammars."""

from trelliq._turns.dialogue import Dialogue, TurnPlan
from trelliq._turns.formats import FORMAT_NAMES
from trelliq._turns.parser import Parser
from trelliq._turns.turn import Arguments, Call, Part, Reasoning, Text, Tool, Turn

__all__ = [
    "FORMAT_NAMES",
    "Arguments",
    "Call",
    "Dialogue",
    "Parser",
    "Part",
    "Reasoning",
    "Text",
    "Tool",
    "Turn",
    "TurnPlan",
]
