"""Assigning each training row to a fold, for out-of-fold target statistics and for validation.

A row is trained on the statistics of the other folds, so related rows must share a fold. If one
search's rows were split, they would leak each other's clicks, and the model would rely on
information that a new search never has.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import DAY
from esmm.dataset.dataset import Dataset, without_columns
from esmm.dataset.dispersion import dispersion
from esmm.dataset.duplicates import has_copied_rows, mixed, row_hashes
from esmm.features.encoded import FOLDS, chunks
from esmm.features.encoder import UNKNOWN, Encoder, Field
from esmm.features.fitting import LEAST_REPEATED
from esmm.features.store import written
from esmm.features.unusable_values import recurring
from esmm.impressions.schema import Schema
from esmm.runtime import progress
from esmm.runtime.files import Scratch

LONGEST_RUN = 128
LEAST_RUNS = 200  # in a short log the runs shrink, so that every fold still spans it
SAMPLE = 500_000
# Rows that compete for a few clicks, as a search's do, vary far less than chance allows.
GROUP_CLICKS, GROUP_DISPERSION = 5, -4
SHORTEST_TREND = 7  # days. Within a week, a trend can't be told from the weekdays' effects.

Times = NDArray[np.float64]


def run_length(rows: int) -> int:
    return max(1, min(LONGEST_RUN, rows // LEAST_RUNS))


def with_folds(
    encoder: Encoder, dataset: Dataset, group: str | None, seed: int, scratch: Scratch
) -> Dataset:
    """Assign folds by the first rule that applies.

    1. By time period. A short-lived group, such as a search, takes the period of its first row.
    2. By group, whether the user named it or it was detected.
    3. By a hash of the features, if many rows are copies of others.
    4. By runs of neighbouring rows.
    """
    rng, rows, run = np.random.default_rng(seed), len(dataset), run_length(len(dataset))
    fold_of_run, fold_of_period = _deal(rows // run + 1, rng), _deal(FOLDS, rng)
    codes, time = dataset.features.codes, dataset.labels.time
    names = [field.role.name for field in encoder.singles]
    column = names.index(group) if group in names else None
    if column is not None:
        time = _first_times(time, codes[:, column], encoder.singles[column], scratch)
    periods = _periods(time)
    if column is not None and periods and _outlast_periods(time, dataset.labels.time):
        periods = None
    if group is None and not periods and (column := _find_group(encoder, dataset)) is not None:
        progress.notice(f"Rows with the same {names[column]!r} compete for clicks: kept together.")
    has_copies = column is None and not periods and _find_copies(encoder, dataset)
    if column is not None:
        field = encoder.singles[column]
        fold_of_group = _deal(field.size, rng)

    def folds_of(chunk: slice) -> NDArray[np.uint8]:
        row_numbers = np.arange(chunk.start, chunk.stop)
        folds: NDArray[np.uint8] = fold_of_run[row_numbers // run]
        if has_copies:
            hashes = mixed(row_hashes(dataset.features, row_numbers) + np.uint64(seed))
            folds = (hashes % np.uint64(FOLDS)).astype(np.uint8)
        if column is not None:
            folds = np.where(
                _is_alone(codes[chunk, column], field), folds, fold_of_group[codes[chunk, column]]
            )
        if periods:
            by_time = fold_of_period[periods.edges.searchsorted(time[chunk], "right")]
            folds = np.where(np.isnan(time[chunk]), folds, by_time)
        return folds

    folds, middles = written(map(folds_of, chunks(rows)), scratch), None
    if periods and periods.days > SHORTEST_TREND:
        middles = np.append(periods.middles[fold_of_period.argsort()], 1).astype(np.float32)
    group = None if column is None else names[column]
    return replace(dataset, folds=folds, periods=middles, group=group)


def without_passing_ids(
    encoder: Encoder, dataset: Dataset, schema: Schema, scratch: Scratch
) -> tuple[Encoder, Dataset, dict[str, str]]:
    """Leave out ids that stay within one fold, as request ids do: a later row won't have them."""
    columns, bunched = [], set()
    for column, (everywhere, counts) in enumerate(
        recurring(encoder, dataset.features, dataset.folds)
    ):
        field = encoder.singles[column]
        is_group = field.role.name == schema.group
        if field.missing_code > 0 and is_group:
            counts[field.missing_code] = 0
        is_unwanted = is_group and not schema.group_is_feature
        if is_unwanted or counts.sum() < LEAST_REPEATED * len(dataset):
            columns.append(column)
        # Most repeats lie within one fold, as a request id's do. Such an id is also useless as a
        # number, since later ids lie beyond the range seen in training.
        if everywhere[everywhere > 1].sum() - counts.sum() > len(dataset) / 2:
            bunched.add(field.role.name)

    passing = {encoder.singles[column].role.name for column in columns}
    ids = [
        index
        for index, scale in enumerate(encoder.scales)
        if scale.role.name in (passing | bunched) & schema.serial
    ]
    left_out = dict.fromkeys(sorted(passing), "its values never come back later")
    if schema.group in passing:
        left_out[schema.group] = "the group"
    fields = [field for index, field in enumerate(encoder.fields) if index not in columns]
    scales = [scale for index, scale in enumerate(encoder.scales) if index not in ids]
    encoder = replace(encoder, fields=fields, scales=scales)
    return encoder, without_columns(dataset, columns, ids, scratch), left_out


def _deal(count: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Random folds for `count` things in a sequence. Each block of `FOLDS` covers every fold."""
    blocks = np.tile(np.arange(FOLDS, dtype=np.uint8), (count // FOLDS + 1, 1))
    return rng.permuted(blocks, axis=1).ravel()[:count]


def _is_alone(codes: NDArray[np.int32], field: Field) -> NDArray[np.bool_]:
    """Whether each row belongs to no group, because its id is missing or unknown."""
    return np.asarray((codes == UNKNOWN) | (codes == field.missing_code))


def _first_times(time: Times, groups: NDArray[np.int32], field: Field, scratch: Scratch) -> Times:
    """For each row, the earliest time in its group."""
    first = np.full(field.size, np.nan)
    for chunk in chunks(len(time)):
        np.fmin.at(first, groups[chunk], time[chunk])
    pieces = (
        np.where(_is_alone(groups[chunk], field), time[chunk], first[groups[chunk]])
        for chunk in chunks(len(time))
    )
    return written(pieces, scratch)


def _outlast_periods(first: Times, time: Times) -> bool:
    """Whether groups span more than one time fold, as users do and searches don't.

    Folds by first time would then sort the groups by kind, and no longer be periods.
    """
    sampled = slice(None, None, len(time) // SAMPLE + 1)
    start, end = np.nanquantile(time[sampled], [0.01, 0.99])
    return bool(np.nanmean(time[sampled] - first[sampled]) > (end - start) / FOLDS)


class _Periods(NamedTuple):
    edges: Times
    middles: Times  # on a scale of rows, from -1 at the log's start to 1 at its end
    days: float


def _periods(time: Times) -> _Periods | None:
    """Periods with equally many rows, unless the times are too coarse for that."""
    sample = np.sort(time[:: len(time) // SAMPLE + 1])
    if not len(sample := sample[~np.isnan(sample)]):
        return None
    starts = sample[np.arange(FOLDS) * len(sample) // FOLDS]
    if not (np.diff(starts) > 0).all():
        return None
    start, end = np.quantile(sample, [0.001, 0.999])  # stray times don't count
    return _Periods(starts[1:], np.linspace(-0.9, 0.9, FOLDS), (end - start) / DAY)


def _find_copies(encoder: Encoder, dataset: Dataset) -> bool:
    if has_copied_rows(dataset, max((field.size for field in encoder.singles), default=0)):
        progress.notice("Many rows are copies of others, so identical rows share a fold.")
        return True
    return False


def _find_group(encoder: Encoder, dataset: Dataset) -> int | None:
    """The column, if any, whose rows compete for clicks as the results of one search do."""
    click, step = dataset.labels.click, len(dataset) // SAMPLE + 1
    rate = float(click.mean())
    scores = {}
    for column, field in enumerate(encoder.singles):
        if field.size > max(FOLDS, dataset.funnel.clicks / GROUP_CLICKS):
            # A large log is sampled by value, since whole groups are needed.
            codes = dataset.features.codes[:, column]
            sampled = [
                chunk.start + np.flatnonzero(codes[chunk] % step == step - 1)
                for chunk in chunks(len(codes))
            ]
            rows = np.concatenate(sampled)
            variance = np.full(len(rows), rate * (1 - rate))
            values = codes[rows].astype(np.int64)
            scores[column] = min(
                dispersion(values, field.size, click[rows] - rate, variance),
                _surplus_without_clicks(values, click[rows], rate),
            )
    best = min(scores, key=scores.__getitem__, default=None)
    return best if best is not None and scores[best] < GROUP_DISPERSION else None


def _surplus_without_clicks(
    codes: NDArray[np.int64], click: NDArray[np.bool_], rate: float
) -> float:
    """A z-score for the number of groups that have no click.

    It is far below 0 where a result list is logged only once something in it is clicked.
    """
    sizes, clicks = np.bincount(codes)[1:], np.bincount(codes, click)[1:]
    chances = (1 - rate) ** sizes[sizes > 1]
    observed = np.count_nonzero(clicks[sizes > 1] == 0)
    if observed > chances.sum() / 2:  # frequent values may simply have lower rates
        return 0
    return float((observed - chances.sum()) / np.sqrt(chances @ (1 - chances) + 1))
