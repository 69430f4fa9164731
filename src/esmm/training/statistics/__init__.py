"""Filling the tables of `esmm.nn.evidence` from an encoded log, fold by fold."""

import numpy as np
import torch
from numpy.typing import NDArray

from esmm.features.dataset import Dataset
from esmm.features.encoder import Encoder
from esmm.nn.evidence import Evidence, Terms
from esmm.settings import Settings
from esmm.training.statistics.design import FIRST_TERM, Design
from esmm.training.statistics.effects import fit_effects
from esmm.training.statistics.priors import fit_priors
from esmm.training.statistics.rates import fit_rates
from esmm.training.statistics.tasks import tasks_of


def fit_evidence(
    encoder: Encoder, dataset: Dataset, settings: Settings
) -> tuple[Evidence, NDArray[np.float32]]:
    """Also returns each slot's effect on the click logit."""
    sizes, tasks = [field.size for field in encoder.singles], tasks_of(dataset)
    slots = len(encoder.position.slots) if encoder.position else 1
    design = Design(Terms(sizes, len(encoder.scales)), slots)
    may_trend = [FIRST_TERM + at for at, f in enumerate(encoder.singles) if f.aspect == "value"]
    design, priors = fit_priors(design, tasks, settings.crosses, may_trend)
    intercepts, effects, of_slots = fit_effects(design, tasks, priors, settings.seed)
    tables = intercepts, effects, *fit_rates(sizes, tasks)
    return Evidence(design.terms, *map(torch.from_numpy, tables)), of_slots
