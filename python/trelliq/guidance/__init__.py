"""A model for the guidance library. It needs the extra: `pip install "trelliq[guidance]"`."""

import importlib.util

if importlib.util.find_spec("guidance") is None:
    raise ModuleNotFoundError('trelliq.guidance needs guidance: pip install "trelliq[guidance]"', name="guidance")

from trelliq.guidance._model import Model

__all__ = ["Model"]
