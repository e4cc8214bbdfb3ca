"""The responses' fields, for the type checker and the OpenAPI schema. They are plain dicts, as a stream needs speed."""

from collections.abc import Iterable
from typing import Literal, NotRequired

# Before Python 3.12, pydantic can't describe typing's own.
from typing_extensions import TypedDict


class PromptDetails(TypedDict):
    cached_tokens: int


class TokenUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Candidate(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class SampledToken(Candidate):
    top_logprobs: list[Candidate]


class ChatLogprobs(TypedDict):
    content: Iterable[SampledToken]
    refusal: None


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class FunctionCall(TypedDict):
    name: str
    arguments: str


class MadeCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[MadeCall]]


class ChatChoice(TypedDict):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None


class _Completion(TypedDict):
    id: str
    created: int
    model: str
    usage: TokenUsage


class ChatCompletion(_Completion):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class TextCompletion(_Completion):
    object: Literal["text_completion"]
    choices: list[TextChoice]
