"""What the accuracy benchmarks share: training esmm, the metrics, and the cache of results."""

import ast
import hashlib
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

import esmm

HERE = Path(__file__).parent
CACHE = HERE / ".cache"


def fit_esmm(system, train, seed, **settings):
    """Train `esmm`, or `esmm` with settings, as in `esmm:members=1,method=esmm`."""
    settings |= dict(pair.split("=") for pair in system.partition(":")[2].split(",") if pair)
    # The hour column is for the peers. esmm derives it from the time.
    train = train.drop(columns="hour", errors="ignore")
    return esmm.ESMM(seed=seed, quiet=True, **settings).fit(train)


def pctr_and_pcvr(scores):
    return scores.pctr.to_numpy(float), scores.pcvr.to_numpy(float)


def auc_within(request, label, score):
    """Return the mean AUC of the requests that have both classes, weighted by their lengths."""
    rows = pd.DataFrame({"request": request, "label": label, "score": score})
    rows["positive_rank"] = rows.groupby("request").score.rank() * label
    sums = rows.assign(length=1).groupby("request").sum()
    sums = sums[(sums.label > 0) & (sums.label < sums.length)]
    concordant_pairs = sums.positive_rank - sums.label * (sums.label + 1) / 2
    aucs = concordant_pairs / (sums.label * (sums.length - sums.label))
    return np.average(aucs, weights=sums.length)


def compute_metrics(split, pctr, pcvr):
    click, conversion = (split.test[name].to_numpy() == 1 for name in ("click", "conversion"))
    tasks = {"cvr": (conversion[click], pcvr[click])}
    if not click.all():
        tasks |= {"ctr": (click, pctr), "ctcvr": (conversion, pctr * pcvr)}
    metrics = {}
    for task, (label, score) in tasks.items():
        metrics[f"{task} auc"] = roc_auc_score(label, score)
        metrics[f"{task} logloss"] = log_loss(label, score)
        metrics[f"{task} calibration"] = score.mean() / label.mean()
        if split.request and task != "cvr":
            metrics[f"{task} within"] = auc_within(split.test[split.request], label, score)
    if split.true_pcvr is not None:
        metrics["pcvr error"] = np.abs(pcvr - split.true_pcvr).mean()
    return metrics


def syntax_tree(path):
    """Return a file's code without its comments and layout."""
    return ast.dump(ast.parse(path.read_text()))


def esmm_code():
    return [syntax_tree(path) for path in sorted(Path(esmm.__file__).parent.rglob("*.py"))]


def hash_rows(log):
    return int(pd.util.hash_pandas_object(log).sum())


def cached_metrics(key, split, score):
    """Return the metrics of `score()`, which is called only if `key` has not been seen before.

    It returns pCTR and pCVR, and then the CPU seconds of any other process that it used.
    """
    cached = CACHE / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.json"
    if not cached.exists():
        started = time.process_time()
        pctr, pcvr, *other_seconds = score()
        seconds = time.process_time() - started + sum(other_seconds)
        metrics = compute_metrics(split, pctr, pcvr) | {"cpu seconds": seconds}
        CACHE.mkdir(exist_ok=True)
        cached.write_text(json.dumps(metrics))
    return json.loads(cached.read_text())
