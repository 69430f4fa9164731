"""An additive logistic model over all terms, fitted for every lane in one pass.

Each effect is a normal belief that rows update one by one (assumed-density filtering). Unlike a
value's own rate, an effect is what remains once the row's other values are accounted for.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.splits import Split
from esmm.distributed import ProcessGroup, current_process_group
from esmm.features.encoded import FOLDS, Rows, chunks
from esmm.jit import kernel
from esmm.jit.vectors import load, prefetch, sqrt, store, zeros
from esmm.runtime import progress
from esmm.training.statistics.design import FIRST_TERM, INTERCEPT, SLOT, Design
from esmm.training.statistics.priors import Prior
from esmm.training.statistics.tasks import Task, quick_exp, slope_and_information

FOLD_TABLES = FOLDS + 1
BATCH = 1 << 14
AHEAD = 2  # rows
_OTHER_LANES = 1 - np.eye(FOLD_TABLES, dtype=np.float32)

Floats = NDArray[np.float32]


def initial_posteriors(
    design: Design, priors: Sequence[Prior], task: Task, of_clicks: Floats
) -> Floats:
    """[entries, mean and variance, lanes], before any row."""
    sizes, (variances, transfer) = design.sizes, priors[not task.is_click]
    posteriors = np.empty((sum(sizes), 2, FOLD_TABLES), np.float32)
    # What draws clicks often draws conversions, and clicks are many.
    posteriors[:, 0] = np.repeat(transfer, sizes)[:, None] * of_clicks
    posteriors[:, 1] = np.repeat(variances, sizes)[:, None]
    posteriors[design.starts[INTERCEPT] + 1, 0] = np.log(task.rate / (1 - task.rate))
    return posteriors


def fit_coefficients(
    design: Design, tasks: Sequence[Task], start: Callable[[Task, Floats], Floats], seed: int
) -> tuple[Floats, Floats, Floats]:
    """The tables `intercepts` and `coefficients`, and each slot's effect on the click logit.

    `start` gives a task's first beliefs, given the means that the clicks have led to.
    """
    sizes, starts, dataset = design.sizes, design.starts, tasks[0].dataset
    intercepts = np.empty((FOLD_TABLES, len(tasks)), np.float32)
    coefficients = np.empty((sum(design.terms.sizes), FOLD_TABLES, 2 * len(tasks)), np.float32)
    everything, of_clicks = Split.whole(dataset), np.zeros((sum(sizes), FOLD_TABLES), np.float32)
    process_group = current_process_group()
    for index, task in enumerate(tasks):
        posteriors = start(task, of_clicks)
        batches = everything.shuffled(BATCH, np.random.default_rng(seed))
        shared = _Shared(posteriors, process_group)
        for batch in progress.track("Fitting effects", batches, len(everything)):
            rows = shared.share_of(task.own(batch))
            columns = design.columns(task, rows)
            _update(posteriors, starts, *columns, dataset.folds[rows], *task.trials(rows))
        shared.merge()
        of_clicks[:] = posteriors[:, 0]

        posteriors = design.without_slopes(posteriors, dataset.periods)
        first_term = sum(sizes[:FIRST_TERM])
        slots = posteriors[starts[SLOT] + 1 : first_term, 0]
        # The additive logit is that of the first slot.
        intercepts[:, index] = posteriors[starts[INTERCEPT] + 1, 0] + slots[0]
        coefficients[:, :, index :: len(tasks)] = posteriors[first_term:].transpose(0, 2, 1)
        if task.is_click:
            of_slots = slots[:, -1] - slots[0, -1]
    return intercepts, coefficients, of_slots


class _Shared:
    """Beliefs that each worker updates from its own rows.

    They move fastest at first, so they are merged each time that the rows so far have doubled. A
    merge costs about as much as a row for each belief. Up to so many, every worker takes all rows.
    """

    def __init__(self, posteriors: Floats, process_group: ProcessGroup) -> None:
        self.posteriors, self.process_group, self.rows = posteriors, process_group, 0
        self.agreed: Floats | None = None
        self.due = len(posteriors) if process_group.size > 1 else np.inf

    def share_of(self, rows: Rows) -> Rows:
        if self.rows >= self.due:
            self.merge()
            self.agreed, self.due = self.posteriors.copy(), 2 * self.rows
        self.rows += len(rows)
        return rows if self.agreed is None else rows[self.process_group.share]

    def merge(self) -> None:
        """What the workers have learned since they last agreed adds up, as precision."""
        if self.agreed is None:
            return
        for at in chunks(len(self.posteriors)):
            (mean, variance), (old_mean, old_variance) = (
                own[at].swapaxes(0, 1).astype(np.float64) for own in (self.posteriors, self.agreed)
            )
            old_precision, precision = 1 / (old_variance + 1e-30), 1 / (variance + 1e-30)
            news = np.stack([precision * (mean - old_mean), precision - old_precision])
            pull, gained = self.process_group.summed(news.astype(np.float32))
            variance = 1 / (old_precision + gained)
            self.posteriors[at] = np.stack([old_mean + pull * variance, variance], 1)


@kernel
def _update(
    posteriors: Floats,
    starts: NDArray[np.int64],
    codes: NDArray[np.int32],
    amounts: Floats,
    folds: NDArray[np.uint8],
    hit: NDArray[np.float64],
    weight: NDArray[np.float64],
    maturity: NDArray[np.float64],
) -> None:
    """Each row informs every lane but its own fold's. Code 0 keeps its prior."""
    scales = np.ones(len(starts), np.float32)
    for row in range(len(codes)):
        for at in range(amounts.shape[1]):
            scales[len(scales) - amounts.shape[1] + at] = amounts[row, at]
        mean = variance = zeros(FOLD_TABLES)
        for column, start in enumerate(starts):
            later = start + codes[min(row + AHEAD, len(codes) - 1), column]
            prefetch(posteriors, later, 0, 0)
            prefetch(posteriors, later, 1, FOLD_TABLES - 1)
            entry, scale = start + codes[row, column], scales[column]
            mean = mean + load(FOLD_TABLES, posteriors, entry, 0, 0) * scale
            variance = variance + load(FOLD_TABLES, posteriors, entry, 1, 0) * (scale * scale)
        rate = 1 / (1 + quick_exp((0 - mean) / sqrt(1 + np.pi / 8 * variance)))
        counts = weight[row] * load(FOLD_TABLES, _OTHER_LANES, folds[row], 0)
        slope, information = slope_and_information(rate, hit[row], counts, maturity[row])
        damping = 1 / (1 + information * variance)
        move, shrink = slope * damping, information * damping
        for column, start in enumerate(starts):
            if codes[row, column]:
                entry, scale = start + codes[row, column], scales[column]
                spread = load(FOLD_TABLES, posteriors, entry, 1, 0)
                reach = spread * scale
                store(
                    load(FOLD_TABLES, posteriors, entry, 0, 0) + reach * move,
                    posteriors,
                    entry,
                    0,
                    0,
                )
                store(spread - reach * reach * shrink, posteriors, entry, 1, 0)
