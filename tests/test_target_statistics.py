"""The out-of-fold target statistics and the additive model, which are inputs to the towers."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, labelled, scores
from sklearn.linear_model import LogisticRegression

from esmm.data.log import Log
from esmm.dataset.delays import delay_distribution
from esmm.dataset.dispersion import dispersion
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.training.preparation import prepare
from esmm.training.statistics import fit_statistics
from esmm.training.statistics.newton import RowRates
from esmm.training.statistics.tasks import Trials, quick_exp


def statistics_of(log, **settings):
    settings = Settings(**settings)
    with Scratch(None) as scratch:
        prepared = prepare(Log.open(log, settings), settings, scratch)
    statistics = fit_statistics(prepared.encoder, prepared.dataset, settings)
    return statistics.target_statistics, prepared.dataset


def looked_up(target_statistics, dataset, folds):
    codes, numbers, *_ = dataset.features
    inputs, logits, _ = target_statistics.look_up(
        codes.copy(), numbers.copy(), folds.astype(np.uint8)
    )
    return inputs, logits


def test_a_row_never_sees_its_own_label():
    rng = np.random.default_rng(0)
    # Users differ a lot, so each label weighs much, and is still noise beside the true rate.
    user = rng.integers(0, 4000, 20_000)
    ctr = rng.beta(2, 2, 4000)[user]
    log = labelled(20_000, ctr=ctr, user=[f"u{n}" for n in user])
    target_statistics, dataset = statistics_of(log)

    def leakage(folds):
        inputs, logits = looked_up(target_statistics, dataset, folds)
        return max(abs(np.corrcoef(x, log.click - ctr)[0, 1]) for x in [*inputs.T, *logits])

    assert leakage(dataset.folds) < 0.03
    assert leakage(np.full(len(log), 10)) > 0.2


def test_coefficients_agree_with_logistic_regression():
    rng = np.random.default_rng(0)
    a = rng.integers(0, 20, 40_000)
    b = (a + rng.integers(0, 8, len(a))) % 20
    logit = rng.normal(size=20)[a] / 2 + rng.normal(size=20)[b] / 2 - 1
    names = np.array([f"v{n}" for n in range(20)])
    log = labelled(len(a), ctr=1 / (1 + np.exp(-logit)), a=names[a], b=names[b])
    ones = pd.get_dummies(log[["a", "b"]])
    expected = LogisticRegression().fit(ones, log.click).decision_function(ones)
    target_statistics, dataset = statistics_of(log)
    logits = looked_up(target_statistics, dataset, np.full(len(log), 10))[1][0]
    assert np.abs(logits - expected).mean() < 0.05
    assert not target_statistics.terms.crosses


def test_newton_steps_reach_the_penalised_regression():
    rng = np.random.default_rng(0)
    codes, x = (
        rng.integers(1, 40, 30_000).astype(np.int32),
        rng.normal(size=30_000).astype(np.float32),
    )
    positive = rng.random(len(x)) < 1 / (1 + np.exp(1 - x / 2 - rng.normal(size=40)[codes] / 2))
    weight = rng.integers(1, 3, len(x)).astype(float)
    rates, coefficients, slope = (
        RowRates(Trials(positive * 1.0, weight, np.ones(len(x))), 1),
        np.zeros(40),
        np.zeros(2),
    )
    for _ in range(12):
        rates.step(codes, x[:0], coefficients, np.zeros(40), 0.05)
        rates.step(np.ones_like(codes), x, slope, np.zeros(2), 0.05)
    inputs = np.column_stack([codes[:, None] == np.arange(1, 40), x]).astype(float)
    regression = LogisticRegression(C=0.05, solver="newton-cholesky", tol=1e-8).fit(
        inputs, positive, weight
    )
    np.testing.assert_allclose([*coefficients[1:], slope[1]], regression.coef_[0], atol=1e-3)
    np.testing.assert_allclose(
        np.log(rates.rows[3]), regression.decision_function(inputs), atol=1e-3
    )


def test_the_quick_exponential():
    x = np.linspace(-20, 20, 401)
    np.testing.assert_allclose(quick_exp(x), np.exp(x), rtol=1e-4)


def test_a_number_gets_a_slope_that_few_rows_can_settle():
    x = np.random.default_rng(1).normal(size=1500)
    target_statistics, dataset = statistics_of(labelled(len(x), ctr=1 / (1 + np.exp(-x / 2)), x=x))
    logits = looked_up(target_statistics, dataset, np.full(len(x), 10))[1][0]
    assert np.corrcoef(logits, x)[0, 1] > 0.98


def test_a_group_that_spans_periods_goes_by_its_first_time():
    group = np.arange(4000) // 20
    hours = 3 * group + np.arange(4000) % 20 * 5
    time = pd.Timestamp("2025-01-01") + pd.to_timedelta(hours, "h")
    log = labelled(4000, item="abc", search=group, time=time)
    dataset = statistics_of(log, group="search")[1]
    assert (pd.Series(dataset.folds).groupby(group).nunique() == 1).all()
    assert (np.diff(dataset.folds.astype(int)) <= 0).all()  # fold 0 is the latest period


def test_groups_that_last_all_through_the_log_make_no_periods(shop):
    log = shop.assign(time=shop.time[0] + 10 * (shop.time - shop.time[0]))
    dataset = statistics_of(log, group="user_id")[1]
    assert (pd.Series(dataset.folds).groupby(log.user_id).nunique() == 1).all()
    assert not dataset.has_periods


def test_the_pair_that_interacts_is_crossed():
    rng = np.random.default_rng(0)
    a, b, c = rng.integers(0, 12, (3, 20_000))
    ctr = np.where((a + c) % 2, 0.45, 0.15)
    log = labelled(
        len(a),
        ctr=ctr,
        **{name: [f"v{n}" for n in x] for name, x in zip("abc", (a, b, c), strict=True)},
    )
    assert [cross[:2] for cross in statistics_of(log)[0].terms.crosses] == [(0, 2)]
    assert np.abs(scores(fit(log, members=1), log)[:, 0] - ctr).mean() < 0.04


def test_dispersion_is_its_sum_over_pairs():
    rng = np.random.default_rng(0)
    codes, residual, variance = rng.integers(0, 9, 60), rng.normal(size=60), rng.random(60)
    same = (codes[:, None] == codes) & ~np.eye(60, dtype=bool) & (codes > 0)
    weight = same / (1 + np.bincount(codes, variance)[codes] / 10) ** 2
    expected = residual @ weight @ residual / np.sqrt(2 * variance @ weight**2 @ variance)
    assert dispersion(codes, 9, residual, variance) == pytest.approx(expected)


def test_delays_are_recovered_though_long_ones_are_cut_off():
    rng = np.random.default_rng(0)
    delays, ages = rng.exponential(3, 100_000), rng.uniform(0, 10, 100_000)
    seen = delays < np.minimum(ages, 7)
    times, shares = delay_distribution(delays[seen], ages[seen], np.ones(seen.sum()), window=7)
    np.testing.assert_allclose(shares, np.expm1(-times / 3) / np.expm1(-7 / 3), atol=0.015)


@pytest.mark.parametrize("method", ["esmm-plus", "esmm-ns"])
@pytest.mark.slow
def test_a_lists_linear_term_learns_real_effects_and_not_noise(method):
    rng = np.random.default_rng(0)
    tags, coefficients = rng.integers(0, 40, (8000, 3)), rng.normal(size=40)
    user = rng.integers(0, 400, len(tags))
    ctr = 1 / (1 + np.exp(1 - coefficients[tags].mean(axis=1)))
    histories = rng.integers(0, 300, (400, 5))[user]
    log = labelled(len(tags), ctr=ctr, history=histories.tolist(), tags=tags.tolist(), user=user)
    model = fit(log, members=1, method=method)
    assert np.corrcoef(scores(model, log)[:, 0], ctr)[0, 1] > 0.9
    inner = model._model
    terms = inner.target_statistics.content
    assert [term.source.field(inner.encoder).role.name for term in terms] == ["tags"]
    assert model.export("m.onnx") < 1e-5


def test_a_value_looks_no_commoner_in_scoring_than_in_training():
    """In a down-sampled log a count predicts clicks, so larger counts would raise every pCTR."""
    rng = np.random.default_rng(0)
    target_statistics, _ = statistics_of(
        labelled(20_000, item=[f"i{n}" for n in rng.integers(0, 50, 20_000)])
    )
    counts = target_statistics.target_encodings[1:, :, 2].mean(axis=0)
    np.testing.assert_allclose(counts[:-1], counts[-1], atol=0.002)
