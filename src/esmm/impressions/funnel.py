"""Each row's labels, and the counts of the rows that reach each goal."""

from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.goals import CLICK, CONVERSION, FUNNEL, Goal


class Labels(NamedTuple):
    positive: NDArray[np.bool_]  # [rows, goals]; never true where the goal's parent is false
    weight: NDArray[np.float32]
    time: NDArray[np.float64]  # of the impression; NaN where it is not known or not needed
    delay: NDArray[np.float32]  # seconds until the delayed goal; NaN without --converted-at
    action: NDArray[np.bool_]  # esm2's extra label, which is not a goal; never true without a click

    @property
    def click(self) -> NDArray[np.bool_]:
        """The first goal's labels, by which logs are down-sampled and rows are recognised."""
        return self.positive[:, 0]

    def take(self, rows: NDArray[np.int64] | slice) -> "Labels":
        return Labels._make(array[rows] for array in self)


@dataclass
class Funnel:
    """Counts and total weights of a log's rows. Each list has an entry for each goal."""

    goals: tuple[Goal, ...] = FUNNEL
    rows: int = 0
    row_weight: float = 0
    positives: list[int] = field(default_factory=list)
    positive_weights: list[float] = field(default_factory=list)
    without_parent: list[int] = field(default_factory=list)  # these rows count as negatives
    late_conversions: int = 0  # events of the delayed goal that came after the cutoff
    actions: int = 0
    actions_without_click: int = 0
    action_weight: float = 0
    after_action_weight: float = 0  # of the conversions that followed an action

    def __post_init__(self) -> None:
        for per_goal in (self.positives, self.positive_weights, self.without_parent):
            per_goal.extend([0] * (len(self.goals) - len(per_goal)))

    def add(self, labels: Labels) -> None:
        def weight_of(rows: NDArray[np.bool_]) -> float:
            return float(labels.weight[rows].sum(dtype=np.float64))

        self.rows += len(labels.weight)
        self.row_weight += float(labels.weight.sum(dtype=np.float64))
        for index, positive in enumerate(labels.positive.T.copy()):
            self.positives[index] += int(np.count_nonzero(positive))
            self.positive_weights[index] += weight_of(positive)
        if actions := int(np.count_nonzero(labels.action)):
            converted = labels.positive[:, self.goals.index(CONVERSION)]
            self.actions += actions
            self.action_weight += weight_of(labels.action)
            self.after_action_weight += weight_of(labels.action & converted)

    def __add__(self, other: "Funnel") -> "Funnel":
        names = [count.name for count in fields(self) if count.name != "goals"]
        sums = {name: np.add(getattr(self, name), getattr(other, name)).tolist() for name in names}
        return Funnel(self.goals, **sums)

    def eligible(self, goal: int) -> int:
        """The number of rows in which a goal could happen: those where its parent did."""
        parent = self.goals[goal].parent
        return self.rows if parent is None else self.positives[parent]

    def eligible_weight(self, goal: int) -> float:
        parent = self.goals[goal].parent
        return self.row_weight if parent is None else self.positive_weights[parent]

    def rate(self, goal: int) -> float:
        """A goal's weighted rate given its parent, or 0 if no row is eligible."""
        eligible = self.eligible_weight(goal)
        return self.positive_weights[goal] / eligible if eligible else 0

    @property
    def clicks(self) -> int:
        return self.positives[self.goals.index(CLICK)]

    @property
    def conversions(self) -> int:
        return self.positives[self.goals.index(CONVERSION)]

    @property
    def click_weight(self) -> float:
        return self.positive_weights[self.goals.index(CLICK)]

    @property
    def conversion_weight(self) -> float:
        return self.positive_weights[self.goals.index(CONVERSION)]

    @property
    def ctr(self) -> float:
        return self.rate(self.goals.index(CLICK))

    @property
    def cvr(self) -> float:
        return self.rate(self.goals.index(CONVERSION))

    def __str__(self) -> str:
        parts = [f"{self.rows:,} impressions"]
        for index, goal in enumerate(self.goals):
            of_parent = "" if goal.parent is None else f" of {self.goals[goal.parent].plural}"
            count, rate = self.positives[index], self.rate(index)
            parts.append(f"{count:,} {goal.plural} ({rate:.2%}{of_parent})")
            if goal == CLICK and self.actions:
                parts.append(f"{self.actions:,} actions")
        return ", ".join(parts)
