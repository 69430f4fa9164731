"""Progress bars, notices and warnings. Outside `shown()`, only warnings appear."""

import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.text import Text

from esmm.distributed import current_process_group, held_for_leader
from esmm.errors import DataWarning
from esmm.runtime.url_names import with_urls

SECONDS_BETWEEN_LINES = 15  # Without a terminal, progress is printed as lines.
SECONDS_BETWEEN_REDRAWS = 0.1  # in a notebook
MIN_ROWS_FOR_BAR = 5000

Rows = TypeVar("Rows", bound=Sized)
_shown = ContextVar("shown", default=False)
_handler = ContextVar[Callable[[str], None] | None]("handler", default=None)


def literal_console(*, stderr: bool = False) -> Console:
    """Return a console that prints the user's text literally, without markup or emoji codes."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 120
    return console


@contextmanager
def shown(enabled: bool = True) -> Iterator[None]:
    """Show progress and notices within the block. In a process group, only the leader does."""
    token = _shown.set(enabled and current_process_group().is_leader)
    try:
        yield
    finally:
        _shown.reset(token)


def is_shown() -> bool:
    return _shown.get()


def notice(message: str) -> None:
    """Print information that `quiet` hides. Use `warn` for problems with the data."""
    if is_shown():
        sys.stderr.write(f"{with_urls(message)}\n")  # A progress bar prints this above itself.


@contextmanager
def warnings_to(handler: Callable[[str], None]) -> Iterator[None]:
    """Send the messages of `warn` to `handler` instead of Python's warnings."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def warn(message: str) -> None:
    """Report data that was not used, or that may make a result wrong."""
    message = with_urls(message)
    if handler := _handler.get():
        handler(message)
    elif not held_for_leader(message):
        warnings.warn(message, DataWarning, stacklevel=2)


class _ThroughputColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        text = f"{task.completed:,.0f} rows"
        if task.elapsed and task.completed:
            rate = task.completed / task.elapsed
            text += f", {rate:,.0f} rows/s"
            if task.total and task.total > task.completed:
                text += f", {timedelta(seconds=round((task.total - task.completed) / rate))} left"
        return Text(text)


@contextmanager
def bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, and yield a function that advances it by a number of rows."""
    if not is_shown() or (total is not None and total < MIN_ROWS_FOR_BAR):
        yield lambda rows: None
        return
    console = literal_console(stderr=True)
    animated = console.is_interactive and not console.is_jupyter
    columns = TextColumn(label, markup=False), BarColumn(), _ThroughputColumn()
    progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = progress.add_task(label, total=total)
    last_line, drawn = time.monotonic(), ""

    def advance(rows: int) -> None:
        nonlocal last_line, drawn
        progress.advance(task, rows)
        seconds = SECONDS_BETWEEN_REDRAWS if console.is_jupyter else SECONDS_BETWEEN_LINES
        if not animated and time.monotonic() - last_line > seconds:
            last_line, throughput = time.monotonic(), _ThroughputColumn().render(progress.tasks[0])
            if console.is_jupyter:  # Rich's own bar needs ipywidgets, which a notebook may lack
                filled = "█" * int(progress.tasks[0].percentage / 5)
                drawn = f"{label} {filled:░<20} {throughput}".ljust(len(drawn))
                print(f"\r{drawn}", end="", file=sys.stderr, flush=True)
            else:
                notice(f"{label}: {throughput}")

    if animated:
        with progress:
            yield advance
    else:
        yield advance
        sys.stderr.write(f"\r{' ' * len(drawn)}\r" * bool(drawn))


def track(label: str, batches: Iterable[Rows], total: int | None) -> Iterator[Rows]:
    """Yield `batches` while a progress bar counts their rows."""
    with bar(label, total) as advance:
        for batch in batches:
            yield batch
            advance(len(batch))
