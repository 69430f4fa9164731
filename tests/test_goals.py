"""With more goals than the public two, labels, statistics and metrics follow the goals' tree."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import esmm
from esmm.data.log import Log
from esmm.goals import FUNNEL, Goal, outputs
from esmm.impressions.labels import Labeller
from esmm.metrics.evaluation import evaluation
from esmm.metrics.outcomes import Outcomes
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.training.preparation import prepare
from esmm.training.statistics import fit_statistics

REVIEW = Goal("review", 1, "cvr_review", "ctcvr_review")  # a grandchild of the click
SHARE = Goal("share", 0, "cvr_share", "ctcvr_share")  # its parent is not the goal before it
GOALS = (*FUNNEL, REVIEW, SHARE)


def simulated(rows):
    """A log with a label for each goal, and the true rates, [goals, rows].

    An item's review rate rises with its conversion rate, and its share rate falls with its CTR.
    """
    rng = np.random.default_rng(0)
    item, shelf = rng.integers(0, 60, rows), rng.integers(0, 5, rows)
    on_click, on_conversion = rng.normal(0, 0.7, (2, 60))
    by_item = np.array([on_click, on_conversion, on_conversion, -on_click])
    logits = by_item[:, item] + rng.normal(0, 0.4, (4, 5))[:, shelf] + [[0.2], [0], [-0.5], [-1]]
    rates = 1 / (1 + np.exp(-logits))
    log = pd.DataFrame({"item": [f"i{i}" for i in item], "shelf": [f"s{s}" for s in shelf]})
    for goal, drawn in zip(GOALS, rng.random(rates.shape) < rates, strict=True):
        log[goal.name] = drawn & (True if goal.parent is None else log[GOALS[goal.parent].name])
    return log, rates


def read_labels(frame):
    labeller = Labeller(log := Log.open(frame, Settings()), Settings(), GOALS)
    batches = [labeller.read(batch) for batch in log.batches(labeller.columns)]
    labels = type(batches[0])(*map(np.concatenate, zip(*batches, strict=True)))
    labeller.finish()
    labeller.report(labels)
    return labels, labeller.funnel


def test_a_goal_counts_only_where_its_parent_does():
    rows = [[1, 1, 1, 0], [1, 1, 0, 1], [1, 0, 1, 1], [1, 0, None, 0], [0, 0, 0, 0]]
    frame = pd.DataFrame(rows, columns=[goal.name for goal in GOALS])
    with pytest.warns(esmm.DataWarning, match="1 reviews have no conversion"):
        labels, funnel = read_labels(frame)
    assert labels.positive[:, 2].tolist() == [True, False, False, False, False]
    assert str(funnel) == (
        "5 impressions, 4 clicks (80.00%), 2 conversions (50.00% of clicks), "
        "1 reviews (50.00% of conversions), 2 shares (50.00% of clicks)"
    )
    with pytest.raises(esmm.DataError, match="is no label, and the row has a conversion"):
        read_labels(frame.assign(review=[None, 0, 0, 0, 0]))


def test_the_additive_model_recovers_each_goals_rates():
    frame, true_rates = simulated(60_000)
    labels, funnel = read_labels(frame)
    settings = Settings()
    with Scratch(None) as scratch:
        log = Log.open(frame.drop(columns=["review", "share"]), settings)
        prepared = prepare(log, settings, scratch)
    dataset = replace(prepared.dataset, labels=labels, funnel=funnel)
    fitted = fit_statistics(prepared.encoder, dataset, settings)

    features, all_folds = dataset.features, np.full(len(frame), 10, np.uint8)
    statistics = fitted.target_statistics
    _, logits, _ = statistics.look_up(features.codes.copy(), features.numbers.copy(), all_folds)
    errors = np.abs(1 / (1 + np.exp(-logits)) - true_rates).mean(axis=1)
    np.testing.assert_array_less(errors, 0.025)

    # The prior means come from each goal's own parent.
    _, conversion, review, share = (by_term[0] for by_term in fitted.priors.transfer)
    assert (conversion, review, share) == pytest.approx((0, 1, -1), abs=0.25)

    # Each target encoding is its own goal's, and the count comes last.
    item_encodings = statistics.target_encodings[features.codes[:, 0], -1]
    for goal, encoding in enumerate(item_encodings.T[:-1]):
        item_rate = pd.Series(true_rates[goal]).groupby(frame.item).transform("mean")
        assert np.corrcoef(encoding, item_rate)[0, 1] > 0.95
    counts = frame.groupby("item").item.transform("size")
    assert np.corrcoef(item_encodings[:, -1], counts)[0, 1] > 0.99


def test_every_outputs_metrics_agree_with_scikit_learn():
    frame, rates = simulated(3000)
    click, conversion, review, share = positive = frame[[g.name for g in GOALS]].to_numpy().T
    weight = np.random.default_rng(1).integers(1, 4, len(frame)).astype(np.float32)
    everywhere, mature = np.ones(len(frame), bool), np.arange(len(frame)) < 2500
    maturity = np.where(mature, 1, 0.5).astype(np.float32)
    result = evaluation(Outcomes(GOALS, positive.T, weight, rates, maturity))

    expected = {
        "ctr": (everywhere, click, rates[0]),
        "cvr": (click & mature, conversion, rates[1]),
        "cvr_review": (conversion, review, rates[2]),
        "cvr_share": (click, share, rates[3]),
        "ctcvr": (mature, conversion, rates[0] * rates[1]),
        "ctcvr_review": (mature, review, rates[0] * rates[1] * rates[2]),
        "ctcvr_share": (everywhere, share, rates[0] * rates[3]),
    }
    assert list(result.to_dict()) == [output.rate for output in outputs(GOALS)] == list(expected)
    for task, (rows, label, score) in expected.items():
        metrics, pair, weights = result.tasks[task], (label[rows], score[rows]), weight[rows]
        assert (metrics.rows, metrics.positives) == (rows.sum(), label[rows].sum())
        assert metrics.auc == pytest.approx(roc_auc_score(*pair, sample_weight=weights))
        assert metrics.logloss == pytest.approx(log_loss(*pair, sample_weight=weights))
        assert metrics.calibration == pytest.approx(pair[1] @ weights / (pair[0] @ weights))
        assert f"\n{task.upper()} " in str(result)
