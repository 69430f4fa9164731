"""Metrics match scikit-learn's, and their confidence intervals have the stated coverage."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

from esmm.goals import FUNNEL
from esmm.metrics import outcomes
from esmm.metrics.evaluation import evaluation
from esmm.metrics.other import Other
from esmm.metrics.outcomes import Classes, Outcomes


def two_goals(click, conversion, weight, pctr, pcvr, **fields):
    return Outcomes(
        FUNNEL, np.stack([click, conversion], 1), weight, np.stack([pctr, pcvr]), **fields
    )


@given(seed=st.integers(0, 1000), levels=st.sampled_from([3, 50, 10**6]), weighted=st.booleans())
def test_metrics_agree_with_scikit_learn(seed, levels, weighted):
    rng = np.random.default_rng(seed)
    pctr, pcvr = (rng.integers(1, levels, (2, 500)) / levels).astype(np.float32)
    click = rng.random(500) < pctr
    conversion = click & (rng.random(500) < pcvr)
    weight = (rng.integers(0, 5, 500) if weighted else np.ones(500)).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outcomes, "CHUNK", 64)
        result = evaluation(two_goals(click, conversion, weight, pctr, pcvr))
    for metrics, label, score, weights in [
        (result.ctr, click, pctr, weight),
        (result.cvr, conversion[click], pcvr[click], weight[click]),
        (result.ctcvr, conversion, pctr * pcvr, weight),
    ]:
        score = score.astype(float)
        assert (metrics.rows, metrics.positives) == (len(label), label.sum())
        assert metrics.auc == pytest.approx(roc_auc_score(label, score, sample_weight=weights))
        assert metrics.logloss == pytest.approx(log_loss(label, score, sample_weight=weights))
        assert metrics.calibration == pytest.approx(score @ weights / (label @ weights))


def test_cvr_auc_is_taken_on_clicked_rows():
    click, conversion = np.array([[1, 1, 1, 1, 0, 0], [1, 0, 1, 0, 0, 0]], bool)
    pcvr = np.array([0.8, 0.3, 0.6, 0.7, 0.9, 0.95])
    result = evaluation(two_goals(click, conversion, np.ones(6), np.full(6, 0.5), pcvr))
    assert result.cvr.auc == 0.75
    lines = [line.split()[:3] for line in str(result).splitlines()[1:4]]
    assert lines == [["CTR", "all", "6"], ["CVR", "clicked", "4"], ["CTCVR", "all", "6"]]


@pytest.mark.parametrize(
    ("click", "conversion", "reason"),
    [
        ([0, 0], [0, 0], "there are no clicks"),
        ([1, 0], [0, 0], "there are no conversions"),
        ([1, 0], [1, 0], "all clicks are conversions"),
    ],
)
def test_an_undefined_auc_has_its_reason(click, conversion, reason):
    half = np.full(2, 0.5)
    result = evaluation(
        two_goals(np.array(click, bool), np.array(conversion, bool), half, half, half)
    )
    assert result["cvr"]["auc"] is None
    assert f"CVR AUC is undefined: {reason}." in str(result)


def drawn(rng, groups, size, group_effect=0.0):
    """Draw two models' outcomes. A group's rows share a random effect that neither model sees."""
    group = np.arange(groups, dtype=np.int32).repeat(size)
    signal = (
        rng.normal(size=(2, len(group))) + group_effect * rng.normal(size=(2, groups))[:, group] / 2
    )
    rates = 1 / (1 + np.exp(0.7 - signal - group_effect * rng.normal(size=(2, groups))[:, group]))
    click, converts = rng.random(rates.shape) < rates
    outcomes, rival_outcomes = (
        1 / (1 + np.exp(0.7 - signal - rng.normal(0, s, rates.shape))) for s in (0.3, 0.8)
    )
    weight = rng.integers(1, 4, len(group)).astype(np.float32)
    classes = Classes(group, range(groups)) if group_effect else None
    return two_goals(click, click & converts, weight, *outcomes, groups=classes), tuple(
        rival_outcomes
    )


def test_auc_within_groups_agrees_with_scikit_learn():
    outcomes, _ = drawn(np.random.default_rng(0), 200, 4, group_effect=1)
    outcomes = replace(outcomes, rates=outcomes.rates.round(1))
    label, score, weight = (
        a.reshape(-1, 4) for a in (outcomes.positive[:, 0], outcomes.rates[0], outcomes.weight)
    )
    both = label.any(axis=1) & ~label.all(axis=1)
    aucs = [
        roc_auc_score(y, s, sample_weight=w)
        for y, s, w in zip(label[both], score[both], weight[both], strict=True)
    ]
    expected = np.average(aucs, weights=weight[both].sum(axis=1))
    assert evaluation(outcomes).ctr.group_auc == pytest.approx(expected)


def ranking_of(label, score):
    """NDCG@5 and NDCG@10 by scikit-learn, and the reciprocal rank over every order of the ties."""
    best = score[label].max()
    tied, above = label[score == best].tolist(), np.sum(score > best)
    reciprocal_rank = np.mean([1 / (above + order.index(True) + 1) for order in permutations(tied)])
    return *(ndcg_score([label], [score], k=k) for k in (5, 10)), reciprocal_rank


@pytest.mark.parametrize("weighted", [False, True])
def test_ndcg_agrees_with_scikit_learn_and_mrr_with_brute_force(weighted, monkeypatch):
    monkeypatch.setattr(outcomes, "CHUNK", 64)
    rng = np.random.default_rng(0)
    group = rng.permutation(np.arange(120, dtype=np.int32).repeat(np.arange(120) % 20))
    first_slot, logged = (rng.integers(0, 9, (2, 2, len(group))) / 8).astype(np.float32)
    first_slot[1] = first_slot[1].clip(min=0.125)
    click = rng.random(len(group)) < rng.choice([0.1, 0.4, 1], 120)[group]
    conversion = click & (rng.random(len(group)) < 0.4)
    weight = rng.integers(0, 4, len(group)) if weighted else np.ones(len(group))
    fields = {"groups": Classes(group, range(120)), "first_slot": first_slot}
    result = evaluation(two_goals(click, conversion, weight.astype(np.float32), *logged, **fields))
    for metrics, label, score in [
        (result.ctr, click, first_slot[0]),
        (result.ctcvr, conversion, first_slot.prod(axis=0)),
    ]:
        lists = [(group == code) & (weight > 0) for code in range(120)]
        lists = [rows for rows in lists if label[rows].any() and rows.sum() > 1]
        expected = np.average(
            [ranking_of(label[rows], score[rows]) for rows in lists],
            axis=0,
            weights=[weight[rows & label].mean() for rows in lists],
        )
        assert metrics.ranked_groups == len(lists)
        assert [metrics.ndcg_at_5, metrics.ndcg_at_10, metrics.mrr] == pytest.approx(expected)
    assert "mrr" not in result["cvr"]


@pytest.mark.parametrize("place", [0, 999])
def test_equal_scores_rank_at_chance_wherever_the_positive_is(place):
    click, half, ranks = np.arange(1000) == place, np.full(1000, 0.5), np.arange(1, 1001)
    groups = Classes(np.zeros(1000, np.int32), range(1))
    result = evaluation(two_goals(click, np.zeros(1000, bool), half, half, half, groups=groups))
    assert result.ctr.mrr == pytest.approx(np.mean(1 / ranks))
    assert result.ctr.ndcg_at_5 == pytest.approx(np.sum(1 / np.log2(ranks[:5] + 1)) / 1000)
    assert result.ctr.intervals["mrr"] is None
    assert (result["ctcvr"]["ranked_groups"], result["ctcvr"]["mrr"]) == (0, None)
    assert "CTCVR 0 undefined undefined undefined" in " ".join(str(result).split())


def test_a_slice_has_the_metrics_of_its_rows_alone():
    outcomes, _ = drawn(np.random.default_rng(0), 300, 1)
    row_slices = np.where(outcomes.positive[:, 0], np.arange(300) % 2, np.arange(300) % 3).astype(
        np.int32
    )
    slices = evaluation(outcomes, {"c": Classes(row_slices, "abz")}).slices["c"]
    in_slice = (
        array[row_slices == 1] for array in (*outcomes.positive.T, outcomes.weight, *outcomes.rates)
    )
    assert slices["b"] == evaluation(two_goals(*in_slice))
    assert (slices["z"].ctr.auc, slices["z"].ctr.undefined) == (None, "there are no clicks")


@pytest.mark.parametrize("group_effect", [0, 1])
@pytest.mark.slow
def test_intervals_cover_the_truth_at_their_stated_rate(group_effect):
    rng, repeats = np.random.default_rng(1), 400

    def estimates(groups):
        outcomes, rival_outcomes = drawn(rng, groups, 10, group_effect)
        result = evaluation(outcomes, other=Other.of_rates(FUNNEL, rival_outcomes))
        for task, metrics in result.tasks.items():
            for name, difference in result.against[task].items():
                yield getattr(metrics, name), *metrics.intervals[name]
                yield difference.difference, *difference.interval

    truth = np.array(list(estimates(100_000)))[:, 0]
    _, low, high = np.array([list(estimates(200)) for _ in range(repeats)]).T
    coverage = ((truth >= low.T) & (truth <= high.T)).mean(axis=0)
    assert len(coverage) == (36 if group_effect else 18)
    assert coverage.mean() == pytest.approx(0.95, abs=0.012)
    np.testing.assert_allclose(coverage, 0.95, atol=3.5 * np.sqrt(0.95 * 0.05 / repeats))
