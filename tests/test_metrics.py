"""The figures against scikit-learn's."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from esmm.goals import FUNNEL
from esmm.metrics import outcomes
from esmm.metrics.evaluation import evaluation
from esmm.metrics.outcomes import Classes, Outcomes


def two_goals(click, conversion, weight, pctr, pcvr, **more):
    return Outcomes(
        FUNNEL, np.stack([click, conversion], 1), weight, np.stack([pctr, pcvr]), **more
    )


@given(seed=st.integers(0, 1000), levels=st.sampled_from([3, 50, 10**6]), weighted=st.booleans())
def test_figures_agree_with_scikit_learn(seed, levels, weighted):
    rng = np.random.default_rng(seed)
    pctr, pcvr = (rng.integers(1, levels, (2, 500)) / levels).astype(np.float32)
    click = rng.random(500) < pctr
    conversion = click & (rng.random(500) < pcvr)
    weight = (rng.integers(0, 5, 500) if weighted else np.ones(500)).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outcomes, "CHUNK", 64)
        found = evaluation(two_goals(click, conversion, weight, pctr, pcvr))
    for figures, label, score, weights in [
        (found.ctr, click, pctr, weight),
        (found.cvr, conversion[click], pcvr[click], weight[click]),
        (found.ctcvr, conversion, pctr * pcvr, weight),
    ]:
        score = score.astype(float)
        assert (figures.rows, figures.positives) == (len(label), label.sum())
        assert figures.auc == pytest.approx(roc_auc_score(label, score, sample_weight=weights))
        assert figures.logloss == pytest.approx(log_loss(label, score, sample_weight=weights))
        assert figures.calibration == pytest.approx(score @ weights / (label @ weights))


def test_cvr_auc_is_taken_on_clicked_rows():
    click, conversion = np.array([[1, 1, 1, 1, 0, 0], [1, 0, 1, 0, 0, 0]], bool)
    pcvr = np.array([0.8, 0.3, 0.6, 0.7, 0.9, 0.95])
    found = evaluation(two_goals(click, conversion, np.ones(6), np.full(6, 0.5), pcvr))
    assert found.cvr.auc == 0.75
    lines = [line.split()[:3] for line in str(found).splitlines()[1:4]]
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
    found = evaluation(
        two_goals(np.array(click, bool), np.array(conversion, bool), half, half, half)
    )
    assert found["cvr"]["auc"] is None
    assert f"CVR AUC is undefined: {reason}." in str(found)


def drawn(rng, groups, size, mood=0.0):
    """Two models' outcomes. A group's rows share a mood that neither model sees."""
    group = np.arange(groups, dtype=np.int32).repeat(size)
    signal = rng.normal(size=(2, len(group))) + mood * rng.normal(size=(2, groups))[:, group] / 2
    rates = 1 / (1 + np.exp(0.7 - signal - mood * rng.normal(size=(2, groups))[:, group]))
    click, converts = rng.random(rates.shape) < rates
    ours, theirs = (
        1 / (1 + np.exp(0.7 - signal - rng.normal(0, s, rates.shape))) for s in (0.3, 0.8)
    )
    weight = rng.integers(1, 4, len(group)).astype(np.float32)
    classes = Classes(group, range(groups)) if mood else None
    return two_goals(click, click & converts, weight, *ours, groups=classes), tuple(theirs)


def test_auc_within_groups_agrees_with_scikit_learn():
    found, _ = drawn(np.random.default_rng(0), 200, 4, mood=1)
    found = replace(found, rates=found.rates.round(1))
    label, score, weight = (
        a.reshape(-1, 4) for a in (found.positive[:, 0], found.rates[0], found.weight)
    )
    both = label.any(axis=1) & ~label.all(axis=1)
    aucs = [
        roc_auc_score(y, s, sample_weight=w)
        for y, s, w in zip(label[both], score[both], weight[both], strict=True)
    ]
    wanted = np.average(aucs, weights=weight[both].sum(axis=1))
    assert evaluation(found).ctr.group_auc == pytest.approx(wanted)


def test_a_slice_has_the_figures_of_its_rows_alone():
    found, _ = drawn(np.random.default_rng(0), 300, 1)
    of_row = np.where(found.positive[:, 0], np.arange(300) % 2, np.arange(300) % 3).astype(np.int32)
    slices = evaluation(found, {"c": Classes(of_row, "abz")}).slices["c"]
    own = (array[of_row == 1] for array in (*found.positive.T, found.weight, *found.rates))
    assert slices["b"] == evaluation(two_goals(*own))
    assert (slices["z"].ctr.auc, slices["z"].ctr.undefined) == (None, "there are no clicks")


@pytest.mark.parametrize("mood", [0, 1])
def test_intervals_cover_the_truth_at_their_stated_rate(mood):
    rng, repeats = np.random.default_rng(1), 400

    def estimates(groups):
        ours, theirs = drawn(rng, groups, 10, mood)
        found = evaluation(ours, other=theirs)
        for task, figures in found.tasks.items():
            for name, gap in found.against[task].items():
                yield getattr(figures, name), *figures.intervals[name]
                yield gap.difference, *gap.interval

    truth = np.array(list(estimates(100_000)))[:, 0]
    _, low, high = np.array([list(estimates(200)) for _ in range(repeats)]).T
    coverage = ((truth >= low.T) & (truth <= high.T)).mean(axis=0)
    assert len(coverage) == (24 if mood else 18)
    assert coverage.mean() == pytest.approx(0.95, abs=0.012)
    np.testing.assert_allclose(coverage, 0.95, atol=3.5 * np.sqrt(0.95 * 0.05 / repeats))
