"""A loaded model."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeGuard, Unpack, overload

from trelliq import _checks, _core
from trelliq._checks import TokenIds
from trelliq._errors import ArgumentError, CheckpointError
from trelliq._info import ModelInfo, model_info
from trelliq._messages import Messages, Tools
from trelliq._options import Options, request_for
from trelliq._reply import Reply, Stream, reply_from
from trelliq._tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class LLM:
    """A model on a device, made by `trelliq.load`. Any thread may use it, and requests that overlap are batched."""

    def __init__(self, engine: _core.Engine, tokenizer: Tokenizer | None) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._info = model_info(engine.info)
        self._device = engine.device
        self._context = engine.context
        # This also runs at exit, while the interpreter and the GPU's driver are still whole.
        self._close = weakref.finalize(self, engine.close)

    @property
    def info(self) -> ModelInfo:
        return self._info

    @property
    def device(self) -> str:
        """Where the model runs: "cpu" or "cuda:N"."""
        return self._device

    @property
    def context(self) -> int:
        """The longest sequence, and the tokens that the cache holds for all running requests together."""
        return self._context

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise CheckpointError(
                "The model's folder has no tokenizer.json, so it only takes token ids. "
                "To use text, copy that file from the original model."
            )
        return self._tokenizer

    def chat(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        template_vars: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """The assistant's reply to OpenAI-style messages. `tools` and `template_vars` go to the chat template."""
        prompt = self._chat_ids(messages, tools, template_vars)
        return self._complete([prompt], options, strip_space=self.tokenizer._strips_leading_space)[0]

    @overload
    def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Reply: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[str | TokenIds], **options: Unpack[Options]) -> list[Reply]: ...
    @overload
    def generate(self, prompt: _checks.Array, **options: Unpack[Options]) -> Any: ...
    def generate(self, prompt: object, **options: Unpack[Options]) -> Reply | list[Reply]:
        """Continues text or token ids. A list of prompts, or a 2-D array, runs as a batch and gives a list."""
        prompt = _checks.plain(prompt)
        if _is_batch(prompt):
            prompts = [self._prompt_ids(f"prompt[{index}]", item) for index, item in enumerate(prompt)]
            return self._complete(prompts, options, strip_space=False)
        return self._complete([self._prompt_ids("prompt", prompt)], options, strip_space=False)[0]

    def stream(
        self,
        prompt: str | TokenIds | Messages,
        *,
        tools: Tools | None = None,
        template_vars: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Stream:
        """Starts a reply to text, token ids or messages, and yields its pieces as they are made."""
        if _is_messages(prompt):
            ids = self._chat_ids(prompt, tools, template_vars)
            strip_space = self.tokenizer._strips_leading_space
        elif tools is not None or template_vars is not None:
            raise ArgumentError("tools and template_vars go to the chat template, so the prompt must be messages.")
        elif _is_batch(prompt):
            raise ArgumentError("stream takes one prompt. Start a stream for each, or pass the list to generate.")
        else:
            ids, strip_space = self._prompt_ids("prompt", prompt), False
        [generation] = self._engine.submit([request_for(ids, options, self._info)])
        return Stream(generation, owner=self, logprobs=bool(options.get("logprobs")), strip_space=strip_space)

    def logits(self, ids: TokenIds) -> NDArray[np.float32]:
        """The logits after each token, of shape [len(ids), info.vocab_size]."""
        return self._engine.logits(_checks.token_ids("ids", ids, self._info.vocab_size))

    def close(self) -> None:
        """Cancels the running requests, and frees the weights and the cache."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"on {self._device}, context {self._context}" if self._close.alive else "closed"
        return f"<trelliq.LLM {self._info.architecture} {state}>"

    def _prompt_ids(self, name: str, prompt: object) -> list[int]:
        if isinstance(prompt, str):
            return self._in_vocabulary(self.tokenizer._encode_within(self._context, _checks.text(name, prompt)))
        if _is_messages(prompt):
            raise ArgumentError(f"{name} looks like chat messages. Pass those to chat or stream.")
        if not _is_prompt(prompt):
            raise _checks.invalid(name, "a string or a list of token ids", prompt)
        return _checks.token_ids(name, prompt, self._info.vocab_size)

    def _chat_ids(self, messages: Any, tools: Tools | None, template_vars: Mapping[str, Any] | None) -> list[int]:
        return self._in_vocabulary(self.tokenizer._encode_chat(messages, tools, template_vars, context=self._context))

    def _in_vocabulary(self, ids: list[int]) -> list[int]:
        """The engine checks this too, but can't know that the tokenizer is to blame."""
        if (largest := max(ids, default=0)) >= self._info.vocab_size:
            raise CheckpointError(
                f"tokenizer.json gives the token id {largest}, which is out of range: the model's vocabulary has "
                f"{self._info.vocab_size} tokens. Use the tokenizer that came with these weights."
            )
        return ids

    def _complete(self, prompts: list[list[int]], options: Options, *, strip_space: bool) -> list[Reply]:
        generations = self._engine.submit([request_for(prompt, options, self._info) for prompt in prompts])
        logprobs = bool(options.get("logprobs"))
        try:
            return [reply_from(each.finish(), logprobs=logprobs, strip_space=strip_space) for each in generations]
        finally:
            # After Ctrl-C a traceback can keep these alive, and so running.
            for generation in generations:
                generation.cancel()


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or _checks.is_list(_checks.plain(value))


def _is_batch(value: object) -> TypeGuard[Sequence[object]]:
    return _checks.is_list(value) and len(value) > 0 and _is_prompt(value[0])


def _is_messages(value: object) -> bool:
    return isinstance(value, Mapping) or (_checks.is_list(value) and len(value) > 0 and isinstance(value[0], Mapping))
