"""Runs cope with the state of their process: PyTorch's modes, forks, GPUs and lack of memory."""

import os
import subprocess
import sys
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace

import pyarrow as pa
import pytest
import torch
from helpers import fit, labelled, scores
from rich.ansi import AnsiDecoder

import esmm
from esmm.data.database import database
from esmm.distributed import ProcessGroup, use_process_group
from esmm.runtime import cores, progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.training import devices

LOG = labelled(ctr=[0.2, 0.5, 0.8], item=list("abc"), price=[0.5, 1.5, 9.25, 2.0])
SMALL = {"method": "mmoe", "members": 1, "epochs": 1, "hidden": 8}  # scored by PyTorch


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "float64": lambda: default_dtype(torch.float64),
    "another device": lambda: torch.device("meta"),
}


def pytorch_state():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_threads(),
    )


def results():
    model = fit(LOG, **SMALL)
    compared = esmm.compare(LOG[:300], LOG[300:], "esmm", 1, quiet=True, members=1, epochs=1)
    return scores(model, LOG).tolist(), str(compared)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_the_callers_pytorch_mode_changes_nothing_and_is_kept(mode):
    with mode():
        before, inside = pytorch_state(), results()
        assert pytorch_state() == before
    assert inside == results()


def test_export_in_all_the_modes_at_once():
    model = fit(LOG, members=1, epochs=1)
    with ExitStack() as stack:
        for mode in MODES.values():
            stack.enter_context(mode())
        assert model.export("m.onnx") < 1e-5


FORKING = """
import multiprocessing, torch

def job():
    import esmm
    log = esmm.simulate(3000, users=200, items=50, ctr=0.3, cvr=0.3)[0]
    # Tables this wide are copied by several threads.
    model = esmm.ESMM(quiet=True, method="mmoe", members=1, epochs=1, dim=256).fit(log[:2000])
    model = esmm.ESMM(quiet=True, init=model).fit(log[2000:])
    return model.predict(log)["pctr"].to_numpy().mean(), torch.get_num_threads()

torch.set_num_threads(2)
torch.ones(10**6).exp()  # starts OpenMP's threads
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.apply_async(job).get(timeout=200))
"""


def test_a_fork_after_the_import_is_noticed():
    program = "import os, esmm.runtime.cores as c; os.fork() and os.wait(); print(c.was_forked())"
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"True", b"False"]


@pytest.mark.slow
def test_a_fit_and_an_update_in_a_forked_child_end():
    pctr, threads = subprocess.check_output([sys.executable, "-c", FORKING]).split()
    assert (float(pctr), int(threads)) == (pytest.approx(0.3, rel=0.15), 2)


@pytest.fixture
def device_of(monkeypatch):
    """Return the device that a worker gets on a machine with a mocked number of GPUs."""

    def choose(name, gpus, rank=0, workers=1):
        monkeypatch.setattr(devices, "_gpu_count", lambda: gpus)
        problems = [devices._gpu_problem(name, other) for other in range(workers)]
        monkeypatch.setattr(ProcessGroup, "gather", lambda _, problem: problems)
        with use_process_group(ProcessGroup(rank, workers, rank)):
            return str(devices.device_of(Settings.of({"device": name})))

    return choose


def test_each_worker_has_a_gpu_of_its_own_or_none_has(device_of):
    assert [device_of("auto", 2, rank, 2) for rank in (0, 1)] == ["cuda:0", "cuda:1"]
    assert [device_of("auto", 1, rank, 2) for rank in (0, 1)] == ["cpu", "cpu"]
    assert [device_of("auto", 0), device_of("cpu", 2), device_of("cuda:1", 2)] == [
        "cpu", "cpu", "cuda:1"
    ]  # fmt: skip
    with pytest.raises(esmm.SettingsError, match=r"finds 2 here\. Use --workers 2"):
        device_of("cuda", 2, workers=3)
    with pytest.raises(esmm.SettingsError, match="can't share 'cuda:1'"):
        device_of("cuda:1", 2, workers=2)
    with pytest.raises(esmm.SettingsError, match="no device 'cuda:2'"):
        device_of("cuda:2", 2)


def test_a_workers_gpu_is_made_the_current_one(monkeypatch):
    entered = []
    monkeypatch.setattr(devices, "_gpu_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", lambda gpu: nullcontext(entered.append(gpu)))
    with devices.on_device(Settings.of({"device": "cuda:1"})) as device:
        assert entered == [device] == [torch.device("cuda:1")]


@pytest.mark.parametrize(("quota", "threads"), [("50000 100000", "1"), ("max 100000", None)])
def test_threads_keep_to_a_containers_quota(quota, threads, monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(cores, "QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "environ", {})
    cores.respect_cpu_quota()
    assert os.environ.get("OMP_NUM_THREADS") == threads


def test_a_system_without_affinity_or_a_known_loopback(monkeypatch, tmp_path):
    (quota := tmp_path / "cpu.max").write_text("100000 100000")
    monkeypatch.setattr(cores, "QUOTA", quota)
    monkeypatch.setattr(cores, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.delattr(os, "sched_getaffinity")
    cores.respect_cpu_quota()
    monkeypatch.setattr("socket.if_nameindex", lambda: [(1, "loopback_0"), (2, "ethernet_0")])
    with pytest.raises(esmm.SettingsError, match="Leave out --workers"):
        fit(LOG, workers=2)


@pytest.fixture
def cli_doing(cli, monkeypatch):
    """Give a way to run any function as if it were the work of a command."""

    def call(work):
        monkeypatch.setattr("esmm.cli.app", lambda *_, **__: work())
        return cli()

    return call


def exhaust_duckdb():
    with Scratch(None) as scratch, database(scratch) as connection:
        connection.execute("SET memory_limit = '2MB'")
        connection.execute("SELECT list(range) FROM range(10000000)").fetchall()


def exhaust_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def exhaust_a_reader():
    try:
        pa.allocate_buffer(2**55)
    except pa.ArrowException:
        raise esmm.DataError("The file is damaged.") from None


@pytest.mark.parametrize(
    "exhaust",
    [
        lambda: torch.empty(2**53),
        lambda: pa.allocate_buffer(2**55),
        exhaust_duckdb,
        exhaust_a_gpu,
        exhaust_a_reader,
    ],
)
def test_each_librarys_lack_of_memory_is_one_message(cli_doing, exhaust):
    result = cli_doing(exhaust)
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert result.err.startswith("esmm: Out of memory. Raise --min-count")


def test_another_runtime_error_is_not_taken_for_a_lack_of_memory(cli_doing):
    with pytest.raises(RuntimeError, match="size"):
        cli_doing(lambda: torch.ones(2) + torch.ones(3))


def test_a_warning_is_one_line_and_is_shown_once_when_quiet(cli_doing):
    def work():
        with progress.shown(False):
            for _ in range(2):
                with warnings.catch_warnings():  # as libraries do
                    progress.warn("The column '[b]a\nb' changed.")

    assert cli_doing(work).err == "Warning: The column '[b]a b' changed.\n"


def test_a_warning_does_not_share_a_line_with_the_progress_bar(cli_doing, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)

    def work():
        with progress.shown(), progress.bar("Reading", None):
            progress.warn("Prices changed.")

    written = cli_doing(work).err
    assert "Reading" in written.partition("Warning")[0]
    # A carriage return starts its line again.
    lines = [AnsiDecoder().decode_line(line).plain for line in written.split("\n")]
    assert "Warning: Prices changed." in lines
