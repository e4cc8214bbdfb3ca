"""Notes and progress on standard error, and text that is safe to show."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Every escape sequence starts with a C0 or C1 control. Each goes singly, so it can't hide across two pieces of text.
_CONTROLS = {code: None for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}


def printable(text: str) -> str:
    """Text from a model or a file, without the characters that a terminal would obey."""
    return text.translate(_CONTROLS)


def stderr_is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def note(message: str) -> None:
    if sys.stderr is not None:
        print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def progress_bar(label: str, *, enabled: bool) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the bytes done and in all. It draws only on a terminal, and leaves nothing behind."""
    if not (enabled and stderr_is_terminal()):
        yield lambda done, total: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress

    with Progress(
        label,
        BarColumn(),
        DownloadColumn(binary_units=True),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None, refresh=True)
