"""Turns what a model writes for JSON into JSON that is valid, as it comes.

It mends raw newlines and unknown escapes in strings, stray and missing commas, bare keys and Python's notation.
"""

import functools
import json
import re

from trelliq._turns.formats import to_json
from trelliq._turns.reader import Cue, Reader, Sink, Steps

BLANK = re.compile(r"\s+")
_BETWEEN = re.compile(r"[\s,]+")
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"""[^:,{}\[\]<>"'`\n]+""")
_PLAIN = re.compile(r"""[^"'\\\x00-\x1f]+""")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_UNICODE_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}")
_SURROGATE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)
_SURROGATE_PAIR = re.compile(r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_MAX_DEPTH = 64


class MalformedError(Exception):
    """What was sent on has been closed, so it is valid. `unused` was read, and is in none of it."""

    def __init__(self, reader: Reader) -> None:
        self.unused = "".join(reader.taken)


class CutOffError(Exception):
    """The text ended inside a value."""


def escaped(text: str) -> str:
    return json.encoder.encode_basestring(text)[1:-1]


@functools.cache
def _quotes(quote: str) -> tuple[Cue, Cue]:
    return Cue(own=[quote], json=['"', "'"]), Cue(own=[quote])


class ValueReader:
    def __init__(self, reader: Reader, quote: str = "") -> None:
        self._reader = reader
        self._opening, self._closing = _quotes(quote)

    def value(self, sink: Sink, prefix: str = "", depth: int = 0) -> Steps[None]:
        """The `prefix` is sent only if a value does follow."""
        reader = self._reader
        first = yield from reader.run(BLANK)
        if first in ("{", "[") and depth < _MAX_DEPTH:
            sink(prefix + reader.take(1))
            yield from self._members(sink, "}" if first == "{" else "]", depth)
        elif quote := (yield from reader.match(self._opening)):
            sink(prefix + '"')
            yield from self._string(sink, quote)
        else:
            pieces: list[str] = []
            if reader.drop_unfinished(self._opening) or not (yield from reader.run(_WORD, pieces.append)):
                raise CutOffError
            word = "".join(pieces)
            if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
                raise MalformedError(reader)
            sink(prefix + _CONSTANTS.get(word, word))

    def whole(self) -> Steps[str]:
        pieces: list[str] = []
        yield from self.value(pieces.append, depth=1)
        return "".join(pieces)

    def next_member(self) -> Steps[str]:
        """Skips to a member or a closing bracket, and returns its first character."""
        return self._reader.run(_BETWEEN)

    def key(self) -> Steps[str]:
        """Reads a key and its colon, and returns the key as JSON."""
        reader = self._reader
        pieces: list[str] = []
        if quote := (yield from reader.match(self._opening)):
            yield from self._string(pieces.append, quote)
            key = '"' + "".join(pieces)
        else:
            yield from reader.run(_BARE_KEY, pieces.append)
            key = to_json("".join(pieces).strip())
        following = yield from reader.run(BLANK)
        if not following:
            raise CutOffError
        if following != ":" or not pieces:
            raise MalformedError(reader)
        reader.take(1)
        return key

    def _members(self, sink: Sink, closer: str, depth: int) -> Steps[None]:
        separator = ""
        try:
            while (first := (yield from self.next_member())) not in (closer, ""):
                key = (yield from self.key()) + ": " if closer == "}" else ""
                yield from self.value(sink, separator + key, depth + 1)
                separator = ", "
        except MalformedError:
            sink(closer)
            raise
        # Models do forget the last brace.
        if not first and (depth or not separator):
            raise CutOffError
        self._reader.take(1)
        sink(closer)

    def _string(self, sink: Sink, quote: re.Match[str]) -> Steps[None]:
        reader = self._reader
        if quote.lastgroup == "own":
            if not (yield from reader.until(self._closing, lambda text: sink(escaped(text)))):
                raise CutOffError
        else:
            while (character := (yield from reader.run(_PLAIN, sink))) != quote[0]:
                if not character:
                    raise CutOffError
                sink((yield from self._escape()) if character == "\\" else escaped(reader.take(1)))
            reader.take(1)
        sink('"')

    def _escape(self) -> Steps[str]:
        reader = self._reader
        letter = (yield from reader.peek(2))[1:]
        if letter == "u" and _UNICODE_ESCAPE.match((yield from reader.peek(6))):
            if not _SURROGATE.match((yield from reader.peek(6))):
                return reader.take(6)
            if _SURROGATE_PAIR.match((yield from reader.peek(12))):
                return reader.take(12)
            reader.take(6)
            return "\ufffd"  # Half a character can't be sent as UTF-8, nor be sent back.
        if letter == "'":
            return reader.take(2)[1]
        return reader.take(2) if letter and letter in '"\\/bfnrt' else escaped(reader.take(1))


def mended(text: str) -> str | None:
    """The whole text as JSON, if it is one value."""
    reader = Reader()
    reader.add(text + "\n")
    reader.ended = True
    try:
        next(ValueReader(reader).whole())
    except StopIteration as done:
        return None if reader.text[reader.at :].strip() else str(done.value)
    except (MalformedError, CutOffError):
        pass
    return None


def as_object(text: str) -> dict[str, object] | None:
    """The object that a text spells, even if it is encoded twice."""
    value: object = text
    for _ in range(2):
        if isinstance(value, str):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                value = _loaded(mended(str(value)))
    return value if isinstance(value, dict) else None


def _loaded(text: str | None) -> object:
    try:
        return text and json.loads(text)
    except ValueError:  # Python refuses integers of thousands of digits.
        return None
