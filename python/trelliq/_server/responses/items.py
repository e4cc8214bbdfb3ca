"""The items of a conversation, as a request has them."""

import base64
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from trelliq._server.bodies import Body
from trelliq._server.responses.tools import Definition, custom_arguments, plain_name
from trelliq._server.transcript import Content, Image, Transcript, Unreadable

_PACKED = "trelliq:"


class TextPart(Body):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str


class ImagePart(Body):
    type: Literal["input_image"]
    image_url: str = Field(description="The server keeps no files, so file_id can't take its place.")


class FilePart(Body):
    type: Literal["input_file", "input_audio"]


_Parts: TypeAlias = str | list[Annotated[TextPart | RefusalPart | ImagePart | FilePart, Field(discriminator="type")]]


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: _Parts


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: list[TextPart] = Field([])
    summary: list[TextPart] = Field([])
    encrypted_content: str = ""

    def texts(self) -> list[str]:
        """Clients differ in which of the three they send back."""
        if unpacked := _unpacked(self.encrypted_content):
            return [unpacked]
        return [part.text for part in self.content or self.summary]


class _CallItem(Body):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str = "{}"


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str


class ResultItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = Field("", description="Without it, results are taken to be in the order of their calls.")
    output: _Parts = ""


class ToolsItem(Body):
    type: Literal["additional_tools"]
    tools: list[Definition]


class Effort(Body):
    effort: str | None = Field(default=None, examples=["high"])


class UpdateItem(Body):
    type: Literal["configuration_update"]
    reasoning: Effort = Effort()
    text: Any = Field(None, description="Refused.")
    tools: Any = Field(None, description="Refused.")

    @model_validator(mode="after")
    def _changes_only_reasoning(self) -> Self:
        if self.text or self.tools:
            raise ValueError("Only reasoning can be updated. Set text and tools on the request itself")
        return self


class SearchItem(Body):
    """From a conversation that began at OpenAI. It holds no results, and is left out."""

    type: Literal["web_search_call"]


class ItemReference(Body):
    type: Literal["item_reference"]
    id: str


def _typed(item: object) -> object:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}
    return item


Item: TypeAlias = Annotated[
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | ResultItem
    | ToolsItem
    | UpdateItem
    | SearchItem
    | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


def packed(reasoning: str) -> str:
    """For `encrypted_content`. The client is given the text too, so there is nothing to hide."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


def _unpacked(data: str) -> str:
    try:
        return base64.b64decode(data.removeprefix(_PACKED)).decode() if data.startswith(_PACKED) else ""
    except ValueError:
        return ""


def transcribe(items: Sequence[Item], transcript: Transcript) -> None:
    for item in items:
        match item:
            case MessageItem():
                transcript.say("system" if item.role == "developer" else item.role, _read(item.content))
            case ReasoningItem():
                for text in item.texts():
                    transcript.reason(text)
            case FunctionCallItem():
                transcript.call(item.call_id, plain_name(item.name, item.namespace), item.arguments)
            case CustomCallItem():
                transcript.call(item.call_id, plain_name(item.name, item.namespace), custom_arguments(item.input))
            case ResultItem():
                transcript.result(item.call_id, _read(item.output))


def _read(parts: _Parts) -> Iterator[Content]:
    if isinstance(parts, str):
        yield parts
        return
    for part in parts:
        match part:
            case TextPart(text=text) | RefusalPart(refusal=text):
                yield text
            case ImagePart():
                yield Image(part.image_url)
            case FilePart():
                yield Unreadable(f"an {part.type}")
