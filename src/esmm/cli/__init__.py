"""The command line: options in, text out."""

import errno
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from cyclopts import CycloptsError

from esmm import progress
from esmm.cli import deploy as deploy  # adds its commands
from esmm.cli.commands import app
from esmm.errors import DataWarning, EsmmError

BAD_INPUT, BAD_USAGE, INTERRUPTED = 1, 2, 130


def main() -> None:
    # A scheduler's stop tidies up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A waiting thread that spins for long starves the others where the cores are shared.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    # Imports make many objects and no garbage, and the collector would walk them again at exit.
    gc.set_threshold(200_000)
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Run one command. A fault that the user can mend is one message and a non-zero status."""
    try:
        with warnings.catch_warnings(action="default", category=DataWarning):
            warnings.showwarning = _show_warning
            app(arguments, exit_on_error=False, print_error=False, result_action="return_none")
        sys.stdout.flush()
    except CycloptsError as error:
        return _fail(f"{error} See --help.", BAD_USAGE)
    except EsmmError as error:
        return _fail(str(error))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BAD_INPUT
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = " Free some space, or choose another place with --out or --scratch." * full
        where = f": {error.filename}" if error.filename else ""
        return _fail(f"{error.strerror or error}{where}.{remedy}")
    except MemoryError:
        return _fail("Out of memory. Raise --min-count, or lower --dim.")
    except KeyboardInterrupt:
        return _fail("Interrupted.", INTERRUPTED)
    return 0


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    progress.plain_console(stderr=True).print(f"Warning: {message}", soft_wrap=True)


def _fail(message: str, status: int = BAD_INPUT) -> int:
    print(f"esmm: {message}", file=sys.stderr)
    return status
