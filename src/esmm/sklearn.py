"""`ESMMClassifier`, which lets scikit-learn's tools clone, cross-validate and tune the model."""

import inspect
from typing import Any, Self

import narwhals as nw
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.readers.frames import frame_part
from esmm.errors import DataError, requiring_extra
from esmm.estimator import ESMM
from esmm.runtime import progress
from esmm.settings import NOT_FOR_TRAINING, Settings

with requiring_extra("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import (
        check_array,
        check_consistent_length,
        check_is_fitted,
        column_or_1d,
        validate_data,
    )

_FROM_Y = (
    "click", "conversion", "clicks", "conversions", "goal", "value", "counts", "events",
    "impression", "action", "weight", "init", "valid",
)  # fmt: skip
SETTINGS = [name for name in Settings.model_fields if name not in (*_FROM_Y, *NOT_FOR_TRAINING)]
_LABELS = {"click": "(click)", "conversion": "(conversion)", "weight": "(weight)"}


class ESMMClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """The funnel as three classes: 0 is no click, 1 a click alone, and 2 a conversion.

    `X` is a data frame of raw columns, or an array of numbers. The parameters are the settings of
    `ESMM` that don't name labels, and None stands for a setting's default. With
    `check_leaks=False`, every column is trusted. The trained `ESMM` is `model_`.
    """

    def __init__(self, *, check_leaks: bool = True, **settings: Any) -> None:
        for name in settings.keys() - SETTINGS:
            raise TypeError(f"ESMMClassifier has no parameter {name!r}.")
        self.check_leaks = check_leaks
        for name in SETTINGS:
            setattr(self, name, settings.get(name))

    # scikit-learn finds an estimator's parameters in this signature.
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            *list(inspect.signature(__init__).parameters.values())[:-1],
            *(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
                for name in SETTINGS
            ),
        ]
    )

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:  # noqa: N803
        columns = self._columns(X, y=y, reset=True)
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(y)
        check_consistent_length(next(iter(columns.values())), y, sample_weight)
        weights = None if sample_weight is None else column_or_1d(sample_weight, dtype=float)
        classes = np.unique(y if weights is None else y[weights != 0])
        if not np.isin(classes, [0, 1, 2]).all():
            raise DataError("y must be 0 for no click, 1 for a click, or 2 for a conversion.")
        if len(classes) < 2:
            raise DataError("y has no more than one class among the rows whose weight is not zero.")
        if 2 not in classes:
            progress.warn("y has no conversions, so the model predicts only the classes 0 and 1.")
        labels = {"click": y != 0, "conversion": y == classes[-1]}
        labels |= {} if weights is None else {"weight": weights}
        settings: dict[str, Any] = {"quiet": True} | {name: _LABELS[name] for name in labels}
        settings |= {
            name: getattr(self, name) for name in SETTINGS if getattr(self, name) is not None
        }
        if not self.check_leaks:
            settings["trust"] = list(columns)
        table = pa.table(columns | {_LABELS[name]: array for name, array in labels.items()})
        self.model_, self.classes_ = ESMM(**settings).fit(table), classes
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:  # noqa: N803
        """Return [1 - p, p (1 - q), p q] for each row, where p is pCTR and q is pCVR.

        As everywhere in scikit-learn, a class that training never saw has no column.
        """
        check_is_fitted(self)
        scores = self.model_.predict(pa.table(self._columns(X, reset=False)))
        p, q = (scores[name].to_numpy().astype(np.float64) for name in ("pctr", "pcvr"))
        q *= 2 in self.classes_
        chances = np.column_stack([1 - p, p * (1 - q), p * q])[:, self.classes_.astype(int)]
        return np.asarray(chances / chances.sum(axis=1, keepdims=True))

    def predict(self, X: Any) -> NDArray[np.int64]:  # noqa: N803
        """Return the likeliest class, which in most logs is 0. Rank by `predict_proba` instead."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _columns(self, rows: Any, **checks: Any) -> dict[str, pa.Array]:
        """A frame's cells are passed on as they are, so that ids stay ids."""
        if nw.dependencies.is_into_dataframe(rows):
            validate_data(self, rows, skip_check_array=True, **checks)
            part = frame_part(rows, "X")
            has_names = hasattr(self, "feature_names_in_")
            return {
                name if has_names else f"x{i}": part.whole(name)
                for i, name in enumerate(part.columns)
            }
        array = check_array(
            rows,
            ensure_all_finite="allow-nan",
            estimator=self,
            ensure_min_samples=2 if checks["reset"] else 1,
        )
        validate_data(self, array, skip_check_array=True, **checks)
        return {
            f"x{index}": pa.array(np.ascontiguousarray(column))
            for index, column in enumerate(array.T)
        }
