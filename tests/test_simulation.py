"""The simulator's labels follow the true rates that it reports."""

import numpy as np
import pytest

import esmm


def test_simulated_labels_follow_their_true_rates():
    tables = esmm.simulate(300_000, carts=True, histories=True, ctr=0.2, cvr=0.3)
    log, truth = (table.to_pandas() for table in tables)
    clicked = log.click == 1
    assert log.click.mean() == pytest.approx(0.2, rel=0.03)
    for rate, label in [(truth.pctr, log.click), (truth.pcvr[clicked], log.conversion[clicked])]:
        fifth = rate.rank(pct=True) // 0.2001
        np.testing.assert_allclose(
            label.groupby(fifth).mean(), rate.groupby(fifth).mean(), atol=0.01
        )
    assert truth.pcvr[clicked].mean() > 1.2 * truth.pcvr[~clicked].mean()
    assert log.click[log.position == 1].mean() > 2 * log.click[log.position == 10].mean()
    assert log.item_id.value_counts()[:40].sum() > 0.2 * len(log)
    assert (log.cart <= log.click).all()
    assert (
        log.conversion[log.cart == 1].mean() > 3 * log.conversion[clicked & (log.cart == 0)].mean()
    )
    assert log.history.map(len).min() == 0 < log.history.map(len).median()


def test_simulated_delays_hide_late_conversions():
    log, truth = (table.to_pandas() for table in esmm.simulate(200_000, delay=2, days=20))
    assert (log.converted_at.notna() == log.conversion).all()
    early, late = slice(0, 50_000), slice(195_000, None)
    assert (log.converted_at - log.time)[early].mean().days in (1, 2)
    assert log.conversion[early].sum() == pytest.approx(truth.pctcvr[early].sum(), rel=0.1)
    assert log.conversion[late].sum() < 0.3 * truth.pctcvr[late].sum()
