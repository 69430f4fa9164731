"""Threads: a pool for several columns at once, as Arrow and NumPy release the GIL, and BLAS's."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import TypeVar

import pyarrow as pa

MIN_ROWS_FOR_THREADS = 2000
_THREAD_NAME = "esmm-pool"

Item = TypeVar("Item")
Result = TypeVar("Result")


def for_each(work: Callable[[Item], Result], items: Sequence[Item], rows: int) -> list[Result]:
    """Apply `work` to each item, on threads if there are enough `rows` to pay for them.

    The results are in the order of `items`. If several items fail, the first one's error is raised.
    """
    if rows < MIN_ROWS_FOR_THREADS or min(len(items), pa.cpu_count()) < 2 or _is_in_pool():
        return [work(item) for item in items]
    with ThreadPoolExecutor(pa.cpu_count(), _THREAD_NAME) as pool:
        context = copy_context()  # It holds the handler of warnings.
        return list(pool.map(lambda item: context.copy().run(work, item), items))


def _is_in_pool() -> bool:
    """Whether an outer call has all the cores at work already."""
    return threading.current_thread().name.startswith(_THREAD_NAME)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep NumPy's matrix products on one thread, which is enough for training's small ones.

    OpenBLAS's own threads spin while they wait, so on shared cores they would stall the run.
    """
    from threadpoolctl import ThreadpoolController

    with ThreadpoolController().select(threading_layer="pthreads").limit(limits=1):
        yield
