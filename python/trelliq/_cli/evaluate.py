"""`trelliq eval`."""

import argparse
import dataclasses
import json
from pathlib import Path

from trelliq._cli import arguments
from trelliq._errors import ArgumentError
from trelliq._quantize.evaluate import Evaluation, Score, evaluate
from trelliq._quantize.plot import check_plot, save_plot
from trelliq._sizes import size
from trelliq._terminal import printable

SUMMARY = "Measure perplexity, and KL divergence and top-1 agreement against a reference."

_COLUMNS = ("Model", "Bits", "Size", "Perplexity", "KL", "Median", "99th pct", "Top-1")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help="a folder, or a Hub id as owner/name[@revision]")
    parser.add_argument("--against", metavar="SOURCE", help="the reference: their source, or another quantization")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--plot", metavar="FILE", type=Path, help="draw KL against size, as PNG, SVG or PDF")
    group = parser.add_argument_group("text", "By default the reference writes it, or else the first model.")
    group.add_argument("--text", metavar="TEXT", help="a file of text, JSON or JSON Lines, or a folder of them")
    group.add_argument("--rows", metavar="N", type=int, default=32, help="the most text, in full rows (default: 32)")
    group.add_argument("--row-tokens", metavar="N", type=int, default=512, help="their length (default: 512)")
    arguments.add_processor(parser.add_argument_group("device"))


def run(args: argparse.Namespace) -> None:
    if args.plot is not None:
        if args.against is None:
            raise ArgumentError("--plot draws the divergence from a reference. Name one with --against.")
        check_plot(args.plot)
    result = evaluate(
        args.models,
        args.against,
        text=args.text,
        rows=args.rows,
        row_tokens=args.row_tokens,
        device=args.device,
        kernels=args.kernels,
        threads=args.threads,
    )
    print(json.dumps(dataclasses.asdict(result), indent=2) if args.json else printable(_table(result)))
    if args.plot is not None:
        save_plot(result, args.plot)


def _table(result: Evaluation) -> str:
    scores = [*result.models, *([result.reference] if result.reference else [])]
    table = [list(_COLUMNS if result.reference else _COLUMNS[:4]), *map(_cells, scores)]
    widths = [max(len(row[column]) for row in table if column < len(row)) for column in range(len(table[0]))]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table]
    origin = f", written by {result.written_by}" if result.written_by else ""
    return "\n".join([*lines, "", f"On {result.tokens:,} tokens{origin}."])


def _cells(score: Score) -> list[str]:
    cells = [score.model, f"{score.bits_per_weight:.2f}", size(score.file_bytes), f"{score.perplexity:.4f}"]
    if score.kl is None:
        return cells
    return [
        *cells,
        *(f"{kl:.5f}" for kl in (score.kl, score.kl_median, score.kl_99th_percentile)),
        f"{score.top1_agreement:.2%}",
    ]
