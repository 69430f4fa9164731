"""Work on several columns at once. Arrow and NumPy release the interpreter's lock."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

WORTH_THREADS = 2000  # rows

Item = TypeVar("Item")
Result = TypeVar("Result")


def for_each(work: Callable[[Item], Result], items: Sequence[Item], rows: int) -> list[Result]:
    """Results, and the first error, come in the order of `items`."""
    if rows < WORTH_THREADS or min(len(items), pa.cpu_count()) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(work, items))
