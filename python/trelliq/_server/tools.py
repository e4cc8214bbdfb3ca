"""What Anthropic's Messages and OpenAI's Responses share in their tools."""

import json
from collections.abc import Sequence
from typing import Any

import pydantic_core

from trelliq._server.errors import Refusal
from trelliq._server.events import to_json


def check_built_in(kinds: Sequence[str], dispensable: tuple[str, ...], *, has_others: bool) -> None:
    """Built-in tools are run by the protocol's owner, or known only to its models.

    Agents add the `dispensable` ones unasked, and work without them. A request with no other tool is made for them.
    """
    for kind in kinds:
        if not (has_others and kind.startswith(dispensable)):
            raise Refusal(
                400,
                f"The server has no built-in tool {kind[:100]!r}. Describe it with a schema, and run it in the client.",
                param="tools",
            )


def arguments_in(text: str) -> dict[str, Any]:
    """Of a call that was cut off, those that are whole."""
    for read in (json.loads, lambda text: pydantic_core.from_json(text, allow_partial=True)):
        try:
            to_json(arguments := read(text))  # 1e999 can be read, but not written.
        except (ValueError, RecursionError):
            continue
        if isinstance(arguments, dict):
            return arguments
    return {}
