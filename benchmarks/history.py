"""Compare one esmm model with the hand-built history pipeline: frozen, daily and live.

Usage: python benchmarks/history.py DATA_FOLDER [--logs ...] [--systems ...] [--modes ...]

A system is `hand_built`, `esmm`, or `esmm` with settings, as in `esmm:members=1`. The peer trains a
pair of models for each mode, and esmm trains one model for all three. Where a log has requests,
esmm gets `request=COL` and the peer its request features. Results are cached by the rows and by the
code that made them, so a second run trains only what changed.
"""

import argparse
from functools import cache, partial
from pathlib import Path

import pandas as pd
import polars as pl
from hand_built import MODES, HandBuilt
from results import HERE, cached_metrics, esmm_code, fit_esmm, hash_rows, pctr_and_pcvr, syntax_tree
from timed_logs import REAL, TIMED_LOGS, splits_of

PEER = "hand_built"
TASKS = ["ctr", "cvr", "ctcvr"]


def run_peer(split, mode):
    train, test = pl.from_pandas(split.train), pl.from_pandas(split.test)
    lag = pd.Timedelta(split.lag).to_pytimedelta()
    peer = HandBuilt(mode, split.ids, split.amounts, split.keys, lag, split.request).fit(train)
    # Expedia's test searches lie among the training ones, so a cut-off can't keep their labels out.
    return peer.predict(test, history=train if mode == "frozen" else pl.concat([train, test]))


def score_esmm(model, test, mode):
    if mode == "frozen":
        return model.predict(test)
    if mode == "live":
        return model.predict(test, history=test)
    scores = []
    for _, day in test.groupby(test.time.dt.floor("D")):
        scores.append(model.predict(day))
        model.observe(day)
    return pd.concat(scores)


def measure(system, split, modes):
    """Return the system's metrics in each of the modes that suit the log."""
    modes = [mode for mode in modes if mode in split.modes]
    settings = split.settings | ({"request": split.request} if split.request else {})
    fitted = cache(lambda: fit_esmm(system, split.train, seed=0, **settings))

    def run_esmm(split, mode):
        test = split.test.drop(columns="hour", errors="ignore")
        return pctr_and_pcvr(score_esmm(fitted(), test, mode))

    if system == PEER:
        run, code = run_peer, syntax_tree(HERE / "hand_built.py")
        setup = [split.ids, split.amounts, split.keys, split.lag, split.request]
    else:
        run, code, setup = run_esmm, esmm_code(), settings
    key = [system, hash_rows(split.train), hash_rows(split.test), setup, code]
    # Daily scoring goes last, because `observe` changes the model.
    return {
        mode: cached_metrics([*key, mode], split, partial(run, split, mode))
        for mode in sorted(modes, key=lambda mode: mode == "daily")
    }


def report(runs):
    runs = runs.groupby(["log", "mode", "system"], sort=False).mean()
    aucs = [f"{task} auc" for task in TASKS]
    rankings = [*aucs, *runs.filter(like="within")]
    columns = [*rankings, *(f"{task} calibration" for task in TASKS), "cpu seconds"]
    print("Test AUC, AUC within requests, and calibration as predicted over observed:")
    print(runs[columns].round(4).to_string(na_rep=""))

    systems = runs.index.unique("system")
    for system in systems.drop(PEER) if PEER in systems else ():
        lead = (runs.xs(system, level="system") - runs.xs(PEER, level="system"))[rankings]
        real = lead[lead.index.isin([log.__name__ for log in REAL], level="log")]
        means = pd.concat({"mean of the real logs": real.groupby("mode", sort=False).mean()})
        lead = pd.concat([lead, means])
        lead.insert(len(aucs), "mean auc", lead[aucs].mean(axis=1))
        print(f"\nLead of {system} over the peer:\n{lead.round(4).to_string(na_rep='')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--logs", nargs="+", choices=TIMED_LOGS, default=list(TIMED_LOGS))
    parser.add_argument("--systems", nargs="+", default=["esmm", PEER])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    options = parser.parse_args()
    runs = []
    for log in options.logs:
        for split in splits_of(log, options.data):
            metrics = {system: measure(system, split, options.modes) for system in options.systems}
            runs += [
                {"log": log, "mode": mode, "system": system} | metrics[system][mode]
                for mode in options.modes
                for system in options.systems
                if mode in metrics[system]
            ]
    if not runs:
        parser.error("These logs are not run in these modes.")
    report(pd.DataFrame(runs))


if __name__ == "__main__":
    main()
