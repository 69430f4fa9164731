"""A Bayesian additive logistic model, fitted for all per-fold tables in one pass over the rows.

Each coefficient has a Gaussian posterior, which the rows update one at a time (assumed-density
filtering). Unlike a target encoding, a coefficient holds only what a value adds once the row's
other values are accounted for.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Trials
from esmm.dataset.splits import Split
from esmm.distributed import ProcessGroup, current_process_group
from esmm.features.encoded import FOLDS, Rows, chunks
from esmm.goals import CLICK
from esmm.jit import kernel
from esmm.jit.vectors import load, prefetch, sqrt, store, zeros
from esmm.runtime import progress
from esmm.stages.content import ContentTerm
from esmm.training.statistics.design import (
    FIRST_TERM,
    INTERCEPT,
    PERIOD,
    SLOT,
    Design,
    content_offsets,
)
from esmm.training.statistics.priors import Prior
from esmm.training.statistics.tasks import Task, quick_exp, slope_and_information

FOLD_TABLES = FOLDS + 1  # one that leaves out each fold, and one for all folds
BATCH = 1 << 14
PREFETCHED_ROWS = 2
# One step on a large count would overshoot, so each pass takes a larger share of every row.
COUNTS_PASSES = 1 / 128, 3 / 128, 12 / 128, 32 / 128, 80 / 128
_OTHER_TABLES = 1 - np.eye(FOLD_TABLES, dtype=np.float32)  # the tables that each fold informs

Floats = NDArray[np.float32]
# It makes a task's posteriors before any row, [entries, mean and variance, tables], from the
# posterior means of the goal's parent, [entries, tables]. Those are None if it has no parent.
Initialiser = Callable[[Task, Floats | None], Floats]


def initial_posteriors(
    design: Design, priors: Sequence[Prior], task: Task, parent_means: Floats | None
) -> Floats:
    """The `Initialiser` of a new model."""
    sizes, (variances, transfer) = design.sizes, priors[task.index]
    posteriors = np.zeros((sum(sizes), 2, FOLD_TABLES), np.float32)
    if parent_means is not None:
        # What raises a goal's rate often raises its child's too, and the parent has far more data.
        posteriors[:, 0] = np.repeat(transfer, sizes)[:, None] * parent_means
    posteriors[:, 1] = np.repeat(variances, sizes)[:, None]
    posteriors[design.starts[PERIOD]] = 0  # for a log that has no periods
    posteriors[design.starts[INTERCEPT] + 1, 0] = np.log(task.base_rate / (1 - task.base_rate))
    return posteriors


def fit_coefficients(
    design: Design,
    tasks: Sequence[Task],
    content: Sequence[ContentTerm],
    initialise: Initialiser,
    seed: int,
) -> tuple[Floats, Floats, Floats]:
    """Fit the goals in turn, parents first, with the terms of `content` as they are.

    Returns the tables `intercepts` and `coefficients`, and each slot's term in the click logit.
    """
    sizes, starts, dataset = design.sizes, design.starts, tasks[0].dataset
    intercepts = np.empty((FOLD_TABLES, len(tasks)), np.float32)
    coefficients = np.empty((sum(design.terms.sizes), FOLD_TABLES, 2 * len(tasks)), np.float32)
    all_rows, process_group = Split.whole(dataset), current_process_group()
    parents = {task.goal.parent for task in tasks}
    parent_means: dict[int | None, Floats] = {}
    for task in tasks:
        posteriors = initialise(task, parent_means.get(task.goal.parent))
        shared = _SharedPosteriors(posteriors, process_group)
        for share in COUNTS_PASSES if dataset.labels.has_counts else (1.0,):
            batches = all_rows.shuffled(BATCH, np.random.default_rng(seed))
            for batch in progress.track("Fitting the additive model", batches, len(all_rows)):
                rows = shared.share_of(task.eligible(batch))
                columns = *design.columns(task, rows), content_offsets(content, task, rows)
                positive, weight, maturity = task.trials_as_sampled(rows)
                trials = Trials(positive, share * weight, maturity)
                folds = dataset.folds[rows]
                _update(posteriors, starts, *columns, folds, *trials, task.negatives_kept)
        shared.merge()
        if task.index in parents:
            parent_means[task.index] = posteriors[:, 0].copy()

        posteriors = design.without_slopes(posteriors)
        first_term = sum(sizes[:FIRST_TERM])
        slots = posteriors[starts[SLOT] + 1 : starts[PERIOD], 0]
        # Each table lacks one period, and would otherwise take the mean of the others as level 0.
        periods = posteriors[starts[PERIOD] + 1 : first_term, 0]
        level = np.average(periods - periods[:, -1:], axis=0, weights=_OTHER_TABLES[:FOLDS])
        # The additive model's logit is for the first slot.
        intercepts[:, task.index] = posteriors[starts[INTERCEPT] + 1, 0] + slots[0] + level
        coefficients[:, :, task.index :: len(tasks)] = posteriors[first_term:].transpose(0, 2, 1)
        if task.goal == CLICK:
            position_terms = slots[:, -1] - slots[0, -1]
    return intercepts, coefficients, position_terms


class _SharedPosteriors:
    """Posteriors that each worker updates from its own share of the rows.

    They move fastest at first, so the workers merge them each time that the number of rows has
    doubled. A merge costs about as much as one row for each entry, so until that many rows have
    been seen, every worker takes all rows and no merge is needed.
    """

    def __init__(self, posteriors: Floats, process_group: ProcessGroup) -> None:
        self.posteriors, self.process_group, self.rows = posteriors, process_group, 0
        self.last_merged: Floats | None = None
        self.next_merge = len(posteriors) if process_group.size > 1 else np.inf

    def share_of(self, rows: Rows) -> Rows:
        if self.rows >= self.next_merge:
            self.merge()
            self.last_merged, self.next_merge = self.posteriors.copy(), 2 * self.rows
        self.rows += len(rows)
        return rows if self.last_merged is None else self.process_group.own(rows)

    def merge(self) -> None:
        """Add up the workers' changes since the last merge, as Gaussian natural parameters."""
        if self.last_merged is None:
            return
        for chunk in chunks(len(self.posteriors)):
            (mean, variance), (old_mean, old_variance) = (
                posteriors[chunk].swapaxes(0, 1).astype(np.float64)
                for posteriors in (self.posteriors, self.last_merged)
            )
            old_precision, precision = 1 / (old_variance + 1e-30), 1 / (variance + 1e-30)
            changes = np.stack([precision * (mean - old_mean), precision - old_precision])
            weighted_shift, added_precision = self.process_group.summed(changes.astype(np.float32))
            variance = 1 / (old_precision + added_precision)
            self.posteriors[chunk] = np.stack([old_mean + weighted_shift * variance, variance], 1)


@kernel
def _update(
    posteriors: Floats,
    starts: NDArray[np.int64],
    codes: NDArray[np.int32],
    covariates: Floats,
    offsets: Floats,
    folds: NDArray[np.uint8],
    positive: NDArray[np.float64],
    weight: NDArray[np.float64],
    maturity: NDArray[np.float64],
    negatives_kept: float,
) -> None:
    """Update every table but that of the row's own fold, in SIMD. Code 0 keeps its prior."""
    scales = np.ones(len(starts), np.float32)
    for row in range(len(codes)):
        for index in range(covariates.shape[1]):
            scales[len(scales) - covariates.shape[1] + index] = covariates[row, index]
        mean = variance = zeros(FOLD_TABLES)
        if len(offsets):
            mean = load(FOLD_TABLES, offsets, row, 0)
        for column, start in enumerate(starts):
            upcoming = start + codes[min(row + PREFETCHED_ROWS, len(codes) - 1), column]
            prefetch(posteriors, upcoming, 0, 0)
            prefetch(posteriors, upcoming, 1, FOLD_TABLES - 1)
            entry, scale = start + codes[row, column], scales[column]
            mean = mean + load(FOLD_TABLES, posteriors, entry, 0, 0) * scale
            variance = variance + load(FOLD_TABLES, posteriors, entry, 1, 0) * (scale * scale)
        rate = 1 / (1 + negatives_kept * quick_exp((0 - mean) / sqrt(1 + np.pi / 8 * variance)))
        weights = weight[row] * load(FOLD_TABLES, _OTHER_TABLES, folds[row], 0)
        slope, information = slope_and_information(rate, positive[row], weights, maturity[row])
        damping = 1 / (1 + information * variance)
        step, shrink = slope * damping, information * damping
        for column, start in enumerate(starts):
            if codes[row, column]:
                entry, scale = start + codes[row, column], scales[column]
                entry_variance = load(FOLD_TABLES, posteriors, entry, 1, 0)
                covariance = entry_variance * scale
                new_mean = load(FOLD_TABLES, posteriors, entry, 0, 0) + covariance * step
                store(new_mean, posteriors, entry, 0, 0)
                store(entry_variance - covariance * covariance * shrink, posteriors, entry, 1, 0)
