"""JSON schemas, regular expressions and grammars, through llguidance."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from trelliq import _checks, _schema
from trelliq._errors import ArgumentError, CheckpointError
from trelliq._info import ModelInfo
from trelliq._terminal import printable
from trelliq._tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

GRAMMAR_OPTIONS = ("json_schema", "regex", "grammar")
_MAX_CHARACTERS = 1 << 20
_MAX_MESSAGE = 600
# With free whitespace, a model that is unsure pads its reply without end.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# In a schema, it makes llguidance ignore the keywords that it can't enforce.
LENIENT = {"x-guidance": {"lenient": True}}


class Grammar:
    """A compiled grammar, which any number of replies may follow."""

    def __init__(self, name: str, start: LLMatcher, eos_tokens: tuple[int, ...]) -> None:
        self._name = name
        self._start = start
        self._eos_tokens = eos_tokens
        self._lock = threading.Lock()

    def start(self) -> LLMatcher:
        with self._lock:
            return self._start.deep_copy()

    def advance(self, matcher: LLMatcher, tokens: list[int]) -> bytes | None:
        """The mask for the token after these, or None if the reply is complete."""
        if tokens and tokens[-1] in self._eos_tokens:
            return None
        matcher.consume_tokens(tokens)
        mask = None if matcher.is_stopped() else matcher.compute_bitmask()
        if matcher.is_error():
            raise _refusal(self._name, "can't be followed", matcher.get_error())
        if mask is None or matcher.is_stopped():
            return None
        if len(self._eos_tokens) < 2 or not matcher.is_accepting():
            return mask
        # llguidance is told of one end token, since its older versions take no more.
        ending = bytearray(mask)
        for token in self._eos_tokens:
            ending[token // 8] |= 1 << token % 8
        return bytes(ending)

    def is_completed_by(self, matcher: LLMatcher, token: int) -> bool:
        return matcher.consume_token(token) and matcher.is_stopped()


class Grammars:
    """Compiles grammars for one model."""

    def __init__(self, info: ModelInfo) -> None:
        self._info = info
        self._tokens: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, options: Mapping[str, Any], tokenizer: Callable[[], Tokenizer]) -> Grammar | None:
        """The grammar that the options ask for, if any."""
        names = [name for name in GRAMMAR_OPTIONS if name in options]
        if not names:
            return None
        name, *others = names + ["token_healing"] * bool(options.get("token_healing"))
        if others:
            raise ArgumentError(f"{name} can't be used together with {others[0]}. Leave one of them out.")
        return self.build(name, _definition(name, options[name]), tokenizer())

    def build(self, name: str, definition: str, tokenizer: Tokenizer, ends: tuple[int, ...] = ()) -> Grammar:
        """From a definition in llguidance's own form. The tokens `ends` may end a reply as the model's own do."""
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        start = llguidance.LLMatcher(self.tokens_of(tokenizer), definition, log_level=0, limits=limits)
        if start.is_error():
            raise _refusal(name, "is invalid or unsupported", start.get_error())
        grammar = Grammar(name, start, (*self._info.eos_tokens, *ends))
        grammar.advance(grammar.start(), [])  # One that nothing matches shows only now.
        return grammar

    def tokens_of(self, tokenizer: Tokenizer) -> LLTokenizer:
        """Made once, as it takes about a second."""
        import llguidance

        with self._lock:
            if self._tokens is None:
                backend = tokenizer._backend
                size = max(self._info.vocab_size, max(backend.get_vocab().values()) + 1)
                try:
                    self._tokens = llguidance.LLTokenizer(
                        backend.to_str(), size, next(iter(self._info.eos_tokens), None)
                    )
                except ValueError as error:
                    raise CheckpointError(
                        f"llguidance can't read this model's tokenizer.json ({error}), so it takes no grammar. "
                        "Use a constraint function instead."
                    ) from None
            return self._tokens


def _definition(name: str, value: object) -> str:
    import llguidance

    from trelliq import _gbnf

    text = (_schema_text(value) if name == "json_schema" else _checks.text(name, value)).removeprefix("\ufeff")
    if not text:
        raise ArgumentError(f"{name} is empty. Give one, or leave it out.")
    if len(text) > _MAX_CHARACTERS:
        raise ArgumentError(f"{name} has {len(text):,} characters. Shorten it to at most {_MAX_CHARACTERS:,}.")
    try:
        if name == "regex":
            return llguidance.grammar_from("regex", text)
        if name == "grammar":
            return llguidance.grammar_from("lark", _gbnf.to_lark(text) if _gbnf.is_gbnf(text) else text)
        _schema.narrow(schema := json.loads(text))
        return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=JSON_LAYOUT)
    except ValueError as error:
        raise _refusal(name, "is invalid", str(error)) from None
    except RecursionError:
        raise _refusal(name, "is invalid", "it is nested too deeply") from None


def _schema_text(schema: object) -> str:
    if isinstance(schema, str):
        return _checks.text("json_schema", schema)
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise _checks.invalid("json_schema", "a dict, JSON text or a Pydantic model", schema)
    return json.dumps(_checks.json_data("json_schema", schema))


def _refusal(name: str, fault: str, reason: str) -> ArgumentError:
    advice = "Correct or simplify it."
    if name == "json_schema" and ("Unimplemented" in reason or "Unknown format" in reason or "oneOf" in reason):
        advice = 'To ignore what llguidance can\'t enforce, add "x-guidance": {"lenient": true} to the schema.'
    return ArgumentError(f"{name} {fault}: {printable(reason.strip()[:_MAX_MESSAGE]).rstrip('.')}. {advice}")
