"""Holds a reply to what its turn demands: a call, a schema, or an end to its reasoning."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from trelliq._errors import ArgumentError
from trelliq._grammar import LENIENT, Grammar
from trelliq._info import ModelInfo
from trelliq._planning import Planner
from trelliq._turns import lark
from trelliq._turns.formats import Format, Thinking, to_json
from trelliq._turns.prompts import Rendered
from trelliq._turns.schemas import Schema
from trelliq._turns.stages import ANY, Bound, Either, Exit, Fixed, Gap, Opening, Prose, Stage, Staged, bits, forced
from trelliq._turns.turn import Tool, Turn

_MAX_CHARACTERS = 4 << 20
_CACHED_GRAMMARS = 8


class Guides:
    """Makes the guides for one model."""

    def __init__(self, planner: Planner, info: ModelInfo, row: Format, thinking: Thinking) -> None:
        self._grammars = planner.grammars
        self._tokenizer = planner.tokenizer
        self._vocab_size = info.vocab_size
        self._row = row
        self._thinking = thinking
        added = self._tokenizer._backend.get_added_tokens_decoder()
        self._added = {entry.content: token for token, entry in added.items() if token < info.vocab_size}
        self.stops = tuple(self._added[text] for text in row.stops if text in self._added)
        self._ends = bits([*info.eos_tokens, *self.stops])
        # An agent sends the same tools with every request.
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._problem = functools.lru_cache(1024)(self._find_problem)
        self._overruns = functools.cache(self._find_overruns)

    def calls(self, turn: Turn, tools: list[Tool], has_answer_grammar: bool) -> Grammar | None:
        """The grammar of the calls that may be made, if they need one."""
        required = turn.tool_choice == "required"
        schemas = {tool.name: self._schema(tool, required) for tool in tools}
        has_schemas = any(schema is not None for schema in schemas.values())
        is_limited = len(tools) < len(turn.tools) or not turn.parallel_calls
        if not tools or not (has_schemas or is_limited or has_answer_grammar):
            return None
        try:
            return self._compiled(self._grammar_text(schemas, turn.parallel_calls))
        except ArgumentError:
            pass
        for tool in tools:
            if problem := self._problem_with(tool.name, schemas[tool.name]):
                if tool.strict:
                    raise ArgumentError(
                        f"The schema of the strict tool {tool.name!r} can't be enforced: {problem.rstrip('.')}. "
                        "Simplify it, or leave out strict."
                    )
                schemas[tool.name] = None
        try:
            return self._compiled(self._grammar_text(schemas, turn.parallel_calls))
        except ArgumentError:  # Together they are too large.
            only_strict = {tool.name: schemas[tool.name] if tool.strict else None for tool in tools}
            return self._compiled(self._grammar_text(only_strict, turn.parallel_calls))

    @staticmethod
    def _schema(tool: Tool, required: bool) -> Schema | None:
        """A model that is made to call is helped by the schema. One that chooses to is left alone unless asked."""
        if not (tool.wants_schema or required):
            return None
        schema = lark.prepared(tool.parameters or {})
        return schema if tool.strict else schema | LENIENT

    def _grammar_text(self, schemas: Mapping[str, Schema | None], parallel: bool) -> str:
        try:
            text = lark.calls_grammar(self._row, schemas, self._special, parallel)
        except RecursionError:
            raise ArgumentError("its references nest too deeply") from None
        if len(text) > _MAX_CHARACTERS:
            raise ArgumentError(f"The tools' grammar has over {_MAX_CHARACTERS:,} characters. Give fewer strict tools.")
        return text

    def _compile(self, text: str) -> Grammar:
        return self._grammars.build("The tools' grammar", text, self._tokenizer, self.stops)

    def _problem_with(self, name: str, schema: Schema | None) -> str:
        try:
            return self._problem(self._grammar_text({name: schema}, parallel=False))
        except ArgumentError as error:
            return str(error)

    def _find_problem(self, text: str) -> str:
        from llguidance import LLMatcher

        error = LLMatcher.validate_grammar(text, self._grammars.tokens_of(self._tokenizer))
        return to_json(error.strip().partition("\n")[0][:300])[1:-1]

    @functools.cached_property
    def _special(self) -> dict[str, int]:
        tokens, syntax = self._grammars.tokens_of(self._tokenizer), self._row.call_syntax
        return {text: id_ for text, id_ in self._added.items() if text in syntax and tokens.is_special_token(id_)}

    def guide(self, turn: Turn, rendered: Rendered, calls: Grammar | None, answer: Grammar | None) -> Staged | None:
        """`answer` is the grammar that the options ask for."""
        is_bound = calls is not None or answer is not None
        if not is_bound and (turn.reasoning_budget is None or rendered.place == "text"):
            return None
        after = self._answer(turn, rendered, calls, answer)
        if rendered.place == "text":
            return Staged(after, self._vocab_size)
        reasoning = self._reasoning(turn.reasoning_budget, after, is_bound)
        if rendered.place == "reasoning":
            return Staged(reasoning, self._vocab_size)
        spell, start = self._tokenizer._token_bytes, self._thinking.start
        tokens = self._encode(start) if rendered.may_reason else []
        invited = dict(zip(itertools.accumulate(map(spell, tokens), initial=b""), tokens, strict=False))
        return Staged(lambda: Opening(spell, start.encode(), invited, reasoning, after()), self._vocab_size)

    def _answer(
        self, turn: Turn, rendered: Rendered, calls: Grammar | None, answer: Grammar | None
    ) -> Callable[[], Stage]:
        """What follows the reasoning."""
        row, ends = self._row, self._ends
        options: list[Callable[[], Stage]] = []
        can_call = not (rendered.place == "text" and (row.unmarked or answer) and turn.tool_choice != "required")
        if calls and can_call:
            options.append(functools.partial(Bound, calls, ends))
        if turn.tool_choice == "required":
            return options[0]
        if answer:
            frame = self._encode(row.frames[0]) if row.frames and rendered.place != "text" else []
            options.append(functools.partial(forced, frame, functools.partial(Bound, answer, ends)))
        elif not calls or not can_call:
            return functools.partial(Fixed, ANY)
        elif row.unmarked:
            options.append(functools.partial(Bound, self._compiled(lark.text_grammar()), ends))
        else:
            exits = [self._exit_to_calls(trigger, calls) for trigger in row.triggers]
            return functools.partial(Prose, self._tokenizer._token_bytes, exits)
        return options[0] if len(options) == 1 else lambda: Either([option() for option in options], ends)

    def _exit_to_calls(self, trigger: str, calls: Grammar) -> Exit:
        vocabulary = self._grammars.tokens_of(self._tokenizer)

        def spelled(rest: bytes) -> list[int]:
            return vocabulary.greedy_tokenize(trigger + rest.decode(errors="replace"))

        def misfits(rests: Mapping[int, bytes]) -> Iterable[int]:
            matcher = calls.start()
            return [token for token, rest in rests.items() if matcher.validate_tokens(ids := spelled(rest)) < len(ids)]

        return Exit(
            trigger.encode(), self._overruns(trigger), misfits, lambda rest: Bound(calls, self._ends, spelled(rest))
        )

    def _reasoning(self, budget: int | None, answer: Callable[[], Stage], is_bound: bool) -> Callable[[], Stage]:
        thinking = self._thinking
        end, resume = self._encode(thinking.end), self._encode(thinking.resume)
        newlines = frozenset() if thinking.resume else self._newlines

        def then(rest: bytes = b"") -> Stage:
            return forced(resume, lambda: Gap(newlines, answer()) if is_bound else answer())

        def misfits(rests: Mapping[int, bytes]) -> Iterable[int]:
            return [token for token, rest in rests.items() if is_bound and rest.strip(b"\n")]

        exits = [Exit(thinking.end.encode(), self._overruns(thinking.end), misfits, then)]
        # A reply that owes a call or an answer can't end before it.
        usual = ~self._ends if is_bound else ANY
        overdue = functools.partial(forced, end, then)
        return lambda: Prose(self._tokenizer._token_bytes, exits, usual, budget, overdue).unless_overdue()

    def _encode(self, text: str) -> list[int]:
        """As in the middle of a text, where no tokenizer adds a space."""
        lead, both = (self._tokenizer.encode("\n" + part, add_special_tokens=False) for part in ("", text))
        return (
            both[len(lead) :] if both[: len(lead)] == lead else self._tokenizer.encode(text, add_special_tokens=False)
        )

    @functools.cached_property
    def _newlines(self) -> frozenset[int]:
        tokens = self._tokenizer.encode("a\na\n\n", add_special_tokens=False)
        return frozenset(token for token in tokens if self._tokenizer._token_bytes(token) in (b"\n", b"\n\n"))

    def _find_overruns(self, text: str) -> dict[int, dict[int, bytes]]:
        marker = text.encode()
        overruns: dict[int, dict[int, bytes]] = {}
        vocabulary: dict[str, Any] = self._tokenizer._backend.get_vocab()
        # Every marker ends in a character that vocabularies write as itself.
        for token in (token for name, token in vocabulary.items() if text[-1] in name[:-1]):
            piece = self._tokenizer._token_bytes(token)
            if rest := piece.partition(marker)[2]:
                overruns.setdefault(0, {})[token] = rest
            for length in range(1, len(marker)):
                if piece.startswith(marker[length:]) and (rest := piece[len(marker) - length :]):
                    overruns.setdefault(length, {})[token] = rest
        return overruns
