"""Warnings about data in a run of several workers: the first worker gives each of them once.

Most are raised by every worker, but one about a single file or row is raised only by its reader.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from esmm.distributed import ProcessGroup
from esmm.errors import DataWarning

# Not a context variable, since the threads that read columns would not see one.
_runs: list[tuple[ProcessGroup, list[str]]] = []


def held_for_leader(message: str) -> bool:
    """Record a warning. True if this process must leave it to the first worker."""
    for process_group, messages in _runs:
        messages.append(message)
        if not process_group.is_leader:
            return True
    return False


@contextmanager
def pooled_warnings(process_group: ProcessGroup) -> Iterator[None]:
    """Once the work is done, the first worker gives the warnings that only the others raised."""
    messages: list[str] = []
    _runs.append((process_group, messages))
    try:
        yield
    finally:
        _runs.pop()
    given, *of_others = process_group.gather(list(dict.fromkeys(messages)))
    if process_group.is_leader:
        for message in dict.fromkeys(m for held in of_others for m in held if m not in given):
            warnings.warn(message, DataWarning, stacklevel=2)
