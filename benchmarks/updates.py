"""Compare fourteen daily updates with retraining on everything, on a simulated log.

Usage: python benchmarks/updates.py [ROWS_A_DAY]

Each model is evaluated on the next day. Its calibration is its mean prediction divided by the mean
of the simulator's true rates.
"""

import sys
import time

import numpy as np

import esmm

FIRST_DAYS, UPDATES, WINDOW = 14, 14, 7
SCENARIOS = {"steady": {}, "drifting": {"drift": 1}, "delayed": {"delay": 2}}


def timed(log, **settings):
    started = time.perf_counter()
    return esmm.ESMM(quiet=True).fit(log, **settings), time.perf_counter() - started


def run(name, rows_a_day):
    config, days = SCENARIOS[name], FIRST_DAYS + UPDATES + 1
    # Ten more days are simulated, so that the last test day's conversions have all arrived.
    log, truth = esmm.simulate(rows_a_day * (days + 10), days=days + 10, **config)
    delayed = "delay" in config
    within_window = 1 - np.exp(-WINDOW / config["delay"]) if delayed else 1

    def span(table, first, end):
        return table[first * rows_a_day : end * rows_a_day]

    def trained(first, end, **settings):
        if delayed:
            as_of = np.datetime64("2025-03-03") + end
            settings |= {"converted_at": "converted_at", "as_of": as_of}
        return timed(span(log, first, end), **settings)

    def ratios(model, day):
        scores, true = model.predict(span(log, day, day + 1), quiet=True), span(truth, day, day + 1)
        ctr, ctcvr = (np.mean(scores[rate]) / np.mean(true[rate]) for rate in ("pctr", "pctcvr"))
        return ctr, ctcvr / within_window

    model, _ = trained(0, FIRST_DAYS)
    seconds, calibration = [], []
    for end in range(FIRST_DAYS + 1, days):
        model, took = trained(end - 1 - WINDOW * delayed, end, init=model)
        seconds.append(took)
        calibration.append(ratios(model, end))
    retrained, took = trained(0, end)

    median_seconds = np.median(seconds)
    print(
        f"{name}: an update takes {median_seconds:.1f} s, {median_seconds / took:.2f} of retraining"
    )
    for rate, daily in zip(["pCTR", "pCTCVR"], np.transpose(calibration), strict=True):
        print(
            f"  {rate} over true: {daily.min():.3f} to {daily.max():.3f}, mean {daily.mean():.3f}"
        )
    final = {"as_of": "2030-01-01"} if delayed else {}
    for kind, estimator in {"updated": model, "retrained": retrained}.items():
        tasks = estimator.evaluate(span(log, end, end + 3), quiet=True, **final).tasks.values()
        print(f"  AUC on the next three days, {kind}:", " / ".join(f"{t.auc:.4f}" for t in tasks))


if __name__ == "__main__":
    for name in SCENARIOS:
        run(name, int(sys.argv[1]) if len(sys.argv) > 1 else 50_000)
