"""The responses' fields, for the type checker and the OpenAPI schema."""

from typing import Any, Literal, TypeAlias

from typing_extensions import TypedDict


class MadeText(TypedDict):
    type: Literal["text"]
    text: str


class MadeThinking(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class MadeToolUse(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


MadeBlock: TypeAlias = MadeText | MadeThinking | MadeToolUse


class TokenCount(TypedDict):
    input_tokens: int


class MessageUsage(TokenCount):
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int


class Ending(TypedDict):
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"] | None
    stop_sequence: str | None


class MadeMessage(Ending):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[MadeBlock]
    usage: MessageUsage
