"""KL against size, as a picture."""

import importlib.util
import itertools
import os
from pathlib import Path

from trelliq._errors import ArgumentError
from trelliq._quantize.evaluate import Evaluation
from trelliq._terminal import printable

_FORMATS = (".png", ".svg", ".pdf")
_MARKERS = "os^DvPX"
# A logarithmic axis has no zero, and less than this is rounding.
_LEAST_KL = 1e-7


def check_plot(path: Path) -> None:
    """Before the work, so that it isn't lost."""
    if path.suffix.lower() not in _FORMATS:
        raise ArgumentError(f"The plot's name must end in {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}, not {path}.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ArgumentError(f"Can't write the plot to {path}. Give a file in a folder that exists.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ArgumentError("A plot needs matplotlib. Install it with `pip install matplotlib`.")


def save_plot(evaluation: Evaluation, path: Path) -> None:
    from matplotlib.figure import Figure

    unit, scale = ("GiB", 2**30) if max(score.file_bytes for score in evaluation.models) >= 2**30 else ("MiB", 2**20)
    figure = Figure(figsize=(7, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    marks = [
        axes.scatter(score.file_bytes / scale, max(score.kl or 0, _LEAST_KL), marker=marker, zorder=2)
        for score, marker in zip(evaluation.models, itertools.cycle(_MARKERS))
    ]
    labels = [f"{_short(score.model)}, {score.bits_per_weight:.2f} bits" for score in evaluation.models]
    for text in figure.legend(marks, labels, loc="outside lower center", ncols=2, fontsize=8, frameon=False).texts:
        text.set_parse_math(False)
    axes.set(xlabel=f"Size of the weights ({unit})", ylabel="Mean KL divergence (nats)", yscale="log")
    axes.margins(0.15)
    axes.grid(which="both", alpha=0.25)
    reference = _short(evaluation.reference.model) if evaluation.reference else ""
    axes.set_title(f"Against {reference}, on {evaluation.tokens:,} tokens", parse_math=False)
    figure.savefig(path)


def _short(model: str) -> str:
    return printable(Path(model).name or model).encode(errors="replace").decode()
