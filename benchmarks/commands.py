"""Run the command line as a user does, and measure its time and peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    output: str
    seconds: float
    private_gb: float  # This excludes mapped files, which the system can evict.
    resident_gb: float
    scratch_gb: float  # of the open files that have no name


def esmm_command(*arguments) -> Run:
    return python("-m", "esmm", *arguments)


def python(*arguments) -> Run:
    """Run Python with `arguments`. Memory is polled from /proc, so this needs Linux."""
    command = [sys.executable, *map(os.fspath, arguments)]
    started, peaks = time.perf_counter(), {"RssAnon": 0, "VmHWM": 0, "scratch": 0}
    with tempfile.TemporaryFile("w+") as output:
        # Importing esmm has set this, and a peer must run with its own defaults.
        environment = {name: text for name, text in os.environ.items() if name != "GOMP_SPINCOUNT"}
        process = subprocess.Popen(command, stdout=output, env=environment)
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                name, _, value = line.partition(":")
                if name in peaks:
                    peaks[name] = max(peaks[name], int(value.split()[0]) * 1024 / 1e9)
            with suppress(OSError):  # A file was closed meanwhile.
                files = (path.stat() for path in Path(f"/proc/{process.pid}/fd").iterdir())
                sizes = {file.st_ino: file.st_size for file in files if not file.st_nlink}
                peaks["scratch"] = max(peaks["scratch"], sum(sizes.values()) / 1e9)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
        if process.returncode:
            raise SystemExit(f"Failed: {' '.join(command)}")
        output.seek(0)
        return Run(output.read(), time.perf_counter() - started, *peaks.values())
