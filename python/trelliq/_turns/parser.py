"""Splits a reply into reasoning, text and tool calls as it comes. How it is cut into pieces makes no difference."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from trelliq._turns.formats import NAME_CHARACTER, Format, Tags, Thinking, to_json
from trelliq._turns.reader import NEWLINES, SPACE, Cue, Reader, Steps, fields
from trelliq._turns.schemas import Schema, TypedValue
from trelliq._turns.turn import Arguments, Call, Part, Reasoning, Text
from trelliq._turns.values import BLANK, CutOffError, MalformedError, ValueReader, mended

Place: TypeAlias = Literal["start", "reasoning", "text"]
_Prose: TypeAlias = tuple[Callable[[str], Part], Callable[[str], object]]

ENVELOPE_KEYS = ("name", "arguments", "parameters", "type", "function")
_NAME = re.compile(f'"({NAME_CHARACTER}+)"')
_MOST_TRAILING = 8
_LINE_ENDS = re.compile(r"\n+")


@dataclass(frozen=True)
class Expectation:
    """What one reply may hold."""

    row: Format
    thinking: Thinking
    place: Place = "start"
    """Where the prompt leaves off."""
    tools: Mapping[str, Schema] = field(default_factory=dict)
    """The parameters of each. Without any, nothing is a call."""
    calls_only_first: bool = False
    """Once an answer has begun, nothing is a call."""
    enforced: bool = False
    """A grammar holds the calls, so they are read as it has them: after the reasoning, and with their padding."""
    goes_on: bool = False
    """The caller has begun the reply, so newlines at its start are its own."""
    follows_reasoning: bool = False
    """The prompt has just closed the reasoning, so newlines at the start are no part of the answer."""


class _Cues:
    def __init__(self, row: Format, thinking: Thinking, has_tools: bool, only_first: bool) -> None:
        rests = ["\n{"] if row.envelope else ["\n{name}\n" + after for after in row.after]
        heads = [before + rest for before in row.before for rest in rests] if has_tools else []
        if row.tags:
            # A name needs something after it to be known whole, and to tell it from prose.
            heads = [head if row.after[0].strip() else head + "<" for head in heads]
        firsts = [row.start + head for head in heads]
        anywhere = [] if only_first else firsts
        reopening = [thinking.start] if row.frames else []
        self.opening = Cue(SPACE, reasoning=[thinking.start], call=firsts, frame=row.frames)
        self.answer = Cue(SPACE, reasoning=reopening, call=firsts, frame=row.frames)
        self.in_text = Cue(NEWLINES, reasoning=reopening, call=anywhere, frame=row.frames)
        self.in_reasoning = Cue(NEWLINES, end=[thinking.end], call=[] if row.frames else anywhere)
        self.reasoning_end = Cue(NEWLINES, end=[thinking.end])
        self.close = Cue(SPACE, close=row.close)
        nexts = [gap + head for gap in (row.gap, "") for head in heads]
        self.next = Cue(SPACE, call=nexts, end=[row.end, *row.close])
        if row.tags:
            self.tag = Cue(SPACE, key=[row.tags.start], close=row.close)
            self.tag_end = Cue(f"(?:{row.tags.padding})?", end=[row.tags.end], close=row.close[:1])
            self.padded_tag_end = Cue(row.tags.padding, end=[row.tags.end])


_cues = functools.cache(_Cues)


class Parser:
    """For one reply. Parts of the same kind may follow each other."""

    def __init__(self, expected: Expectation) -> None:
        self.calls = 0
        self._expected = expected
        self._row = row = expected.row
        self._cues = _cues(row, expected.thinking, bool(expected.tools), expected.calls_only_first or row.unmarked)
        self._reader = Reader()
        self._values = ValueReader(self._reader, row.quote)
        self._parts: list[Part] = []
        # In prose, and in `_direct` if nothing is held either: the kind of part, and what could interrupt it.
        self._prose: _Prose | None = None
        self._direct: _Prose | None = None
        self._steps = self._reply()

    def feed(self, text: str) -> list[Part]:
        if self._direct is not None:
            kind, interruption = self._direct
            if text and not interruption(text):
                return [kind(text)]
        reader = self._reader
        reader.add(text)
        next(self._steps, None)
        self._direct = self._prose if reader.at == len(reader.text) else None
        parts, self._parts = self._parts, []
        return parts

    def finish(self) -> list[Part]:
        """What was held back. A call that is cut off inside a value is left unclosed."""
        self._reader.ended = True
        return self.feed("")

    def _send(self, kind: Callable[[str], Part], text: str) -> None:
        self._reader.taken.clear()
        if text:
            self._parts.append(kind(text))

    def _arguments(self, text: str) -> None:
        self._send(Arguments, text)

    def _begin_call(self, name: str) -> None:
        self.calls += 1
        self._send(Call, name)

    def _reply(self) -> Steps[None]:
        reader, cues = self._reader, self._cues
        found = None
        if self._expected.place == "reasoning":
            yield from self._reasoning()
        elif self._expected.follows_reasoning and not self._expected.goes_on:
            yield from reader.run(_LINE_ENDS)
        if self._expected.place != "text":
            found = yield from reader.match(cues.opening if self._expected.place == "start" else cues.answer)
        while found := found or (yield from self._read_prose(Text, cues.in_text)):
            if found.lastgroup == "reasoning":
                yield from self._reasoning()
            elif found.lastgroup == "call" and not (yield from self._calls(found)):
                found = None
                continue
            reader.taken.clear()
            found = yield from reader.match(cues.answer)

    def _read_prose(self, kind: Callable[[str], Part], cue: Cue) -> Steps[re.Match[str] | None]:
        self._prose = kind, cue.begun.search
        found = yield from self._reader.until(cue, functools.partial(self._send, kind))
        self._prose = None
        return found

    def _reasoning(self) -> Steps[None]:
        reader, cues = self._reader, self._cues
        if not self._expected.goes_on:
            yield from reader.run(_LINE_ENDS)
        cue = cues.reasoning_end if self._expected.enforced else cues.in_reasoning
        found = yield from self._read_prose(Reasoning, cue)
        if found and found.lastgroup == "call":
            # Only what follows tells a call that is being considered from one that is made.
            held = [found[0]]
            closed = yield from reader.until(cues.reasoning_end, held.append)
            if closed or not self._send_if_calls("".join(held)):
                self._send(Reasoning, "".join(held))
        yield from reader.run(_LINE_ENDS)

    def _send_if_calls(self, text: str) -> bool:
        inner = Parser(replace(self._expected, place="start"))
        parts = inner.feed(text) + inner.finish()
        ending = (self._row.end or self._row.close[0] or "}").strip()
        if not text.rstrip().endswith(ending) or not all(isinstance(part, Call | Arguments) for part in parts):
            return False
        self._parts += parts
        self.calls += inner.calls
        return True

    def _calls(self, head: re.Match[str] | None) -> Steps[bool]:
        """Reads calls that follow each other. Returns False if it gave up, and sent what it had read as text."""
        reader = self._reader
        while head and head.lastgroup == "call":
            reader.taken[:] = [head[0]]
            calls = self.calls
            try:
                yield from self._call(head)
            except MalformedError as error:
                if self.calls == calls or error.unused.strip() or not (yield from self._skip(self._cues.close)):
                    self._send(Text, error.unused)
                    return False
            except CutOffError:
                self._send(Text, "".join(reader.taken) if self.calls == calls else "")
                return False
            if not (head := (yield from reader.match(self._cues.next))):
                reader.drop_unfinished(self._cues.next)
        yield from reader.run(BLANK)
        return True

    def _skip(self, cue: Cue) -> Steps[bool]:
        """Reads the cue if it comes next, or as much of it as there is."""
        return bool((yield from self._reader.match(cue))) or self._reader.drop_unfinished(cue)

    def _call(self, head: re.Match[str]) -> Steps[None]:
        reader, row = self._reader, self._row
        if row.tags:
            yield from self._tagged(row.tags, head)
            return
        if row.envelope:
            yield from self._envelope()
        elif (yield from reader.run(BLANK)) == "{":
            self._begin_call(fields(head)[0])
            yield from self._values.value(self._arguments)
        else:
            raise MalformedError(reader)
        yield from self._skip(self._cues.close)

    def _envelope(self) -> Steps[None]:
        """Reads {"name": ..., "arguments": ...} after its first brace, with the keys in any order."""
        reader, values, unmarked = self._reader, self._values, self._row.unmarked
        name = arguments = None
        calls = self.calls
        if not unmarked and (yield from reader.peek()) == "{":
            reader.take(1)  # Qwen2.5's first template doubled the braces of its example.
        while (yield from values.next_member()) not in ("}", "<", ""):
            key = (yield from values.key())[1:-1]
            sent = self.calls > calls
            is_arguments = key in ("arguments", "parameters") and not sent
            if unmarked and key not in ENVELOPE_KEYS and not sent:
                raise MalformedError(reader)
            if is_arguments and name and (yield from reader.run(BLANK)) == "{":
                self._begin_call(name)
                yield from values.value(self._arguments)
                continue
            value = yield from values.whole()
            if sent and key not in ("id", "type"):
                raise MalformedError(reader)
            if is_arguments:
                arguments = self._object(value)
            elif key == "name" or (key == "function" and not name):
                name = self._name(value)
            elif key not in ("id", "type"):
                arguments = arguments or ""  # Arguments in the wrong place: a call without them would lose them.
        if (yield from reader.peek()) == "}":
            reader.take(1)
        elif self.calls == calls and arguments is None:
            raise MalformedError(reader)
        if self.calls == calls:
            if not name or arguments == "" or (unmarked and arguments is None):
                raise MalformedError(reader)
            self._begin_call(name)
            self._arguments(arguments or "{}")

    def _name(self, value: str) -> str:
        name = json.loads(value) if _NAME.fullmatch(value) else ""
        # A call of an unknown tool is passed on, so that the client can tell the model.
        if not name.isprintable() or not name or (self._row.unmarked and name not in self._expected.tools):
            raise MalformedError(self._reader)
        return str(name)

    def _object(self, value: str) -> str:
        if value.startswith("{"):
            return value
        if value in ("null", '""'):
            return "{}"
        if value.startswith('"') and (inner := mended(json.loads(value))) and inner.startswith("{"):
            return inner
        raise MalformedError(self._reader)

    def _tagged(self, tags: Tags, head: re.Match[str]) -> Steps[None]:
        reader, cues = self._reader, self._cues
        [name] = fields(head)
        if head[0].endswith("<"):
            reader.at -= 1
            reader.taken[:] = [head[0][:-1]]
        tag = yield from reader.match(cues.tag)
        if tag is None:
            raise MalformedError(reader)
        self._begin_call(name)
        self._arguments("{")
        separator = ""
        while tag and tag.lastgroup == "key":
            key, *flag = fields(tag)
            self._arguments(f"{separator}{to_json(key)}: ")
            value = TypedValue(self._expected.tools.get(name, {}), key, next(iter(flag), None))
            tag = yield from self._tagged_value(tags, value)
            separator = ", "
        self._arguments("}")

    def _tagged_value(self, tags: Tags, value: TypedValue) -> Steps[re.Match[str] | None]:
        """Returns the tag that follows it."""
        reader, cues = self._reader, self._cues
        if tags.padding and (yield from reader.peek()) == tags.padding:
            reader.take(1)
        cue = cues.padded_tag_end if self._expected.enforced else cues.tag_end
        while end := (yield from reader.until(cue, lambda text: self._arguments(value.add(text)))):
            if end.lastgroup == "close":
                # A model may forget the value's own end. Only the end of the reply shows that this isn't a mention.
                rest = yield from reader.peek(_MOST_TRAILING)
                if len(rest) < _MOST_TRAILING and not rest.strip():
                    self._arguments(value.end())
                    return None
                self._arguments(value.add(end[0]))
                continue
            tag = yield from reader.match(cues.tag)
            if tag or reader.drop_unfinished(cues.tag):
                self._arguments(value.end())
                return tag
            self._arguments(value.add(end[0]))  # The value only mentions the tag.
        self._arguments(value.unfinished())
        raise CutOffError
