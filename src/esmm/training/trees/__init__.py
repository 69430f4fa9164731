"""The tree stage: for each goal, boosted trees whose share in the logit validation chooses.

`inputs` says what the trees read, `boosting` fits and weighs them, and `arrays` converts them.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.splits import Split
from esmm.distributed import current_process_group
from esmm.runtime import progress
from esmm.stages.trees import Trees
from esmm.training.held_out import HeldOut
from esmm.training.mean_rates import MeanRate, scored_sample
from esmm.training.statistics.tasks import tasks_of
from esmm.training.trainable import Trainable
from esmm.training.trees.arrays import as_arrays
from esmm.training.trees.boosting import boosted
from esmm.training.trees.inputs import TreeInputs

Floats = NDArray[np.float64]


def add_trees(
    trainable: Trainable, training: Split, held_out: HeldOut, calibration: Floats
) -> tuple[Floats, HeldOut]:
    """Give the model the trees that pay, and return the calibration that leaves them their share.

    Also returns `held_out` with what the trees change there, to go with the old calibration.
    """
    dataset = training.dataset
    fit = partial(_fit, trainable, training, held_out, calibration)
    trees, changes = current_process_group().from_leader(fit)
    if trees is None:
        return calibration, held_out
    trainable.set_trees(trees)
    blended = calibration * (1 - trees.shares[:, None])
    for task in tasks_of(dataset):
        if trees.shares[task.index] and (sample := scored_sample(trainable, task)):
            rows, weights = sample
            without_trees = rows._replace(trees=np.zeros_like(rows.trees))
            before = MeanRate(task, without_trees.logits(task.index, calibration), weights)
            after = MeanRate(task, rows.logits(task.index, blended), weights)
            blended[task.index, 2] += after.shift_to(before.predicted)
    return blended, held_out._replace(trees=changes)


def _fit(
    trainable: Trainable, training: Split, held_out: HeldOut, calibration: Floats
) -> tuple[Trees | None, NDArray[np.float32]]:
    inputs, changes, kept = TreeInputs(trainable), np.zeros_like(held_out.levels), {}
    for task in tasks_of(training.dataset) if inputs.columns else ():
        network = held_out.logits(task.index, calibration)
        if result := boosted(inputs, task, training, held_out, network):
            kept[task.index], changes[task.index] = result, result.changes
            progress.notice(
                f"Trees: {result.booster.num_trees()} for {task.goal.plural}, with a share of "
                f"{result.share:.0%} beside the network."
            )
    return as_arrays(kept, inputs) if kept else None, changes
