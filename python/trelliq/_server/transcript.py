"""Chat messages, from the protocols that send a conversation as a run of blocks or items."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from trelliq._server.errors import Refusal


class Image(NamedTuple):
    url: str


class Unreadable(NamedTuple):
    what: str
    """Such as "a PDF"."""


Content: TypeAlias = str | Image | Unreadable


@dataclass
class _Message:
    role: str
    content: list[str | Image] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_id: str | None = None

    def plain(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": self.role, "content": _plain_content(self.content)}
        if reasoning := _joined(self.reasoning):
            fields["reasoning_content"] = reasoning
        if self.calls:
            fields["tool_calls"] = self.calls
        if self.call_id is not None:
            fields["tool_call_id"] = self.call_id
        return fields


class Transcript:
    """What one role says in a row is one message. So a reply that is sent back is rendered as the model wrote it."""

    def __init__(self, *, sees_images: bool) -> None:
        self._sees_images = sees_images
        self._messages: list[_Message] = []

    def say(self, role: str, content: Iterable[Content]) -> None:
        message = self._message_of(role)
        for part in content:
            if isinstance(part, Unreadable):
                raise Refusal(400, f"The request has {part.what}, which the server can't read. Send text or an image.")
            message.content.append(part)

    def reason(self, text: str) -> None:
        if text:
            self._message_of("assistant").reasoning.append(text)

    def call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._message_of("assistant").calls.append(call)

    def result(self, call_id: str, content: Iterable[Content]) -> None:
        self._messages.append(_Message("tool", [self._readable(part) for part in content], call_id=call_id))

    def messages(self) -> list[dict[str, Any]]:
        return [message.plain() for message in self._messages]

    def _message_of(self, role: str) -> _Message:
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(_Message(role))
        return self._messages[-1]

    def _readable(self, part: Content) -> str | Image:
        """An agent sends a result again with every later request, so refusing one would end its conversation."""
        if isinstance(part, Image) and not self._sees_images:
            part = Unreadable("an image")
        return f"[The tool gave {part.what}, which this model can't read.]" if isinstance(part, Unreadable) else part


def _plain_content(content: list[str | Image]) -> str | list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    texts: list[str] = []
    for part in content:
        if isinstance(part, str):
            texts.append(part)
        else:
            parts += [{"type": "text", "text": _joined(texts)}, {"type": "image_url", "image_url": {"url": part.url}}]
            texts = []
    if not parts:
        return _joined(texts)
    return [part for part in [*parts, {"type": "text", "text": _joined(texts)}] if part.get("text") != ""]


def _joined(texts: Iterable[str]) -> str:
    """Blocks are paragraphs, unless they bring their own spacing."""
    pieces: list[str] = []
    for text in filter(None, texts):
        if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()):
            pieces.append("\n\n")
        pieces.append(text)
    return "".join(pieces)
