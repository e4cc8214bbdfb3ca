"""The records of data sets, in their usual shapes, as documents."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from trelliq._errors import ArgumentError

Document: TypeAlias = str | list[int] | list[dict[str, Any]]
"""Plain text, token ids, or a conversation's messages."""

_TEXT_KEYS = ("input_ids", "messages", "conversations", "text", "content")
_EXCHANGES = (("instruction", "output"), ("prompt", "completion"), ("prompt", "response"), ("question", "answer"))
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def is_document(value: object) -> bool:
    if not isinstance(value, list):
        return isinstance(value, str)
    return _is_ids(value) or all(isinstance(item, Mapping) and ("role" in item or "from" in item) for item in value)


def documents_in(place: str, record: object) -> list[Document]:
    """A record is a document, or an object that has one or a column of them. `place` names it in errors."""
    if not isinstance(record, Mapping):
        return [] if record is None else [_document(place, record)]
    key = next((key for key in _TEXT_KEYS if record.get(key) is not None), None)
    if key is None:
        return _exchange(place, record)
    value, mask = record[key], record.get("attention_mask") if key == "input_ids" else None
    if not isinstance(value, list) or is_document(value):
        return [_document(place, _unpadded(value, mask))]
    masks = mask if isinstance(mask, list) and len(mask) == len(value) else [None] * len(value)
    return [_document(place, _unpadded(row, own)) for row, own in zip(value, masks, strict=True) if row is not None]


def _is_ids(items: list[Any]) -> bool:
    return all(type(item) is int for item in items)


def _unpadded(ids: object, mask: object) -> object:
    if not isinstance(ids, list) or not isinstance(mask, list) or len(ids) != len(mask):
        return ids
    return [token for token, is_real in zip(ids, mask, strict=True) if is_real]


def _exchange(place: str, record: Mapping[str, Any]) -> list[Document]:
    for asked, answered in _EXCHANGES:
        request, reply = record.get(asked), record.get(answered)
        if isinstance(request, str) and isinstance(reply, str):
            request += f"\n\n{record['input']}" if record.get("input") else ""
            return [[{"role": "user", "content": request}, {"role": "assistant", "content": reply}]]
        if isinstance(request, list) and isinstance(reply, list):
            return [_document(place, request + reply)]
    if any(key in record for key in _TEXT_KEYS):
        return []
    raise ArgumentError(
        f"{place} has the keys {str(list(record))[:200]}. Put the text under {', '.join(_TEXT_KEYS[:-1])} or "
        f"{_TEXT_KEYS[-1]}, or under prompt and completion."
    )


def _document(place: str, value: object) -> Document:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # JSON can spell half a character.
    if not isinstance(value, list) or not is_document(value):
        raise ArgumentError(f"{place} is not a string, a list of token ids or a list of messages. Make it one.")
    if _is_ids(value):
        return value
    return [
        item
        if "role" in item
        else {"role": _SHAREGPT_ROLES.get(str(item["from"]), item["from"]), "content": item.get("value")}
        for item in value
    ]
