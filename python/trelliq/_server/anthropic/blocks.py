"""The content blocks of a request's messages."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from trelliq._server.anthropic.tools import Toolbox, ToolDefinition
from trelliq._server.bodies import Body
from trelliq._server.transcript import Content, Image, Transcript, Unreadable

_BY_TYPE = Field(discriminator="type")


class TextBlock(Body):
    type: Literal["text"] = "text"
    text: str


class Base64Source(Body):
    type: Literal["base64"]
    data: str


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(Body):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, _BY_TYPE]


class TextSource(Body):
    type: Literal["text"]
    data: str


class BlocksSource(Body):
    type: Literal["content"]
    content: str | list[Annotated[TextBlock | ImageBlock, _BY_TYPE]]


class DocumentBlock(Body):
    type: Literal["document"]
    source: Annotated[TextSource | BlocksSource | Base64Source | UrlSource, _BY_TYPE]
    title: str = ""
    context: str = ""


class SearchResultBlock(Body):
    type: Literal["search_result"]
    title: str = ""
    source: str = ""
    content: list[TextBlock]


class ToolReferenceBlock(Body):
    type: Literal["tool_reference"]
    tool_name: str


_Readable: TypeAlias = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ThinkingBlock(Body):
    type: Literal["thinking"]
    thinking: str


class RedactedThinkingBlock(Body):
    """Only Anthropic can read it, so it is left out."""

    type: Literal["redacted_thinking"]


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field({})


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[_Readable, _BY_TYPE]] = ""
    is_error: bool = False
    status: str = Field("completed", description='"failed" is the same as is_error.')


class ToolByName(Body):
    type: Literal["tool_reference"]
    name: str


class ToolByDefinition(Body):
    type: Literal["tool_definition"]
    definition: ToolDefinition


class ToolChangeBlock(Body):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolByName | ToolByDefinition, _BY_TYPE]


Block: TypeAlias = Annotated[
    _Readable | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock, _BY_TYPE
]


def transcribe(role: str, content: str | Sequence[Block], transcript: Transcript, toolbox: Toolbox) -> None:
    said: list[Content] = []
    for block in [TextBlock(text=content)] if isinstance(content, str) else content:
        match block:
            case ThinkingBlock():
                transcript.reason(block.thinking)
            case ToolUseBlock():
                transcript.call(block.id, block.name, block.input)
            case ToolResultBlock():
                # Templates have no place for the flag.
                flag = ["Error: "] if block.is_error or block.status == "failed" else []
                transcript.result(block.tool_use_id, [*flag, *_read(block.content, toolbox)])
            case ToolChangeBlock(tool=ToolByDefinition(definition=definition)):
                toolbox.define(definition)
                toolbox.offer(definition.name, block.type == "tool_addition")
            case ToolChangeBlock(tool=ToolByName(name=name)):
                toolbox.offer(name, block.type == "tool_addition")
            case TextBlock() | ImageBlock() | DocumentBlock() | SearchResultBlock() | ToolReferenceBlock():
                said += _read([block], toolbox)
    # After the results, which must follow their calls at once.
    if said:
        transcript.say(role, said)


def _read(content: str | Sequence[_Readable], toolbox: Toolbox) -> Iterator[Content]:
    for block in [TextBlock(text=content)] if isinstance(content, str) else content:
        match block:
            case TextBlock():
                yield block.text
            case ImageBlock(source=source):
                yield Image(source.url if isinstance(source, UrlSource) else f"data:;base64,{source.data}")
            case DocumentBlock(source=TextSource(data=inner) | BlocksSource(content=inner)):
                yield from (block.title, block.context, *_read(inner, toolbox))
            case DocumentBlock():
                yield Unreadable("a PDF document")
            case SearchResultBlock():
                yield from (block.title, block.source, *_read(block.content, toolbox))
            case ToolReferenceBlock():
                toolbox.offer(block.tool_name, True)
                yield f"The tool {block.tool_name} can now be called."
