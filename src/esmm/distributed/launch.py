"""Starting a process group, either from torchrun's processes or by launching local helpers."""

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

from esmm.distributed import ProcessGroup, current_process_group, pooled_warnings, use_process_group
from esmm.errors import EsmmError, SettingsError, WorkerError, is_out_of_memory

# This bounds the wait for a silent machine. A killed process is noticed at once.
COLLECTIVE_TIMEOUT = timedelta(minutes=10)
RENDEZVOUS_TIMEOUT = timedelta(minutes=1)

Result = TypeVar("Result")
_HELPER_PROGRAM = "import esmm.estimator, esmm.training.run; esmm.distributed.launch.run_helper()"
_OUT_OF_MEMORY = "out of memory"  # A helper prints this before it stops for lack of memory.
_started_early: list["subprocess.Popen[bytes]"] = []


@contextmanager
def under_torchrun() -> Iterator[None]:
    """Join torchrun's other processes, if torchrun started this one."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE") == "1":
        yield
        return
    process_group = ProcessGroup(
        *(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    )
    with _initialized(process_group, init_method="env://"):
        yield


def start_helpers_early(workers: int) -> None:
    """Launch the helpers ahead of the job, so that they import PyTorch while this process does."""
    if current_process_group().size == 1:
        _started_early.extend(_start_helper(workers) for _ in range(workers - 1))


def run_on_workers(workers: int, job: Callable[[], Result]) -> Result:
    """Run `job` in this process and in `workers - 1` helper processes.

    The processes find each other through a file, and communicate over the loopback interface.
    """
    if workers == 1 or current_process_group().size > 1:
        return job()
    _loopback_interface()  # This fails before any helper has been sent the job.
    try:
        pickled_job = pickle.dumps(job)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise SettingsError(f"Other workers can't be given this run: {error}") from None
    with ExitStack() as stack:
        rendezvous_file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "meeting"
        helpers = [
            _started_early.pop() if _started_early else _start_helper(workers)
            for _ in range(1, workers)
        ]
        for rank, helper in enumerate(helpers, 1):
            stack.enter_context(helper)
            stack.callback(helper.kill)
            _send_job(
                helper, (sys.path, ProcessGroup(rank, workers, rank), rendezvous_file, pickled_job)
            )
        try:
            with _local_process_group(ProcessGroup(0, workers), rendezvous_file):
                return job()
        except WorkerError:
            if any(map(_ran_out_of_memory, helpers)):
                raise MemoryError("A worker ran out of memory.") from None
            raise


def run_helper() -> None:
    """Receive a job on standard input and run it. This is the main function of a helper process.

    A helper shows no errors to the user, because the leader reports for all workers.
    """
    with suppress(EOFError, EsmmError, OSError, KeyboardInterrupt):
        sys.path[:], process_group, rendezvous_file, pickled_job = pickle.load(sys.stdin.buffer)
        try:
            job = pickle.loads(pickled_job)
        except (AttributeError, ImportError) as error:
            print(f"{error}. Define the objective in a module that can be imported.", flush=True)
            return
        print(flush=True)
        with _local_process_group(process_group, rendezvous_file):
            try:
                job()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                print(_OUT_OF_MEMORY, flush=True)
                raise WorkerError(_OUT_OF_MEMORY) from None


def _start_helper(workers: int) -> "subprocess.Popen[bytes]":
    environment = os.environ | {"OMP_NUM_THREADS": str(_threads_per_worker(workers))}
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _HELPER_PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,  # Ctrl-C then reaches only this process, which handles it.
    )


def _send_job(helper: "subprocess.Popen[bytes]", assignment: object) -> None:
    """Send a helper its job. It answers with an empty line, or with the reason it can't start."""
    assert helper.stdin is not None
    assert helper.stdout is not None
    with suppress(BrokenPipeError), helper.stdin:
        pickle.dump(assignment, helper.stdin)
    if (answer := helper.stdout.readline().decode()).strip() or not answer:
        raise WorkerError(f"A worker could not start: {answer.strip() or f'exit {helper.wait()}'}")


def _ran_out_of_memory(helper: "subprocess.Popen[bytes]") -> bool:
    assert helper.stdout is not None
    helper.kill()
    return helper.stdout.read().decode(errors="replace").rstrip().endswith(_OUT_OF_MEMORY)


def _loopback_interface() -> str:
    """Return the loopback interface's name. Without it, Gloo may listen on the network."""
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            return name
    raise SettingsError(
        "Workers meet on the loopback interface, lo or lo0, and this system has neither. Leave out "
        "--workers: one process uses all the cores."
    )


def _threads_per_worker(workers: int) -> int:
    import pyarrow as pa

    return max(1, int(pa.cpu_count()) // workers)


@contextmanager
def _local_process_group(process_group: ProcessGroup, rendezvous_file: Path) -> Iterator[None]:
    """Join a group on this machine, with an equal share of the cores and loopback traffic only."""
    import pyarrow as pa
    import torch

    with ExitStack() as stack:
        if process_group.is_leader:  # Helpers get their thread count from OMP_NUM_THREADS.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(pa.set_cpu_count, pa.cpu_count())
            torch.set_num_threads(threads := _threads_per_worker(process_group.size))
            pa.set_cpu_count(threads)
        loopback = _loopback_interface()
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            previous = os.environ.get(name)
            stack.callback(os.environ.update, {name: previous} if previous else {})
            stack.callback(os.environ.pop, name)
            os.environ[name] = loopback
        store = torch.distributed.FileStore(str(rendezvous_file), process_group.size)  # type: ignore[attr-defined]
        store.set_timeout(RENDEZVOUS_TIMEOUT)
        stack.enter_context(_initialized(process_group, store=store))
        yield


@contextmanager
def _initialized(process_group: ProcessGroup, **rendezvous: Any) -> Iterator[None]:
    import torch
    from torch import distributed

    has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    try:
        distributed.init_process_group(
            backend,
            timeout=COLLECTIVE_TIMEOUT,
            rank=process_group.rank,
            world_size=process_group.size,
            **rendezvous,
        )
    except RuntimeError as error:
        raise WorkerError(f"The workers could not meet: {error}") from None
    try:
        with use_process_group(process_group), pooled_warnings(process_group):
            yield
    finally:
        distributed.destroy_process_group()
