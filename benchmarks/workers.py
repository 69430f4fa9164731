"""Compare two workers of one core each with one worker, and measure their traffic.

Usage: python benchmarks/workers.py [REPEATS]

This needs Linux. The logs are those of speed.py. The traffic is all the bytes that crossed the
loopback interface during the run. The scratch space is the first worker's.
"""

import os
import re
import statistics
import sys
from pathlib import Path

import fields
from commands import esmm_command
from speed import FOLDER, NETWORK, Bench

import esmm

ROWS = 2_000_000
LOOPBACK = Path("/sys/class/net/lo/statistics/tx_bytes")


def measure(log, test, flags, workers):
    cores, out = os.sched_getaffinity(0), FOLDER / "workers.esmm"
    os.sched_setaffinity(0, sorted(cores)[:workers])
    sent = int(LOOPBACK.read_text())
    run = esmm_command(
        "train", log, "--out", out, f"--workers={workers}", "--quiet", *flags(workers)
    )
    sent = int(LOOPBACK.read_text()) - sent
    os.sched_setaffinity(0, cores)
    rows_per_second = int(re.search(r"([\d,]+) rows/s", run.output)[1].replace(",", ""))
    aucs = [task.auc for task in esmm.load(out).evaluate(test, quiet=True).tasks.values()]
    return run.seconds, rows_per_second, sent / 1e6, run.scratch_gb * 1e9 / ROWS, *aucs


def main(repeats):
    bench = Bench(FOLDER, repeats)

    def network_flags(workers):
        """Each worker gets batches of the same size, as it does by default."""
        settings = NETWORK | {"batch_size": workers * fields.BATCH, "epochs": 2}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        return flags + [f"--categorical={name}" for name in fields.FIELDS]

    for shape, flags in {"fields": network_flags, "narrow": lambda workers: []}.items():
        logs = bench.log(shape, ROWS), bench.log(shape, 200_000, seed=1)
        runs = [[measure(*logs, flags, workers) for workers in (1, 2)] for _ in range(repeats)]
        one, two = (
            list(map(statistics.median, zip(*repeated, strict=True)))
            for repeated in zip(*runs, strict=True)
        )
        for workers, medians in enumerate([one, two], 1):
            line = "{:.1f} s, the loop {:,.0f} rows/s, {:,.0f} MB sent, {:.0f} bytes of scratch "
            line += "a row, AUC {:.4f} {:.4f} {:.4f}"
            print(f"{shape}, {workers} workers: {line.format(*medians)}")
        print(f"  the process {one[0] / two[0]:.2f}x, the loop {two[1] / one[1]:.2f}x", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
