"""Run the command line, and end it with SIGKILL at a function's n-th call.

Usage: python killed.py OWNER FUNCTION N ARGUMENT...
"""

import itertools
import os
import pkgutil
import signal
import sys

from esmm.cli import main

owner, name, last = pkgutil.resolve_name(sys.argv.pop(1)), sys.argv.pop(1), int(sys.argv.pop(1))
function, calls = getattr(owner, name), itertools.count(1)


def deadly(*arguments, **options):
    if next(calls) == last:
        os.kill(os.getpid(), signal.SIGKILL)
    return function(*arguments, **options)


setattr(owner, name, deadly)
main()
