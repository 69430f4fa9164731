"""The group of processes that share one run, built on `torch.distributed`.

Every worker runs the same code and ends with the same results, but only the leader (rank 0) writes
them. Most runs have a group of one process, which never imports PyTorch here.

Rows are sharded round-robin, in blocks. A worker may ask for the others' rows at any time, and
they answer when they next reach `ask` or `gather`. That needs no thread and no socket of its own.
"""

import itertools
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from esmm.errors import DataWarning, EsmmError, WorkerError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    Rows = NDArray[np.int64]

Value = TypeVar("Value")
Array = TypeVar("Array", bound="NDArray[Any]")

BLOCK_ROWS = 64  # so many neighbouring rows go to one worker

_answerers: dict[int, Callable[..., Any]] = {}
_keys = itertools.count()
_asking = threading.Lock()


class ProcessGroup(NamedTuple):
    """This worker's place in the group, and the collectives that all workers must call alike."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # the rank among the workers on this machine

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def ranks_of(self, rows: "Rows") -> "Rows":
        return rows // BLOCK_ROWS % self.size

    def owned(self, rows: "Rows") -> "Rows | slice":
        """Where in `rows` this worker's own are."""
        return (self.ranks_of(rows) == self.rank).nonzero()[0] if self.size > 1 else slice(None)

    def own(self, rows: "Rows") -> "Rows":
        return rows[self.owned(rows)]

    def places_in_shard(self, rows: "Rows") -> "Rows":
        """Where their owner stores these rows."""
        return (
            rows // (BLOCK_ROWS * self.size) * BLOCK_ROWS + rows % BLOCK_ROWS
            if self.size > 1
            else rows
        )

    def shard_length(self, rows: int) -> int:
        """How many of so many `rows` this worker owns."""
        rounds, rest = divmod(rows, BLOCK_ROWS * self.size)
        return rounds * BLOCK_ROWS + min(max(rest - BLOCK_ROWS * self.rank, 0), BLOCK_ROWS)

    @contextmanager
    def answering(self, answer: Callable[..., Any]) -> Iterator[int]:
        """Let the others `ask` for the results of `answer`, by the key that this yields."""
        key = self.gather(next(_keys))[0]
        _answerers[key] = answer
        try:
            yield key
        finally:
            del _answerers[key]

    def ask(self, key: int, *arguments: Any) -> list[Any]:
        """Return every worker's answer. Unlike a collective, one worker may call this alone."""
        with _asking:
            return self._answer_round((key, arguments))

    def wait_for_others(self) -> None:
        """Answer the other workers' questions until they have all come this far."""
        while self.size > 1 and _answerers and self._answer_round(None):
            pass

    def _answer_round(self, question: Any) -> list[Any]:
        """Return each worker's answer to `question`, or nothing if no worker has a question."""
        if not any(questions := self._exchange([question] * self.size)):
            return []
        return self._exchange([asked and _answerers[asked[0]](*asked[1]) for asked in questions])

    def _exchange(self, values: list[Any]) -> list[Any]:
        """Send each worker its value, and return what each has sent.

        This is an all-to-all, which PyTorch has for tensors and not for objects.
        """
        import torch

        peers, received = [rank for rank in range(self.size) if rank != self.rank], list(values)
        distinct = {id(values[peer]): values[peer] for peer in peers}
        pickled = {key: bytearray(pickle.dumps(value, 5)) for key, value in distinct.items()}
        with _collective() as distributed:
            sending = []
            for peer in peers:
                data = torch.frombuffer(pickled[id(values[peer])], dtype=torch.uint8)
                length = torch.tensor(len(data), device="cpu")  # whatever the default device is
                sending += [distributed.isend(length, peer), distributed.isend(data, peer)]
            for peer in peers:
                distributed.recv(length := torch.tensor(0, device="cpu"), peer)
                message = bytearray(int(length))
                distributed.recv(torch.frombuffer(message, dtype=torch.uint8), peer)
                received[peer] = pickle.loads(message)
            for each in sending:
                each.wait()
        return received

    def gather(self, value: Value) -> list[Value]:
        """Return every worker's value, in the order of their ranks."""
        if self.size == 1:
            return [value]
        self.wait_for_others()
        return self._exchange([value] * self.size)

    def results(self, work: Callable[[], Value]) -> list[Value]:
        """Run `work` on every worker, and gather the results.

        If one worker meets bad input or runs out of a resource, all workers raise its error.
        """
        if self.size == 1:
            return [work()]
        try:
            local_result: Value | Exception = work()
        except (EsmmError, OSError, MemoryError) as error:
            local_result = error
        results = []
        for result in self.gather(local_result):
            if isinstance(result, Exception):
                raise result
            results.append(result)
        return results

    def from_leader(self, work: Callable[[], Value]) -> Value:
        """Run `work` on the leader and broadcast its result, which could differ by machine."""
        results: list[Any] = self.results(work if self.is_leader else lambda: None)
        return results[0]  # type: ignore[no-any-return]

    def summed(self, array: Array) -> Array:
        """Sum `array` over all workers in place, and return it."""
        if self.size > 1:
            import torch

            self.wait_for_others()
            self.sum_tensor(torch.from_numpy(array))
        return array

    def sum_tensor(self, tensor: "Tensor") -> None:
        """Sum `tensor` over all workers in place. No worker may still have a question."""
        with _collective() as distributed:
            distributed.all_reduce(tensor)

    def gather_tensor(self, tensor: "Tensor") -> "Tensor":
        """Concatenate the workers' tensors of one shape. No worker may still have a question."""
        gathered = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])
        with _collective() as distributed:
            distributed.all_gather(list(gathered.chunk(self.size)), tensor)
        return gathered


SINGLE_PROCESS = ProcessGroup()
_current = ContextVar("process_group", default=SINGLE_PROCESS)
# The warnings of each run in progress. A new thread would not see a context variable, so this is
# a global.
_runs: list[tuple[ProcessGroup, list[str]]] = []


def current_process_group() -> ProcessGroup:
    return _current.get()


@contextmanager
def use_process_group(process_group: ProcessGroup) -> Iterator[None]:
    """Make `process_group` the current one for the duration of the block."""
    token = _current.set(process_group)
    try:
        yield
    finally:
        _current.reset(token)


def held_for_leader(message: str) -> bool:
    """Record a warning, and return whether this process must leave it to the leader to emit."""
    for process_group, messages in _runs:
        messages.append(message)
        if not process_group.is_leader:
            return True
    return False


@contextmanager
def pooled_warnings(process_group: ProcessGroup) -> Iterator[None]:
    """When the block ends, have the leader emit the data warnings that only other workers raised.

    Most warnings are raised by every worker, but a warning about a single file or row is raised
    only by the worker that reads it.
    """
    messages: list[str] = []
    _runs.append((process_group, messages))
    try:
        yield
    finally:
        _runs.pop()
    emitted, *other_workers = process_group.gather(list(dict.fromkeys(messages)))
    if process_group.is_leader:
        for message in dict.fromkeys(
            text for texts in other_workers for text in texts if text not in emitted
        ):
            warnings.warn(message, DataWarning, stacklevel=2)


@contextmanager
def _collective() -> Iterator[Any]:
    """Yield `torch.distributed`, and turn a failed collective into a `WorkerError`."""
    import torch.distributed

    try:
        yield torch.distributed
    except RuntimeError as error:
        raise WorkerError(
            "Another worker has stopped or can't be reached, so this one stops too. With "
            "--checkpoints, the same command resumes."
        ) from error
