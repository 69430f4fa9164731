"""The outcomes that a model predicts. Code loops over them and does not assume that there are two.

An array with a value for each goal has them in the order of the model's goals. A parent comes
before its children, and the first goal is the click.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Goal(NamedTuple):
    """A 0/1 outcome that can happen only where its parent has happened."""

    name: str
    parent: int | None  # the parent's index among the goals; None for the impression itself
    rate: str  # the name of its rate given the parent
    joint_rate: str  # the name of its rate per impression
    # Whether it may come days after the impression, so that a recent row's label is not final. A
    # log gives the time of only one event (--converted-at), so at most one goal is delayed.
    delayed: bool = False

    @property
    def plural(self) -> str:
        """What messages and tables call its positive rows, such as "clicks"."""
        return f"{self.name}s"


class Output(NamedTuple):
    """One probability that a model gives: the product of the rates of the goals `factors`."""

    rate: str
    factors: tuple[int, ...]  # from the earliest ancestor to the goal itself

    @property
    def name(self) -> str:
        return f"p{self.rate}"

    @property
    def goal(self) -> int:
        """The index of the goal whose label this output predicts."""
        return self.factors[-1]

    def condition(self, goals: Sequence[Goal]) -> int | None:
        """The goal that this probability is conditional on, or None if it is per impression."""
        return goals[self.factors[0]].parent

    def is_delayed(self, goals: Sequence[Goal]) -> bool:
        """Whether its label may still change in a recent row."""
        return any(goals[index].delayed for index in self.factors)


CLICK = Goal("click", None, "ctr", "ctr")
CONVERSION = Goal("conversion", 0, "cvr", "ctcvr", delayed=True)
FUNNEL = (CLICK, CONVERSION)


def outputs(goals: Sequence[Goal]) -> list[Output]:
    """Each goal's rate given its parent, then the rates per impression: pctr, pcvr and pctcvr."""
    paths: list[tuple[int, ...]] = []
    for index, goal in enumerate(goals):
        paths.append((index,) if goal.parent is None else (*paths[goal.parent], index))
    conditional = [Output(goal.rate, (index,)) for index, goal in enumerate(goals)]
    joint = [Output(goal.joint_rate, path) for goal, path in zip(goals, paths, strict=True)]
    return conditional + [output for output in joint if len(output.factors) > 1]


def delayed_goal(goals: Sequence[Goal]) -> int | None:
    """The index of the delayed goal, if there is one."""
    return next((index for index, goal in enumerate(goals) if goal.delayed), None)


def depends_on_delay(goals: Sequence[Goal], index: int | None) -> bool:
    """Whether a goal is the delayed one or a descendant of it."""
    return index is not None and (
        goals[index].delayed or depends_on_delay(goals, goals[index].parent)
    )
