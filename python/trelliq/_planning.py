"""Turns a call's arguments into requests that are checked and ready to start."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeGuard

from trelliq import _checks, _core
from trelliq._constraints import Constraint, Guide, Restrictor
from trelliq._errors import ArgumentError, CheckpointError
from trelliq._grammar import Grammars
from trelliq._info import ModelInfo
from trelliq._media import Media, Picture, Prompt, encoded
from trelliq._media.encoder import Encoder
from trelliq._messages import Tools
from trelliq._options import Options, given_options, settings_for
from trelliq._reply import Reply, Running
from trelliq._tokenizer import Tokenizer

if TYPE_CHECKING:
    from trelliq._control_tokens import ControlTokenGuard


@dataclass(frozen=True)
class Plan:
    settings: _core.Request
    prompts: list[Prompt]
    restrictors: list[Restrictor | None]
    strip_space: bool
    is_batch: bool
    choices: int = 1
    """How many times in a row `prompts` has each prompt."""
    hidden: Mapping[int, str] = field(default_factory=dict)
    """The special tokens to take out of a text in which the engine spells them all."""

    def start(self, engine: _core.Engine) -> list[Running]:
        requests = [
            self.settings.for_prompt(prompt.token_ids, encoded(prompt.media), restrictor)
            for prompt, restrictor in zip(self.prompts, self.restrictors, strict=True)
        ]
        if (seed := self.settings.seed) is not None:
            for index, request in enumerate(requests):
                request.seed = (seed + index % self.choices) % 2**64
        return [
            Running(generation, self.settings, restrictor, strip_space=self.strip_space, hidden=self.hidden)
            for generation, restrictor in zip(engine.submit(requests), self.restrictors, strict=True)
        ]

    def complete(self, engine: _core.Engine) -> list[Reply]:
        batch = self.start(engine)
        try:
            return [running.finish() for running in batch]
        finally:
            # After Ctrl-C a traceback can keep these alive, and so running.
            for running in batch:
                running.cancel()


class Planner:
    def __init__(self, info: ModelInfo, context: int, tokenizer: Tokenizer | None, encoder: Encoder) -> None:
        self._info = info
        self._context = context
        self._tokenizer = tokenizer
        self._encoder = encoder
        self.grammars = Grammars(info)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise CheckpointError(
                "The model's folder has no tokenizer.json, so it only takes token ids. "
                "To use text, copy that file from the original model."
            )
        return self._tokenizer

    def chat_prompt(
        self,
        messages: Any,
        tools: Tools | None,
        variables: Mapping[str, Any] | None,
        *,
        add_generation_prompt: bool = True,
        local_files: bool,
    ) -> Prompt:
        encode = functools.partial(self._encoder.encode, local_files=local_files)
        prompt = self.tokenizer._encode_chat(
            messages, tools, variables, add_generation_prompt, encode, context=self._context
        )
        self._in_vocabulary(prompt.token_ids)
        return prompt

    def encode_pictures(self, pictures: list[Picture]) -> list[Media]:
        """For pictures from a stranger, which may not name local files."""
        return self._encoder.encode(pictures, local_files=False)

    def rendered_prompt(self, text: str, media: list[Media], guard: "ControlTokenGuard") -> Prompt:
        """The prompt for a template's output, in which the guard may have left marks."""
        tokenizer = self.tokenizer
        tokenizer._check_could_fit(self._context, text)
        text = tokenizer._markers.expand(text, media, from_template=True)
        ids = guard.encode(text) if guard.has_marked(text) else tokenizer.encode(text, add_special_tokens=False)
        return Prompt(self._in_vocabulary(ids), media)

    def chat(self, messages: Any, tools: Tools | None, variables: Mapping[str, Any] | None, options: Options) -> Plan:
        if options.get("media") is not None:
            raise ArgumentError(
                "media goes with a prompt of text or ids. In messages, use image_url or video_url parts."
            )
        return self.plan(
            lambda local_files: [self.chat_prompt(messages, tools, variables, local_files=local_files)],
            options,
            strip_space=self.tokenizer._strips_leading_space,
        )

    def generate(self, prompt: object, options: Options, n: int = 1, add_special_tokens: bool = True) -> Plan:
        """Makes `n` choices for each prompt. With a seed, choice i uses seed + i."""
        prompt, media = _checks.plain(prompt), options.get("media")
        make = functools.partial(self._prompt, add_special_tokens=add_special_tokens)
        if not _is_batch(prompt):
            return self.plan(lambda local_files: [make("", prompt, media, local_files)], options, n)
        if media is not None and (not _checks.is_list(media) or len(media) != len(prompt)):
            raise _checks.invalid("media", f"a list for each of the {len(prompt)} prompts", media)
        batch = list(enumerate(zip(prompt, media or [None] * len(prompt), strict=True)))
        return self.plan(
            lambda local_files: [make(f"[{index}]", item, own, local_files) for index, (item, own) in batch],
            options,
            n,
            is_batch=True,
        )

    def stream(
        self, prompt: object, tools: Tools | None, variables: Mapping[str, Any] | None, options: Options
    ) -> Plan:
        if _is_messages(prompt):
            return self.chat(prompt, tools, variables, options)
        if tools is not None or variables is not None:
            raise ArgumentError("tools and template_vars go to the chat template, so the prompt must be messages.")
        if _is_batch(_checks.plain(prompt)):
            raise ArgumentError("stream takes one prompt. Start a stream for each, or pass the list to generate.")
        return self.generate(prompt, options)

    def plan(
        self,
        make_prompts: Callable[[bool], list[Prompt]],
        options: Options,
        n: int = 1,
        *,
        grammar: Guide[Any] | None = None,
        strip_space: bool = False,
        is_batch: bool = False,
    ) -> Plan:
        """The prompts are made last, so that a mistake in the options costs no run of the tower.

        A `grammar` takes the place of any in the options.
        """
        n = _checks.integer("n", n, 1)
        given = given_options(options)
        settings = settings_for(given, self._info.vocab_size)
        constraint: Constraint | None = given.get("constraint")
        if constraint is not None and not callable(constraint):
            raise _checks.invalid("constraint", "a function of the reply's token ids", constraint)
        grammar = grammar or self.grammars.compile(given, lambda: self.tokenizer)
        prompts = make_prompts(_checks.flag("local_files", given.get("local_files", True)))
        prompts = [prompt for prompt in prompts for _ in range(n)]
        restricted = grammar is not None or constraint is not None
        restrictors = [Restrictor(grammar, constraint, self._info.vocab_size) if restricted else None for _ in prompts]
        # A space that a grammar asks for is part of the reply.
        return Plan(settings, prompts, restrictors, strip_space and grammar is None, is_batch, n)

    def _prompt(self, index: str, prompt: object, given: object, local_files: bool, add_special_tokens: bool) -> Prompt:
        name = f"prompt{index}"
        if _is_messages(prompt):
            raise ArgumentError(f"{name} looks like chat messages. Pass those to chat or stream.")
        if not _is_prompt(prompt):
            raise _checks.invalid(name, "a string or a list of token ids", prompt)
        if not isinstance(prompt, str):
            return self._encoder.with_media(name, prompt, given, index=index, local_files=local_files)
        media = self._encoder.encode_given(f"media{index}", given, local_files=local_files)
        ids = self.tokenizer._encode_within(self._context, _checks.text(name, prompt), media, add_special_tokens)
        return Prompt(self._in_vocabulary(ids), media)

    def _in_vocabulary(self, ids: list[int]) -> list[int]:
        """The engine checks this too, but can't know that the tokenizer is to blame."""
        if (largest := max(ids, default=0)) >= self._info.vocab_size:
            raise CheckpointError(
                f"tokenizer.json gives the token id {largest}, which is out of range: the model's vocabulary has "
                f"{self._info.vocab_size} tokens. Use the tokenizer that came with these weights."
            )
        return ids


def _is_prompt(value: object) -> bool:
    return isinstance(value, str | Prompt) or _checks.is_list(_checks.plain(value))


def _is_batch(value: object) -> TypeGuard[Sequence[object]]:
    return _checks.is_list(value) and len(value) > 0 and _is_prompt(value[0])


def _is_messages(value: object) -> bool:
    return isinstance(value, Mapping) or (_checks.is_list(value) and len(value) > 0 and isinstance(value[0], Mapping))
