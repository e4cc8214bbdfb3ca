"""From a sampler to the engine's settings."""

from exllamav3 import _arguments
from exllamav3.generator.sampler import CustomSampler, DefaultSampler, Sampler, SS_AdaptiveP
from trelliq import _core


def apply_sampler(request: _core.Request, sampler: Sampler | None, vocab_size: int) -> None:
    """Sets all of `request.sampling`, so that the model's generation_config.json plays no part. None is the default."""
    if sampler is None:
        sampler = DefaultSampler()
    if not isinstance(sampler, CustomSampler) or hasattr(sampler, "forward"):
        raise _arguments.unsupported(
            f"the sampler {type(sampler).__name__}", "only a list of steps runs on the device. Use a CustomSampler"
        )
    steps = CustomSampler(sampler.steps).steps  # The list may have been changed since it was checked.
    request.sampling.steps = [lowered for step in steps for lowered in step._lower(vocab_size)]
    if steps and isinstance(last := steps[-1], SS_AdaptiveP):
        request.sampling.adaptive_p.target = last.target
        request.sampling.adaptive_p.decay = last.decay
