"""`ESMMClassifier` works with scikit-learn's tools."""

import numpy as np
import pytest
from helpers import fit, scores
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from esmm.sklearn import ESMMClassifier

QUICK = {"members": 1, "epochs": 1, "crosses": 0}
CANNOT_APPLY = {
    "check_classifiers_classes": "It names the classes, whose order has a meaning here.",
    "check_dtype_object": "It has four classes.",
    "check_sample_weight_equivalence_on_dense_data": "Repeated rows fall into other folds.",
}


@pytest.mark.filterwarnings("ignore::esmm.DataWarning")
@parametrize_with_checks(
    [ESMMClassifier(check_leaks=False, **QUICK)], expected_failed_checks=lambda _: CANNOT_APPLY
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_it_gives_the_funnel_of_the_model_that_esmm_trains(shop):
    rows, y = shop.drop(columns=["click", "conversion"]), shop.click + shop.conversion
    pctr, _, pctcvr = scores(fit(shop, position="position", **QUICK), rows).T
    chances = ESMMClassifier(position="position", **QUICK).fit(rows, y).predict_proba(rows)
    np.testing.assert_allclose(chances.T, [1 - pctr, pctr - pctcvr, pctcvr], atol=1e-6)


def test_a_search_over_a_pipeline_reaches_the_settings(shop):
    rows, y = shop.drop(columns=["click", "conversion"]), shop.click + shop.conversion
    pipeline = make_pipeline(FunctionTransformer(), ESMMClassifier(**QUICK))
    grid = {"esmmclassifier__feature": [["device"], ["user_id", "item_id", "position", "price"]]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=TimeSeriesSplit(2)).fit(
        rows, y
    )
    assert search.best_index_ == 1
