"""What a model is, as plain data."""

from dataclasses import dataclass

from trelliq import _core


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The values that a model uses for options left out."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float


@dataclass(frozen=True, kw_only=True)
class WeightGroup:
    """The matrices of a model that are stored alike."""

    format: str
    matrices: int
    parameters: int


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A model's family, sizes, weight formats and default sampling."""

    architecture: str
    layers: int
    hidden_size: int
    vocab_size: int
    max_context: int
    parameters: int
    layer_formats: tuple[WeightGroup, ...]
    bits_per_weight: float
    head_format: str
    weight_bytes: int
    cache_bytes_per_token: int
    window_bytes_per_token: int
    """In layers with a sliding window, which `cache_bytes_per_token` leaves out."""
    window: int
    """The last tokens that those layers keep; 0 if there are none."""
    state_bytes: int
    has_mtp: bool
    eos_tokens: tuple[int, ...]
    sampling: Sampling
    takes_images: bool
    takes_video: bool
    no_images_reason: str
    """If it takes none: why, and what to do."""
    picture_style: str
    """How prompts hold them: "qwen2.5", "qwen3", "gemma3", "pixtral", or empty."""
    tower_bytes: int
    """The vision tower's weights, which the other sizes leave out."""


def model_info(info: _core.ModelInfo) -> ModelInfo:
    return ModelInfo(
        architecture=info.architecture,
        layers=info.layers,
        hidden_size=info.hidden_size,
        vocab_size=info.vocab_size,
        max_context=info.max_context,
        parameters=info.parameters,
        layer_formats=tuple(
            WeightGroup(format=group.format, matrices=group.matrices, parameters=group.parameters)
            for group in info.layer_formats
        ),
        bits_per_weight=info.bits_per_weight,
        head_format=info.head_format,
        weight_bytes=info.weight_bytes,
        cache_bytes_per_token=info.cache_bytes_per_token,
        window_bytes_per_token=info.window_bytes_per_token,
        window=info.window,
        state_bytes=info.state_bytes,
        has_mtp=info.has_mtp,
        eos_tokens=tuple(info.eos_tokens),
        sampling=Sampling(
            temperature=_as_written(info.sampling.temperature),
            top_k=info.sampling.top_k,
            top_p=_as_written(info.sampling.top_p),
            min_p=_as_written(info.sampling.min_p),
            typical_p=_as_written(info.sampling.typical_p),
            repetition_penalty=_as_written(info.sampling.repetition_penalty),
            presence_penalty=_as_written(info.sampling.presence_penalty),
            frequency_penalty=_as_written(info.sampling.frequency_penalty),
        ),
        takes_images=info.takes_images,
        takes_video=info.takes_video,
        no_images_reason=info.no_images_reason,
        picture_style=info.picture_style,
        tower_bytes=info.tower_bytes,
    )


def _as_written(value: float) -> float:
    """0.7 rather than 0.699999988, which is what a C++ float makes of it."""
    return float(f"{value:.7g}")
