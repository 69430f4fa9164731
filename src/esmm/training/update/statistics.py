"""Updating a model's target statistics with new rows, starting from its posteriors and counts."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset
from esmm.distributed import current_process_group
from esmm.features.encoder import Encoder
from esmm.goals import CLICK
from esmm.jit.threads import on_torch_threads
from esmm.model.model import Model
from esmm.stages.expected import Expectation
from esmm.stages.statistics import TargetStatistics
from esmm.training.statistics import Statistics
from esmm.training.statistics.borrowing import add_multiples
from esmm.training.statistics.coefficients import FOLD_TABLES, fit_coefficients
from esmm.training.statistics.design import FIRST_TERM, INTERCEPT, PERIOD, SLOT, Design
from esmm.training.statistics.target_encoding import fit_target_encodings
from esmm.training.statistics.tasks import Task, tasks_of
from esmm.training.update.content import continue_content
from esmm.training.update.growth import grown_statistics, grown_terms

KEPT = 0.99  # the share of each coefficient's precision that an update keeps
SAMPLE_ROWS = 10_000
# The intercept's variance is large, so that the coefficients get none of the new rows' mean change.
LEVEL_VARIANCE = 0.5

Floats = NDArray[np.float32]


@on_torch_threads()
def continue_statistics(
    old: Model, encoder: Encoder, dataset: Dataset, seed: int
) -> Statistics | None:
    target_statistics, priors = old.target_statistics, old.record.priors
    if target_statistics is None or priors is None:
        return None
    terms, sources = grown_terms(old, encoder)
    means, old_variances = np.hsplit(target_statistics.coefficients[sources, 0], 2)
    position_terms = old.weights["position_terms"]
    design = Design(terms, len(position_terms), has_slopes=False)
    first = int(design.starts[FIRST_TERM])
    # No row informs a term's code 0, so it still has the prior's variance.
    prior_variances = old_variances[terms.starts].repeat(terms.sizes, axis=0)
    variances = np.minimum(old_variances / KEPT, prior_variances)

    def initialise(task: Task, parent_means: Floats | None) -> Floats:
        goal, parent = task.index, task.goal.parent
        posteriors = np.zeros((sum(design.sizes), 2, FOLD_TABLES), np.float32)
        intercept = float(target_statistics.intercepts[0, goal])
        if dataset.features.levels is not None and len(rows := task.sample(SAMPLE_ROWS)):
            intercept += float(dataset.features.levels[rows, goal].mean())
        posteriors[design.starts[INTERCEPT] + 1] = [[intercept], [LEVEL_VARIANCE]]
        posteriors[first:, 0] = means[:, goal, None]
        posteriors[first:, 1] = variances[:, goal, None]
        if task.goal == CLICK:
            posteriors[design.starts[SLOT] + 1 : design.starts[PERIOD], 0] = position_terms[:, None]
        if parent is not None and parent_means is not None:
            # A change in the parent's coefficient moves the prior mean, and that matters as far
            # as this goal's coefficient still rests on its prior.
            prior_share = variances[:, goal] / prior_variances[:, goal]
            transfer = prior_share * np.repeat(priors.transfer[goal], terms.sizes)
            parent_change = parent_means[first:] - means[:, parent, None]
            posteriors[first:, 0] += transfer[:, None] * parent_change
        return posteriors

    tasks = [
        replace(task, unit_weight=unit, base_rate=rate)
        for task, unit, rate in zip(tasks_of(dataset), priors.units, priors.rates, strict=True)
    ]
    content = target_statistics.content
    if content:
        before = Expectation(grown_statistics(old, encoder), position_terms, priors.rates)
        content = current_process_group().from_leader(
            partial(continue_content, encoder, tasks, before)
        )
    _, coefficients, _ = fit_coefficients(design, tasks, content, initialise, seed)
    if priors.multiples:
        changes = coefficients[:, :, : len(tasks)] - means[:, None]
        add_multiples(coefficients, changes, terms.sizes, np.array(priors.multiples, np.float32))
    # The intercepts took up the new rows' level only to keep it out of the coefficients.
    intercepts = target_statistics.intercepts.repeat(FOLD_TABLES, axis=0)
    sizes = terms.sizes[: terms.fields]
    target_encodings, embedding_index, sums = fit_target_encodings(
        sizes, tasks, old.running_counts[sources[: sum(sizes)]]
    )
    updated = TargetStatistics(
        terms, intercepts, coefficients, target_encodings, embedding_index, content
    )
    return Statistics(updated, position_terms, sums, priors)
