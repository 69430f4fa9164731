"""The outcomes that a model predicts. Code loops over them and does not assume that there are two.

An array with a value for each goal has them in the order of the model's goals. A parent comes
before its children, and the first goal is the click.
"""

from collections.abc import Sequence
from typing import NamedTuple

from esmm.errors import SettingsError


class Goal(NamedTuple):
    """A 0/1 outcome that can happen only where its parent has happened."""

    name: str
    parent: int | None  # the parent's index among the goals; None for the impression itself
    rate: str  # the name of its rate given the parent
    joint_rate: str  # the name of its rate per impression
    # Whether it may come days after the impression, so that a recent row's label is not final.
    # Every goal but the click may.
    delayed: bool = False

    @property
    def plural(self) -> str:
        """What messages and tables call its positive rows, such as "clicks"."""
        return f"{self.name}s" if self in FUNNEL else f"{self.name} events"

    @property
    def flag(self) -> str:
        """The flag that names its labels."""
        return f"--{self.name}" if self in FUNNEL else "--goal"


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


CLICK = Goal("click", None, "ctr", "ctr")
CONVERSION = Goal("conversion", 0, "cvr", "ctcvr", delayed=True)
FUNNEL = (CLICK, CONVERSION)
IMPRESSION = "impression"
MOST_GOALS = 15  # the impression and its goals are recorded as 16 bits
VALUE_OUTPUTS = "conversion_value", "expected_value"


def goals_of(further: Sequence[str], click: str, conversion: str) -> tuple[Goal, ...]:
    """The click, the conversion, and a goal for each COL[:PARENT] in `further`, after its parent.

    `click` and `conversion` are the names of those labels' columns, which may stand for a parent.
    """
    parents = {spec: spec.rpartition(":")[::2] if ":" in spec else (spec, "") for spec in further}
    places = {click: 0, conversion: 1, CLICK.name: 0, CONVERSION.name: 1, IMPRESSION: None}
    places = {name.casefold(): place for name, place in places.items()} | {"": 0}
    goals, waiting = list(FUNNEL), [parents[spec] for spec in further]
    if len(goals) + len(waiting) > MOST_GOALS:
        raise SettingsError(f"A model can have {MOST_GOALS - len(FUNNEL)} of --goal at most.")
    while waiting:
        ready = next((pair for pair in waiting if pair[1].casefold() in places), None)
        if ready is None:
            raise SettingsError(
                f"--goal gives {waiting[0][0]!r} the parent {waiting[0][1]!r}. A parent is "
                "impression, click, conversion or another goal, and they can't form a circle."
            )
        name, parent = waiting.pop(waiting.index(ready))
        if name.casefold() in places:
            raise SettingsError(f"--goal can't name {name!r}: each outcome needs its own name.")
        goals.append(Goal(name, places[parent.casefold()], f"cvr_{name}", f"ctcvr_{name}", True))
        places[name.casefold()] = len(goals) - 1
    return tuple(goals)


def outputs(goals: Sequence[Goal]) -> list[Output]:
    """Each goal's rate given its parent, then the rates per impression: pctr, pcvr and pctcvr."""
    paths: list[tuple[int, ...]] = []
    for index, goal in enumerate(goals):
        paths.append((index,) if goal.parent is None else (*paths[goal.parent], index))
    conditional = [Output(goal.rate, (index,)) for index, goal in enumerate(goals)]
    pairs = zip(goals, paths, strict=True)
    return conditional + [Output(goal.joint_rate, path) for goal, path in pairs if goal != CLICK]


def output_names(goals: Sequence[Goal], *, has_value: bool) -> tuple[str, ...]:
    """The columns of a model's scores."""
    return (*(output.name for output in outputs(goals)), *VALUE_OUTPUTS * has_value)


def delayed_goals(goals: Sequence[Goal]) -> list[int]:
    return [index for index, goal in enumerate(goals) if goal.delayed]


def follows_click(goals: Sequence[Goal], index: int) -> bool:
    """Whether a goal is a descendant of the click."""
    parent = goals[index].parent
    return parent is not None and (parent == 0 or follows_click(goals, parent))


def trials_of(goals: Sequence[Goal]) -> list[int]:
    """For each goal, the outcome that is a trial of it. The impression is 0, and goal g, g + 1."""
    return [0 if goal.parent is None else goal.parent + 1 for goal in goals]


def title_of(rate: str) -> str:
    """A rate's name in tables and messages, such as CVR, or CVR_like for a further goal."""
    kind, separator, name = rate.partition("_")
    return kind.upper() + separator + name
