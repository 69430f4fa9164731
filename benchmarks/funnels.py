"""Several goals, revenue and rows of counts, each against what a team would do without them.

Usage: python benchmarks/funnels.py DATA_FOLDER [--jobs goals value counts keywords] [--seeds N]
"""

import argparse
import time
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import esmm

GOALS = ["is_like", "is_follow", "is_comment", "is_profile_enter", "long_view"]
KUAIRAND_COLUMNS = ["time_ms", "user_id", "video_id", "author_id", "tab", "tag", "duration_ms"]
LIGHTGBM = {"learning_rate": 0.05, "num_leaves": 15, "feature_fraction": 0.6, "verbose": -1}


def timed_fit(log, **settings):
    started = time.process_time()
    model = esmm.ESMM(quiet=True, **settings).fit(log)
    return model, time.process_time() - started


def goals(data, seed):
    """One model for five outcomes on KuaiRand, against a model for each."""
    log = pd.concat(pd.read_parquet(data / "kuairand" / f"{n}.parquet") for n in ("val", "test"))
    log = log.drop_duplicates().sort_values("time_ms")[[*KUAIRAND_COLUMNS, "is_click", *GOALS]]
    train, test = log[: int(0.6 * len(log))], log[int(0.6 * len(log)) :]
    shared = {"click": "is_click", "seed": seed}

    def row(system, goal, metrics, suffix, seconds):
        aucs = {f"{task} auc": metrics[task + suffix]["auc"] for task in ("cvr", "ctcvr")}
        return {"case": goal, "system": system, **aucs, "cpu seconds": seconds}

    model, seconds = timed_fit(train, conversion=GOALS[0], goal=GOALS[1:], **shared)
    metrics = model.evaluate(test)
    for goal in GOALS:
        yield row("one model", goal, metrics, f"_{goal}" * (goal != GOALS[0]), seconds / len(GOALS))
    for goal in GOALS:
        others = [name for name in GOALS if name != goal]
        model, seconds = timed_fit(train, conversion=goal, ignore=others, **shared)
        yield row("a model each", goal, model.evaluate(test), "", seconds)


def boosted(train, test, columns, label, weight, groups, **parameters):
    """LightGBM, stopped early on a fifth of the groups, and then refitted on all rows."""
    x = pd.concat([train, test])[columns]
    x = x.astype({name: "category" for name in x if not pd.api.types.is_numeric_dtype(x[name])})
    rows = lightgbm.Dataset(x[: len(train)], label, weight=weight, free_raw_data=False)
    is_held_out = pd.factorize(groups)[0] % 5 == 0
    fitted, held_out = (rows.subset(np.flatnonzero(part)) for part in (~is_held_out, is_held_out))
    stop, parameters = lightgbm.early_stopping(50, verbose=False), LIGHTGBM | parameters
    rounds = lightgbm.train(parameters, fitted, 2000, [held_out], callbacks=[stop]).best_iteration
    return lightgbm.train(parameters, rows, rounds).predict(x[len(train) :])


def value(data, seed):
    """Ranking Expedia's rows by revenue. The seed picks one of three folds by search."""
    log = pd.concat(pd.read_csv(data / "expedia" / f"searches_{part}.csv") for part in "ab")
    log = log.drop_duplicates(["srch_id", "prop_id"]).drop(columns=["position", "Unnamed: 0"])
    is_test = pd.factorize(log.srch_id)[0] % 3 == seed % 3
    train, test = log[~is_test], log[is_test]
    labels = {"click": "click_bool", "conversion": "booking_bool", "value": "gross_bookings_usd"}
    model, _ = timed_fit(train, request="srch_id", **labels)
    scores, revenue = model.predict(test), test.gross_bookings_usd.fillna(0).to_numpy()
    columns = log.columns.drop([*labels.values(), "srch_id", "date_time"])
    earned = train.gross_bookings_usd.fillna(0)
    tweedie = boosted(train, test, columns, earned, None, train.srch_id, objective="tweedie")
    low, high = model.evaluate(test).value.intervals["calibration"]
    systems = {"expected_value": scores.expected_value, "pctcvr": scores.pctcvr, "tweedie": tweedie}
    for system, score in systems.items():
        shares = revenue[np.argsort(-np.asarray(score))].cumsum() / revenue.sum()
        row = {f"top {d}0%": shares[len(shares) * d // 10] for d in (1, 2, 3)}
        row |= {} if system == "pctcvr" else {"predicted/observed": score.sum() / revenue.sum()}
        row |= {"in interval": low <= 1 <= high} if system == "expected_value" else {}
        yield {"case": "expedia", "system": system} | row


def counts(_, seed):
    """A simulated log, and the same log as a report with one row for each cell."""
    cells = {"items": ["item_id", "category", "brand"]}
    cells["segments"] = [*cells["items"], "country", "device"]
    train, test = (esmm.simulate(1_000_000, 2 * seed + part)[0].to_pandas() for part in (0, 1))
    for case, columns in cells.items():
        log = train[[*columns, "click", "conversion"]].astype({"click": int, "conversion": int})
        report = log.assign(impressions=1).groupby(columns, as_index=False).sum()
        for system, rows, name in ("expanded", log, None), ("counts", report, "impressions"):
            model, seconds = timed_fit(rows, counts=name, seed=seed)
            scores, clicked = model.predict(test), test.click == 1
            yield {
                "case": case,
                "system": system,
                "rows": len(rows),
                "ctr auc": roc_auc_score(test.click, scores.pctr),
                "cvr auc": roc_auc_score(test.conversion[clicked], scores.pcvr[clicked]),
                "ctr calibration": scores.pctr.mean() / test.click.mean(),
                "cpu seconds": seconds,
            }


def keywords(data, seed):
    """Air France's report, with a fifth of its keywords held out. The seed picks the fifth."""
    log = pd.read_csv(data / "airfrance" / "keywords.csv")
    log["clicks"] = log[["clicks", "impressions"]].min(axis=1)
    log["conversions"] = log[["conversions", "clicks"]].min(axis=1)
    log = log[log.impressions > 0]
    is_test = pd.factorize(log.keyword, sort=True)[0] * 7 % 5 == seed % 5
    train, test = log[~is_test], log[is_test]
    labels = {"counts": "impressions", "click": "clicks", "conversion": "conversions"}
    scores = timed_fit(train, value="revenue", **labels)[0].predict(test)
    columns = log.columns.drop([*labels.values(), "revenue"])
    rows = {"esmm": {}, "lightgbm": {}, "overall rate": {}}
    for task, positives, trials in (
        ("ctr", "clicks", "impressions"),
        ("cvr", "conversions", "clicks"),
    ):
        seen = train[train[trials] > 0]
        label, weight = seen[positives] / seen[trials], seen[trials]
        peer = boosted(seen, test, columns, label, weight, seen.keyword, objective="cross_entropy")
        overall = np.average(label, weights=weight)
        for row, rate in zip(rows.values(), [scores[f"p{task}"], peer, overall], strict=True):
            negatives = test[trials] - test[positives]
            loss = -(test[positives] * np.log(rate) + negatives * np.log1p(-rate)).sum()
            row[f"{task} logloss"] = loss / test[trials].sum()
    return [{"case": "air france", "system": system} | row for system, row in rows.items()]


JOBS = {job.__name__: job for job in (goals, value, counts, keywords)}
SEEDS = {"goals": 1, "value": 3, "counts": 1, "keywords": 5}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seeds", type=int)
    options = parser.parse_args()
    warnings.simplefilter("ignore", esmm.DataWarning)
    for job in options.jobs:
        seeds = range(options.seeds or SEEDS[job])
        runs = pd.DataFrame([row for seed in seeds for row in JOBS[job](options.data, seed)])
        means = runs.groupby(["case", "system"]).mean()
        print(f"{job}:\n{means.astype(float).round(5).to_string(na_rep='')}\n", flush=True)


if __name__ == "__main__":
    main()
