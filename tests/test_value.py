"""--value predicts a conversion's mean amount, whatever the amounts' distribution."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit

import esmm

QUICK = {"members": 1, "epochs": 1, "trees": False, "value": "amount"}


def orders(rows=12_000, seed=0):
    """Return a log and its true mean amounts. One plan is always free."""
    rng = np.random.default_rng(seed)
    price, plan = rng.lognormal(3, 0.8, rows).round(2), rng.choice(["free", "one", "two"], rows)
    mean = price * pd.Series(plan).map({"free": 0, "one": 1, "two": 2}).to_numpy()
    click = rng.random(rows) < 0.6
    conversion = click & (rng.random(rows) < 0.5)
    amount = np.where(conversion, mean * rng.lognormal(-0.32, 0.8, rows), np.nan)
    labels = {"click": click * 1, "conversion": conversion * 1, "amount": amount}
    return pd.DataFrame({"price": price, "plan": plan, **labels}), mean


@pytest.fixture(scope="module")
def model():
    return fit(orders()[0], **QUICK)


def test_it_predicts_the_mean_and_not_the_median_in_each_plan(model):
    test, mean = orders(seed=1)
    scores, is_paid = model.predict(test), mean > 0
    assert scores.conversion_value.mean() / mean.mean() == pytest.approx(1, abs=0.06)
    assert scores.conversion_value[~is_paid].mean() < 0.02 * mean.mean()
    assert np.abs(np.log(scores.conversion_value[is_paid] / mean[is_paid])).mean() < 0.1
    np.testing.assert_allclose(scores.expected_value, scores.pctcvr * scores.conversion_value, 1e-6)


def test_refunds_and_huge_orders_move_the_sum_and_not_the_ranking(model):
    log = orders()[0]
    paid = log.index[log.amount > 0]
    log.loc[paid[::10], "amount"] *= -1
    log.loc[paid[1:4], "amount"] = 20_000
    usual, scores = model.predict(log), fit(log, **QUICK).predict(log)
    assert scores.expected_value.sum() / log.amount.sum() == pytest.approx(1, abs=0.03)
    assert np.corrcoef(scores.conversion_value, usual.conversion_value)[0, 1] > 0.97


def test_the_revenue_metrics_agree_with_pandas(model):
    test = orders(seed=1)[0].assign(weight=np.arange(12_000) % 3 + 1)
    scores, value = model.predict(test), model.evaluate(test, weight="weight").to_dict()["value"]
    earned = test.amount.fillna(0) * test.weight
    assert value["observed"] == pytest.approx(earned.sum())
    assert value["calibration"] == pytest.approx(scores.expected_value @ test.weight / earned.sum())
    for name, shares in value["top_deciles"].items():
        order = scores[name].sort_values(ascending=False).index
        top = order[test.weight[order].cumsum() <= 0.3 * test.weight.sum()]
        assert shares[2] == pytest.approx(earned[top].sum() / earned.sum(), abs=0.003)

    draws = np.random.default_rng(0).poisson(size=(400, len(test)))
    bootstrap = (
        draws @ (scores.expected_value * test.weight).to_numpy() / (draws @ earned.to_numpy())
    )
    low, high = value["intervals"]["calibration"]
    assert high - low == pytest.approx(3.92 * bootstrap.std(), rel=0.12)
    assert "value" not in model.evaluate(test.drop(columns="amount")).to_dict()


def test_an_impressions_orders_are_added_up_and_a_copied_one_counts_once():
    log = orders(600)[0].assign(id=lambda log: [f"x{n}" for n in log.index], price=1.5)
    bought = log.loc[log.conversion == 1, ["id"]]
    table = pd.concat(
        [bought.assign(order=name, amount=amount) for name, amount in ("a8", "b8", "b8", ("c", -6))]
    ).astype({"amount": float})
    shown = log.drop(columns=["conversion", "amount"])
    model = fit(shown, conversions=(table, "id"), **QUICK)
    np.testing.assert_allclose(model.predict(shown).conversion_value, 10, rtol=0.02)
    with pytest.warns(esmm.DataWarning, match="was trained on"):
        assert model.evaluate(shown, conversions=(table, "id")).value.observed == 10 * len(bought)


def test_an_update_follows_a_rise_in_the_amounts(model):
    later, mean = orders(seed=2)
    updated = fit(later.assign(amount=1.5 * later.amount), init=model)
    assert updated.predict(later).conversion_value.mean() / mean.mean() == pytest.approx(
        1.45, abs=0.1
    )
    with pytest.raises(esmm.SettingsError, match="can't change --value"):
        fit(later, init=model, value=None)


def test_amounts_that_are_missing_stray_or_wrong_are_named():
    log = orders(600)[0]
    converted, others = log.index[log.conversion == 1], log.index[log.conversion == 0]
    log.loc[converted[:2], "amount"], log.loc[others[:3], "amount"] = np.nan, 5
    with pytest.warns(esmm.DataWarning) as caught:
        fit(log, **QUICK)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "2 converted rows have no 'amount'" in messages
    assert "3 rows have a 'amount' and no conversion" in messages
    with pytest.raises(esmm.DataError, match="row 1, column 'amount': 'ten' is not a number"):
        fit(log.assign(amount="ten"), **QUICK)
    with pytest.raises(esmm.DataError, match="add up to nothing"):
        fit(log.assign(amount=0), **QUICK)
