"""Fitting the out-of-fold target statistics of `esmm.stages.statistics` on an encoded log.

There are four steps. `priors` chooses the additive model's crosses and prior variances on a sample,
and `content` fits the terms of lists, text and long vectors. `coefficients` then fits the other
terms in one pass over all rows for each goal, and `target_encoding` counts each value's own rates.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset
from esmm.distributed import current_process_group
from esmm.features.encoder import Encoder
from esmm.goals import FUNNEL
from esmm.jit.threads import on_torch_threads
from esmm.model.record import Priors
from esmm.settings import Settings
from esmm.stages.content import ContentTerm
from esmm.stages.statistics import TargetStatistics
from esmm.stages.terms import BINS, Terms
from esmm.training.statistics.borrowing import add_multiples, fit_multiples
from esmm.training.statistics.coefficients import fit_coefficients, initial_posteriors
from esmm.training.statistics.content import fit_content
from esmm.training.statistics.design import FIRST_TERM, Design
from esmm.training.statistics.priors import Prior, sample_fits, samples_for
from esmm.training.statistics.target_encoding import fit_target_encodings
from esmm.training.statistics.tasks import Task, tasks_of

# With more numeric columns than this, binning each at three resolutions costs more than it gives.
MANY_NUMBERS, FEW_BINS = 64, (8,)


class Statistics(NamedTuple):
    target_statistics: TargetStatistics
    position_terms: NDArray[
        np.float32
    ]  # each slot's term in the click logit, relative to the first slot
    sums: NDArray[np.float32]  # the counts behind the target encodings, which an update adds to
    priors: Priors


@on_torch_threads()
def fit_statistics(encoder: Encoder, dataset: Dataset, settings: Settings) -> Statistics | None:
    if not settings.statistics:
        return None
    sizes, tasks = [field.size for field in encoder.singles], tasks_of(dataset)
    numbers = len(encoder.scales)
    design = Design(
        Terms(sizes, numbers, bins=BINS if numbers <= MANY_NUMBERS else FEW_BINS), encoder.slots
    )
    design, priors, content = current_process_group().from_leader(
        partial(_chosen_model, encoder, design, tasks, settings.crosses)
    )
    start = partial(initial_posteriors, design, priors)
    intercepts, coefficients, position_terms = fit_coefficients(
        design, tasks, content, start, settings.seed
    )
    target_encodings, embedding_index, sums = fit_target_encodings(sizes, tasks)
    fitted = TargetStatistics(
        design.terms, intercepts, coefficients, target_encodings, embedding_index, content
    )
    multiples = np.empty((0, len(tasks), len(tasks)), np.float32)
    if len(tasks) > len(FUNNEL):
        multiples = current_process_group().from_leader(partial(fit_multiples, fitted, tasks))
        add_multiples(coefficients, coefficients[:, :, : len(tasks)], design.terms.sizes, multiples)
    stored_priors = Priors(
        units=[task.unit_weight for task in tasks],
        rates=[task.base_rate for task in tasks],
        transfer=[prior.transfer[FIRST_TERM : design.first_slope].tolist() for prior in priors],
        multiples=multiples.tolist(),
    )
    return Statistics(fitted, position_terms, sums, stored_priors)


def _chosen_model(
    encoder: Encoder, design: Design, tasks: Sequence[Task], most_crosses: int
) -> tuple[Design, list[Prior], tuple[ContentTerm, ...]]:
    """Return `design` with the chosen crosses, each task's prior, and the fitted content terms."""
    samples = samples_for(design, tasks)
    fits = sample_fits(design, tasks, samples, ())
    if crosses := sorted({cross for fit in fits for cross in fit.crosses(most_crosses)}):
        del fits  # this frees the samples' memory before the next fits
        design = replace(design, terms=design.terms.crossed(crosses))
        fits = sample_fits(design, tasks, samples, ())
    if content := fit_content(encoder, tasks, fits, most_crosses):
        del fits  # the ids' priors narrow, as the content explains part of their effects
        fits = sample_fits(design, tasks, samples, content)
    return design, [fit.prior for fit in fits], content
