"""Rows' labels, and how many rows reach each stage."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Labels(NamedTuple):
    click: NDArray[np.bool_]
    conversion: NDArray[np.bool_]  # never without its click
    weight: NDArray[np.float32]
    time: NDArray[np.float64]  # of the impression; NaN where it is not known or not needed
    delay: NDArray[np.float32]  # seconds to the conversion, NaN without --converted-at
    action: NDArray[np.bool_]  # never without its click

    def at(
        self, rows: NDArray[np.int64]
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_], NDArray[np.float32]]:
        """These rows' click, conversion and weight."""
        return self.click[rows], self.conversion[rows], self.weight[rows]


@dataclass
class Funnel:
    rows: int = 0
    clicks: int = 0
    conversions: int = 0
    conversions_without_click: int = 0
    late_conversions: int = 0
    row_weight: float = 0
    click_weight: float = 0
    conversion_weight: float = 0
    actions: int = 0
    actions_without_click: int = 0
    action_weight: float = 0
    after_action_weight: float = 0  # of conversions

    def add(self, labels: Labels) -> None:
        def weight_of(rows: NDArray[np.bool_]) -> float:
            return float(labels.weight[rows].sum(dtype=np.float64))

        self.rows += len(labels.click)
        self.clicks += int(labels.click.sum())
        self.conversions += int(labels.conversion.sum())
        self.actions += int(labels.action.sum())
        self.row_weight += float(labels.weight.sum(dtype=np.float64))
        self.click_weight += weight_of(labels.click)
        self.conversion_weight += weight_of(labels.conversion)
        self.action_weight += weight_of(labels.action)
        self.after_action_weight += weight_of(labels.action & labels.conversion)

    @property
    def ctr(self) -> float:
        return self.click_weight / self.row_weight if self.row_weight else 0

    @property
    def cvr(self) -> float:
        return self.conversion_weight / self.click_weight if self.click_weight else 0

    def __str__(self) -> str:
        actions = f"{self.actions:,} actions, " if self.actions else ""
        return (
            f"{self.rows:,} impressions, {self.clicks:,} clicks ({self.ctr:.2%}), {actions}"
            f"{self.conversions:,} conversions ({self.cvr:.2%} of clicks)"
        )
