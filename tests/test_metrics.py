"""The figures against scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from esmm.metrics import evaluation as module
from esmm.metrics.evaluation import evaluation


@given(seed=st.integers(0, 1000), levels=st.sampled_from([3, 50, 10**6]), weighted=st.booleans())
def test_figures_agree_with_scikit_learn(seed, levels, weighted):
    rng = np.random.default_rng(seed)
    pctr, pcvr = (rng.integers(1, levels, (2, 500)) / levels).astype(np.float32)
    click = rng.random(500) < pctr
    conversion = click & (rng.random(500) < pcvr)
    weight = (rng.integers(0, 5, 500) if weighted else np.ones(500)).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "CHUNK", 64)
        found = evaluation(click, conversion, weight, pctr, pcvr)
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
    found = evaluation(click, conversion, np.ones(6), np.full(6, 0.5), pcvr)
    assert found.cvr.auc == 0.75
    lines = [line.split()[:3] for line in str(found).splitlines()[1:]]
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
    found = evaluation(np.array(click, bool), np.array(conversion, bool), half, half, half)
    assert found["cvr"]["auc"] is None
    assert f"CVR AUC is undefined: {reason}." in str(found)
