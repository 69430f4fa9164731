"""Filling the tables of `esmm.stages.statistics` from an encoded log, fold by fold."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset
from esmm.distributed import current_process_group
from esmm.features.encoder import Encoder
from esmm.jit.threads import on_pytorchs_threads
from esmm.model.record import Priors
from esmm.settings import Settings
from esmm.stages.statistics import TargetStatistics
from esmm.stages.terms import BINS, Terms
from esmm.training.statistics.coefficients import fit_coefficients, initial_posteriors
from esmm.training.statistics.design import FIRST_TERM, Design
from esmm.training.statistics.priors import fit_priors
from esmm.training.statistics.target_encoding import fit_target_encodings
from esmm.training.statistics.tasks import tasks_of

MANY_NUMBERS, FEW_BINS = 64, (8,)  # past so many, three terms for each cost more than they give


class Statistics(NamedTuple):
    target_statistics: TargetStatistics
    of_slots: NDArray[np.float32]  # each slot's effect on the click logit
    sums: NDArray[np.float32]  # that the rates are made from
    priors: Priors


@on_pytorchs_threads()
def fit_statistics(encoder: Encoder, dataset: Dataset, settings: Settings) -> Statistics | None:
    if not settings.statistics:
        return None
    sizes, tasks = [field.size for field in encoder.singles], tasks_of(dataset)
    numbers = len(encoder.scales)
    design = Design(
        Terms(sizes, numbers, bins=BINS if numbers <= MANY_NUMBERS else FEW_BINS), encoder.slots
    )
    may_trend = [FIRST_TERM + at for at, f in enumerate(encoder.singles) if f.aspect == "value"]
    design, priors = current_process_group().from_leader(
        partial(fit_priors, design, tasks, settings.crosses, may_trend)
    )
    start = partial(initial_posteriors, design, priors)
    intercepts, coefficients, of_slots = fit_coefficients(design, tasks, start, settings.seed)
    rates, embedded, sums = fit_target_encodings(sizes, tasks)
    used = Priors(
        units=(tasks[0].unit, tasks[1].unit),
        rates=(tasks[0].rate, tasks[1].rate),
        transfer=priors[1].transfer[FIRST_TERM : design.first_slope].tolist(),
        trending=[column - FIRST_TERM for column in design.trending if column >= FIRST_TERM],
    )
    return Statistics(
        TargetStatistics(design.terms, intercepts, coefficients, rates, embedded),
        of_slots,
        sums,
        used,
    )
