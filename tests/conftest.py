import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import pytest

import esmm
from esmm.cli import run

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


# These files take longest. Started first, they leave no worker running alone at the end.
LONGEST_FILES = "docs", "safe_defaults", "methods", "changes_of_level", "history", "spark"


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in LONGEST_FILES)


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return call


@pytest.fixture(scope="session")
def shop():
    """A small simulated log. Tests must not change it."""
    return esmm.simulate(3000, users=150, items=60, ctr=0.3, cvr=0.3)[0].to_pandas()


@pytest.fixture(scope="session")
def trained(shop):
    return esmm.ESMM(quiet=True, epochs=3).fit(shop)


@pytest.fixture(scope="session")
def public_logs():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("ESMM_PUBLIC_LOGS", default))
    if not folder.is_dir():
        pytest.skip("the public logs are absent; name their folder in ESMM_PUBLIC_LOGS")
    return folder


@pytest.fixture(scope="session")
def isolated_network():
    """Return the prefix that runs a command in a new network namespace."""
    prefix = ["unshare", "--net", "--map-root-user"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*prefix, "true"], capture_output=True).returncode
    ):
        pytest.skip("network namespaces can't be made here")
    return prefix
