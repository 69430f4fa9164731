"""Measure time and peak memory at two sizes of a generated log in Ali-CCP's format and shape.

Usage: python benchmarks/scale.py [SMALL_ROWS LARGE_ROWS]

As in the real set, about 58 rows share a record, a row has about 630 ids, and most of them are in
the record's four histories. New ids keep coming as the log grows.
"""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from commands import esmm_command

FULL_ROWS, ROWS_PER_RECORD = 42_300_135, 58
# Each field maps to its number of ids and the mean length of its list.
HISTORIES = {"109_14": (12_000, 125), "110_14": (2_500_000, 215), "127_14": (400_000, 165)}
HISTORIES |= {"150_14": (100_000, 105)}
PROFILE = dict.fromkeys(["121", "122", "124", "125", "126", "127", "128", "129"], (10, 1))
COMMON = {"101": (300_000, 1)} | HISTORIES | PROFILE
SKELETON = {"205": (3_000_000, 1), "206": (9000, 1), "207": (600_000, 1), "210": (100_000, 4)}
SKELETON |= {"216": (200_000, 1), "301": (3, 1), "508": (6000, 1), "509": (150_000, 1)}
SKELETON |= {"702": (60_000, 1), "853": (40_000, 1)}


def text(values):
    return pa.array(values).cast(pa.string())


def features(fields, rows, rng):
    """Generate each row's feature count and feature text."""
    counts, lists = 0, []
    for field, (size, length) in fields.items():
        lengths = rng.geometric(1 / length, rows)
        ids = (size ** rng.random(lengths.sum()) ** 0.7).astype(int)  # The ids have a long tail.
        weights = text(np.log(np.arange(2, 10)).round(5)).take(rng.integers(0, 8, len(ids)))
        entries = pc.binary_join_element_wise(f"{field}\x02", text(ids), "\x03", weights, "")
        offsets = np.append(0, lengths.cumsum())
        lists.append(pc.binary_join(pa.ListArray.from_arrays(offsets, entries), "\x01"))
        counts += lengths
    return text(counts), pc.binary_join_element_wise(*lists, "\x01")


def write_lines(file, *columns):
    file.write("\n".join(pc.binary_join_element_wise(*columns, ",").to_pylist()) + "\n")


def generate(folder, rows):
    rng, block = np.random.default_rng(0), 1000 * ROWS_PER_RECORD
    skeleton = folder / "sample_skeleton_train.csv"
    with (
        skeleton.open("w") as impressions,
        (folder / "common_features_train.csv").open("w") as common,
    ):
        for start in range(0, rows, block):
            row = np.arange(start, min(rows, start + block))
            records, record = np.unique(row // ROWS_PER_RECORD, return_inverse=True)
            keys = pa.array([f"{number * 2654435761:016x}" for number in records.tolist()])
            write_lines(common, keys, *features(COMMON, len(keys), rng))
            click = rng.random(len(row)) < 0.04
            labels = (
                text(label.astype(int)) for label in (click, click & (rng.random(len(row)) < 0.005))
            )
            skeleton_features = features(SKELETON, len(row), rng)
            write_lines(impressions, text(row + 1), *labels, keys.take(record), *skeleton_features)
    return skeleton


def main(sizes):
    runs = []
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            log, model = generate(Path(folder), rows), Path(folder, "m.esmm")
            run = esmm_command("train", log, "--out", model, "--epochs=1", "--members=1", "--quiet")
            epoch = 0.9 * rows / int(re.search(r"([\d,]+) rows/s", run.output)[1].replace(",", ""))
            runs.append([run.seconds - epoch, epoch, run.private_gb, model.stat().st_size / 1e9])
    runs.append(np.polyval(np.polyfit(sizes, runs, 1), FULL_ROWS))
    print("        rows   all but training, s   an epoch, s  private GB  model GB")
    for rows, run in zip([*sizes, FULL_ROWS], runs, strict=True):
        print("{:>12,}{:>22,.0f}{:>14,.0f}{:>12.2f}{:>10.2f}".format(rows, *run))
    print("The last line is the straight line through the others, not a measurement.")


if __name__ == "__main__":
    main([int(rows) for rows in sys.argv[1:]] or [1_000_000, 6_000_000])
