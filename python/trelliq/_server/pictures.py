"""The pictures in a request's messages: how many there may be, and those given by URL."""

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trelliq._server.errors import Refusal
from trelliq._server.fetching import Fetcher
from trelliq._server.settings import Settings

_TYPES = ("image_url", "image", "video_url", "video")
_SOURCE_KEYS = (*_TYPES, "url")
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)


def inlined(messages: Sequence[Mapping[str, Any]], settings: Settings) -> Sequence[Mapping[str, Any]]:
    """With data URLs in place of the web's. It blocks while they are fetched."""
    count = sum(_is_picture(part) for message in messages for part in _parts(message))
    if count == 0:
        return messages
    if count > settings.max_images:
        raise Refusal(
            400,
            f"The request has {count} images and videos, and the limit is {settings.max_images}. "
            "Send fewer, or start the server with a larger --max-images.",
            code="too_many_images",
        )
    fetcher = Fetcher(settings.fetch_from, settings.max_body_bytes)
    return [
        {**message, "content": [_inlined(part, fetcher) if _is_picture(part) else part for part in parts]}
        if (parts := _parts(message))
        else message
        for message in messages
    ]


def _parts(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else []


def _is_picture(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TYPES


def _inlined(source: Any, fetcher: Fetcher) -> Any:
    if isinstance(source, Mapping):
        return {key: _inlined(value, fetcher) if key in _SOURCE_KEYS else value for key, value in source.items()}
    if isinstance(source, str) and _WEB_URL.match(source):
        return f"data:;base64,{base64.b64encode(fetcher.fetch(source)).decode()}"
    return source
