"""These do nothing: Trelliq's kernels are compiled and fused when it is built."""

from exllamav3 import Model


def compile_components(model: Model, vision_model: Model | None = None) -> None:
    """The model and its tower are compiled already."""


def compile_lm_head(model: Model) -> None:
    """The head is compiled already."""


def compile_vision_model(vision_model: Model) -> None:
    """The tower is compiled already."""
