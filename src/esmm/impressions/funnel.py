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
    delay: NDArray[np.float32]  # [rows, goals], seconds until each; NaN where it has no time
    action: NDArray[np.bool_]  # esm2's extra label, which is not a goal; never true without a click
    amount: NDArray[np.float32]  # of the row's conversion, or their mean; NaN where there is none
    # Under --counts, how many of the row's `weight` impressions reached each goal, [rows, goals].
    # `positive` then says whether any did. Otherwise it has no columns.
    counts: NDArray[np.float32]

    @property
    def has_counts(self) -> bool:
        return bool(self.counts.shape[1])

    @property
    def outcome_weights(self) -> NDArray[np.float32]:
        """What each row adds to the impressions, and then to each goal, [rows, 1 + goals]."""
        weight = self.weight[:, None]
        return np.hstack([weight, self.counts if self.has_counts else self.positive * weight])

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
    late: list[int] = field(default_factory=list)  # events that came after the cutoff
    has_counts: bool = False  # if so, the weights count impressions, and the other fields rows
    unknown_amounts: int = 0  # converted rows with an empty --value
    stray_amounts: int = 0  # other rows with one
    actions: int = 0
    actions_without_click: int = 0
    action_weight: float = 0
    after_action_weight: float = 0  # of the conversions that followed an action

    def __post_init__(self) -> None:
        for per_goal in (self.positives, self.positive_weights, self.without_parent, self.late):
            per_goal.extend([0] * (len(self.goals) - len(per_goal)))

    def add(self, labels: Labels) -> None:
        def weight_of(rows: NDArray[np.bool_]) -> float:
            return float(labels.weight[rows].sum(dtype=np.float64))

        self.rows += len(labels.weight)
        self.row_weight += float(labels.weight.sum(dtype=np.float64))
        for index, positive in enumerate(labels.positive.T.copy()):
            self.positives[index] += int(np.count_nonzero(positive))
            self.positive_weights[index] += (
                float(labels.counts[:, index].sum(dtype=np.float64))
                if labels.has_counts
                else weight_of(positive)
            )
        self.has_counts = labels.has_counts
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

    @property
    def totals(self) -> list[int]:
        """The number of impressions, and then of each goal's positives."""
        weights = [self.row_weight, *self.positive_weights]
        return list(map(round, weights)) if self.has_counts else [self.rows, *self.positives]

    def __str__(self) -> str:
        impressions, *positives = self.totals
        parts = [f"{impressions:,} impressions"]
        for index, (goal, count) in enumerate(zip(self.goals, positives, strict=True)):
            of_parent = "" if goal.parent is None else f" of {self.goals[goal.parent].plural}"
            parts.append(f"{count:,} {goal.plural} ({self.rate(index):.2%}{of_parent})")
            if goal == CLICK and self.actions:
                parts.append(f"{self.actions:,} actions")
        return ", ".join(parts)
