"""Each training row's fold. Related rows share one, so that none is predicted from its siblings.

A row is trained on what the other folds say about its values. Were a search split, its rows would
give each other's clicks away, and the model would lean on evidence that a new search never has.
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
from esmm.features.gaps import recurring
from esmm.features.store import written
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
    """By period, else by a group, else by content, else by runs.

    A brief group goes by its first time.
    """
    rng, rows, run = np.random.default_rng(seed), len(dataset), run_length(len(dataset))
    of_run, of_period = _deal(rows // run + 1, rng), _deal(FOLDS, rng)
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
        of_group = _deal(field.size, rng)

    def folds_of(at: slice) -> NDArray[np.uint8]:
        numbers = np.arange(at.start, at.stop)
        folds: NDArray[np.uint8] = of_run[numbers // run]
        if has_copies:
            hashes = mixed(row_hashes(dataset.features, numbers) + np.uint64(seed))
            folds = (hashes % np.uint64(FOLDS)).astype(np.uint8)
        if column is not None:
            folds = np.where(
                _is_alone(codes[at, column], field), folds, of_group[codes[at, column]]
            )
        if periods:
            by_time = of_period[periods.edges.searchsorted(time[at], "right")]
            folds = np.where(np.isnan(time[at]), folds, by_time)
        return folds

    folds, middles = written(map(folds_of, chunks(rows)), scratch), None
    if periods and periods.days > SHORTEST_TREND:
        middles = np.append(periods.middles[of_period.argsort()], 1).astype(np.float32)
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
        # As a request's rows are. A later id lies beyond these, so its size says nothing.
        if everywhere[everywhere > 1].sum() - counts.sum() > len(dataset) / 2:
            bunched.add(field.role.name)

    passing = {encoder.singles[column].role.name for column in columns}
    ids = [
        at
        for at, s in enumerate(encoder.scales)
        if s.role.name in (passing | bunched) & schema.serial
    ]
    left_out = dict.fromkeys(sorted(passing), "its values never come back later")
    if schema.group in passing:
        left_out[schema.group] = "the group"
    fields = [field for at, field in enumerate(encoder.fields) if at not in columns]
    scales = [scale for at, scale in enumerate(encoder.scales) if at not in ids]
    encoder = replace(encoder, fields=fields, scales=scales)
    return encoder, without_columns(dataset, columns, ids, scratch), left_out


def _deal(count: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Folds for things in a row. Each ten from the start go to the ten folds."""
    tens = np.tile(np.arange(FOLDS, dtype=np.uint8), (count // FOLDS + 1, 1))
    return rng.permuted(tens, axis=1).ravel()[:count]


def _is_alone(codes: NDArray[np.int32], field: Field) -> NDArray[np.bool_]:
    return np.asarray((codes == UNKNOWN) | (codes == field.missing_code))


def _first_times(time: Times, groups: NDArray[np.int32], field: Field, scratch: Scratch) -> Times:
    first = np.full(field.size, np.nan)
    for at in chunks(len(time)):
        np.fmin.at(first, groups[at], time[at])
    pieces = (
        np.where(_is_alone(groups[at], field), time[at], first[groups[at]])
        for at in chunks(len(time))
    )
    return written(pieces, scratch)


def _outlast_periods(first: Times, time: Times) -> bool:
    """As users do, and searches don't. Their first times then say who they are, and not when."""
    sampled = slice(None, None, len(time) // SAMPLE + 1)
    start, end = np.nanquantile(time[sampled], [0.01, 0.99])
    return bool(np.nanmean(time[sampled] - first[sampled]) > (end - start) / FOLDS)


class _Periods(NamedTuple):
    edges: Times
    middles: Times  # by their rows: -1 is the log's start, and 1 its end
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
    click, step = dataset.labels.click, len(dataset) // SAMPLE + 1
    rate = float(click.mean())
    scores = {}
    for column, field in enumerate(encoder.singles):
        if field.size > max(FOLDS, dataset.funnel.clicks / GROUP_CLICKS):
            # A large log is sampled by value, since whole groups are needed.
            codes = dataset.features.codes[:, column]
            sampled = [
                at.start + np.flatnonzero(codes[at] % step == step - 1) for at in chunks(len(codes))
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
    """A z-score. It is far below 0 where a list is only logged once something in it is clicked."""
    sizes, clicks = np.bincount(codes)[1:], np.bincount(codes, click)[1:]
    chances = (1 - rate) ** sizes[sizes > 1]
    observed = np.count_nonzero(clicks[sizes > 1] == 0)
    if observed > chances.sum() / 2:  # a value's rate may just fall with its count
        return 0
    return float((observed - chances.sum()) / np.sqrt(chances @ (1 - chances) + 1))
