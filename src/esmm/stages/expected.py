"""The rates that the additive model expects. The level is measured against them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Encoded, Rows, chunks
from esmm.features.encoder import UNKNOWN
from esmm.features.store import computed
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
        return computed(partial(self._rates, encoded, hidden_fields), encoded.codes, scratch)

    def logits(self, encoded: Encoded, rows: Rows, hidden_fields: Sequence[int] = ()) -> Floats:
        """The logits in the first slot, [goals, rows]. Without statistics they are 0."""
        if (statistics := self.statistics) is None:
            return np.zeros((len(self.base_rates), len(rows)), np.float32)

        def logits_of(chunk: slice) -> Floats:
            some = rows[chunk]
            shown, numbers = encoded.codes.take(some, axis=0), encoded.numbers.take(some, axis=0)
            shown[:, list(hidden_fields)] = UNKNOWN
            folds = np.zeros(len(some), np.uint8) if self.folds is None else self.folds[some]
            content = content_values(statistics.content, encoded, some, self.folds)
            return statistics.look_up(shown, numbers, folds, content)[1]

        return np.hstack(for_each(logits_of, list(chunks(len(rows), ROWS_AT_ONCE)), len(rows)))

    def _rates(self, encoded: Encoded, hidden_fields: Sequence[int], rows: Rows) -> Floats:
        if self.statistics is None:
            return np.tile(np.array(self.base_rates, np.float32), (len(rows), 1))
        logits = self.logits(encoded, rows, hidden_fields)
        logits[0] += self.position_terms[encoded.slots[rows]]
        return np.ascontiguousarray(1 / (1 + np.exp(-logits.T.clip(-30, 30))))
