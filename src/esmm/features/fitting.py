"""From a log's counts to an encoder, without the columns that can't hold for a later row."""

from dataclasses import replace
from statistics import NormalDist

import numpy as np

from esmm.data.parsing.columns import Names
from esmm.errors import DataError
from esmm.features.counting import NO_COUNTS, Amounts, Counts, ValueCounts
from esmm.features.encoded import FOLDS
from esmm.features.encoder import Encoder, Field, Position, Scale
from esmm.impressions.schema import Schema
from esmm.kinds.roles import Role
from esmm.kinds.values import aspects, has_amounts
from esmm.runtime.files import Scratch
from esmm.settings import Settings

LEAST_REPEATED = 0.02  # below this share of rows, ids are taken never to repeat
MOST_SLOTS = 200
MANY_WHOLE_NUMBERS, MOST_UNEVEN = 500, 0.15
_EDGE = 3.0  # the largest normal score
_LEVELS = np.array([NormalDist().cdf(score) for score in np.linspace(-_EDGE, _EDGE, 61)])


def fit_encoder(
    schema: Schema, settings: Settings, scratch: Scratch
) -> tuple[Encoder, dict[str, str]]:
    """Also the columns that turn out to be of no use, with the reason."""
    value_counts = ValueCounts(schema, settings, scratch)
    widths = Names(settings.dim)
    fields, scales, left_out = [], [], {}
    for role in schema.impressions.roles:
        if role.name in schema.left_out:  # a time that is read only to give other times their age
            continue
        named = widths.find_holder(role.name)
        dim = settings.dim[named] if named else settings.default_dim
        counts = {aspect: value_counts.counts[role.name, aspect] for aspect in aspects(role)}
        faults = {aspect: _fault(role, found) for aspect, found in counts.items()}
        own_fields = [
            Field(role, aspect, dim, counts[aspect].vocabulary)
            for aspect, fault in faults.items()
            if fault is None
        ]
        fault = next((fault for fault in faults.values() if fault), "constant")
        is_id = role.name in schema.serial and counts["value"].repeated < LEAST_REPEATED
        scale = _scale(role, value_counts.amounts[role.name]) if has_amounts(role) else None
        if scale is not None and not is_id:
            counts_up = role.kind == "whole" and _counts_up(scale, counts["value"].distinct)
            scales.append(_within_range(scale) if counts_up else scale)
        elif not own_fields:
            left_out[role.name] = fault
        fields += own_fields
    if (
        schema.group
        and value_counts.counts.get((schema.group, "value"), NO_COUNTS).distinct < FOLDS
    ):
        raise DataError(f"--group needs {FOLDS} groups or more, and {schema.group!r} has fewer.")
    position = (
        _position(schema.position, value_counts.amounts[schema.position])
        if schema.position
        else None
    )
    fields.sort(key=lambda field: field.table)
    return Encoder(fields, scales, schema.time, position), left_out


def _fault(role: Role, counts: Counts) -> str | None:
    """Why these ids get no embedding, if they don't."""
    if not counts.distinct:
        return "always empty"
    if role.kind != "list" and counts.distinct == 1:
        return "constant"
    if role.kind != "list" and counts.repeated < LEAST_REPEATED:
        return "a row number, or ids that never repeat"
    return None if len(counts.vocabulary) else "no value is as frequent as --min-count"


def _position(column: str, positions: Amounts) -> Position:
    if not np.isfinite([positions.low, positions.high]).all():
        raise DataError(f"--position needs slot numbers, and {column!r} is empty or infinite.")
    sample = np.sort(np.concatenate(positions.samples))
    sample = sample[~np.isnan(sample)]
    slots = np.append(sample[:: len(sample) // MOST_SLOTS + 1], np.float64(positions.low))
    return Position(column, np.unique(slots))


def _scale(role: Role, amounts: Amounts) -> Scale | None:
    """None where the column holds no information."""
    if amounts.low > amounts.high or (amounts.low == amounts.high and not amounts.has_gaps):
        return None
    sample = np.concatenate([*amounts.samples, [amounts.low, amounts.high]])
    sample = np.sort(sample[~np.isnan(sample)])
    knots = np.unique([amounts.low, *sample[(_LEVELS * len(sample)).astype(int)], amounts.high])
    # Tied values share the middle of their ranks.
    ranks = (sample.searchsorted(knots, "left") + sample.searchsorted(knots, "right")) / 2
    scores = np.array([NormalDist().inv_cdf(rank) for rank in ranks / len(sample)])
    return Scale(role, knots, scores, amounts.has_gaps)


def _counts_up(scale: Scale, distinct: int) -> bool:
    """Whether many values fill their range, or spread evenly over it, as a counter's ids do."""
    ranks = np.array([NormalDist().cdf(score) for score in scale.scores])
    places = (scale.knots - scale.knots[0]) / (np.ptp(scale.knots) or 1)
    is_even = np.abs(ranks - places).max() < MOST_UNEVEN
    return distinct > MANY_WHOLE_NUMBERS and bool(is_even or 2 * distinct > np.ptp(scale.knots))


def _within_range(scale: Scale) -> Scale:
    """Past its range, the amount is missing. Or all later ids would get the last few's luck."""
    knots, scores = scale.knots, scale.scores
    return replace(
        scale,
        knots=np.array([knots[0] - 1, *knots, knots[-1] + 0.5, knots[-1] + 1]),
        scores=np.array([np.nan, *scores, scores[-1], np.nan]),
    )
