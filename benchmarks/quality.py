"""Compare esmm's defaults with six peers, on the same splits of real and simulated logs.

Usage: python benchmarks/quality.py DATA_FOLDER [--logs NAME ...] [--systems NAME ...] [--seeds N]

A system is a peer, `esmm`, or `esmm` with settings, as in `esmm:members=1,method=esmm`. Results
are cached by the rows and by the code that made them, so a second run trains only what changed.

AutoGluon's pins conflict with the project's, so it runs in an environment of its own:

    make bench-autogluon-setup
    python benchmarks/quality.py DATA_FOLDER --systems esmm autogluon

`--autogluon-python` names another interpreter that has it. It takes minutes a log, so it runs only
on request, and with one seed unless `--autogluon-seeds` says more. It is an ensemble of trees and
networks, so the report compares it apart from the single peers, on the seeds that it ran.
"""

import argparse
import ast
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from logs import LABELS, LOGS, REAL
from peers import PEERS
from results import HERE, cached_metrics, esmm_code, fit_esmm, hash_rows, pctr_and_pcvr, syntax_tree

AUTOGLUON, AUTOGLUON_SCRIPT = "autogluon", HERE / "autogluon_peer.py"


def run_esmm(system, split, seed):
    return pctr_and_pcvr(fit_esmm(system, split.train, seed).predict(split.test))


def run_autogluon(python, split, seed):
    """Return its pCTR, pCVR and CPU seconds. It gets the columns that the tree peers get."""
    ids = [name for name in split.ids if name not in split.not_for_trees]
    group = [split.group] if split.group else []
    with tempfile.TemporaryDirectory() as folder:
        for name, labels in [("train", LABELS), ("test", [])]:
            log = getattr(split, name)[[*ids, *split.amounts, *group, *labels]]
            log.astype(dict.fromkeys(ids, str)).to_parquet(f"{folder}/{name}.parquet", index=False)
        subprocess.run([python, AUTOGLUON_SCRIPT, folder, str(seed), *group], check=True)
        with np.load(f"{folder}/scores.npz") as scores:
            return scores["pctr"], scores["pcvr"], float(scores["seconds"])


def code_for_cache_key(system):
    """Return the syntax trees of a peer's function and its helpers, or of all of esmm."""
    if system == AUTOGLUON:
        return syntax_tree(AUTOGLUON_SCRIPT)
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


def measure(system, split, seed, autogluon_python=None):
    code = code_for_cache_key(system)
    key = [system, seed, hash_rows(split.train), split.ids, split.amounts, code]
    peers = PEERS | {AUTOGLUON: partial(run_autogluon, autogluon_python)}
    run = peers.get(system, partial(run_esmm, system))
    return cached_metrics(key, split, partial(run, split, seed))


def mean_by_log(runs):
    return runs.groupby("log", sort=False).mean()


def print_lead(title, lead):
    is_real = lead.index.isin([log.__name__ for log in REAL])
    lead.loc["mean of the real logs"] = lead[is_real].mean()
    print(f"\nLead of {title}:\n{lead.round(4).to_string(na_rep='')}")


def report(runs):
    means = runs.drop(columns="seed").groupby(["log", "system"], sort=False).mean()
    order = ["auc", "logloss", "calibration", "error", "seconds"]
    columns = sorted(means, key=lambda name: (order.index(name.split()[1]), len(name), name))
    print(means[columns].round(4).to_string(na_rep=""))

    aucs = [name for name in columns if name.endswith("auc")]
    runs = runs.set_index(["log", "seed"])
    # Every system is at chance on this task.
    runs.loc[runs.index.isin(["hillstrom"], level="log"), "cvr auc"] = np.nan
    by_system = dict(list(runs.groupby("system", sort=False)))
    peers = [mean_by_log(by_system.pop(name)[aucs]) for name in PEERS if name in by_system]
    autogluon = by_system.pop(AUTOGLUON, None)
    for system, ours in by_system.items():
        if peers:
            best_peer = pd.concat(peers).groupby("log", sort=False).max()
            print_lead(f"{system} over the best single peer", mean_by_log(ours[aucs]) - best_peer)
        if autogluon is not None:
            ours = ours.loc[autogluon.index]
            lead = ours[aucs] - autogluon[aucs]
            lead["share of its cpu time"] = ours["cpu seconds"] / autogluon["cpu seconds"]
            print_lead(f"{system} over AutoGluon, on the same seeds", mean_by_log(lead))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    parser.add_argument("--systems", nargs="+", default=["esmm", *PEERS])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--autogluon-seeds", type=int, default=1)
    parser.add_argument("--autogluon-python", default=HERE.parent / ".venv-autogluon/bin/python")
    options = parser.parse_args()
    runs = []
    for log in options.logs:
        for seed in range(options.seeds):
            split = LOGS[log](options.data, seed)
            runs += [
                {"log": log, "system": system, "seed": seed}
                | measure(system, split, seed, options.autogluon_python)
                for system in options.systems
                if system != AUTOGLUON or seed < options.autogluon_seeds
            ]
    report(pd.DataFrame(runs))


if __name__ == "__main__":
    main()
