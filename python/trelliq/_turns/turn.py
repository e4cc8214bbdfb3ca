"""What every chat protocol asks of a model, and the parts of what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    """A JSON schema."""
    strict: bool = False
    """Calls follow the schema, and the turn is refused if no grammar can see to that."""
    strict_if_possible: bool = False
    """The same, without the refusal."""

    @property
    def wants_schema(self) -> bool:
        return self.strict or self.strict_if_possible


@dataclass(frozen=True, kw_only=True)
class Turn:
    messages: Sequence[Mapping[str, Any]]
    """As OpenAI's chat has them, with `reasoning_content`. A call's `arguments` are JSON text or an object."""
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None
    """The names that may be called, if not all. The prompt still lists every tool."""
    parallel_calls: bool = True
    thinking: bool | None = None
    """None leaves it to the template."""
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    """Tokens of reasoning after which its end is forced."""
    template_vars: Mapping[str, Any] = field(default_factory=dict)
    """They outrank `thinking` and `reasoning_effort`."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    response_prefix: str = ""


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Call:
    """The start of a tool call. It lasts until a part that is not `Arguments`, or the end of the reply."""

    name: str


@dataclass(frozen=True)
class Arguments:
    """More of the latest call's arguments. Joined, they are a JSON object, unless the reply was cut off."""

    text: str


Part: TypeAlias = Text | Reasoning | Call | Arguments
"""No part has empty text."""
