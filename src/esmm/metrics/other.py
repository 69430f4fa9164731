"""The scores that a model is compared with: another model's, or those in the log."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from esmm.goals import Goal, Output, outputs
from esmm.metrics.measures import Chunks
from esmm.metrics.outcomes import Outcomes, Rates


class Other(NamedTuple):
    # For each output that it has: its scores for the rows of some outcomes, with their labels.
    scores: Mapping[Output, Callable[[Outcomes], Chunks]]
    not_probabilities: Container[Output] = ()  # only their ranking is compared
    has_our_slots: bool = True  # whether its pCTR is for the same slots as ours

    @classmethod
    def of_rates(
        cls,
        goals: Sequence[Goal],
        rates: Rates,
        first_slot: Rates | None = None,
        lacking: Container[int] = (),
    ) -> Self:
        """`lacking` are the goals that it doesn't predict."""

        def scores(output: Output, ours: Outcomes) -> Chunks:
            return replace(ours, rates=rates, first_slot=first_slot).of(output)

        shared = (each for each in outputs(goals) if not any(g in lacking for g in each.factors))
        return cls({output: partial(scores, output) for output in shared})

    @classmethod
    def of_scores(cls, given: Mapping[Output, NDArray[np.float32]]) -> Self:
        scores = {o: partial(Outcomes.of, output=o, given=array) for o, array in given.items()}
        return cls(
            scores,
            [o for o, array in given.items() if np.nanmin(array) < 0 or np.nanmax(array) > 1],
        )
