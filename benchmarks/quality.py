"""Compare esmm's defaults with five peers, on the same splits of real and simulated logs.

Usage: python benchmarks/quality.py DATA_FOLDER [--logs NAME ...] [--systems NAME ...] [--seeds N]

A system is a peer, `esmm`, or `esmm` with settings, as in `esmm:members=1,method=esmm`. Results
are cached by the rows and by the code that made them, so a second run trains only what changed.
"""

import argparse
import ast
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from logs import LOGS, REAL
from peers import PEERS
from results import HERE, cached_metrics, esmm_code, fit_esmm, hash_rows, pctr_and_pcvr


def run_esmm(system, split, seed):
    return pctr_and_pcvr(fit_esmm(system, split.train, seed).predict(split.test))


def code_for_cache_key(system):
    """Return the syntax trees of a peer's function and its helpers, or of all of esmm."""
    if system not in PEERS:
        return esmm_code()
    tree = ast.parse((HERE / "peers.py").read_text())
    functions = {
        node.name: ast.dump(node) for node in tree.body if isinstance(node, ast.FunctionDef)
    }
    code = [functions.pop(system)]
    for text in code:
        code += [functions.pop(name) for name in list(functions) if f"'{name}'" in text]
    return code


def measure(system, split, seed):
    code = code_for_cache_key(system)
    key = [system, seed, hash_rows(split.train), split.ids, split.amounts, code]
    run = PEERS.get(system, partial(run_esmm, system))
    return cached_metrics(key, split, partial(run, split, seed))


def report(runs):
    means = runs.drop(columns="seed").groupby(["log", "system"], sort=False).mean()
    order = ["auc", "logloss", "calibration", "error", "seconds"]
    columns = sorted(means, key=lambda name: (order.index(name.split()[1]), len(name), name))
    print(means[columns].round(4).to_string(na_rep=""))

    aucs = means[[name for name in columns if name.endswith("auc")]].unstack("system")
    # Every system is at chance on this task.
    aucs.loc[aucs.index == "hillstrom", "cvr auc"] = np.nan
    by_system = aucs.stack(0)
    best_peer = by_system[by_system.columns.intersection(list(PEERS))].max(axis=1)
    for system in by_system.columns.difference(list(PEERS)) if best_peer.notna().any() else ():
        lead = (by_system[system] - best_peer).unstack()
        is_real = lead.index.isin([log.__name__ for log in REAL])
        lead.loc["mean of the real logs"] = lead[is_real].mean()
        print(f"\nLead of {system} over the best peer:\n{lead.round(4).to_string(na_rep='')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    parser.add_argument("--systems", nargs="+", default=["esmm", *PEERS])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    runs = []
    for log in options.logs:
        for seed in range(options.seeds):
            split = LOGS[log](options.data, seed)
            runs += [
                {"log": log, "system": system, "seed": seed} | measure(system, split, seed)
                for system in options.systems
            ]
    report(pd.DataFrame(runs))


if __name__ == "__main__":
    main()
