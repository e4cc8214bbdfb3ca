"""The responses' fields, for the type checker and the OpenAPI schema."""

from typing import Any, Literal, TypeAlias

from typing_extensions import TypedDict

Status: TypeAlias = Literal["in_progress", "completed", "incomplete", "failed"]


class InputDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class Outcome(TypedDict):
    status: Status
    completed_at: int | None
    error: dict[str, str] | None
    incomplete_details: dict[str, str] | None
    output: list[dict[str, Any]]
    usage: ResponseUsage | None


class MadeResponse(Outcome):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str


class InputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


class Deleted(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool
