"""The rates and effects, going on from where they were."""

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset
from esmm.features.encoder import Encoder
from esmm.jit.threads import on_pytorchs_threads
from esmm.model.model import Model
from esmm.stages.statistics import TargetStatistics
from esmm.training.calibration import BETWEEN_UPDATES
from esmm.training.statistics import Statistics
from esmm.training.statistics.coefficients import FOLD_TABLES, fit_coefficients
from esmm.training.statistics.design import FIRST_TERM, INTERCEPT, SLOT, Design
from esmm.training.statistics.target_encoding import fit_target_encodings
from esmm.training.statistics.tasks import Task
from esmm.training.update.growth import grown_terms

# An update keeps this share of what is known of each effect, so that the model can follow change.
KEPT, KEPT_OF_TRENDING = 0.99, 0.85

Floats = NDArray[np.float32]


@on_pytorchs_threads()
def continue_statistics(
    old: Model, encoder: Encoder, dataset: Dataset, seed: int
) -> Statistics | None:
    target_statistics, priors = old.target_statistics, old.record.priors
    if target_statistics is None or priors is None:
        return None
    terms, sources = grown_terms(old, encoder)
    coefficients, slots = (
        target_statistics.coefficients[sources, 0],
        old.weights["position_terms"],
    )
    design = Design(terms, len(slots), has_slopes=False)
    first, kept = int(design.starts[FIRST_TERM]), np.full(len(terms.sizes), KEPT, np.float32)
    kept[priors.trending] = KEPT_OF_TRENDING
    # No row informs a term's code 0, so that still has the prior's variance.
    widest = coefficients[terms.starts, 2:].repeat(terms.sizes, axis=0)
    variances = np.minimum(coefficients[:, 2:] / kept.repeat(terms.sizes)[:, None], widest)

    def start(task: Task, of_clicks: Floats) -> Floats:
        index, posteriors = (
            int(not task.is_click),
            np.zeros((sum(design.sizes), 2, FOLD_TABLES), np.float32),
        )
        posteriors[design.starts[INTERCEPT] + 1] = [
            [float(target_statistics.intercepts[0, index])],
            [BETWEEN_UPDATES**2],
        ]
        posteriors[first:, 0], posteriors[first:, 1] = (
            coefficients[:, index, None],
            variances[:, index, None],
        )
        if task.is_click:
            posteriors[design.starts[SLOT] + 1 : first, 0] = slots[:, None]
        else:  # news of a value's clicks moves what is still unknown of its conversions
            unknown = variances[:, 1] / widest[:, 1] * np.repeat(priors.transfer, terms.sizes)
            posteriors[first:, 0] += unknown[:, None] * (of_clicks[first:] - coefficients[:, :1])
        return posteriors

    tasks = [Task(dataset, index, priors.units[index], priors.rates[index]) for index in (0, 1)]
    intercepts, learned, _ = fit_coefficients(design, tasks, start, seed)
    sizes = terms.sizes[: terms.fields]
    rates, embedded, sums = fit_target_encodings(sizes, tasks, old.sums[sources[: sum(sizes)]])
    return Statistics(
        TargetStatistics(terms, intercepts, learned, rates, embedded), slots, sums, priors
    )
