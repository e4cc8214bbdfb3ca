"""A user's text, from files or from Python, as documents."""

import codecs
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from trelliq import _checks
from trelliq._errors import ArgumentError
from trelliq._quantize.records import Document, documents_in, is_document

Text: TypeAlias = str | os.PathLike[str] | Sequence[Any]
"""A file, a folder of files, or a list of documents."""

_MAX_BYTES = 2**30
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Western languages have few accents in a row, and other scripts' code pages have nothing else.
_OTHER_SCRIPT = re.compile(rb"[\xa1-\xff]{5}")


def read_documents(name: str, text: Text, output: Path | None = None) -> list[Document]:
    """Empty documents are left out, and so is an `output` folder inside a folder. `name` is the argument's."""
    if isinstance(text, str | os.PathLike):
        documents = _read_path(Path(os.path.expanduser(text)), output)
    elif _checks.is_list(items := _checks.plain(text)):
        documents = [
            document
            for index, item in enumerate(items)
            for document in documents_in(f"{name}[{index}]", _checks.json_data(f"{name}[{index}]", item))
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


def _read_path(path: Path, output: Path | None) -> list[Document]:
    try:
        if not path.is_dir():
            return _parse(path, _read_file(path, _MAX_BYTES))
        documents: list[Document] = []
        room = _MAX_BYTES
        skipped = output and output.resolve()
        for file in sorted(path.rglob("*")):
            if any(part.startswith(".") for part in file.relative_to(path).parts) or not file.is_file():
                continue
            if skipped and file.resolve().is_relative_to(skipped):
                continue
            data = _read_file(file, room)
            # A project's folder also has pictures and programs.
            if not _is_binary(data):
                room -= len(data)
                documents += _parse_in_folder(file, data)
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


def _decode(path: Path, data: bytes) -> str:
    if _is_binary(data):
        raise ArgumentError(f"{path} is not text. Give plain text, JSON or JSON Lines, unpacked.")
    marked = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), None)
    text = data.decode(marked or "utf-8-sig", "replace")
    broken = 0 if marked else text.count("\ufffd") - data.count("\ufffd".encode())
    # A few broken characters are still UTF-8, but in a file from an older Windows program most are.
    if broken and 2 * broken > len(text) - len(text.encode("ascii", "ignore")):
        if _OTHER_SCRIPT.search(data):
            raise ArgumentError(f"{path} is in an encoding that it doesn't name. Save it as UTF-8.")
        text = data.decode("cp1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse_in_folder(path: Path, data: bytes) -> list[Document]:
    """A project's folder also has JSON that is no data set, and is text like its code."""
    try:
        return _parse(path, data)
    except ArgumentError:
        if path.suffix.lower() != ".json":
            raise
        return [_decode(path, data)]


def _parse(path: Path, data: bytes) -> list[Document]:
    text = _decode(path, data)
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson"):
        return [text]
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        records = [(place, _json_line(place, line)) for place, line in lines]
    else:
        is_many = isinstance(whole, list) and not is_document(whole)
        records = [(f"{path}, item {i}", item) for i, item in enumerate(whole)] if is_many else [(str(path), whole)]
    return [document for place, record in records for document in documents_in(place, record)]


def _json_line(place: str, line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        raise ArgumentError(f"{place} is not valid JSON. Correct it, or name the file .txt if it is plain.") from None
