"""How a column moves a rate: its mean contribution among the rows with each of its values."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.explanation.contributions import Explainer
from esmm.features.encoded import Encoded
from esmm.features.encoder import UNKNOWN, Encoder

RANGES, COMMONEST, LEAST_ROWS = 6, 6, 10


class Effect(NamedTuple):
    values: str
    odds_ratio: float  # against the mean of all the rows


def effects(
    explainer: Explainer, encoded: Encoded, goal: int, columns: list[str]
) -> dict[str, list[Effect]]:
    """Lists, text and vectors have no values to show, so they are left out."""
    owners = np.equal.outer([source.column for source in explainer.sources.all], columns)
    sums = np.concatenate([each[goal] @ owners for each in explainer.contributions(encoded)])
    results = {}
    for name, contributions in zip(columns, (sums - sums.mean(axis=0)).T, strict=True):
        classes = (
            each
            for each in _classes(explainer.model.encoder, encoded, name)
            if each[1].sum() >= LEAST_ROWS
        )
        if shown := [
            Effect(label, float(np.exp(contributions[rows].mean()))) for label, rows in classes
        ]:
            results[name] = shown
    return results


def _classes(
    encoder: Encoder, encoded: Encoded, name: str
) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """A number's ranges, or a category's commonest values, each with its rows."""
    fields = [index for index, field in enumerate(encoder.singles) if field.role.name == name]
    numbers = [i for i, s in enumerate(encoder.scales) if s.role.name == name and s.role.width == 1]
    # A whole number with few values, or with as many as an id has, is shown by its values.
    if numbers and not (
        fields
        and (encoder.singles[fields[0]].count <= RANGES or fields[0] in encoder.high_cardinality)
    ):
        scale, scores = encoder.scales[numbers[0]], encoded.numbers[:, numbers[0]]
        is_known, known = ~np.isnan(scale.scores), np.sort(scores[~np.isnan(scores)])
        for start, end in pairwise([*np.unique(known[:: len(known) // RANGES + 1]), np.inf]):
            rows = (scores >= start) & (scores < end)
            ends = np.interp(
                [start, scores[rows].max()], scale.scores[is_known], scale.knots[is_known]
            )
            yield " to ".join(dict.fromkeys(f"{float(f'{each:.3g}'):,g}" for each in ends)), rows
        yield "(missing)", np.isnan(scores)
    elif fields:
        field, codes = encoder.singles[fields[0]], encoded.codes[:, fields[0]]
        for code in np.argsort(-np.bincount(codes), kind="stable")[:COMMONEST].tolist():
            value = (
                "(unseen)" if code == UNKNOWN else field.vocabulary[code - 1].as_py() or "(missing)"
            )
            yield f"{field.aspect} {value}" if field.kind.is_time else value, codes == code
