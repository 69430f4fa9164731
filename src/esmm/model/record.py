"""What a model remembers of its training, for reports, warnings and updates. No score uses it."""

from typing import NamedTuple

from pydantic import BaseModel

from esmm.features.drift.profile import Profile
from esmm.model.learned import Learned


class Check(NamedTuple):
    """One validation."""

    epoch: float
    loss: float


class Priors(BaseModel):
    """What the statistics were fitted with. Pairs are for clicks and for conversions."""

    units: tuple[float, float]
    rates: tuple[float, float]
    transfer: list[float]  # for each term
    trending: list[int]  # terms


class Record(BaseModel):
    """Empty in a model of format 1."""

    checks: list[Check] = []
    kept_epoch: float = 0
    usual_gaps: list[float] = []  # as `esmm.features.gaps` orders them
    profiles: list[Profile] = []  # in the same order
    ctr: float | None = None  # of the rows trained on, by their weights
    own_objective: bool = False
    learned: Learned | None = None
    priors: Priors | None = None
