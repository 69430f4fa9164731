"""Facts about a model's training, for reports, warnings and updates. They affect no score."""

from typing import NamedTuple

from pydantic import BaseModel

from esmm.features.drift.profile import Profile
from esmm.model.learned import Learned


class ValidationLoss(NamedTuple):
    """The validation loss at one point in training."""

    epoch: float
    loss: float


class Priors(BaseModel):
    """What the target statistics were fitted with, which an update must use again."""

    units: list[float]  # for each goal, the weight that counts as one row
    rates: list[float]  # each goal's base rate
    transfer: list[list[float]]  # [goals, terms]: the prior mean over the parent goal's coefficient
    multiples: list[list[list[float]]] = []  # what further goals borrow, as `fit_multiples` has it


class Record(BaseModel):
    """Training fills in the fields. Those that stay None are facts that the model doesn't have."""

    validation_losses: list[ValidationLoss] = []
    best_epoch: float = 0
    unseen_or_missing_shares: list[float] = []  # for each input
    profiles: list[Profile] = []  # each input's profile, for the drift check
    ctr: float | None = None  # the weighted click rate of the training rows
    has_custom_objective: bool = False  # whether the user gave a loss function
    learned: Learned | None = None  # an update needs it
    priors: Priors | None = None
