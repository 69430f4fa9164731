"""Two workers of one core each beside one, and what they exchange in a step.

Usage: python benchmarks/workers.py [REPEATS]

Linux only. The logs are those of speed.py. Bytes are those that crossed loopback in the whole run.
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
    pace = int(re.search(r"([\d,]+) rows/s", run.output)[1].replace(",", ""))
    aucs = [task.auc for task in esmm.load(out).evaluate(test, quiet=True).tasks.values()]
    return run.seconds, pace, sent / 1e6, *aucs


def main(repeats):
    bench = Bench(FOLDER, repeats)

    def of_network(workers):
        """Each worker gets batches of the same size, as it does by default."""
        settings = NETWORK | {"batch_size": workers * fields.BATCH, "epochs": 2}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        return flags + [f"--categorical={name}" for name in fields.FIELDS]

    for shape, flags in {"fields": of_network, "narrow": lambda workers: []}.items():
        logs = bench.log(shape, ROWS), bench.log(shape, 200_000, seed=1)
        runs = [[measure(*logs, flags, workers) for workers in (1, 2)] for _ in range(repeats)]
        one, two = (
            list(map(statistics.median, zip(*own, strict=True))) for own in zip(*runs, strict=True)
        )
        for workers, own in enumerate([one, two], 1):
            line = "{:.1f} s, the loop {:,.0f} rows/s, {:,.0f} MB sent, AUC {:.4f} {:.4f} {:.4f}"
            print(f"{shape}, {workers} workers: {line.format(*own)}")
        print(f"  the process {one[0] / two[0]:.2f}x, the loop {two[1] / one[1]:.2f}x", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
