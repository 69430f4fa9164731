"""The processes that share one run, over `torch.distributed`. Most runs have a team of one.

Every worker runs the same code and ends with the same results; only the first one writes them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from esmm.errors import EsmmError, WorkerError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

Value = TypeVar("Value")
Array = TypeVar("Array", bound="NDArray[Any]")


class ProcessGroup(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the workers of this machine

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def share(self) -> slice:
        """Of a list of equal jobs."""
        return slice(self.rank, None, self.size)

    def gather(self, own: Value) -> list[Value]:
        """Every worker's value, in the order of their ranks."""
        if self.size == 1:
            return [own]
        found: list[Any] = [None] * self.size
        with _collective() as distributed:
            distributed.all_gather_object(found, own)
        return found

    def results(self, work: Callable[[], Value]) -> list[Value]:
        """Every worker's result. A fault in the input that one of them meets stops them all."""
        if self.size == 1:
            return [work()]
        try:
            own: Value | Exception = work()
        except (EsmmError, OSError, MemoryError) as error:
            own = error
        results = []
        for result in self.gather(own):
            if isinstance(result, Exception):
                raise result
            results.append(result)
        return results

    def from_leader(self, work: Callable[[], Value]) -> Value:
        """For work whose last digits might differ between machines."""
        results: list[Any] = self.results(work if self.is_leader else lambda: None)
        return results[0]  # type: ignore[no-any-return]

    def summed(self, array: Array) -> Array:
        """In place."""
        if self.size > 1:
            import torch

            self.sum_tensor(torch.from_numpy(array))
        return array

    def sum_tensor(self, tensor: "Tensor") -> None:
        with _collective() as distributed:
            distributed.all_reduce(tensor)

    def gather_tensor(self, own: "Tensor") -> "Tensor":
        """Tensors of one shape, end to end."""
        found = own.new_empty(self.size * len(own), *own.shape[1:])
        with _collective() as distributed:
            distributed.all_gather(list(found.chunk(self.size)), own)
        return found


SINGLE_PROCESS = ProcessGroup()
_current = ContextVar("team", default=SINGLE_PROCESS)


def current_process_group() -> ProcessGroup:
    return _current.get()


@contextmanager
def as_part_of(process_group: ProcessGroup) -> Iterator[None]:
    token = _current.set(process_group)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def _collective() -> Iterator[Any]:
    import torch.distributed

    try:
        yield torch.distributed
    except RuntimeError as error:
        raise WorkerError(
            "Another worker has stopped or can't be reached, so this one stops too. With "
            "--checkpoints, the same command resumes."
        ) from error
