"""Another model's scores, read from columns of the log (--against-scores)."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from esmm.data.log import Log
from esmm.data.parsing.columns import Batch
from esmm.data.parsing.numbers import numbers
from esmm.errors import SettingsError, suggest_names
from esmm.features.encoded import chunks
from esmm.features.store import ArrayFiles, written
from esmm.goals import Goal, Output, outputs
from esmm.impressions.funnel import Labels
from esmm.runtime.files import Scratch

LARGEST = float(np.finfo(np.float32).max)

Floats = NDArray[np.float32]


class LoggedScores:
    def __init__(
        self, named: Mapping[str, str], goals: Sequence[Goal], log: Log, scratch: Scratch
    ) -> None:
        by_name = {output.name: output for output in outputs(goals)}
        for name in named.keys() - by_name.keys():
            raise SettingsError(
                f"--against-scores has no score {name!r}. {suggest_names(name, by_name)}"
            )
        self.columns = {
            by_name[n]: log.require(c, "--against-scores names it. ") for n, c in named.items()
        }
        self.goals, self.scratch, self.files = goals, scratch, ArrayFiles(scratch, len(named))

    def add(self, batch: Batch, labels: Labels) -> None:
        """A rate given a click may be empty where there was none."""
        arrays = []
        for output, name in self.columns.items():
            scores, condition = numbers(batch[name]), output.condition(self.goals)
            is_needed = True if condition is None else labels.positive[:, condition]
            problem = (
                "is no score. A paired comparison needs one for every row; leave out the others."
            )
            batch[name].refuse(np.isnan(scores) & is_needed, problem)
            arrays.append(scores.clip(-LARGEST, LARGEST).astype(np.float32))
        self.files.append(arrays)

    def finish(self) -> dict[Output, Floats]:
        """Where every factor of a rate per impression is given as a probability, it is added."""
        given = dict(zip(self.columns, self.files.finish(), strict=True))
        every = outputs(self.goals)
        for output in (each for each in every if each not in given):
            factors = [given[every[goal]] for goal in output.factors if every[goal] in given]
            if len(factors) == len(output.factors) and all(
                0 <= f.min() <= f.max() <= 1 for f in factors
            ):
                products = (
                    np.prod([f[c] for f in factors], axis=0) for c in chunks(len(factors[0]))
                )
                given[output] = written(products, self.scratch)
        return {output: given[output] for output in every if output in given}
