"""Fits an encoder to a log's counts, and leaves out the columns that can't help on later rows."""

from dataclasses import replace
from statistics import NormalDist

import numpy as np

from esmm.data.parsing.columns import Names
from esmm.errors import DataError
from esmm.features.counting import NO_COUNTS, Counts, NumberSample, ValueCounts
from esmm.features.encoded import FOLDS
from esmm.features.encoder import Encoder, Field, Position, Scale
from esmm.features.vectors import Projection
from esmm.impressions.schema import Schema
from esmm.kinds import Role, Values, kind_of
from esmm.kinds.base import Vectors
from esmm.kinds.vector import vector_hashes
from esmm.runtime.files import Scratch
from esmm.settings import Settings

LEAST_REPEATED = 0.02  # below this share of rows, ids are taken never to repeat
MOST_SLOTS = 200
MANY_WHOLE_NUMBERS, MOST_UNEVEN = 500, 0.15
_EDGE = 3.0  # the largest normal score
_QUANTILE_LEVELS = np.array([NormalDist().cdf(score) for score in np.linspace(-_EDGE, _EDGE, 61)])


def fit_encoder(
    schema: Schema, settings: Settings, scratch: Scratch
) -> tuple[Encoder, dict[str, str]]:
    """Return the encoder, and the reason for each column that turned out to be of no use."""
    value_counts = ValueCounts(schema, settings, scratch)
    widths = Names(settings.dim)
    fields, scales, projections, left_out = [], [], {}, {}
    for role in schema.impressions.roles:
        if role.name in schema.left_out:  # a time that is read only to give other times their age
            continue
        named = widths.find_enclosing(role.name)
        dim = settings.dim[named] if named else settings.default_dim
        kind = kind_of(role)
        counts = {aspect: value_counts.counts[role.name, aspect] for aspect in kind.aspects}
        reasons = {aspect: _why_unusable(counts[aspect], kind.is_list(aspect)) for aspect in counts}
        new_fields = [
            Field(role, aspect, dim, counts[aspect].vocabulary)
            for aspect, reason in reasons.items()
            if reason is None
        ]
        is_id = role.name in schema.serial and counts["value"].repeated < LEAST_REPEATED
        has_numbers = kind.has_numbers and not is_id
        sample = value_counts.samples.get(role.name)
        if sample and role.length:
            projections[role.name], sample = _projected(role, sample)
        new_scales = _scales(role, sample) if sample and has_numbers else []
        if kind.numbers_may_be_ids:
            distinct = counts["value"].distinct
            new_scales = [_within_range(s) if _is_counter(s, distinct) else s for s in new_scales]
        if not (new_fields or new_scales):
            left_out[role.name] = next(filter(None, reasons.values()), "constant")
        fields += new_fields
        scales += new_scales
    if (
        schema.group
        and value_counts.counts.get((schema.group, "value"), NO_COUNTS).distinct < FOLDS
    ):
        raise DataError(f"--group needs {FOLDS} groups or more, and {schema.group!r} has fewer.")
    position = (
        _position(schema.position, value_counts.samples[schema.position])
        if schema.position
        else None
    )
    fields.sort(key=lambda field: field.table)
    projections = {name: each for name, each in projections.items() if name not in left_out}
    return Encoder(fields, scales, schema.time, position, projections=projections), left_out


def _why_unusable(counts: Counts, is_list: bool) -> str | None:
    """Return the reason why these ids get no embeddings, or None if they do."""
    if not counts.distinct:
        return "always empty"
    if not is_list and counts.distinct == 1:
        return "constant"
    if not is_list and counts.repeated < LEAST_REPEATED:
        return "a row number, or ids that never repeat"
    return None if len(counts.vocabulary) else "no value is as frequent as --min-count"


def _position(column: str, positions: NumberSample) -> Position:
    if not np.isfinite([positions.low, positions.high]).all():
        raise DataError(f"--position needs slot numbers, and {column!r} is empty or infinite.")
    sample = positions.sorted_values(0)
    slots = np.append(sample[:: len(sample) // MOST_SLOTS + 1], positions.low.astype(np.float64))
    return Position(column, np.unique(slots))


def _projected(role: Role, sample: NumberSample) -> tuple[Projection, NumberSample]:
    """Fit a long vector's projection, and return it with the sample's components."""
    rows = np.ascontiguousarray(np.hstack(sample.pieces).T)
    _, firsts, owners = np.unique(vector_hashes(rows), return_index=True, return_inverse=True)
    projection = Projection.of(rows[firsts], role.width)
    numbers = projection.applied(Values({}, vectors=Vectors(rows[firsts], owners))).numbers
    assert numbers is not None
    components = NumberSample.of(numbers, np.arange(len(rows)))
    return projection, components._replace(has_missing=sample.has_missing.repeat(role.width))


def _scales(role: Role, sample: NumberSample) -> list[Scale]:
    """Fit a scale to each of a column's numeric inputs, or none if the whole column is constant."""
    varies = (sample.low < sample.high) | ((sample.low == sample.high) & sample.has_missing)
    return [_scale(role, sample, index) for index in range(role.width)] if varies.any() else []


def _scale(role: Role, inputs: NumberSample, index: int) -> Scale:
    low, high = float(inputs.low[index]), float(inputs.high[index])
    if low > high:  # this input is always missing
        low = high = 0
    sample = np.concatenate([[low], inputs.sorted_values(index), [high]], dtype=np.float64)
    knots = np.unique([low, *sample[(_QUANTILE_LEVELS * len(sample)).astype(int)], high])
    # Tied values share the middle of their ranks.
    ranks = (sample.searchsorted(knots, "left") + sample.searchsorted(knots, "right")) / 2
    scores = np.array([NormalDist().inv_cdf(rank) for rank in ranks / len(sample)])
    return Scale(role, knots, scores, bool(inputs.has_missing[index]))


def _is_counter(scale: Scale, distinct: int) -> bool:
    """Whether many values fill their range, or spread evenly over it, as a counter's ids do."""
    ranks = np.array([NormalDist().cdf(score) for score in scale.scores])
    positions = (scale.knots - scale.knots[0]) / (np.ptp(scale.knots) or 1)
    is_even = np.abs(ranks - positions).max() < MOST_UNEVEN
    return distinct > MANY_WHOLE_NUMBERS and bool(is_even or 2 * distinct > np.ptp(scale.knots))


def _within_range(scale: Scale) -> Scale:
    """Treat a value past the scale's range as missing.

    Clipping would give every new id the noisy effect of the largest known ids.
    """
    knots, scores = scale.knots, scale.scores
    return replace(
        scale,
        knots=np.array([knots[0] - 1, *knots, knots[-1] + 0.5, knots[-1] + 1]),
        scores=np.array([np.nan, *scores, scores[-1], np.nan]),
    )
