"""What the trees read: numbers, categories of few values, the history and the request features.

They read no out-of-fold statistic. A tree can tell from one which fold of which value a row is in,
and that the row's own fold must have the positives that the others lack. It then wins on validation
and loses on new rows. The ids' coefficients enter as an offset instead, which no split can see.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset
from esmm.features.encoded import Rows, chunks
from esmm.stages.architecture import Architecture
from esmm.stages.forward import tree_inputs
from esmm.training.held_out import VALIDATED_ROWS
from esmm.training.trainable import Trainable

Floats = NDArray[np.float32]


class Table(NamedTuple):
    values: Floats  # [rows, columns]
    offsets: NDArray[np.float64]  # [rows], the logit that the trees add to


class TreeInputs:
    def __init__(self, trainable: Trainable) -> None:
        self.trainable, architecture = trainable, trainable.architecture
        encoder, width = architecture.encoder, architecture.numeric_width
        numbers = len(encoder.scales) + len(architecture.flagged_numbers)
        first_of_history = width - (architecture.history.width if architecture.history else 0)
        columns = [*range(numbers), *range(first_of_history, width)]
        if spec := architecture.request:  # all but the leads of the additive model's logits
            columns += range(first_of_history - spec.width, first_of_history - spec.goals)
        fields = np.setdiff1d(np.arange(len(encoder.singles)), encoder.high_cardinality).tolist()
        self.categorical = list(range(len(columns), len(columns) + len(fields)))
        self.columns = columns + [width + field for field in fields]  # of `tree_inputs`
        self.linear = _offset_weights(architecture, fields, numbers)

    def table(self, dataset: Dataset, goal: int, rows: Rows) -> Table:
        values, offsets = np.empty((len(rows), len(self.columns)), np.float32), np.zeros(len(rows))
        model, features = self.trainable.model, dataset.features
        for chunk in chunks(len(rows), VALIDATED_ROWS):
            blocks = model.look_up(features, rows[chunk], dataset.folds)
            values[chunk] = tree_inputs(np, blocks).take(self.columns, axis=1)
            offsets[chunk] = np.einsum("ri,i->r", blocks.numeric_inputs, self.linear[:, goal])
        if features.levels is not None:
            offsets += features.levels[rows, goal]
        if goal == 0:
            position_terms = self.trainable.backend.position_terms.detach().cpu().numpy()
            offsets += position_terms[features.slots[rows]]
        return Table(values, offsets)


def _offset_weights(architecture: Architecture, fields: list[int], first: int) -> Floats:
    """Weights that give the additive logits, less the terms whose columns the trees read.

    The statistics lie among the numeric inputs from `first` on.
    """
    goals, statistics = len(architecture.goals), architecture.statistics
    linear = np.zeros((architecture.numeric_width, goals), np.float32)
    if statistics is None:
        return linear
    terms = statistics.terms
    is_read = [field in fields for field in range(terms.fields)]
    is_read += [True] * (terms.numbers * len(terms.bins))
    is_read += [is_read[cross.first] and is_read[cross.second] for cross in terms.crosses]
    for term in np.flatnonzero(is_read):
        start = first + statistics.content_width + goals * term
        linear[start : start + goals] = -np.eye(goals)
    linear[first + statistics.width - goals : first + statistics.width] = np.eye(goals)
    return linear
