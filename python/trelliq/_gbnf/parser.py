"""Reads llama.cpp's grammar notation."""

import re
from dataclasses import dataclass, field
from typing import Literal

_LAST_CHARACTER = 0x10FFFF
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[^xuU])"
_CHARACTER = rf"{_ESCAPE}|[^\\]"
_TOKEN = re.compile(
    rf"""(?P<skip>\s+|\#[^\r\n]*)
    |(?P<rule>[\w-]+\s*::=)
    |(?P<name>[\w-]+)
    |(?P<text>"(?:{_ESCAPE}|[^"\\])*")
    |(?P<set>\[(?:{_ESCAPE}|[^\]\\])*\])
    |(?P<repeat>[*+?]|\{{\s*\d{{1,6}}\s*(?:,\s*\d{{0,6}}\s*)?\}})
    |(?P<sign>[|().])""",
    re.VERBOSE,
)


@dataclass(eq=False)
class Node:
    """A rule is one node however often it is used, so a recursive grammar has cycles."""

    kind: Literal["character", "sequence", "choice", "repeat"]
    children: list["Node"] = field(default_factory=list)
    ranges: list[tuple[int, int]] = field(default_factory=list)
    """Of a character's code points, inclusive."""
    least: int = 0
    most: int | None = None


def parse(text: str) -> Node:
    """The root rule. Raises ValueError."""
    return _Parser(text).grammar()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._end = 0
        self._rules: dict[str, Node] = {}
        self._kind = self._token = ""
        self._advance()

    def grammar(self) -> Node:
        while self._kind == "rule":
            name = self._advance().removesuffix("::=").strip()
            if (rule := self._rule(name)).children:
                raise self._error(f"the rule {name} is defined twice")
            rule.children.append(self._choice())
        if self._kind != "end":
            raise self._error(f"{self._token[:20]} is out of place")
        self._rule("root")
        for name, rule in self._rules.items():
            if not rule.children:
                raise ValueError(f"the rule {name} is not defined")
        return self._rules["root"]

    def _advance(self) -> str:
        """Moves to the next token, and returns the one that it leaves."""
        left, self._kind = self._token, "skip"
        while self._kind == "skip":
            if self._end == len(self._text):
                self._kind, self._token = "end", "the end"
            elif match := _TOKEN.match(self._text, self._end):
                self._kind, self._token, self._end = str(match.lastgroup), match[0], match.end()
            else:
                raise self._error(f"{self._text[self._end : self._end + 20]!r} is malformed or unsupported")
        return left

    def _error(self, fault: str) -> ValueError:
        line = self._text.count("\n", 0, self._end) + 1
        return ValueError(f"at line {line}, {fault}")

    def _rule(self, name: str) -> Node:
        return self._rules.setdefault(name, Node("sequence"))

    def _choice(self) -> Node:
        options = [self._sequence()]
        while self._token == "|":
            self._advance()
            options.append(self._sequence())
        return options[0] if len(options) == 1 else Node("choice", options)

    def _sequence(self) -> Node:
        items = []
        while self._kind in ("name", "text", "set") or self._token in ("(", "."):
            item = self._item()
            while self._kind == "repeat":
                item = self._repeat(item, self._advance())
            items.append(item)
        return items[0] if len(items) == 1 else Node("sequence", items)

    def _item(self) -> Node:
        kind, token = self._kind, self._advance()
        if kind == "name":
            return self._rule(token)
        if kind == "text":
            points = map(self._code_point, re.findall(_CHARACTER, token[1:-1]))
            return Node("sequence", [Node("character", ranges=[(point, point)]) for point in points])
        if kind == "set":
            return Node("character", ranges=self._ranges(token[1:-1]))
        if token == ".":
            return Node("character", ranges=[(0, _LAST_CHARACTER)])
        inner = self._choice()
        if self._token != ")":
            raise self._error("a parenthesis is not closed")
        self._advance()
        return inner

    def _repeat(self, item: Node, token: str) -> Node:
        least, comma, most = {"*": "0,", "+": "1,", "?": "0,1"}.get(token, token.strip("{}")).partition(",")
        limit = int(most) if most.strip() else None if comma else int(least)
        if limit is not None and limit < int(least):
            raise self._error(f"{token} counts backwards")
        return Node("sequence") if limit == 0 else Node("repeat", [item], least=int(least), most=limit)

    def _ranges(self, inside: str) -> list[tuple[int, int]]:
        pairs = re.findall(rf"({_CHARACTER})(?:-({_CHARACTER}))?", inside.removeprefix("^"))
        ranges = sorted((self._code_point(low), self._code_point(high or low)) for low, high in pairs)
        if any(low > high for low, high in ranges):
            raise self._error(f"a range in [{inside[:20]}] runs backwards")
        if inside.startswith("^"):
            gaps, start = [], 0
            for low, high in [*ranges, (_LAST_CHARACTER + 1, 0)]:
                gaps += [(start, low - 1)] * (start < low)
                start = max(start, high + 1)
            ranges = gaps
        if not ranges:
            raise self._error(f"[{inside[:20]}] matches nothing")
        return ranges

    def _code_point(self, character: str) -> int:
        if len(character) <= 2:
            return ord({r"\n": "\n", r"\r": "\r", r"\t": "\t"}.get(character, character[-1]))
        if (point := int(character[2:], 16)) > _LAST_CHARACTER:
            raise self._error(f"{character} is beyond Unicode")
        return point
