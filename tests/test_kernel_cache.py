"""The kernel cache never serves stale or damaged code, and leaves other Numba code alone."""

import errno
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from esmm.jit import cache, fingerprint
from esmm.runtime import progress

KERNELS = """
from esmm.jit import kernel
from sample import constants
from sample.helpers import shifted

@kernel
def inner(number):
    return shifted(number)

@kernel
def outer(number):
    return inner(number) * constants.FACTOR
"""
HELPERS = """
from esmm.jit import inlined

@inlined
def shifted(number):
    return number + 1
"""


@pytest.fixture
def new_run(monkeypatch, tmp_path):
    """Imports a package of kernels afresh, as another process would, and gives the outer one."""
    Path("sample").mkdir()
    for name, text in {"kernels": KERNELS, "helpers": HELPERS, "constants": "FACTOR = 10"}.items():
        Path(f"sample/{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(cache, "_folders", lambda: [tmp_path / "install", tmp_path / "home"])

    def forget():
        fingerprint.source_hash.cache_clear()
        for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
            del sys.modules[name]

    def start():
        forget()
        return importlib.import_module("sample.kernels").outer

    yield start
    forget()


def result_and_compilations(kernel, argument=1):
    return kernel(argument), kernel.stats.cache_misses.total()


def make_read_only(monkeypatch, *folders):
    """File operations are patched, since permission bits would not stop root."""
    roots = tuple(str(Path(folder).resolve()) for folder in folders)

    def refusing(function):
        def call(*paths, **options):
            if options.get("dir_fd") is not None or any(str(p).startswith(roots) for p in paths):
                raise OSError(errno.EROFS, "Read-only file system")
            return function(*paths, **options)

        return call

    for name in "mkdir", "replace", "unlink", "rmdir":
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))


def test_a_change_in_another_file_is_compiled(new_run):
    assert result_and_compilations(new_run()) == (20, 1)
    assert result_and_compilations(new_run()) == (20, 0)
    Path("sample/helpers.py").write_text(HELPERS.replace("+ 1", "+ 2"))
    assert result_and_compilations(new_run()) == (30, 1)
    Path("sample/constants.py").write_text("FACTOR = 100")
    assert result_and_compilations(new_run()) == (300, 1)


def test_a_process_that_outlives_an_upgrade_leaves_no_stale_code(new_run):
    old = new_run()
    Path("sample/helpers.py").write_text(HELPERS.replace("+ 1", "+ 2"))
    assert (old(1), new_run()(1)) == (20, 30)


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-9] + b"?" + data[-8:]], ids=["emptied", "a byte"]
)
def test_a_damaged_cache_is_compiled_again_and_mended(new_run, files, damage):
    new_run()(1)
    for path in Path("install").rglob(files):
        path.write_bytes(damage(path.read_bytes()))
    assert result_and_compilations(new_run()) == (20, 1)
    assert result_and_compilations(new_run()) == (20, 0)


def test_a_warmed_cache_is_used_where_it_is_read_only(new_run, monkeypatch):
    new_run()(1)
    make_read_only(monkeypatch, "install")
    assert result_and_compilations(new_run()) == (20, 0)
    assert not Path("home").exists()
    # Kernels that the read-only cache lacks are stored in the next folder.
    assert result_and_compilations(new_run(), 1.5) == (25, 1)
    assert result_and_compilations(new_run(), 1.5) == (25, 0)


def test_kernels_run_where_nothing_can_be_written_or_mended(new_run, monkeypatch):
    new_run()(1)
    for path in Path("install").rglob("*.nbi"):
        path.write_bytes(b"")
    make_read_only(monkeypatch, "install", "home")
    assert result_and_compilations(new_run()) == (20, 1)


def test_other_numba_code_is_left_alone(new_run, capsys):
    cache._announce_once.cache_clear()
    namespace = {}
    exec("def generated(number): return number + 1", namespace)
    assert namespace["generated"].__module__ is None
    with progress.shown():
        assert numba.njit(namespace["generated"])(1) == 2
        assert not capsys.readouterr().err
        new_run()(1)
    assert capsys.readouterr().err.count("Compiling kernels") == 1
    assert not numba.config.CACHE_LOCATOR_CLASSES


@pytest.mark.parametrize(
    ("host_has_avx512", "variables", "floats"),
    [
        (True, {}, 16),
        (True, {"NUMBA_CPU_NAME": "generic"}, 8),
        (False, {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": "+avx2,+avx512f"}, 16),
    ],
)
def test_the_vectors_width_follows_the_processor_compiled_for(host_has_avx512, variables, floats):
    program = (
        "from llvmlite import binding; "
        f"binding.get_host_cpu_features = lambda: binding.FeatureMap(avx512f={host_has_avx512}); "
        "from esmm.jit.vectors import REGISTER; print(REGISTER)"
    )
    environment = os.environ | {"NUMBA_ENABLE_AVX": "1"} | variables
    assert int(subprocess.check_output([sys.executable, "-c", program], env=environment)) == floats
