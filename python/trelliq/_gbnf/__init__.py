"""GBNF as llguidance's Lark. llguidance's own translation can change the language: see lexemes.py."""

import re

from trelliq._gbnf.lexemes import parsed_nodes
from trelliq._gbnf.parser import Node, parse

_SURROGATES = range(0xD800, 0xE000)


def is_gbnf(text: str) -> bool:
    return re.match(r"(?:\s|#[^\r\n]*+)*+[\w-]+\s*::=", text) is not None


def to_lark(text: str) -> str:
    """Raises ValueError."""
    root = parse(text)
    parsed = parsed_nodes(root)
    names: dict[tuple[Node, bool], str] = {}
    unwritten: list[tuple[Node, bool]] = []

    def name(node: Node, in_lexeme: bool) -> str:
        if node.kind == "character":
            return _character(node)
        key = node, in_lexeme or node not in parsed
        if key not in names:
            names[key] = f"{'T' if key[1] else 'r'}{len(names)}"
            unwritten.append(key)
        return names[key]

    lines = [f"start: {name(root, False)}"]
    while unwritten:
        node, in_lexeme = key = unwritten.pop()
        parts = [name(child, in_lexeme) for child in node.children] or ['""']
        body = " | ".join(parts) if node.kind == "choice" else " ".join(parts)
        if node.kind == "repeat":
            body += f"{{{node.least},{'' if node.most is None else node.most}}}"
        lines.append(f"{names[key]}: {body}")
    return "\n".join(lines)


def _character(node: Node) -> str:
    # A regular expression can't name a surrogate, which no text has anyway.
    def bound(point: int, instead: int) -> str:
        return f"\\x{{{instead if point in _SURROGATES else point:X}}}"

    ranges = [(low, high) for low, high in node.ranges if not (low in _SURROGATES and high in _SURROGATES)]
    if not ranges:
        raise ValueError("it asks for a lone surrogate; write the character itself, or its \\U escape")
    return f"/[{''.join(f'{bound(low, 0xE000)}-{bound(high, 0xD7FF)}' for low, high in ranges)}]/"
