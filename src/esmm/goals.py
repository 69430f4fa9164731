"""The outcomes that a model predicts. Code loops over them, and does not assume that there are two.

An array with a value for each goal has them in the order of the model's goals. A parent comes
before its children.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Goal(NamedTuple):
    """A 0/1 outcome that can happen only where its parent has."""

    name: str
    parent: int | None  # the parent's place among the goals; None for the impression itself
    rate: str  # the name of its rate given the parent
    joint_rate: str  # the name of its rate per impression


class Output(NamedTuple):
    """One probability that a model gives: the product of the rates of the goals `factors`."""

    rate: str
    factors: tuple[int, ...]  # the goal itself is the last

    @property
    def name(self) -> str:
        return f"p{self.rate}"


CLICK = Goal("click", None, "ctr", "ctr")
CONVERSION = Goal("conversion", 0, "cvr", "ctcvr")
FUNNEL = (CLICK, CONVERSION)


def outputs(goals: Sequence[Goal]) -> list[Output]:
    """Each goal's rate given its parent, then the rates per impression: pctr, pcvr and pctcvr."""
    paths: list[tuple[int, ...]] = []
    for index, goal in enumerate(goals):
        paths.append((index,) if goal.parent is None else (*paths[goal.parent], index))
    conditional = [Output(goal.rate, (index,)) for index, goal in enumerate(goals)]
    joint = [Output(goal.joint_rate, path) for goal, path in zip(goals, paths, strict=True)]
    return conditional + [output for output in joint if len(output.factors) > 1]
