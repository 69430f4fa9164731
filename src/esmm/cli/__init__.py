"""The `esmm` command: its entry point, and how errors and warnings are printed."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence

from cyclopts import CycloptsError

from esmm.cli import deploy as deploy  # adds its commands
from esmm.cli.commands import app
from esmm.cli.unused_packages import hide_unused_packages
from esmm.errors import FULL_DISK, DataWarning, EsmmError, is_out_of_memory

BAD_INPUT, BAD_USAGE, INTERRUPTED = 1, 2, 130


def main() -> None:
    # A scheduler stops a job with SIGTERM, which should clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    hide_unused_packages()
    # Imports create many objects and no garbage, so collecting often or at exit wastes time.
    gc.set_threshold(200_000)
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Run one command. An error that the user can fix gives one message and a non-zero status."""
    try:
        with warnings.catch_warnings(action="always", category=DataWarning):
            warnings.showwarning = _warning_printer()
            app(arguments, exit_on_error=False, print_error=False, result_action="return_none")
        sys.stdout.flush()
    except CycloptsError as error:
        return _fail(f"{error} See --help.", BAD_USAGE)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BAD_INPUT
    except KeyboardInterrupt:
        return _fail("Interrupted.", INTERRUPTED)
    except Exception as error:
        if (message := _message(error)) is None:
            raise
        return _fail(message)
    return 0


def _message(error: Exception) -> str | None:
    """Return the message for the user, or None for a bug, which keeps its traceback."""
    if is_out_of_memory(error):
        return "Out of memory. Raise --min-count, or lower --dim, --batch-size or --workers."
    if isinstance(error, EsmmError):
        return str(error)
    if isinstance(error, OSError):
        is_disk_full = error.errno in FULL_DISK
        remedy = " Free some space, or choose another place with --out or --scratch." * is_disk_full
        where = f": {error.filename}" if error.filename else ""
        return f"{error.strerror or error}{where}.{remedy}"
    return None


def _warning_printer() -> Callable[..., None]:
    """Print each distinct warning once. Python forgets what it showed when filters change."""
    shown: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if (line := " ".join(str(message).splitlines())) not in shown:
            shown.add(line)
            # A progress bar takes over `sys.stderr`, and puts what is written there above itself.
            sys.stderr.write(f"Warning: {line}\n")

    return show


def _fail(message: str, status: int = BAD_INPUT) -> int:
    print(f"esmm: {message}", file=sys.stderr)
    return status
