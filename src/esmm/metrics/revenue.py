"""How well `expected_value` predicts revenue, and ranks by it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.display.tables import Table, format_interval, format_metric
from esmm.features.encoded import chunks
from esmm.goals import outputs
from esmm.metrics.curves import Curves
from esmm.metrics.intervals import InfluenceSums, Interval, interval
from esmm.metrics.measures import Scored
from esmm.metrics.outcomes import CHUNK, Outcomes

BINS = 4000
SHOWN_DECILES = 1, 2, 3, 5


@dataclass(frozen=True)
class Revenue:
    """Over the rows that CTCVR covers. Without revenue, the ratio and the shares are None."""

    observed: float
    predicted: float
    calibration: float | None
    intervals: dict[str, Interval | None]
    # The share of the revenue in the top 10%, 20% and so on of the impressions, by each score.
    top_deciles: dict[str, list[float]] | None

    def sentence(self) -> str:
        ratio = format_metric(self.calibration, 3) + format_interval(
            self.intervals["calibration"], 3
        )
        return (
            f"Revenue is {self.observed:,.2f}, and {self.predicted:,.2f} was expected: "
            f"predicted/observed is {ratio}."
        )

    def table(self) -> Table:
        rows = [
            [name, *(f"{shares[decile - 1]:.1%}" for decile in SHOWN_DECILES)]
            for name, shares in (self.top_deciles or {}).items()
        ]
        return Table(["share of revenue, ranked by", *(f"top {d}0%" for d in SHOWN_DECILES)], rows)


def revenue(outcomes: Outcomes) -> Revenue:
    """A conversion whose amount is unknown counts with the mean of the others."""
    assert outcomes.amounts is not None
    (amounts, predicted_amounts), ctcvr = (
        outcomes.amounts,
        outputs(outcomes.goals)[len(outcomes.goals)],
    )
    pieces = [outcomes.covered_rows(ctcvr, c) for c in chunks(len(amounts), CHUNK)]

    def conversions(rows: Any) -> NDArray[np.float64]:
        if outcomes.counts is not None:
            return np.asarray(outcomes.counts[rows, 1], float)
        return np.asarray(outcomes.positive[rows, 1] * outcomes.weight[rows], float)

    known = sum(conversions(rows) @ ~np.isnan(amounts[rows]) for rows in pieces)
    mean = sum(conversions(rows) @ np.nan_to_num(amounts[rows]) for rows in pieces) / (known or 1)

    def scored(of: Outcomes, *, with_value: bool = True) -> Iterator[Scored]:
        """Each label is the row's revenue per impression."""
        for rows in pieces:
            weight = outcomes.weight[rows].astype(float)
            earned = conversions(rows) * np.nan_to_num(amounts[rows], nan=float(mean))
            score = (
                of.rates[0][rows]
                * of.rates[1][rows]
                * (predicted_amounts[rows] if with_value else 1)
            )
            group = outcomes.groups.of_row[rows] if outcomes.groups else None
            yield Scored(earned / weight.clip(1e-30), score, weight, group)

    observed, predicted = sum(
        np.array(each[:2]) @ each.weight for each in scored(outcomes)
    ) + np.zeros(2)
    if observed <= 0:
        return Revenue(float(observed), float(predicted), None, {"calibration": None}, None)
    ratio, influences = float(predicted / observed), InfluenceSums(1, outcomes.group_count)
    for earned, score, weight, group, *_ in scored(outcomes):
        influences.add((weight * (score - ratio * earned) / observed)[None], group)

    def shares(*, with_value: bool) -> list[float]:
        curves = Curves(lambda: scored(outcomes.as_ranked(), with_value=with_value), BINS)
        by_decile = curves.deciles()[1]
        return list((by_decile.cumsum() / by_decile.sum()).tolist())

    return Revenue(
        float(observed),
        float(predicted),
        ratio,
        {"calibration": interval("calibration", ratio, influences.margins()[0])},
        {"expected_value": shares(with_value=True), "pctcvr": shares(with_value=False)},
    )
