"""The two labels in one form: clicks over all rows, and conversions over the clicked ones."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset
from esmm.features.encoded import Rows, chunks, sample_of
from esmm.jit import inlined


class Trials(NamedTuple):
    hit: NDArray[np.float64]
    weight: NDArray[np.float64]
    maturity: NDArray[np.float64]  # the chance that a hit would have been seen


@dataclass(frozen=True)
class Task:
    dataset: Dataset
    is_click: bool
    unit: float  # the weight that counts as one row, so that the weights' scale doesn't matter
    rate: float
    tries: float = 0  # in units
    miss_unit: float = 1  # how many units a typical miss weighs, as in a down-sampled log

    def own(self, rows: Rows) -> Rows:
        return (
            self.dataset.first_seen(rows)
            if self.is_click
            else rows[self.dataset.labels.click[rows]]
        )

    def sample(self, most: int) -> Rows:
        funnel = self.dataset.funnel
        share = most / max(funnel.rows if self.is_click else funnel.clicks, 1)
        return sample_of(len(self.dataset), self.own, share)

    def trials(self, rows: Rows) -> Trials:
        labels = self.dataset.labels
        hit = (labels.click if self.is_click else labels.conversion)[rows]
        maturity = np.ones(len(rows)) if self.is_click else self.dataset.maturity[rows]
        weight = labels.weight[rows].astype(float) / self.unit
        return Trials(hit.astype(float), weight, maturity.astype(float))


@inlined
def slope_and_information(rate: Any, hit: Any, weight: Any, maturity: Any) -> tuple[Any, Any]:
    """Of the log-likelihood in the logit of `rate`, for numbers or arrays."""
    seen = rate * maturity
    scale = weight * (1 - rate) / (1 - seen + 1e-12)
    return scale * (hit - seen), scale * seen * (1 - rate)


@inlined
def quick_exp(x: Any) -> Any:
    """In arithmetic alone, so that it vectorises. Within 0.01% from -20 to 20."""
    small = x * (1 / 256)
    result = 1 + small * (1 + small * (1 / 2 + small * (1 / 6 + small * (1 / 24))))
    for _ in range(8):
        result = result * result
    return result


def tasks_of(dataset: Dataset) -> list[Task]:
    tasks = []
    for is_click in (True, False):
        plain, sums = Task(dataset, is_click, 1, 0), np.zeros(4)
        for at in chunks(len(dataset)):
            hit, weight, maturity = plain.trials(plain.own(np.arange(at.start, at.stop)))
            terms = hit * weight, hit * weight**2, maturity * weight, maturity * weight**2
            sums += [term.sum() for term in terms]
        hits, squares, tries, all_squares = sums
        rate = float(np.clip(hits / (tries or 1), 1e-9, 0.999))
        unit = (
            squares / hits
            if hits
            else (dataset.funnel.row_weight or 1) / max(dataset.funnel.rows, 1)
        )
        miss_unit = (all_squares - squares) / (tries - hits) / unit if tries > 1.01 * hits else 1
        tasks.append(Task(dataset, is_click, unit, rate, tries / unit, max(miss_unit, 0)))
    return tasks
