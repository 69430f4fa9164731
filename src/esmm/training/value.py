"""Fitting the value model of `esmm.stages.value` on the converted rows.

It is a gamma regression with a log link, whose estimating equations hold for any amounts, zeros and
refunds included. Each term has a Gaussian prior, with a variance chosen by MacKay's updates. Huge
orders are capped while the factors are fitted, and count in full when the sum is calibrated.
"""

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset
from esmm.features.encoded import Rows, chunks, sample_of
from esmm.features.encoder import UNKNOWN, Encoder
from esmm.model.model import Model
from esmm.stages.value import ValueModel, sizes_of
from esmm.training.update.growth import old_codes
from esmm.training.update.statistics import KEPT

MOST_ROWS, MOST_CELLS, ROUNDS = 500_000, 8_000_000, 20
LARGEST_RATIO = 8  # of an amount to its prediction, in fitting
FIRST_VARIANCE, TYPICAL_VARIANCE = 0.02, 0.0005
LEAST_DISPERSION = 0.01
SHARED_VARIANCE = 0.1  # the share of the amounts' variance that a row's conversions have in common
PRIOR_CONVERSIONS = 400  # the weight of the old mean amount in an update

Floats = NDArray[np.float64]


def fit_value_model(encoder: Encoder, dataset: Dataset, old: Model | None) -> ValueModel:
    """Fit a new model, or continue that of `old` from its posteriors."""
    sizes, labels = sizes_of(encoder), dataset.labels
    start = _grown(old, encoder) if old else None

    def known(rows: Rows) -> Rows:
        rows = dataset.eligible(1, rows)
        return rows.compress(labels.positive[rows, 1] & ~np.isnan(labels.amount[rows]))

    def conversions(rows: Rows) -> Floats:
        return np.asarray(labels.take(rows).outcome_weights[:, 2], float)

    share = min(MOST_ROWS, MOST_CELLS / max(len(sizes), 1)) / max(dataset.funnel.conversions, 1)
    rows = sample_of(len(dataset), known, share)
    if not (weights := conversions(rows)).any():
        assert start is not None
        return start
    inputs, amounts = (
        (dataset.features.codes[rows], dataset.features.numbers[rows]),
        labels.amount[rows],
    )
    worth = weights / (1 + SHARED_VARIANCE * (weights - 1).clip(0))
    if not labels.has_counts:
        worth = weights * weights.sum() / (weights @ weights)
    if start is None:
        typical = np.median(amounts[amounts > 0]) if (amounts > 0).any() else 1
        priors = np.tile([0, FIRST_VARIANCE], (sum(sizes), 1))
        first = ValueModel(encoder, priors, np.array([np.log(typical), 1]))
    fitted = _backfit(start or first, inputs, amounts.astype(float), worth, is_update=bool(start))

    sums = np.zeros(2)
    for chunk in chunks(len(dataset)):
        counted = conversions(some := known(np.arange(chunk.start, chunk.stop)))
        sums += counted @ labels.amount[some], counted.sum()
    ratio = sums[0] / sums[1] / np.average(fitted.amounts(np, *inputs), weights=weights)
    if start is not None:
        ratio = 1 + (max(ratio, 0) - 1) * worth.sum() / (worth.sum() + PRIOR_CONVERSIONS)
    return ValueModel(encoder, fitted.posteriors, np.add(fitted.scale, [np.log(ratio), 0]))


def _backfit(
    prior: ValueModel,
    inputs: tuple[NDArray[np.int32], NDArray[np.float32]],
    amounts: Floats,
    weights: Floats,
    *,
    is_update: bool,
) -> ValueModel:
    """Take Fisher scoring steps, one term at a time. An update keeps its prior's scale."""
    codes, covariates = (array.T.copy() for array in prior.columns(np, *inputs))
    centres, variances = (np.split(each.copy(), prior.starts[1:]) for each in prior.posteriors.T)
    means, posterior_variances = [centre.copy() for centre in centres], list(variances)
    intercept, dispersion = prior.scale
    logs = intercept + sum(m[c] * x for m, c, x in zip(means, codes, covariates, strict=False))
    logs, fields = logs + np.zeros(len(amounts)), len(prior.encoder.singles)

    def residuals() -> Floats:
        return np.asarray((amounts * np.exp(-logs)).clip(-LARGEST_RATIO, LARGEST_RATIO) - 1)

    for _ in range(ROUNDS):
        parameters = 1.0
        # Slopes go first, so that the bins and the ids are left with only what those miss.
        for term in reversed(range(len(codes))):
            code, covariate, mean = codes[term], covariates[term], means[term]
            gradient, information = (
                np.bincount(code, weights * covariate * factor, len(mean)) / dispersion
                for factor in (residuals(), covariate)
            )
            if term < fields:
                gradient[UNKNOWN] = information[UNKNOWN] = 0
            posterior_variances[term] = 1 / (information + 1 / variances[term])
            gradient -= (mean - centres[term]) / variances[term]
            mean += (step := (gradient * posterior_variances[term]).clip(-1, 1))
            logs += step[code] * covariate
            parameters += (determined := information @ posterior_variances[term])
            if not is_update:
                variances[term][:] = (mean @ mean + TYPICAL_VARIANCE) / (determined + 1)
            logs += (shift := np.clip(np.average(residuals(), weights=weights), -1, 1))
            intercept += shift
        if not is_update:
            freedom = max(len(amounts) - parameters, len(amounts) / 10)
            dispersion = max(weights @ residuals() ** 2 / freedom, LEAST_DISPERSION)
    posteriors = np.column_stack([np.concatenate(means), np.concatenate(posterior_variances)])
    return ValueModel(
        prior.encoder, posteriors, prior.scale if is_update else np.array([intercept, dispersion])
    )


def _grown(old: Model, encoder: Encoder) -> ValueModel:
    """The old posteriors as priors, with room for new ids. Those start as the unknown id."""
    assert old.value is not None
    terms = np.split(old.value.posteriors.copy(), old.value.starts[1:])
    for index, pair in enumerate(zip(old.encoder.singles, encoder.singles, strict=True)):
        terms[index] = terms[index][old_codes(*pair)]
        terms[index][:, 1] = np.minimum(terms[index][:, 1] / KEPT, terms[index][UNKNOWN, 1])
    return ValueModel(encoder, np.concatenate(terms), old.value.scale)
