"""Forming a team: as torchrun's processes, or with helpers that this process starts."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from esmm.distributed import ProcessGroup, as_part_of, current_process_group
from esmm.distributed.memory import is_out_of_memory
from esmm.distributed.warnings import pooled_warnings
from esmm.errors import EsmmError, SettingsError, WorkerError

PATIENCE = timedelta(minutes=10)  # with a silent machine; a killed process is known at once
TO_GATHER = timedelta(minutes=1)

Result = TypeVar("Result")
_HELPER = "import esmm.estimator, esmm.training.run; esmm.distributed.joining.help_out()"
_OUT_OF_MEMORY = "out of memory"  # what a helper writes before it stops for that reason
_started_early: list["subprocess.Popen[bytes]"] = []


@contextmanager
def under_torchrun() -> Iterator[None]:
    """Join torchrun's other processes, if it started this one."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE") == "1":
        yield
        return
    process_group = ProcessGroup(
        *(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    )
    with _joined(process_group, init_method="env://"):
        yield


def start_early(workers: int) -> None:
    """So that the helpers import PyTorch while this process does."""
    if current_process_group().size == 1:
        _started_early.extend(_start_helper(workers) for _ in range(workers - 1))


def together(workers: int, job: Callable[[], Result]) -> Result:
    """Run `job` here and in `workers - 1` helpers. They meet through a file, and use loopback."""
    if workers == 1 or current_process_group().size > 1:
        return job()
    _loopback()  # fails before any helper is briefed
    try:
        packed = pickle.dumps(job)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise SettingsError(f"Other workers can't be given this run: {error}") from None
    with ExitStack() as stack:
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "meeting"
        helpers = [
            _started_early.pop() if _started_early else _start_helper(workers)
            for _ in range(1, workers)
        ]
        for rank, helper in enumerate(helpers, 1):
            stack.enter_context(helper)
            stack.callback(helper.kill)
            _brief(helper, (sys.path, ProcessGroup(rank, workers, rank), meeting, packed))
        try:
            with _on_this_machine(ProcessGroup(0, workers), meeting):
                return job()
        except WorkerError:
            if any(map(_ran_out_of_memory, helpers)):
                raise MemoryError("A worker ran out of memory.") from None
            raise


def help_out() -> None:
    """A helper's whole life. It says nothing: the first worker reports for all."""
    with suppress(EOFError, EsmmError, OSError, KeyboardInterrupt):
        sys.path[:], process_group, meeting, packed = pickle.load(sys.stdin.buffer)
        try:
            job = pickle.loads(packed)
        except (AttributeError, ImportError) as error:
            print(f"{error}. Define the objective in a module that can be imported.", flush=True)
            return
        print(flush=True)
        with _on_this_machine(process_group, meeting):
            try:
                job()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                print(_OUT_OF_MEMORY, flush=True)
                raise WorkerError(_OUT_OF_MEMORY) from None


def _start_helper(workers: int) -> "subprocess.Popen[bytes]":
    environment = os.environ | {"OMP_NUM_THREADS": str(_threads_each(workers))}
    pipe = subprocess.PIPE  # in a session of its own, so that Ctrl-C is for this process to handle
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _HELPER],
        stdin=pipe,
        stdout=pipe,
        env=environment,
        start_new_session=True,
    )


def _brief(helper: "subprocess.Popen[bytes]", orders: object) -> None:
    assert helper.stdin is not None
    assert helper.stdout is not None
    with suppress(BrokenPipeError), helper.stdin:
        pickle.dump(orders, helper.stdin)
    if (answer := helper.stdout.readline().decode()).strip() or not answer:
        raise WorkerError(f"A worker could not start: {answer.strip() or f'exit {helper.wait()}'}")


def _ran_out_of_memory(helper: "subprocess.Popen[bytes]") -> bool:
    assert helper.stdout is not None
    helper.kill()
    return helper.stdout.read().decode(errors="replace").rstrip().endswith(_OUT_OF_MEMORY)


def _loopback() -> str:
    """Its name on Linux, or on macOS and BSD. Left to itself, Gloo may listen on the network."""
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            return name
    raise SettingsError(
        "Workers meet on the loopback interface, lo or lo0, and this system has neither. Leave out "
        "--workers: one process uses all the cores."
    )


def _threads_each(workers: int) -> int:
    import pyarrow as pa

    return max(1, int(pa.cpu_count()) // workers)


@contextmanager
def _on_this_machine(process_group: ProcessGroup, meeting: Path) -> Iterator[None]:
    import pyarrow as pa
    import torch

    with ExitStack() as stack:
        if process_group.is_leader:  # a helper was told by its environment
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(pa.set_cpu_count, pa.cpu_count())
            torch.set_num_threads(threads := _threads_each(process_group.size))
            pa.set_cpu_count(threads)
        loopback = _loopback()
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            before = os.environ.get(name)
            stack.callback(os.environ.update, {name: before} if before else {})
            stack.callback(os.environ.pop, name)
            os.environ[name] = loopback
        store = torch.distributed.FileStore(str(meeting), process_group.size)  # type: ignore[attr-defined]
        store.set_timeout(TO_GATHER)
        stack.enter_context(_joined(process_group, store=store))
        yield


@contextmanager
def _joined(process_group: ProcessGroup, **rendezvous: Any) -> Iterator[None]:
    import torch
    from torch import distributed

    has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    try:
        distributed.init_process_group(
            backend,
            timeout=PATIENCE,
            rank=process_group.rank,
            world_size=process_group.size,
            **rendezvous,
        )
    except RuntimeError as error:
        raise WorkerError(f"The workers could not meet: {error}") from None
    try:
        with as_part_of(process_group), pooled_warnings(process_group):
            yield
    finally:
        distributed.destroy_process_group()
