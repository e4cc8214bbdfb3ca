"""Text that a model writes."""

from pathlib import Path

from trelliq import _core
from trelliq._quantize.openings import openings_for
from trelliq._quantize.rows import find_tokenizer
from trelliq._quantize.stages import Report


def write_rows(
    model: Path, rows: int, row_tokens: int, seed: int, device: _core.DeviceOptions, report: Report
) -> list[list[int]]:
    row_tokens = min(row_tokens, _core.inspect(model, "f16").max_context)
    openings = openings_for(find_tokenizer(model), seed, row_tokens)
    return _core.write_rows(model, openings, rows, row_tokens, seed, device, report)
