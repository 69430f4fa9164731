"""The rates and effects, going on from where they were."""

import numpy as np
from numpy.typing import NDArray

from esmm.features.dataset import Dataset
from esmm.features.encoder import Encoder
from esmm.jit.threads import on_pytorchs_threads
from esmm.model.model import Model
from esmm.nn.evidence import Evidence
from esmm.training.calibration import BETWEEN_UPDATES
from esmm.training.statistics import Statistics
from esmm.training.statistics.design import FIRST_TERM, INTERCEPT, SLOT, Design
from esmm.training.statistics.effects import LANES, fit_effects
from esmm.training.statistics.rates import fit_rates
from esmm.training.statistics.tasks import Task
from esmm.training.update.growth import grown_terms

# An update keeps this share of what is known of each effect, so that the model can follow change.
KEPT, KEPT_OF_TRENDING = 0.99, 0.85

Floats = NDArray[np.float32]


@on_pytorchs_threads()
def continue_statistics(
    old: Model, encoder: Encoder, dataset: Dataset, seed: int
) -> Statistics | None:
    evidence, priors = old.evidence, old.record.priors
    if evidence is None or priors is None:
        return None
    terms, sources = grown_terms(old, encoder)
    effects, slots = evidence.effects[sources, 0], old.weights["correction.slots"]
    design = Design(terms, len(slots), has_slopes=False)
    first, kept = int(design.starts[FIRST_TERM]), np.full(len(terms.sizes), KEPT, np.float32)
    kept[priors.trending] = KEPT_OF_TRENDING
    # No row informs a term's code 0, so that still has the prior's variance.
    widest = effects[terms.starts, 2:].repeat(terms.sizes, axis=0)
    variances = np.minimum(effects[:, 2:] / kept.repeat(terms.sizes)[:, None], widest)

    def start(task: Task, of_clicks: Floats) -> Floats:
        index, beliefs = int(not task.is_click), np.zeros((sum(design.sizes), 2, LANES), np.float32)
        beliefs[design.starts[INTERCEPT] + 1] = [
            [float(evidence.intercepts[0, index])],
            [BETWEEN_UPDATES**2],
        ]
        beliefs[first:, 0], beliefs[first:, 1] = effects[:, index, None], variances[:, index, None]
        if task.is_click:
            beliefs[design.starts[SLOT] + 1 : first, 0] = slots[:, None]
        else:  # news of a value's clicks moves what is still unknown of its conversions
            unknown = variances[:, 1] / widest[:, 1] * np.repeat(priors.transfer, terms.sizes)
            beliefs[first:, 0] += unknown[:, None] * (of_clicks[first:] - effects[:, :1])
        return beliefs

    tasks = [Task(dataset, not index, priors.units[index], priors.rates[index]) for index in (0, 1)]
    intercepts, learned, _ = fit_effects(design, tasks, start, seed)
    sizes = terms.sizes[: terms.fields]
    rates, embedded, sums = fit_rates(sizes, tasks, old.sums[sources[: sum(sizes)]])
    return Statistics(Evidence(terms, intercepts, learned, rates, embedded), slots, sums, priors)
