"""A user's text, from files or from Python, as documents."""

import codecs
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from trelliq import _checks
from trelliq._errors import ArgumentError

Document: TypeAlias = str | list[int] | list[dict[str, Any]]
"""Plain text, token ids, or a conversation's messages."""

Text: TypeAlias = str | os.PathLike[str] | Sequence[Any]
"""A file, a folder of files, or a list of documents."""

_MAX_BYTES = 2**30
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_TEXT_KEYS = ("input_ids", "messages", "conversations", "text", "content")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def read_documents(name: str, text: Text) -> list[Document]:
    """Empty documents are left out. `name` is the argument's."""
    if isinstance(text, str | os.PathLike):
        documents = _read_path(Path(os.path.expanduser(text)))
    elif _checks.is_list(items := _checks.plain(text)):
        documents = [
            _document(f"{name}[{index}]", _checks.json_data(f"{name}[{index}]", item))
            for index, item in enumerate(items)
        ]
    else:
        raise _checks.invalid(name, "a file, a folder or a list of documents", text)
    documents = [each for each in documents if (each.strip() if isinstance(each, str) else each)]
    if not documents:
        raise ArgumentError(f"{text if isinstance(text, str | os.PathLike) else name} holds no text. Give some.")
    return documents


def digest(documents: list[Document]) -> str:
    """It is stored with an unfinished conversion, so it must not change."""
    hashed = hashlib.sha256()
    for document in documents:
        hashed.update(json.dumps(document, sort_keys=True).encode())
    return hashed.hexdigest()[:16]


def _read_path(path: Path) -> list[Document]:
    try:
        if not path.is_dir():
            return _parse(path, _read_file(path, _MAX_BYTES))
        documents: list[Document] = []
        room = _MAX_BYTES
        for file in sorted(path.rglob("*")):
            if any(part.startswith(".") for part in file.relative_to(path).parts) or not file.is_file():
                continue
            data = _read_file(file, room)
            # A project's folder also has pictures and programs.
            if not _is_binary(data):
                room -= len(data)
                documents += _parse(file, data)
        return documents
    except (OSError, ValueError) as error:
        if isinstance(error, ArgumentError):
            raise
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(f"Can't read the text in {str(path)[:200]!r}: {reason}. Give a file or a folder.") from None


def _read_file(path: Path, room: int) -> bytes:
    with path.open("rb") as file:
        start = file.read(4096)
        if _is_binary(start):
            return start
        data = start + file.read(room) if os.fstat(file.fileno()).st_size <= room else None
    if data is None or len(data) > room:
        raise ArgumentError(f"{path} takes the text over the limit of 1 GiB. Give a sample: 1 MB is usually enough.")
    return data


def _is_binary(data: bytes) -> bool:
    return data.startswith(b"PAR1") or (b"\0" in data[:4096] and not data.startswith(tuple(_MARKS)))


def _parse(path: Path, data: bytes) -> list[Document]:
    if _is_binary(data):
        raise ArgumentError(f"{path} is not text. Give plain text, JSON or JSON Lines, unpacked.")
    marked = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), None)
    text = data.decode(marked or "utf-8-sig", "replace")
    # A few broken characters are still UTF-8, but a file from an older Windows program has nothing else.
    if not marked and "\ufffd" in text and text.replace("\ufffd", "").isascii():
        text = data.decode("cp1252", "replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson"):
        return [text]
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        return [_document(place, _json_line(place, line)) for place, line in lines]
    if isinstance(whole, list) and not _is_ids(whole) and not _is_conversation(whole):
        return [_document(f"{path}, item {index}", item) for index, item in enumerate(whole)]
    return [_document(str(path), whole)]


def _json_line(place: str, line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        raise ArgumentError(f"{place} is not valid JSON. Correct it, or name the file .txt if it is plain.") from None


def _is_ids(items: list[Any]) -> bool:
    return all(type(item) is int for item in items)


def _is_conversation(items: list[Any]) -> bool:
    return all(isinstance(item, Mapping) and ("role" in item or "from" in item) for item in items)


def _document(place: str, value: object) -> Document:
    if isinstance(value, Mapping):
        value = next((value[key] for key in _TEXT_KEYS if value.get(key) is not None), None)
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # JSON can spell half a character.
    if isinstance(value, list) and _is_ids(value):
        return value
    if isinstance(value, list) and _is_conversation(value):
        return [
            item
            if "role" in item
            else {"role": _SHAREGPT_ROLES.get(str(item["from"]), item["from"]), "content": item.get("value")}
            for item in value
        ]
    raise ArgumentError(
        f"{place} is not a string, a list of token ids, a list of messages, or an object that has one under "
        f"{', '.join(_TEXT_KEYS[:-1])} or {_TEXT_KEYS[-1]}. Put the text in one of those forms."
    )
