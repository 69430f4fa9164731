"""Each training row's fold, which keeps neighbouring rows together.

Neighbours are often one search or one visit. Split between training and validation, they would
make a model that learns their ids by heart look good.
"""

import numpy as np
from numpy.typing import NDArray

FOLDS = 10
LONGEST_RUN = 128
LEAST_RUNS = 200  # in a short log the runs shrink, so that every fold still spans it


def run_length(rows: int) -> int:
    return max(1, min(LONGEST_RUN, rows // LEAST_RUNS))


def draw_folds(rows: int, seed: int) -> NDArray[np.uint8]:
    """The fold of each run. Any ten runs from a multiple of ten go to the ten folds."""
    runs = -(-rows // run_length(rows))
    tens = np.tile(np.arange(FOLDS, dtype=np.uint8), (-(-runs // FOLDS), 1))
    return np.random.default_rng(seed).permuted(tens, axis=1).ravel()[:runs]
