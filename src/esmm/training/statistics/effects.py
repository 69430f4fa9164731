"""An additive logistic model over all terms, fitted for every lane in one pass.

Each effect is a normal belief that rows update one by one (assumed-density filtering). Unlike a
value's own rate, an effect is what remains once the row's other values are accounted for.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from esmm import progress
from esmm.features.dataset import FOLDS
from esmm.jit import kernel
from esmm.nn.evidence import Terms
from esmm.training.splits import Split
from esmm.training.statistics.priors import Prior
from esmm.training.statistics.tasks import Task

LANES = FOLDS + 1
INTERCEPT_VARIANCE = 0.1
BATCH = 1 << 14

Floats = NDArray[np.float32]


def fit_effects(
    terms: Terms,
    tasks: Sequence[Task],
    priors: Sequence[Prior],
    slots: int,
    seed: int,
) -> tuple[Floats, Floats, Floats]:
    """The tables `intercepts` and `effects`, and each slot's effect on the click logit."""
    sizes = [2, slots + 1, *terms.sizes]
    starts, first = np.cumsum([0, *sizes[:-1]]), slots + 3
    intercepts = np.empty((LANES, len(tasks)), np.float32)
    effects = np.empty((sum(terms.sizes), LANES, 2 * len(tasks)), np.float32)
    everything, of_slots = Split.whole(tasks[0].dataset), np.zeros(slots, np.float32)
    for index, (task, (variances, transfer)) in enumerate(zip(tasks, priors, strict=True)):
        beliefs = np.zeros((sum(sizes), 2, LANES), np.float32)  # means, then variances
        beliefs[:, 1] = np.repeat([INTERCEPT_VARIANCE, *variances], sizes)[:, None]
        if not task.is_click:  # what draws clicks often draws conversions, and clicks are many
            beliefs[first:, 0] = np.repeat(transfer[1:], terms.sizes)[:, None] * effects[:, :, 0]
        beliefs[1, 0] = np.log(task.rate / (1 - task.rate))
        batches = everything.shuffled(BATCH, np.random.default_rng(seed))
        for batch in progress.track("Fitting effects", batches, len(everything)):
            rows = task.own(batch)
            codes = np.column_stack([np.ones_like(rows), task.codes(terms, rows)])
            _update(beliefs, starts, codes, task.dataset.folds[rows], *task.trials(rows))

        # The additive logit is that of the first slot.
        intercepts[:, index] = beliefs[1, 0] + beliefs[3, 0]
        effects[:, :, index :: len(tasks)] = beliefs[first:].transpose(0, 2, 1)
        if task.is_click:
            of_slots = beliefs[3:first, 0, -1] - beliefs[3, 0, -1]
    return intercepts, effects, of_slots


@kernel
def _update(
    beliefs: Floats,
    starts: NDArray[np.int64],
    codes: NDArray[np.int64],
    folds: NDArray[np.uint8],
    hit: NDArray[np.float64],
    weight: NDArray[np.float64],
    maturity: NDArray[np.float64],
) -> None:
    """Each row informs every lane but its own fold's. Code 0 keeps its prior."""
    mean, variance = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    move, shrink = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    for row in range(len(codes)):
        for lane in range(LANES):
            mean[lane], variance[lane] = 0, 0
        for term in range(len(starts)):
            belief = beliefs[starts[term] + codes[row, term]]
            for lane in range(LANES):
                mean[lane] += belief[0, lane]
                variance[lane] += belief[1, lane]
        for lane in range(LANES):
            rate = 1 / (1 + np.exp(-mean[lane] / np.sqrt(1 + np.pi / 8 * variance[lane])))
            seen = rate * maturity[row]
            scale = weight[row] * (lane != folds[row]) * (1 - rate) / (1 - seen + 1e-12)
            information = scale * seen * (1 - rate)
            move[lane] = scale * (hit[row] - seen) / (1 + information * variance[lane])
            shrink[lane] = information / (1 + information * variance[lane])
        for term in range(len(starts)):
            if codes[row, term]:
                belief = beliefs[starts[term] + codes[row, term]]
                for lane in range(LANES):
                    belief[0, lane] += belief[1, lane] * move[lane]
                    belief[1, lane] -= belief[1, lane] * belief[1, lane] * shrink[lane]
