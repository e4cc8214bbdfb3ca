"""GBNF matches the language that it spells."""

import itertools
import random

import llguidance
import pytest

import tiny
import trelliq
from trelliq._gbnf import is_gbnf, to_lark
from trelliq._gbnf.lexemes import parsed_nodes
from trelliq._gbnf.parser import parse

JSON = r"""
root   ::= object
value  ::= object | array | string | number | ("true" | "false" | "null") ws
object ::= "{" ws ( string ":" ws value
                    ("," ws string ":" ws value)* )? "}" ws
array  ::= "[" ws ( value ("," ws value)* )? "]" ws
string ::= "\"" ( [^"\\\x7F\x00-\x1F] | "\\" (["\\bfnrt] | "u" [0-9a-fA-F]{4}) )* "\"" ws  # A comment.
number ::= "-"? ([0-9] | [1-9] [0-9]{0,15}) ("." [0-9]+)? ws
ws     ::= | " " | "\n" [ \t]{0,20}
"""
SUMS = r"""
root ::= (sum "=" gap term "\n")+
sum  ::= term ([-+] term)*
term ::= [0-9]+ gap | "(" gap sum ")" gap
gap  ::= [ \n]*
"""


@pytest.fixture(scope="module")
def matches(plain_model):
    tokens = llguidance.LLTokenizer((plain_model / "tokenizer.json").read_text(), tiny.VOCABULARY, 2)

    def matcher_of(grammar):
        start = llguidance.LLMatcher(tokens, llguidance.grammar_from("lark", to_lark(grammar)), log_level=0)
        assert not start.is_error(), start.get_error()

        def accepts(text):
            matcher = start.deep_copy()
            return all(map(matcher.consume_token, tokens.tokenize_str(text))) and matcher.is_accepting()

        return accepts

    return matcher_of


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
        ('root ::= start "."\nstart ::= [^\\n]+', ["a.b.", "é."], ["a", "a\n."]),
        (r'root ::= [\u0410-\u044f]{2} "\U0001F600" [^\uD800-\uDFFF] .', ["да😀x\n"], ["da😀x\n"]),
        (r'root ::= [a\]^-] [#] "\"#\\" "x"{0} "y"{2,}', [']#"#\\yy', '-#"#\\yyy'], ['b#"#\\yy', ']#"#\\y']),
        ('root ::= w | "(" root ")"\nw ::= ' + " | ".join(f'"w{i}"' for i in range(900)), ["((w89))"], ["(w900)"]),
        (SUMS, ["1+2=3\n", "(1 -(2))\n= 3 \n4=4\n"], ["1+2=3", "(1=1\n"]),
        (JSON, ['{"a": [1.5, "\\u00e9", {"é": null}] }'], ['{"a": 01}', "[]"]),
    ],
    ids=["greedy", "start", "unicode", "escapes", "long list", "sums", "json"],
)
def test_grammars_as_people_write_them(matches, grammar, good, bad):
    assert is_gbnf(grammar)
    assert [text for text in good + bad if matches(grammar)(text)] == good


def test_json_leaves_its_strings_to_the_lexer():
    root = parse(JSON)
    assert not any(child.kind == "character" for node in parsed_nodes(root) for child in node.children)


def sentences(root, longest):
    """The plain definition: each node's texts grow until none changes."""
    nodes, stack = set(), [root]
    while stack:
        if (node := stack.pop()) not in nodes:
            nodes.add(node)
            stack += node.children

    def joined(parts):
        whole = {""}
        for part in parts:
            whole = {a + b for a in whole for b in part if len(a + b) <= longest}
        return whole

    def texts(node):
        parts = [known[child] for child in node.children]
        if node.kind == "repeat":
            return set().union(*(joined(parts * count) for count in range(node.least, (node.most or longest) + 1)))
        if node.kind == "character":
            return {chr(point) for low, high in node.ranges for point in range(low, high + 1)}
        return joined(parts) if node.kind == "sequence" else set().union(*parts)

    known = {node: set() for node in nodes}
    while (grown := {node: texts(node) for node in nodes}) != known:
        known = grown
    return known[root]


def test_random_grammars_match_their_plain_definition(matches):
    draw = random.Random(0)

    def expression(depth):
        if depth == 0:
            return draw.choice(['"a"', '"ab"', '"ba"', '""', "[ab]", "[bé]", '"é"', "word", "word", "root"])
        left, right = expression(depth - 1), expression(draw.randrange(depth))
        return draw.choice(
            [f"{left} {right}", f"({left} | {right})", f"({left}){draw.choice(['*', '+', '?', '{2,3}'])}"]
        )

    texts = ["".join(letters) for length in range(5) for letters in itertools.product("abé", repeat=length)]
    for _ in range(150):
        grammar = f'root ::= "b" | {expression(3)}\nword ::= "a" | {expression(2).replace("root", "[ab]")}'
        assert set(filter(matches(grammar), texts)) == sentences(parse(grammar), 4), grammar


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('root ::= "a"\nroot ::= "b"', "twice"),
        ('other ::= "a"', "root is not defined"),
        ('root ::= "a"\n  ("b"', "line 2.*parenthesis"),
        ('root ::= "a" )', "out of place"),
        ("root ::= [z-a]", "backwards"),
        ("root ::= <think>", "unsupported"),
        ("root ::= " + "(" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_grammar_is_explained(plain_model, grammar, words):
    with trelliq.load(plain_model, "cpu", context=64) as llm, pytest.raises(trelliq.ArgumentError, match=words):
        llm.generate("a", grammar=grammar)
