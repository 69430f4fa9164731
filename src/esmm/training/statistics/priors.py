"""How much each term's effects vary, and which pairs of terms interact. Both come from a sample."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.dispersion import dispersion
from esmm.features.encoded import Rows, chunks
from esmm.jit import kernel
from esmm.nn.evidence import Cross, Terms, crossed_codes
from esmm.training.statistics.tasks import Task

SAMPLE_ROWS, SAMPLE_CELLS = 300_000, 10_000_000
ROUNDS = 10
TYPICAL_VARIANCE = 0.003  # counts as one more effect. Most terms have next to none.
TRANSFER_VARIANCE = 0.25
CROSSED_TERMS = 24  # the strongest, whose pairs are tried
LEAST_DISPERSION = 3
MOST_BUCKETS = 131_071  # a prime, so that pairs spread evenly

Floats = NDArray[np.float64]


class Prior(NamedTuple):
    """For the slot and each term: an effect is drawn around `transfer` times its click effect."""

    variances: Floats
    transfer: Floats


def fit_priors(
    terms: Terms, tasks: Sequence[Task], slots: int, most_crosses: int
) -> tuple[Terms, list[Prior]]:
    """`terms` with crosses, and each task's prior."""
    most_rows = min(SAMPLE_ROWS, SAMPLE_CELLS // (len(terms.sizes) + 1))
    samples = [task.sample(most_rows) for task in tasks]

    def fits(terms: Terms) -> list["_Fit"]:
        of_clicks = _Fit(tasks[0], samples[0], terms, slots)
        return [of_clicks, _Fit(tasks[1], samples[1], terms, slots, of_clicks.effects)]

    fitted = fits(terms)
    if crosses := sorted({cross for fit in fitted for cross in fit.crosses(most_crosses)}):
        del fitted  # its sample is as large as the next
        terms = Terms(terms.sizes[: terms.fields], terms.numbers, crosses)
        fitted = fits(terms)
    return terms, [fit.prior for fit in fitted]


class _Fit:
    """The additive model on a sample, with each term's prior fitted too (empirical Bayes)."""

    def __init__(
        self, task: Task, rows: Rows, terms: Terms, slots: int, of_clicks: Sequence[Floats] = ()
    ) -> None:
        self.sizes, self.trials = [slots + 1, *terms.sizes], task.trials(rows)
        self.codes = np.empty((len(self.sizes), len(rows)), np.int32)
        for at in chunks(len(rows), 1 << 14):
            self.codes[:, at] = task.codes(terms, rows[at]).T
        self.odds = np.full(len(rows), task.rate / (1 - task.rate))
        self.effects = [np.zeros(size) for size in self.sizes]
        self.prior = Prior(np.full(len(self.sizes), 0.05), np.zeros(len(self.sizes)))
        self.explained = np.zeros(len(self.sizes))
        for _ in range(ROUNDS):
            for term, size in enumerate(self.sizes):
                self._refit(term, of_clicks[term] if of_clicks and term else np.zeros(size))

    def _refit(self, term: int, of_clicks: Floats) -> None:
        variance, transfer = self.prior.variances[term], self.prior.transfer[term]
        effects, centres = self.effects[term], transfer * of_clicks
        state = effects, centres, variance, self.odds
        information = _newton_step(self.codes[term], *state, *self.trials)
        determined, own = information / (information + 1 / variance), effects - centres
        self.prior.variances[term] = (own @ own + TYPICAL_VARIANCE) / (determined.sum() + 1)
        pull = of_clicks @ own / variance - transfer / TRANSFER_VARIANCE
        self.prior.transfer[term] += pull / (
            determined @ of_clicks**2 / variance + 1 / TRANSFER_VARIANCE
        )
        self.explained[term] = information @ effects**2

    def crosses(self, most: int) -> list[Cross]:
        """The pairs of terms between whose values the residuals vary most."""
        hit, weight, maturity = self.trials
        rate = maturity * self.odds / (1 + self.odds)
        residual = weight * (hit - rate)
        variance = weight * rate * (1 - rate)
        variance *= (residual**2).sum() / max(variance.sum(), 1e-30)  # weights make it vary more
        strongest = np.sort(1 + np.argsort(-self.explained[1:], kind="stable")[:CROSSED_TERMS])
        scores = {}
        for first, second in combinations(strongest.tolist(), 2) if most else ():
            one, other = self.codes[first].astype(np.int64), self.codes[second]
            buckets = min(self.sizes[first] * self.sizes[second], MOST_BUCKETS)
            crossed = crossed_codes(one, other, self.sizes[second], buckets)
            cross = Cross(first - 1, second - 1, buckets)
            scores[cross] = dispersion(crossed, buckets + 1, residual, variance)
        best = sorted(scores, key=scores.__getitem__, reverse=True)[:most]
        return [cross for cross in best if scores[cross] > LEAST_DISPERSION]


@kernel
def _newton_step(
    codes: NDArray[np.int32],
    effects: Floats,
    centres: Floats,
    prior: float,
    odds: Floats,
    hit: Floats,
    weight: Floats,
    maturity: Floats,
) -> Floats:
    """Move one term's effects and the intercept together, in `effects` and the rows' `odds`.

    Returns the information that the rows hold about each effect.
    """
    slope, information = np.zeros(len(effects)), np.zeros(len(effects))
    for row, code in enumerate(codes):
        rate = odds[row] / (1 + odds[row])
        seen = rate * maturity[row]
        scale = weight[row] * (1 - rate) / (1 - seen + 1e-12)
        slope[code] += scale * (hit[row] - seen)
        information[code] += scale * seen * (1 - rate)

    pull, stiffness = slope[0], information[0] + 1e-3  # on the intercept; code 0 has no effect
    for code in range(1, len(effects)):
        share = information[code] / (information[code] + 1 / prior)
        pull += slope[code] - share * (slope[code] - (effects[code] - centres[code]) / prior)
        stiffness += information[code] * (1 - share)
    shift = min(1.0, max(-1.0, pull / stiffness))
    factors = np.full(len(effects), np.exp(shift))
    for code in range(1, len(effects)):
        step = slope[code] - (effects[code] - centres[code]) / prior - information[code] * shift
        step = min(1.0, max(-1.0, step / (information[code] + 1 / prior)))
        effects[code] += step
        factors[code] *= np.exp(step)
    for row, code in enumerate(codes):
        odds[row] *= factors[code]
    information[0] = 0
    return information
