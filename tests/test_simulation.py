"""The simulator's labels follow the true rates that it reports."""

import numpy as np
import pytest

import esmm
from esmm.errors import SettingsError
from esmm.simulation import simulator


def assert_calibrated(rate, label):
    fifth = rate.rank(pct=True) // 0.2001
    np.testing.assert_allclose(label.groupby(fifth).mean(), rate.groupby(fifth).mean(), atol=0.01)


def test_simulated_labels_follow_their_true_rates():
    tables = esmm.simulate(300_000, carts=True, histories=True, ctr=0.2, cvr=0.3)
    log, truth = (table.to_pandas() for table in tables)
    clicked = log.click == 1
    assert log.click.mean() == pytest.approx(0.2, rel=0.03)
    assert_calibrated(truth.pctr, log.click)
    assert_calibrated(truth.pcvr[clicked], log.conversion[clicked])
    assert truth.pcvr[clicked].mean() > 1.2 * truth.pcvr[~clicked].mean()
    assert log.click[log.position == 1].mean() > 2 * log.click[log.position == 10].mean()
    assert log.item_id.value_counts()[:40].sum() > 0.2 * len(log)
    assert (log.cart <= log.click).all()
    assert (
        log.conversion[log.cart == 1].mean() > 3 * log.conversion[clicked & (log.cart == 0)].mean()
    )
    assert log.history.map(len).min() == 0 < log.history.map(len).median()


@pytest.mark.parametrize("option", [{"titles": True}, {"vectors": 24}], ids=str)
def test_simulated_content_belongs_to_the_item_and_moves_only_its_rates(option):
    plain, plain_truth = (table.to_pandas() for table in esmm.simulate(5000, items=100))
    log, truth = (table.to_pandas() for table in esmm.simulate(5000, items=100, **option))
    [added] = set(log) - set(plain)
    assert log[added].map(tuple).groupby(log.item_id).nunique().max() == 1
    features = plain.columns.drop(["click", "conversion"])
    assert log[features].equals(plain[features])
    shift = np.log(truth.pctr / (1 - truth.pctr)) - np.log(
        plain_truth.pctr / (1 - plain_truth.pctr)
    )
    assert shift.groupby(log.item_id).std().max() < 1e-6 < 0.5 < shift.std()


def test_simulated_delays_hide_late_conversions():
    log, truth = (table.to_pandas() for table in esmm.simulate(200_000, delay=2, days=20))
    assert (log.converted_at.notna() == log.conversion).all()
    early, late = slice(0, 50_000), slice(195_000, None)
    assert (log.converted_at - log.time)[early].mean().days in (1, 2)
    assert log.conversion[early].sum() == pytest.approx(truth.pctcvr[early].sum(), rel=0.1)
    assert log.conversion[late].sum() < 0.3 * truth.pctcvr[late].sum()


def simulated(rows=20_000, **config):
    """Return a log with its true logits, and the days since its start."""
    log, truth = (table.to_pandas() for table in esmm.simulate(rows, **config))
    return log.assign(
        click_logit=np.log(truth.pctr / (1 - truth.pctr)),
        conversion_logit=np.log(truth.pcvr / (1 - truth.pcvr)),
        day=(log.time - np.datetime64("2025-03-03")) / np.timedelta64(1, "D"),
    )


def test_realistic_labels_follow_their_true_rates_across_batches():
    tables = esmm.simulate(300_000, realistic=True, ctr=0.2, cvr=0.3, steps=[(7, 0.5, -0.5)])
    log, truth = (table.to_pandas() for table in tables)
    assert log.time.is_monotonic_increasing
    clicked = log.click == 1
    assert_calibrated(truth.pctr, log.click)
    assert_calibrated(truth.pcvr[clicked], log.conversion[clicked])


def test_given_options_overrule_realistic():
    off = dict.fromkeys(["item_life", "session_rows", "fatigue", "tastes"], 0)
    assert esmm.simulate(1000, realistic=True, **off) == esmm.simulate(1000)


def test_items_are_born_and_fade():
    log = simulated(100_000, item_life=1, days=30, items=300, ctr=0.2)
    birth = log.groupby("item_id").day.transform("min")
    assert birth.max() > 29
    log = log.assign(age=log.day - birth)[birth.between(1, 20)]
    assert log.age.mean() == pytest.approx(1, rel=0.25)
    assert log.click[log.age < 0.3].mean() > 1.7 * log.click[log.age > 2].mean()


def test_a_session_has_one_user_device_and_mood():
    log = simulated(session_rows=8, days=100).sort_values(["user_id", "time"])
    session = (~(log.groupby("user_id").day.diff() < 10 / 1440)).cumsum()
    assert len(log) / session.max() == pytest.approx(8, rel=0.05)
    assert log.groupby(session).device.nunique().mean() < 1.01

    # With one user and one item, little but the mood is shared by neighbouring rows.
    def correlation(**config):
        log = simulated(users=1, items=1, days=1000, **config)
        return log[log.device == "phone"].conversion_logit.autocorr()

    assert correlation(session_rows=8) > 0.5 > 0.05 > correlation()


def test_fatigue_counts_the_users_last_fifty_impressions(monkeypatch):
    monkeypatch.setattr(simulator, "BATCH_ROWS", 700)
    plain, tired = (simulated(5000, users=40, items=30, fatigue=size) for size in (0, 0.5))
    shown, times_seen = {}, []
    for user, item in zip(tired.user_id, tired.item_id, strict=True):
        times_seen.append(shown.setdefault(user, [])[-50:].count(item))
        shown[user].append(item)
    change = tired.click_logit - plain.click_logit
    np.testing.assert_allclose(change, -0.5 * np.log1p(times_seen), atol=1e-9)


def test_a_taste_belongs_to_a_user_and_a_category():
    plain, log = (simulated(users=50, tastes=size) for size in (0, 0.8))
    change = (log.click_logit - plain.click_logit).groupby([log.user_id, log.category])
    assert change.std().max() < 1e-9
    assert change.mean().groupby("user_id").std().mean() == pytest.approx(0.8, rel=0.1)


def test_steps_change_the_logits_from_their_day_on():
    plain, log = simulated(), simulated(steps=[(4, -0.5, 0), (9.5, 0.2, 1)])
    click_change = np.select([log.day >= 9.5, log.day >= 4], [-0.3, -0.5])
    np.testing.assert_allclose(log.click_logit - plain.click_logit, click_change, atol=1e-9)
    conversion_change = log.conversion_logit - plain.conversion_logit
    np.testing.assert_allclose(conversion_change, log.day >= 9.5, atol=1e-9)


@pytest.mark.parametrize(
    "config",
    [
        {"item_life": -1},
        {"fatigue": float("nan")},
        {"drift": float("nan")},
        {"days": float("inf")},
        {"session_rows": 0.5},
        {"steps": (7, 1, 1)},
        {"steps": [(7, 1)]},
    ],
)
def test_bad_options_are_named(config):
    with pytest.raises(SettingsError, match=next(iter(config))):
        esmm.simulate(10, **config)
