"""The rates that the additive model expects. The level is measured against them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Encoded, chunks
from esmm.features.encoder import UNKNOWN
from esmm.features.store import written
from esmm.runtime.files import Scratch
from esmm.runtime.threads import for_each
from esmm.stages.content import content_values
from esmm.stages.statistics import Floats, TargetStatistics

ROWS_AT_ONCE = 4096


class Expectation(NamedTuple):
    """It depends on no history, so a row's expected rates are the same whenever the row arrives."""

    statistics: TargetStatistics | None
    position_terms: Floats
    base_rates: Sequence[float]  # for a model without statistics
    folds: NDArray[np.uint8] | None = None  # of the rows, if the statistics were fitted on them

    def rates(
        self, encoded: Encoded, hidden_fields: Sequence[int] = (), scratch: Scratch | None = None
    ) -> Floats:
        """Each goal's rate given its parent, [rows, goals], with `hidden_fields` as unknown."""
        pieces = (self._rates(encoded, hidden_fields, rows) for rows in chunks(encoded.rows))
        return written(pieces, scratch)

    def logits(self, encoded: Encoded, rows: slice, hidden_fields: Sequence[int] = ()) -> Floats:
        """The logits in the first slot, [goals, rows]. Without statistics they are 0."""
        codes, numbers, statistics = encoded.codes[rows], encoded.numbers[rows], self.statistics
        if statistics is None:
            return np.zeros((len(self.base_rates), len(codes)), np.float32)
        folds = np.zeros(len(codes), np.uint8) if self.folds is None else self.folds[rows]

        def logits_of(chunk: slice) -> Floats:
            # The copies are writable, as a batch's arrays are, so the same compiled kernel serves.
            shown = codes[chunk].copy()
            shown[:, list(hidden_fields)] = UNKNOWN
            in_log = rows.start + np.arange(chunk.start, chunk.stop)
            content = content_values(statistics.content, encoded, in_log, self.folds)
            return statistics.look_up(shown, numbers[chunk].copy(), folds[chunk].copy(), content)[1]

        return np.hstack(for_each(logits_of, list(chunks(len(codes), ROWS_AT_ONCE)), len(codes)))

    def _rates(self, encoded: Encoded, hidden_fields: Sequence[int], rows: slice) -> Floats:
        if self.statistics is None:
            return np.tile(np.array(self.base_rates, np.float32), (rows.stop - rows.start, 1))
        logits = self.logits(encoded, rows, hidden_fields)
        logits[0] += self.position_terms[encoded.slots[rows]]
        return np.ascontiguousarray(1 / (1 + np.exp(-logits.T.clip(-30, 30))))
