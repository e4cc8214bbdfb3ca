"""Which replies are stopped if they get stuck in a loop, when their request doesn't say."""

from trelliq._grammar import GRAMMAR_OPTIONS
from trelliq._options import Options
from trelliq._turns import Turn

_WINDOW = 800


def watched(options: Options, turn: Turn | None = None) -> Options:
    # A right reply can repeat itself too, as a table does. So only one that nothing else would end is watched.
    if "loop_window" in options or "max_tokens" in options or options.get("ignore_eos"):
        return options
    # A loop ends with "stop", which would pass an unfinished reply off as one that follows its grammar.
    if any(name in options for name in GRAMMAR_OPTIONS):
        return options
    if turn is not None and (turn.tool_choice == "required" or any(tool.wants_schema for tool in turn.tools)):
        return options
    return options | {"loop_window": _WINDOW}
