"""A chat model for asyncio programs."""

from __future__ import annotations

import asyncio
import os
import warnings
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from PIL import Image

from exllamav3 import Cache, Config, MMEmbedding, Model, Tokenizer, _arrays
from exllamav3.generator import Job
from exllamav3.generator.sampler import ComboSampler
from exllamav3_opt.generator import SlimGenerator
from exllamav3_opt.prefix_cache import PrefixCache
from trelliq import OutOfMemoryError, _asyncio, _checks
from trelliq._media import images as image_files

_LARGEST_IMAGE = (512, 512)


@dataclass(eq=False)
class LLMConfig:
    """The last four are those of a `ComboSampler`. They and `max_new_tokens` are read anew for each request."""

    model_repo: str = ""
    model_revision: str = "bpw3.0"
    max_new_tokens: int = 256
    cache_size: int = 2048
    temperature: float = 0.8
    top_k: int = 50
    top_p: float = 0.95
    min_p: float = 0.0


class OptimizedLLM:
    """Any event loop may use it. Requests that overlap are batched, and waiting takes no thread."""

    def __init__(self, config: LLMConfig, hf_token: str = "") -> None:
        self._config = config
        self._hf_token = hf_token
        self._generator: SlimGenerator | None = None
        self._vision_model: Model | None = None
        self._images: weakref.WeakSet[MMEmbedding] = weakref.WeakSet()

    @property
    def tokenizer(self) -> Tokenizer | None:
        return None if self._generator is None else self._generator.tokenizer

    @property
    def vision_model(self) -> Model | None:
        return self._vision_model

    def download(self) -> str:
        """The folder of the config's repository and revision in the Hub cache, with the files that loading needs."""
        from trelliq import _hub  # huggingface_hub is slow to import.

        if not (repo := _checks.text("model_repo", self._config.model_repo)):
            raise _checks.invalid("model_repo", "a Hub id such as 'owner/name'", repo)
        revision = _checks.text("model_revision", self._config.model_revision or "main")
        return str(_hub.fetch(repo, revision, progress=True, token=self._hf_token or None))

    def load(self, model_path: str | os.PathLike[str], enable_prefix_cache: bool = True) -> None:
        """Loads the model and any tower, in place of an earlier one. The engine reuses prefixes in either case."""
        config = Config.from_directory(model_path)
        model = Model.from_config(config)
        cache = Cache(model, max_num_tokens=self._config.cache_size)
        tokenizer = Tokenizer.from_config(config)
        if self._generator is not None:
            self._generator.model.unload()
        self._generator = self._vision_model = None
        self._images.clear()
        model.load(progressbar=True)
        self._generator = SlimGenerator(model, cache, tokenizer, PrefixCache() if enable_prefix_cache else None)
        if "vision" in config.model_classes:
            tower = Model.from_config(config, component="vision")
            try:
                tower.load()
                self._vision_model = tower
            except OutOfMemoryError as error:
                warnings.warn(f"The model will take no images. {error}", stacklevel=2)

    def build_prompt(self, messages: Sequence[Mapping[str, Any]]) -> _arrays.Array:
        """The ids of messages, ready for a reply. The alias of an image that this object processed stands for it."""
        # Not every live image: one whose alias is missing would go to an image part, which may be another person's.
        written = repr(messages) if self._images else ""
        images = [image for image in self._images if image.text_alias in written]
        return self._loaded().tokenizer.hf_chat_template(messages, add_generation_prompt=True, embeddings=images)

    async def generate(
        self,
        input_ids: _arrays.Array,
        max_new_tokens: int | None = None,
        embeddings: Sequence[MMEmbedding] | None = None,
    ) -> str:
        """The whole reply. Cancelling the task cancels it."""
        return "".join([text async for text in self._pieces(input_ids, max_new_tokens, embeddings)])

    def stream(
        self,
        input_ids: _arrays.Array,
        max_new_tokens: int | None = None,
        embeddings: Sequence[MMEmbedding] | None = None,
    ) -> Stream:
        """The reply's pieces, for `async for`, with or without `await`. Closing or dropping it cancels the reply."""
        return Stream(self._pieces(input_ids, max_new_tokens, embeddings))

    def process_image(self, image_bytes: bytes) -> tuple[list[MMEmbedding], list[str]] | None:
        """As `process_pil_images`, for the bytes of one file."""
        return self.process_pil_images([image_bytes])

    def process_pil_images(self, images: Iterable[object] | None) -> tuple[list[MMEmbedding], list[str]] | None:
        """The embeddings and aliases of images, each shrunk to fit 512 by 512. None without images or a tower."""
        if self._vision_model is None or images is None:
            return None
        embeddings = []
        for source in images:
            image = Image.fromarray(image_files.read(source, local_files=False))
            image.thumbnail(_LARGEST_IMAGE)
            embeddings.append(self._vision_model.get_image_embeddings(self._loaded().tokenizer, image))
        self._images.update(embeddings)
        return (embeddings, [item.text_alias for item in embeddings]) if embeddings else None

    def _loaded(self) -> SlimGenerator:
        if self._generator is None:
            raise RuntimeError("Model not loaded. Call load() first.")
        return self._generator

    async def _pieces(
        self, input_ids: _arrays.Array, max_new_tokens: int | None, embeddings: Sequence[MMEmbedding] | None
    ) -> AsyncGenerator[str, None]:
        generator, config = self._loaded(), self._config
        job = Job(
            input_ids,
            max_new_tokens or config.max_new_tokens,
            sampler=ComboSampler(
                temperature=config.temperature, top_k=config.top_k, top_p=config.top_p, min_p=config.min_p
            ),
            stop_conditions=generator.model.config.eos_token_id_list,
            embeddings=embeddings,
        )
        reply = generator._start(job)

        # A task that is cancelled between two pieces doesn't tell this generator, and may leave it referenced.
        def cancel_with(done: asyncio.Task[Any]) -> None:
            if done.cancelled():
                reply.cancel()

        if task := asyncio.current_task():
            task.add_done_callback(cancel_with)
        try:
            while not reply.is_over:
                await _asyncio.wait(reply.generation, at_end=False)
                for chunk in reply.read():
                    if chunk.text:
                        yield chunk.text
        finally:
            reply.cancel()
            if task:
                task.remove_done_callback(cancel_with)


class Stream(AsyncGenerator[str, None]):
    """An asynchronous generator that, if it is awaited, gives itself."""

    def __init__(self, pieces: AsyncGenerator[str, None]) -> None:
        self._pieces = pieces

    def __await__(self) -> Generator[None, None, Self]:
        yield from ()
        return self

    async def asend(self, value: None) -> str:
        return await self._pieces.asend(value)

    async def athrow(self, *exception: Any) -> str:
        return await self._pieces.athrow(*exception)
