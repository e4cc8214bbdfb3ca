"""Runs jobs."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

from exllamav3 import _arguments
from exllamav3._link import EngineLink
from exllamav3.cache.cache import PAGE_SIZE
from exllamav3.generator._events import Event, Translator
from exllamav3.generator._table import JobTable
from exllamav3.generator.job import Job
from exllamav3.generator.sampler import ComboSampler
from trelliq import ArgumentError, Error, _checks, _core

if TYPE_CHECKING:
    from exllamav3 import Cache, Model, Tokenizer

_MOST_BYTES = 2**62
_TUNING = (
    "recurrent_checkpoint_interval",
    "recurrent_checkpoint_interval_pp",
    "max_q_size",
    "enable_defrag",
    "dynamic_draft_alpha_up",
    "dynamic_draft_alpha_down",
    "dynamic_draft_skip_ema",
    "dynamic_draft_probe_interval",
)
# What text-generation-webui's first loader gives `generate`, and ComboSampler's names for them.
_SAMPLING = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "rep_p",
    "frequency_penalty": "freq_p",
    "presence_penalty": "pres_p",
}


class Generator:
    """A job runs on the engine's thread from when it is enqueued, and `iterate` collects what it has produced.

    Any thread may call any method.

    Args:
        max_batch_size: The most jobs that run at once. The engine runs no more than 128. On a model with recurrent
            state, the cache's `max_batch_size` applies instead.
        max_chunk_size: The most tokens in a step. By default, what working memory holds.
        draft_model: A loaded "mtp" component, or a small model with the same tokenizer.
        draft_cache: Not needed: the drafter's cache is part of `cache`.
        num_draft_tokens: The most drafts for a job in a step. The engine takes up to 7, and on a GPU 3.
        ngram_match_min: Any but 0 drafts from the job's own tokens, by the engine's rule for a match.
        dynamic_draft_tokens: Whether the number of drafts follows acceptance and load.
        cpu_cache_size, recurrent_cache_size: Host bytes for spilled pages and for snapshots of recurrent state. The
            engine divides their sum. By default it chooses.
        recurrent_checkpoint_interval, recurrent_checkpoint_interval_pp: Not needed: snapshots are taken where prompts
            are likely to fork.
    """

    def __init__(
        self,
        model: Model,
        cache: Cache,
        tokenizer: Tokenizer,
        max_batch_size: int | None = 256,
        max_chunk_size: int | None = None,
        *,
        draft_model: Model | None = None,
        draft_cache: Cache | None = None,
        num_draft_tokens: int | None = None,
        ngram_match_min: int | None = 0,
        dynamic_draft_tokens: bool = False,
        cpu_cache_size: int | None = None,
        recurrent_cache_size: int | None = None,
        **kwargs: object,
    ) -> None:
        for name in _TUNING:
            if kwargs.pop(name, None) is not None:
                _arguments.warn_unused(name, "the engine chooses it")
        if kwargs.pop("show_visualizer", False):
            _arguments.warn_unused("show_visualizer", "there is none")
        _arguments.refuse_unknown("Generator", kwargs)
        self.model, self.cache, self.tokenizer = model, cache, tokenizer
        self.draft_model, self.draft_cache = draft_model, draft_cache
        self.ngram_match_min = _checks.integer("ngram_match_min", ngram_match_min or 0, 0)
        if draft_model is not None and self.ngram_match_min:
            raise ArgumentError("draft_model can't be used together with ngram_match_min. Leave one of them out.")
        self._drafts = draft_model is not None or self.ngram_match_min > 0
        drafts = min(_checks.integer("num_draft_tokens", num_draft_tokens or 0, 0), _core.MAX_DRAFTS)
        self.num_draft_tokens = (drafts or _core.EngineOptions().max_drafts) if self._drafts else 0
        batch = _core.MAX_SEQUENCES if max_batch_size is None else _checks.integer("max_batch_size", max_batch_size, 1)
        self.max_chunk_size = None if max_chunk_size is None else _checks.integer("max_chunk_size", max_chunk_size, 1)
        recurrent = bool(model.caps["recurrent_states"])

        self._serials = itertools.count()
        self._jobs = JobTable()
        self._link = EngineLink(
            model,
            cache,
            draft_model=draft_model,
            ngram=self.ngram_match_min > 0,
            max_drafts=drafts if self._drafts and drafts else None,
            adaptive_drafts=bool(dynamic_draft_tokens) or not self._drafts,
            chunk_tokens=self.max_chunk_size,
            host_bytes=_host_bytes(cpu_cache_size, recurrent_cache_size, recurrent=recurrent),
            max_sequences=batch if batch < _core.MAX_SEQUENCES else None,
            on_reset=self.clear_queue,
        )
        self.max_batch_size = self._link.engine.stats().max_sequences
        self.max_total_tokens = self._link.context
        self.padded_vocab_size = -(-self._link.info.vocab_size // 32) * 32
        # Callers round a job's size up with these. No job needs more than that here.
        self.recurrent_cache = None
        self.recurrent_checkpoint_interval = self.recurrent_checkpoint_interval_pp = PAGE_SIZE

    @overload
    def enqueue(self, job: Job) -> int: ...
    @overload
    def enqueue(self, job: Sequence[Job]) -> list[int]: ...
    def enqueue(self, job: Job | Sequence[Job]) -> int | list[int]:
        """Starts a job, or all of a list or none, and returns the serial number of each."""
        if isinstance(job, Job):
            return self._start([job], self._jobs)[0]
        if not _checks.is_list(job) or not all(isinstance(each, Job) for each in job):
            raise _checks.invalid("job", "a Job or a list of them", job)
        return self._start(job, self._jobs)

    def iterate(self) -> list[Event]:
        """The events of all jobs since the last call. If there are none yet, it waits up to 20 ms for one.

        A job that fails is removed, and its error is raised here. The others go on, and lose no event.
        """
        self._jobs.wait()
        return self._jobs.read()

    def cancel(self, job: Job) -> None:
        """Ends a job, and drops its events that haven't been read. One that has ended already is left alone."""
        self._jobs.remove(job)

    def clear_queue(self) -> None:
        """Cancels every job."""
        self._jobs.clear()

    def num_remaining_jobs(self) -> int:
        """Those whose eos event hasn't been read."""
        return len(self._jobs)

    def num_active_jobs(self) -> int:
        """Those of them whose "started" event has."""
        return self._jobs.count_started()

    def num_pending_jobs(self) -> int:
        with self._jobs.lock:
            return len(self._jobs) - self._jobs.count_started()

    def generate(
        self,
        prompt: str | Sequence[str],
        max_new_tokens: int | None = None,
        *,
        add_bos: bool = False,
        encode_special_tokens: bool = True,
        completion_only: bool = False,
        return_last_results: bool = False,
        abort_event: threading.Event | None = None,
        **job_arguments: Any,
    ) -> Any:
        """Completes a prompt, or a list of them as a batch. It leaves the events of other jobs to `iterate`.

        For a list, `sampler` may be a list too, and `filters` and `embeddings` lists of lists. Returns the prompt and
        its completion, or a list of them; with `return_last_results`, the eos events as well; or None once
        `abort_event` is set. `temperature`, `top_k`, `top_p`, `min_p` and the three penalties can replace `sampler`.
        """
        job_arguments = _with_sampler(job_arguments)
        prompts = _checks.texts("prompt", prompt)
        jobs = []
        for index, text in enumerate(prompts):
            own = job_arguments if isinstance(prompt, str) else _share_of(job_arguments, index, len(prompts))
            ids = self.tokenizer.encode(
                text, add_bos=add_bos, encode_special_tokens=encode_special_tokens, embeddings=own.get("embeddings")
            )
            jobs.append(Job(ids, max_new_tokens, **own))
        table = JobTable()
        ends: dict[Job, Event] = {}
        try:
            self._start(jobs, table)
            while len(table) > 0:
                if abort_event is not None and abort_event.is_set():
                    return None
                table.wait()
                ends |= {event["job"]: event for event in table.read() if event["eos"]}
        finally:
            table.clear()
        if len(ends) < len(jobs):
            raise Error("The model was unloaded, or its cache cleared, before the completion was finished.")
        texts = [
            ("" if completion_only else text) + job.full_completion for text, job in zip(prompts, jobs, strict=True)
        ]
        results = [ends[job] for job in jobs]
        both = (texts[0], results[0]) if isinstance(prompt, str) else (texts, results)
        return both if return_last_results else both[0]

    def _start(self, jobs: Sequence[Job], table: JobTable) -> list[int]:
        if len(set(jobs)) < len(jobs) or any(job._generation is not None for job in jobs):
            raise ArgumentError("This job is enqueued already. Make a new one.")
        while True:
            # The engine is fetched without the table's lock, which a reset takes while it holds the model's.
            resets = self._link.resets
            engine = self._link.engine
            with table.lock:
                if resets != self._link.resets:
                    continue
                generations = engine.submit([job._request(self) for job in jobs])
                serials = [next(self._serials) for _ in jobs]
                for job, generation, serial in zip(jobs, generations, serials, strict=True):
                    job.serial_number = serial
                    table.add(job, generation, Translator(job, self.tokenizer, drafts=self._drafts))
                return serials


def _host_bytes(pages: int | None, snapshots: int | None, *, recurrent: bool) -> int | None:
    if pages is None and (snapshots is None or not recurrent):
        return None
    snapshots = 4 << 30 if snapshots is None else _checks.integer("recurrent_cache_size", snapshots, 0, _MOST_BYTES)
    return _checks.integer("cpu_cache_size", pages or 0, 0, _MOST_BYTES) + (snapshots if recurrent else 0)


def _with_sampler(arguments: dict[str, Any]) -> dict[str, Any]:
    loose = {name: value for name, value in arguments.items() if name in _SAMPLING and value is not None}
    if not loose:
        return arguments
    if arguments.get("sampler") is not None:
        raise ArgumentError(f"{next(iter(loose))} can't be used together with sampler. Leave one of them out.")
    rest = {name: value for name, value in arguments.items() if name not in loose}
    return rest | {"sampler": ComboSampler(**{_SAMPLING[name]: value for name, value in loose.items()})}


def _share_of(arguments: dict[str, Any], index: int, prompts: int) -> dict[str, Any]:
    """One prompt's arguments, out of a batch's."""
    own = dict(arguments)
    for name in ("sampler", "filters", "embeddings"):
        value = arguments.get(name)
        if not value or not _checks.is_list(value) or (name == "embeddings" and not _checks.is_list(value[0])):
            continue
        if len(value) != prompts or (name == "filters" and not all(_checks.is_list(each or []) for each in value)):
            raise _checks.invalid(name, "a list with an entry for each prompt", value)
        own[name] = value[index]
    return own
