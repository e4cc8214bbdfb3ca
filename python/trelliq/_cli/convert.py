"""`trelliq convert`."""

import argparse
import json
import os
import re
import time
from pathlib import Path

from trelliq._cli import arguments
from trelliq._errors import ArgumentError
from trelliq._quantize.convert import convert
from trelliq._quantize.stages import duration
from trelliq._sizes import size
from trelliq._terminal import note

SUMMARY = "Quantize a model to EXL3. The same command resumes a conversion that was stopped."
# Outside quotes and paths, errors name these as Python does.
_ARGUMENT = re.compile(r"(?<!\S)((head|mtp|embedding|tower)_bits|half_rates|row_tokens|shard_size)(?= )")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder or a Hub id, in F16, BF16, F32, FP8 or MXFP4")
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument("--revision", metavar="REV", help="the branch, tag or commit of a Hub id")

    group = parser.add_argument_group("size")
    rate = group.add_mutually_exclusive_group(required=True)
    rate.add_argument("-b", "--bits", metavar="B", type=float, help="the layers' mean bits a weight, 1.5 to 8")
    rate.add_argument("--fit", metavar="SIZE", help="take the highest rate that runs on a card, as in 24GiB")
    group.add_argument("--context", metavar="N", type=int, help="with --fit: tokens to leave room for (default: 8192)")
    group.add_argument("--cache", metavar="TYPE", help="with --fit: the type of their cache (default: f16)")
    group.add_argument("--mix", action="store_true", help="mix rates even for whole --bits, for a lower error")
    group.add_argument("--head-bits", metavar="B", type=int, default=6, help="1 to 8, or 16 (default: 6)")
    group.add_argument("--mtp-bits", metavar="B", type=int, default=4, help="1 to 8, or 0 to drop it (default: 4)")
    group.add_argument("--shard-size", metavar="SIZE", default="8GiB", help="the most in one file (default: 8GiB)")

    group = parser.add_argument_group("newer features", "ExLlamaV3 1.4.1 can't load a model with any of these.")
    group.add_argument("--half-rates", action="store_true", help="also use 1.5, 2.5 and 3.5 bits for single matrices")
    group.add_argument("--embedding-bits", metavar="B", type=int, default=16, help="quantize the embedding: 1 to 8")
    group.add_argument("--tower-bits", metavar="B", type=int, default=16, help="quantize the vision tower: 1 to 8")

    group = parser.add_argument_group("calibration", "By default the source writes its own text.")
    group.add_argument("--calibration", metavar="TEXT", help="a file of text, JSON or JSON Lines, or a folder of them")
    group.add_argument("--writer", metavar="MODEL", help="a smaller model to write the text")
    group.add_argument("--rows", metavar="N", type=int, help="rows of text (default: 128, or more for a wide model)")
    group.add_argument("--row-tokens", metavar="N", type=int, default=512, help="their length (default: 512)")
    group.add_argument("--seed", metavar="N", type=int, default=0, help="of the text that is written (default: 0)")
    arguments.add_processor(parser.add_argument_group("device"))


def run(args: argparse.Namespace) -> None:
    started = time.monotonic()
    try:
        info = convert(**{name: value for name, value in vars(args).items() if name != "run"})
    except KeyboardInterrupt:
        note("Stopped. The same command goes on from here.")
        raise
    except ArgumentError as error:
        raise ArgumentError(_ARGUMENT.sub(lambda name: "--" + name[0].replace("_", "-"), str(error))) from None
    # The mean that was asked for, which counts the padding and leaves out routers.
    config = json.loads(Path(os.path.expanduser(args.output), "config.json").read_bytes())
    bits = config["quantization_config"]["bits"]
    note(
        f"Wrote {args.output} in {duration(time.monotonic() - started)}: {bits:.2f} bits a weight, "
        f"a head in {info.head_format}, and {size(info.weight_bytes)} of weights once loaded."
    )
