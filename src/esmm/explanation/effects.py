"""How a column moves a rate: its mean contribution among the rows with each of its values."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.explanation.contributions import Explainer
from esmm.features.encoded import Encoded
from esmm.features.encoder import UNKNOWN, Encoder

RANGES, COMMONEST, FEW_VALUES, LEAST_ROWS = 6, 8, 20, 10


class Effect(NamedTuple):
    values: str
    odds_ratio: float  # against the mean of all the rows


def effects(
    explainer: Explainer, encoded: Encoded, goal: int, columns: list[str]
) -> dict[str, list[Effect]]:
    """Lists, text and vectors are left out, and so are ids, which may be a person's."""
    owners = np.equal.outer([source.column for source in explainer.sources.all], columns)
    sums = np.concatenate([each[goal] @ owners for each in explainer.contributions(encoded)])
    history, results = explainer.architecture.history, {}
    keys = history.columns if history else []
    for name, contributions in zip(columns, (sums - sums.mean(axis=0)).T, strict=True):
        classes = (
            each
            for each in _classes(explainer.model.encoder, encoded, name, name in keys)
            if each[1].sum() >= LEAST_ROWS
        )
        if (
            len(
                shown := [
                    Effect(label, float(np.exp(contributions[rows].mean())))
                    for label, rows in classes
                ]
            )
            > 1
        ):
            results[name] = shown
    return results


def _classes(
    encoder: Encoder, encoded: Encoded, name: str, is_id: bool
) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """A number's ranges, or a category's commonest values, each with its rows."""
    fields = [index for index, field in enumerate(encoder.singles) if field.role.name == name]
    numbers = [i for i, s in enumerate(encoder.scales) if s.role.name == name and s.role.width == 1]
    has_many = bool(fields) and fields[0] in encoder.high_cardinality
    if has_many and (is_id or not numbers):
        return
    if numbers and not (fields and encoder.singles[fields[0]].count <= FEW_VALUES):
        scale, scores = encoder.scales[numbers[0]], encoded.numbers[:, numbers[0]]
        is_known, known = ~np.isnan(scale.scores), np.sort(scores[~np.isnan(scores)])
        for start, end in pairwise([*np.unique(known[:: len(known) // RANGES + 1]), np.inf]):
            rows = (scores >= start) & (scores < end)
            ends = np.interp(
                [start, scores[rows].max()], scale.scores[is_known], scale.knots[is_known]
            )
            # Years and latitudes differ only in their later digits.
            span = np.ptp(scale.knots[is_known]) or 1
            digits = 3 + int(np.log10(max(np.abs(ends).max() / span, 1)))
            rounded = (float(f"{each:.{digits}g}") for each in ends)
            yield " to ".join(dict.fromkeys(f"{each:,.12g}" for each in rounded)), rows
        yield "(missing)", np.isnan(scores)
    elif fields:
        field, codes = encoder.singles[fields[0]], encoded.codes[:, fields[0]]
        for code in np.argsort(-np.bincount(codes), kind="stable")[:COMMONEST].tolist():
            value = (
                "(unseen)" if code == UNKNOWN else field.vocabulary[code - 1].as_py() or "(missing)"
            )
            yield f"{field.aspect} {value}" if field.kind.is_time else value, codes == code
