"""An additive logistic model over all terms, fitted for every lane in one pass.

Each effect is a normal belief that rows update one by one (assumed-density filtering). Unlike a
value's own rate, an effect is what remains once the row's other values are accounted for.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from esmm import progress
from esmm.features.dataset import FOLDS
from esmm.features.encoded import Rows, chunks
from esmm.jit import kernel
from esmm.jit.vectors import load, prefetch, sqrt, store, zeros
from esmm.team import Team, current_team
from esmm.training.splits import Split
from esmm.training.statistics.design import FIRST_TERM, INTERCEPT, SLOT, Design
from esmm.training.statistics.priors import Prior
from esmm.training.statistics.tasks import Task, quick_exp, slope_and_information

LANES = FOLDS + 1
BATCH = 1 << 14
AHEAD = 2  # rows
_OTHER_LANES = 1 - np.eye(LANES, dtype=np.float32)

Floats = NDArray[np.float32]


def first_beliefs(design: Design, priors: Sequence[Prior], task: Task, of_clicks: Floats) -> Floats:
    """[entries, mean and variance, lanes], before any row."""
    sizes, (variances, transfer) = design.sizes, priors[not task.is_click]
    beliefs = np.empty((sum(sizes), 2, LANES), np.float32)
    # What draws clicks often draws conversions, and clicks are many.
    beliefs[:, 0] = np.repeat(transfer, sizes)[:, None] * of_clicks
    beliefs[:, 1] = np.repeat(variances, sizes)[:, None]
    beliefs[design.starts[INTERCEPT] + 1, 0] = np.log(task.rate / (1 - task.rate))
    return beliefs


def fit_effects(
    design: Design, tasks: Sequence[Task], start: Callable[[Task, Floats], Floats], seed: int
) -> tuple[Floats, Floats, Floats]:
    """The tables `intercepts` and `effects`, and each slot's effect on the click logit.

    `start` gives a task's first beliefs, given the means that the clicks have led to.
    """
    sizes, starts, dataset = design.sizes, design.starts, tasks[0].dataset
    intercepts = np.empty((LANES, len(tasks)), np.float32)
    effects = np.empty((sum(design.terms.sizes), LANES, 2 * len(tasks)), np.float32)
    everything, of_clicks = Split.whole(dataset), np.zeros((sum(sizes), LANES), np.float32)
    team = current_team()
    for index, task in enumerate(tasks):
        beliefs = start(task, of_clicks)
        batches = everything.shuffled(BATCH, np.random.default_rng(seed))
        shared = _Shared(beliefs, team)
        for batch in progress.track("Fitting effects", batches, len(everything)):
            rows = shared.share_of(task.own(batch))
            columns = design.columns(task, rows)
            _update(beliefs, starts, *columns, dataset.folds[rows], *task.trials(rows))
        shared.merge()
        of_clicks[:] = beliefs[:, 0]

        beliefs = design.without_slopes(beliefs, dataset.periods)
        first_term = sum(sizes[:FIRST_TERM])
        slots = beliefs[starts[SLOT] + 1 : first_term, 0]
        # The additive logit is that of the first slot.
        intercepts[:, index] = beliefs[starts[INTERCEPT] + 1, 0] + slots[0]
        effects[:, :, index :: len(tasks)] = beliefs[first_term:].transpose(0, 2, 1)
        if task.is_click:
            of_slots = slots[:, -1] - slots[0, -1]
    return intercepts, effects, of_slots


class _Shared:
    """Beliefs that each worker updates from its own rows.

    They move fastest at first, so they are merged each time that the rows so far have doubled. A
    merge costs about as much as a row for each belief. Up to so many, every worker takes all rows.
    """

    def __init__(self, beliefs: Floats, team: Team) -> None:
        self.beliefs, self.team, self.rows = beliefs, team, 0
        self.agreed: Floats | None = None
        self.due = len(beliefs) if team.size > 1 else np.inf

    def share_of(self, rows: Rows) -> Rows:
        if self.rows >= self.due:
            self.merge()
            self.agreed, self.due = self.beliefs.copy(), 2 * self.rows
        self.rows += len(rows)
        return rows if self.agreed is None else rows[self.team.share]

    def merge(self) -> None:
        """What the workers have learned since they last agreed adds up, as precision."""
        if self.agreed is None:
            return
        for at in chunks(len(self.beliefs)):
            (mean, variance), (old_mean, old_variance) = (
                own[at].swapaxes(0, 1).astype(np.float64) for own in (self.beliefs, self.agreed)
            )
            old_precision, precision = 1 / (old_variance + 1e-30), 1 / (variance + 1e-30)
            news = np.stack([precision * (mean - old_mean), precision - old_precision])
            pull, gained = self.team.summed(news.astype(np.float32))
            variance = 1 / (old_precision + gained)
            self.beliefs[at] = np.stack([old_mean + pull * variance, variance], 1)


@kernel
def _update(
    beliefs: Floats,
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
        mean = variance = zeros(LANES)
        for column, start in enumerate(starts):
            later = start + codes[min(row + AHEAD, len(codes) - 1), column]
            prefetch(beliefs, later, 0, 0)
            prefetch(beliefs, later, 1, LANES - 1)
            entry, scale = start + codes[row, column], scales[column]
            mean = mean + load(LANES, beliefs, entry, 0, 0) * scale
            variance = variance + load(LANES, beliefs, entry, 1, 0) * (scale * scale)
        rate = 1 / (1 + quick_exp((0 - mean) / sqrt(1 + np.pi / 8 * variance)))
        counts = weight[row] * load(LANES, _OTHER_LANES, folds[row], 0)
        slope, information = slope_and_information(rate, hit[row], counts, maturity[row])
        damping = 1 / (1 + information * variance)
        move, shrink = slope * damping, information * damping
        for column, start in enumerate(starts):
            if codes[row, column]:
                entry, scale = start + codes[row, column], scales[column]
                spread = load(LANES, beliefs, entry, 1, 0)
                reach = spread * scale
                store(load(LANES, beliefs, entry, 0, 0) + reach * move, beliefs, entry, 0, 0)
                store(spread - reach * reach * shrink, beliefs, entry, 1, 0)
