"""Progress, notices and warnings. Only warnings are shown outside `shown()`."""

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

from esmm.distributed import current_process_group
from esmm.distributed.warnings import held_for_leader
from esmm.errors import DataWarning

SECONDS_BETWEEN_LINES = 15  # where there is no terminal to animate
WORTH_A_BAR = 5000  # rows

Rows = TypeVar("Rows", bound=Sized)
_shown = ContextVar("shown", default=False)
_handler = ContextVar[Callable[[str], None] | None]("handler", default=None)


def plain_console(*, stderr: bool = False) -> Console:
    """A console that shows users' text as it is, whatever brackets or colons it holds."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 120
    return console


@contextmanager
def shown(enabled: bool = True) -> Iterator[None]:
    token = _shown.set(enabled and current_process_group().is_leader)
    try:
        yield
    finally:
        _shown.reset(token)


def is_shown() -> bool:
    return _shown.get()


def notice(message: str) -> None:
    if is_shown():
        sys.stderr.write(f"{message}\n")  # a progress bar puts this above itself


@contextmanager
def warnings_to(handler: Callable[[str], None]) -> Iterator[None]:
    """Give the messages of `warn` to `handler`, and not to Python's warnings."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def warn(message: str) -> None:
    """Report data that was not used, or that may make a result wrong."""
    if handler := _handler.get():
        handler(message)
    elif not held_for_leader(message):
        warnings.warn(message, DataWarning, stacklevel=2)


class _Pace(ProgressColumn):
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
    """Yield a function that counts rows as done."""
    if not is_shown() or (total is not None and total < WORTH_A_BAR):
        yield lambda rows: None
        return
    console = plain_console(stderr=True)
    animated = console.is_interactive or console.is_jupyter
    columns = TextColumn(label, markup=False), BarColumn(), _Pace()
    progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = progress.add_task(label, total=total)
    last_line = time.monotonic()

    def advance(rows: int) -> None:
        nonlocal last_line
        progress.advance(task, rows)
        if not animated and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            notice(f"{label}: {_Pace().render(progress.tasks[0])}")
            last_line = time.monotonic()

    if animated:
        with progress:
            yield advance
    else:
        yield advance


def track(label: str, batches: Iterable[Rows], total: int | None) -> Iterator[Rows]:
    with bar(label, total) as advance:
        for batch in batches:
            yield batch
            advance(len(batch))
