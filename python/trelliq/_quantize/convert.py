"""Making an EXL3 checkpoint."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from trelliq import _checks, _core, _terminal
from trelliq._errors import ArgumentError, CheckpointError
from trelliq._info import ModelInfo, model_info
from trelliq._load import checked_cache, device_options
from trelliq._locate import locate
from trelliq._quantize.documents import Text, digest, read_documents
from trelliq._quantize.openings import openings_for
from trelliq._quantize.records import Document
from trelliq._quantize.rows import find_tokenizer, rows_of
from trelliq._quantize.stages import Report, reporting
from trelliq._quantize.writing import write_rows
from trelliq._sizes import size

_SIZE = re.compile(r"\s*(\d{1,9}(?:\.\d+)?)\s*([KMGT])(?:I?B)?\s*", re.IGNORECASE | re.ASCII)
_LITTLE_TEXT = 16_384  # Tokens.
_NO_TOKENIZER = (
    "The source has no tokenizer.json, so it can't write in its chat template, and the result will take only token "
    "ids. To make one, load the tokenizer with transformers and call save_pretrained()."
)


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    bits: float | None = None,
    *,
    fit: int | str | None = None,
    context: int | None = None,
    cache: str | None = None,
    mix: bool = False,
    head_bits: int = 6,
    mtp_bits: int = 4,
    half_rates: bool = False,
    embedding_bits: int = 16,
    tower_bits: int = 16,
    calibration: Text | None = None,
    writer: str | os.PathLike[str] | None = None,
    rows: int | None = None,
    row_tokens: int = 512,
    seed: int = 0,
    shard_size: int | str = "8GiB",
    revision: str | None = None,
    device: str = "auto",
    kernels: str = "auto",
    threads: int | None = None,
    progress: bool | Report = True,
) -> ModelInfo:
    """Quantizes a model to EXL3, and describes the result. The same call resumes a conversion that was stopped.

    Args:
        source: A folder or a Hub id, with F16, BF16, F32, FP8 or MXFP4 weights.
        output: A new or empty folder.
        bits: The mean over the layers' matrices, from 1.5 to 8.
        fit: In place of `bits`: a card's memory, in bytes or as in "24GiB". It takes the highest rate that fits.
        context: With `fit`: the tokens to leave room for. By default 8,192.
        cache: With `fit`: the type of their cache. By default "f16".
        mix: Lets rates differ between matrices even where one rate gives `bits`. That lowers the error.
        head_bits: 1 to 8, or 16.
        mtp_bits: 1 to 8, or 0 to leave an MTP layer out.
        half_rates: Also uses 1.5, 2.5 and 3.5 bits for single matrices. ExLlamaV3 1.4.1 can't load the result.
        embedding_bits: 1 to 8 quantizes the embedding, which ExLlamaV3 1.4.1 can't load.
        tower_bits: Likewise for a vision tower.
        calibration: A file, a folder, or a list of strings, token ids or conversations. By default the source writes.
        writer: A smaller model that writes the text instead.
        rows: Of calibration text. By default 128, and up to 512 for wide models.
        row_tokens: The length of each.
        seed: Of the text that is written.
        shard_size: The most in one file.
        revision: The source's branch, tag or commit on the Hub.
        device: As in `load`, but not a list; so are `kernels` and `threads`.
        progress: Whether to report on standard error; or a function of a stage's name and its work done and in all.
    """
    options = _core.ConvertOptions()
    options.bits = None if bits is None else _checks.number("bits", bits)
    options.fit = _fit(fit, context, cache)
    options.mix = _checks.flag("mix", mix)
    options.head_bits = _checks.integer("head_bits", head_bits, -_checks.INT_MAX)
    options.mtp_bits = _checks.integer("mtp_bits", mtp_bits, -_checks.INT_MAX)
    options.half_rates = _checks.flag("half_rates", half_rates)
    options.embedding_bits = _checks.integer("embedding_bits", embedding_bits, -_checks.INT_MAX)
    options.tower_bits = _checks.integer("tower_bits", tower_bits, -_checks.INT_MAX)
    options.calibration.rows = None if rows is None else _checks.integer("rows", rows, 1)
    options.calibration.row_tokens = _checks.integer("row_tokens", row_tokens, 2)
    options.seed = _checks.integer("seed", seed, 0, 2**62)
    options.shard_bytes = _bytes("shard_size", shard_size)
    options.device = device_options(device, kernels, threads)
    target = _output_folder(output)
    _core.check_conversion(target, options)
    if calibration is not None and writer is not None:
        raise ArgumentError("Give calibration text or a model to write it, not both.")
    documents = None if calibration is None else read_documents("calibration", calibration, target)

    with reporting(progress) as report:
        folder = locate(source, revision, progress=progress is True)
        text: Callable[[int, int], list[list[int]]] | None = None
        if documents is not None:
            options.calibration.name = f"text {digest(documents)}"
            text = _given_text(documents, folder, warns=progress is True)
        elif writer is not None:
            author = locate(writer, None, progress=progress is True)
            options.calibration.name = f"by {author.resolve().name!a}"
            text = _written_text(author, folder, options, report)
        else:
            _core.inspect(folder, "f16")  # If the whole model is wrong, that is the thing to say.
            options.calibration.openings = openings_for(find_tokenizer(folder), seed, row_tokens)

        def on_plan(mean_bits: float, file_bytes: int) -> None:
            if progress is not True:
                return
            if fit is not None:
                _terminal.note(f"{mean_bits:.2f} bits a weight fit. The files will take about {size(file_bytes)}.")
            if not (folder / "tokenizer.json").is_file():
                _terminal.note(_NO_TOKENIZER)

        return model_info(_core.convert(folder, target, options, text, on_plan, report))


def _bytes(name: str, given: object) -> int:
    """A GB is a GiB, as it is on a card's box."""
    match = _SIZE.fullmatch(given) if isinstance(given, str) else None
    count = float(match[1]) * 1024 ** (1 + "KMGT".index(match[2].upper())) if match else _checks.plain(given)
    if isinstance(count, bool) or not isinstance(count, int | float) or not 1 <= count < 2**62:
        raise _checks.invalid(name, "a size in KiB, MiB, GiB or TiB, such as '24GiB'", given)
    return int(count)


def _fit(memory: int | str | None, context: int | None, cache: str | None) -> _core.Fit | None:
    if memory is None:
        if context is not None or cache is not None:
            raise ArgumentError("context and cache only say what to leave room for with fit. Give fit, or neither.")
        return None
    tokens = 8192 if context is None else _checks.integer("context", context, 1)
    return _core.Fit(_bytes("fit", memory), tokens, checked_cache("f16" if cache is None else cache))


def _output_folder(output: object) -> Path:
    name = os.fspath(output) if isinstance(output, os.PathLike) else output
    if not isinstance(name, str) or not name or "\0" in name:
        raise _checks.invalid("The output", "a new or empty folder", output)
    return Path(os.path.expanduser(name))


def _given_text(documents: list[Document], source: Path, *, warns: bool) -> Callable[[int, int], list[list[int]]]:
    def text(rows: int, row_tokens: int) -> list[list[int]]:
        found = rows_of(documents, source, rows, row_tokens)
        tokens = sum(map(len, found))
        if warns and tokens < min(_LITTLE_TEXT, rows * row_tokens // 2):
            _terminal.note(f"The calibration text has only {tokens:,} tokens. {rows * row_tokens:,} would do better.")
        return found

    return text


def _written_text(
    author: Path, source: Path, options: _core.ConvertOptions, report: Report
) -> Callable[[int, int], list[list[int]]]:
    def text(rows: int, row_tokens: int) -> list[list[int]]:
        own, theirs = find_tokenizer(author), find_tokenizer(source)
        if own is None or theirs is None:
            raise CheckpointError(f"{source if own else author} has no tokenizer.json to pass text by. Add it.")
        written = write_rows(author, rows, row_tokens, options.seed, options.device, report)
        # A model of the same family keeps its chat's control tokens. Another's would be noise.
        if all(own.decode(row) == theirs.decode(row) for row in written):
            return written
        return rows_of([own.decode(row, skip_special_tokens=True) for row in written], source, rows, row_tokens)

    return text
