"""OpenAI-style messages, checked and put in the form that every chat template takes."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from trelliq import _checks
from trelliq._errors import ArgumentError
from trelliq._media import FrameOptions, Kind, Picture

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Tools: TypeAlias = Sequence[Mapping[str, Any]]

_PICTURE_TYPES: dict[str, Kind] = {"image_url": "image", "image": "image", "video_url": "video", "video": "video"}
# Other libraries act on these, so ignoring one would quietly give another result.
_REFUSED_KEYS = {
    (
        "num_frames",
        "nframes",
        "min_frames",
        "sample_fps",
        "raw_fps",
        "do_sample_frames",
        "frames_indices",
        "video_metadata",
    ): "Choose frames with fps, max_frames and source_fps.",
    (
        "max_pixels",
        "min_pixels",
        "total_pixels",
        "resized_height",
        "resized_width",
        "size",
        "do_resize",
    ): "Resize the picture, or load the model with max_image_tokens.",
    ("video_start", "video_end", "do_pan_and_scan", "do_center_crop", "crop_size"): "Cut out the part that you want.",
}


def plain_messages(messages: object) -> tuple[list[dict[str, Any]], list[Picture]]:
    """A copy in which no field is None, and the pictures taken out of it.

    A content with pictures is a list of parts in transformers' form, and any other is a string.
    """
    if not _checks.is_list(messages) or not messages:
        raise _checks.invalid("messages", 'a non-empty list such as [{"role": "user", "content": "Hello"}]', messages)
    pictures: list[Picture] = []
    plain = [_plain_message(f"messages[{index}]", message, pictures) for index, message in enumerate(messages)]
    return plain, pictures


def plain_tools(tools: object) -> list[dict[str, Any]] | None:
    if tools is None:
        return None
    if not _checks.is_list(tools) or not all(isinstance(tool, Mapping) for tool in tools):
        raise _checks.invalid("tools", "a list of dicts, each the JSON schema of a function", tools)
    return list(_checks.json_data("tools", tools))


def _plain_message(name: str, message: object, pictures: list[Picture]) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise _checks.invalid(name, "a dict with a role and a content", message)
    # Templates test whether a field is there, and would print a None.
    fields = {key: value for key, value in message.items() if value is not None}
    if not isinstance(fields.get("role"), str) or not fields["role"]:
        raise _checks.invalid(f"{name}['role']", "a string such as 'system', 'user' or 'assistant'", fields.get("role"))
    only_calls = "content" not in fields and "tool_calls" in fields
    fields["content"] = "" if only_calls else _content(f"{name}['content']", fields.get("content"), pictures)
    return dict(_checks.json_data(name, fields))


def _content(name: str, content: object, pictures: list[Picture]) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    if not _checks.is_list(content):
        raise _checks.invalid(name, "a string or a list of parts", content)
    parts = [_part(f"{name}[{index}]", part) for index, part in enumerate(content)]
    if not (own := [part for part in parts if isinstance(part, Picture)]):
        return "".join(map(str, parts))
    pictures += own
    # Templates know a picture by its type, or by a key of that name.
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind, part.kind: ""}
        for part in parts
    ]


def _part(name: str, part: object) -> str | Picture:
    if not isinstance(part, Mapping) or not isinstance(part.get("type"), str):
        raise _checks.invalid(name, 'a part such as {"type": "text", "text": "Hello"}', part)
    if part["type"] == "text":
        return _checks.text(f"{name}['text']", part.get("text"))
    if part["type"] not in _PICTURE_TYPES:
        raise _checks.invalid(f"{name}['type']", "'text', 'image_url', 'video_url', 'image' or 'video'", part["type"])
    return _picture(name, _PICTURE_TYPES[part["type"]], part)


def _picture(name: str, kind: Kind, part: Mapping[str, Any]) -> Picture:
    fields = {key: value for key, value in part.items() if value is not None}
    if isinstance(inner := fields.get(f"{kind}_url"), Mapping):
        del fields[f"{kind}_url"]
        fields |= {key: value for key, value in inner.items() if value is not None}
    key = next((key for key in (f"{kind}_url", kind, "url", "path", "base64") if key in fields), None)
    if key is None:
        raise ArgumentError(f'{name} holds no {kind}. Write {{"type": "{kind}_url", "{kind}_url": {{"url": ...}}}}.')
    source = fields[key]
    if key == "base64" and isinstance(source, str) and not source.startswith("data:"):
        source = f"data:;base64,{source}"
    for refused, advice in _REFUSED_KEYS.items():
        if given := [key for key in refused if key in fields]:
            raise ArgumentError(f"{name} has {given[0]!r}, which Trelliq doesn't implement. {advice}")
    if kind == "image":
        return Picture(name, kind, source)
    try:
        frames = FrameOptions.checked(fields.get("fps"), fields.get("max_frames"), fields.get("source_fps"))
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None
    return Picture(name, kind, source, frames)
