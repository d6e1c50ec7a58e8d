"""Progress with time remaining: a bar in a terminal, an occasional line in a job's log."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Protocol

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_LINE_SECONDS = 30
# The first steps are slow, so no time left is given until this many seconds or this share of the work is seen.
_STEADY_SECONDS, _STEADY_SHARE = 20, 0.05


Rows = Sequence[Sequence[str]]


class Update(Protocol):
    def __call__(self, done: float, note: str = "", table: Rows = ()) -> None:
        """The first row of `table` holds its headings."""


@contextmanager
def progress_bar(title: str, total: float) -> Iterator[Update]:
    console = Console(stderr=True, highlight=False, markup=False)
    began = printed = time.monotonic()
    first: tuple[float, float] | None = None

    live = Live(f"{title}: starting", console=console, transient=True)
    with live if console.is_terminal else nullcontext():

        def update(done: float, note: str = "", table: Rows = ()) -> None:
            nonlocal first, printed
            now = time.monotonic()
            # The rate counts from the first work seen, so that start-up and resumed work do not skew it.
            if first is None and done > 0:
                first = now, done
            left = ""
            seconds, work = (now - first[0], done - first[1]) if first else (0, 0)
            if work > 0 and (seconds >= _STEADY_SECONDS or work >= _STEADY_SHARE * total):
                left = f", {_clock((total - done) * seconds / work)} left"
            status = f"{done / max(total, 1):.0%} after {_clock(now - began)}{left}  {note}".rstrip()
            if console.is_terminal:
                line = Table.grid(padding=(0, 1))
                line.add_row(Text(title), ProgressBar(total, done, width=20), Text(status))
                live.update(Group(line, *map(Text, _aligned(table))))
            elif now - printed >= _LINE_SECONDS:
                printed = now
                console.print(f"{title}: {status}", *_aligned(table), sep="\n", soft_wrap=True)

        yield update


def _aligned(table: Rows) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(["", name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
        for name, *figures in table
    ]


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(max(seconds, 0))))
