"""The options that several commands share."""

import argparse


def add_model(parser: argparse.ArgumentParser, also: str = "", *, optional: bool = False) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?" if optional else None,
        help=f"a folder, or a Hub id as owner/name[@revision]{also}",
    )
    parser.add_argument("--revision", metavar="REV", help="the branch, tag or commit of a Hub id")


def add_cache(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--cache", metavar="TYPE", default="f16", help="f16 (the default), fp8, q2 to q8, or as in k8v5"
    )


def add_drafting(parser: argparse.ArgumentParser, default: str) -> None:
    group = parser.add_argument_group("drafting", "It changes the speed, and never the reply.")
    group.add_argument(
        "--draft", metavar="D", default=default, help=f"auto, off, mtp, ngram or a small model (default: {default})"
    )
    group.add_argument("--max-drafts", metavar="N", type=int, help="the most drafts in a step (default: 3)")


def add_device(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("device")
    add_processor(group)
    group.add_argument("--context", metavar="N", type=int, help="the longest sequence (default: as many as fit)")
    add_cache(group)
    group.add_argument("--deterministic", action="store_true", help="the same bits in any batch; it slows a GPU")


def add_processor(group: argparse._ActionsContainer) -> None:
    group.add_argument("--device", metavar="D", default="auto", help="cpu, cuda or cuda:N (default: a GPU if any)")
    group.add_argument("--threads", metavar="N", type=int, help="CPU threads (default: one a core)")
    group.add_argument("--kernels", metavar="K", default="auto", help="force a code path: portable, avx2 or avx512")
