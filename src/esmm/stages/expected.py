"""The rates that the additive model expects. The level is measured against them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Encoded, chunks
from esmm.features.encoder import UNKNOWN
from esmm.runtime.threads import for_each
from esmm.stages.statistics import Floats, TargetStatistics

ROWS_AT_ONCE = 4096


def expected_rates(
    statistics: TargetStatistics | None,
    position_terms: Floats,
    base_rates: Sequence[float],
    encoded: Encoded,
    rows: slice,
    folds: NDArray[np.uint8] | None = None,
    hidden_fields: Sequence[int] = (),
) -> Floats:
    """Each goal's rate given its parent, [rows, goals]. Only training gives the rows' `folds`.

    They depend on no history, so they are the same whenever a row arrives.
    """
    codes, numbers = encoded.codes[rows], encoded.numbers[rows]
    if statistics is None:
        return np.tile(np.array(base_rates, np.float32), (len(codes), 1))
    tables = np.zeros(len(codes), np.uint8) if folds is None else folds[rows]

    def logits_of(chunk: slice) -> Floats:
        # The copies are writable, as a batch's arrays are, so the same compiled kernel serves.
        shown = codes[chunk].copy()
        shown[:, list(hidden_fields)] = UNKNOWN
        return statistics.look_up(shown, numbers[chunk].copy(), tables[chunk].copy())[1]

    logits = np.hstack(for_each(logits_of, list(chunks(len(codes), ROWS_AT_ONCE)), len(codes)))
    logits[0] += position_terms[encoded.slots[rows]]
    return np.asarray(1 / (1 + np.exp(-logits.T.clip(-30, 30))))
