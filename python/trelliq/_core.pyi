"""The C++ API, bound in python/bindings. The headers in include/trelliq describe each field."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

class Sampling:
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    def __init__(
        self, temperature: float | None, top_k: int | None, top_p: float | None, min_p: float | None
    ) -> None: ...

class WeightGroup:
    format: str
    matrices: int
    parameters: int

class ModelInfo:
    architecture: str
    layers: int
    hidden_size: int
    vocab_size: int
    max_context: int
    parameters: int
    layer_formats: list[WeightGroup]
    bits_per_weight: float
    head_format: str
    weight_bytes: int
    cache_bytes_per_token: int
    eos_tokens: list[int]
    sampling: Sampling

class DeviceOptions:
    def __init__(self, device: str, kernels: str, threads: int) -> None: ...

class SyntheticModel:
    shape: str
    bits: float
    codebook: str
    layers: int | None

class Loading:
    def __init__(self, source: SyntheticModel | Path, device: DeviceOptions, context: int | None) -> None: ...
    def wait(self) -> bool: ...
    def progress(self) -> tuple[int, int]: ...
    def result(self) -> Engine: ...
    def abandon(self) -> None: ...

class Request:
    def __init__(
        self,
        *,
        prompt: Sequence[int],
        max_tokens: int | None,
        sampling: Sampling,
        seed: int | None,
        stop_tokens: Sequence[int],
        stop_strings: Sequence[str],
        ignore_eos: bool,
        logprobs: bool,
    ) -> None: ...

class Usage:
    prompt_tokens: int
    first_token_seconds: float
    decode_seconds: float

class Event:
    tokens: list[int]
    logprobs: list[float]
    text: str
    finish: Literal["stop", "length", "cancelled"] | None
    usage: Usage

class Generation:
    def next(self) -> Event | None: ...
    def finish(self) -> Event: ...
    def cancel(self) -> None: ...

class Speed:
    tokens_per_second: float
    bytes_per_second: float

class BenchCase:
    def __init__(self, streams: int, prompt_tokens: int, steps: int, runs: int) -> None: ...

class Engine:
    @property
    def info(self) -> ModelInfo: ...
    @property
    def device(self) -> str: ...
    @property
    def device_description(self) -> str: ...
    @property
    def context(self) -> int: ...
    def submit(self, requests: Sequence[Request]) -> list[Generation]: ...
    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]: ...
    def bench_decode(self, case: BenchCase) -> Speed: ...
    def bench_prefill(self, case: BenchCase) -> Speed: ...
    def close(self) -> None: ...

def synthetic_shapes() -> list[str]: ...
def check_config(file: Path) -> None: ...
def inspect(folder: Path) -> ModelInfo: ...
def bench_context(case: BenchCase) -> int: ...
def copy_bandwidth(device: DeviceOptions) -> float: ...
