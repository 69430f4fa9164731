"""Columns that are written after the label stop training, and honest ones don't."""

import re

import numpy as np
import pandas as pd
import pytest
from synthetic_logs import TRUTH, impressions, logit, sigmoid, with_delays, with_labels


@pytest.fixture
def advice(cli):
    def flags(log):
        log.drop(columns=TRUTH).to_parquet("log.parquet")
        result = cli("inspect", "log.parquet")
        assert result.status == 0, result.err
        return sorted(re.findall(r"--(?:ignore|converted-at) \w+", result.out))

    return flags


@pytest.mark.parametrize(("rows", "share"), [(30_000, 0.4), (5000, 0.9), (30_000, 0.05)])
def test_outcomes_that_mark_only_some_positives(advice, rows, share):
    log, rng = impressions(rows), np.random.default_rng(0)
    marked = (log.click == 1) & (rng.random(rows) < share)
    seconds = rng.lognormal(3, 1, rows)
    outcomes = {
        "dwell": np.where(marked, seconds, np.nan),
        "dwell_or_zero": np.where(marked, seconds, 0),
        "dwell_with_noise": np.where(marked, 5 + seconds, rng.random(rows)),
        "middle": np.where(marked, rng.random(rows), rng.choice([-2, 2], rows) + rng.random(rows)),
        "landing": np.where(marked, rng.choice(["/a", "/b", "/c"], rows), None),
        "page": np.where(marked, [f"p{n}" for n in rng.integers(60, size=rows)], "home"),
        "events": np.where(marked, "load|view|open", rng.choice(["load", "load|view"], rows)),
        "opened_at": (log.time + pd.to_timedelta(seconds.round(), "s")).where(marked),
        "coupon": np.where((log.conversion == 1) & (rng.random(rows) < share + 0.1), "SAVE", None),
        "stray": (marked | (rng.random(rows) < share / 200)).astype(int),
        "noisy": np.where(rng.random(rows) < np.where(log.click, 0.9, 0.03), seconds, np.nan),
        "dismissed": np.where((log.click == 0) & (rng.random(rows) < 0.5), "x", None),
    }
    assert advice(log.assign(**outcomes)) == sorted(f"--ignore {name}" for name in outcomes)


def test_a_conversion_time_is_put_to_use(advice):
    log = with_delays(impressions(5000), mean_days=1)
    log["revenue"] = log.price * log.conversion
    assert advice(log) == ["--converted-at converted_at", "--ignore revenue"]


@pytest.mark.parametrize("seed", range(4))
def test_strong_honest_columns_pass(advice, seed):
    log, rng = impressions(20_000, seed), np.random.default_rng(seed)
    score, is_rare = rng.normal(size=len(log)), rng.random(len(log)) < 0.02
    is_bot = rng.random(len(log)) < 0.1
    log = log.assign(
        user=np.where(is_bot, rng.integers(3, size=len(log)), 3 + pd.factorize(log.user)[0]),
        score=score,
        deal=np.where(is_rare, "sale", None),
        in_stock=rng.random(len(log)) < 0.8,
        pctr=np.where(is_bot, 1, sigmoid(logit(log.pctr) + 1.5 * score + 2 * is_rare)),
    )
    assert advice(with_labels(log.assign(pcvr=log.pcvr * log.in_stock), seed)) == []
