"""Time training on each public log against its peers, from a data frame to a model.

Usage: python benchmarks/real_logs_speed.py DATA_FOLDER [LOG ...]

All systems run in this process, with their imports done and on all its cores. A ratio above 1 is
in esmm's favour.
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import lightgbm  # noqa: F401  It loads OpenMP before esmm changes its defaults for the peers too.
import logs
import pandas as pd
import peers
import polars as pl
import timed_logs
import trees
from hand_built import HandBuilt
from results import fit_esmm


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def hand_built(split):
    lag = pd.Timedelta(split.lag).to_pytimedelta()
    peer = HandBuilt(split.modes[-1], split.ids, split.amounts, split.keys, lag, split.request)
    return [model.num_trees() for model in peer.fit(pl.from_pandas(split.train)).models]


def two_models(name, split):
    """Train the pair of `trees.py`, and return its numbers of rounds."""
    ids, rows, _ = peers.for_trees(split, least=5 if name == "lightgbm" else 1)
    rows = rows.to_numpy("float32") if name == "lightgbm" else rows
    pair, labels = trees.PAIRS[name](), split.train[logs.LABELS].to_numpy().T
    pair.fit_both(rows, len(ids), *labels, peers.validation_rows(split, seed=0))
    return pair.rounds()


def race(log, split, settings, **rivals):
    _, ours = timed(partial(fit_esmm, "esmm", split.train, seed=0, **settings))
    print(f"{log}, {len(split.train):,} rows: esmm {ours:.1f} s", end="")
    for name, rival in rivals.items():
        rounds, theirs = timed(partial(rival, split))
        print(f"; {name} {theirs:.1f} s, {rounds} rounds, {theirs / ours:.2f}x", end="")
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("logs", nargs="*", metavar="LOG")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    fit_esmm("esmm", timed_logs.deskdrop(options.data).train, seed=0)  # This loads the kernels.
    for log in timed_logs.REAL:
        if not options.logs or log.__name__ in options.logs:
            split = timed_logs.splits_of(log.__name__, options.data)[0]
            settings = split.settings | ({"request": split.request} if split.request else {})
            race(f"{log.__name__} with times", split, settings, hand_built=hand_built)
    for log in logs.REAL:
        if not options.logs or log.__name__ in options.logs:
            rivals = {name: partial(two_models, name) for name in trees.PAIRS}
            race(f"{log.__name__} without times", log(options.data, 0), {}, **rivals)


if __name__ == "__main__":
    main()
