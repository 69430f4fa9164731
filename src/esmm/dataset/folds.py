"""Assigning each training row to a fold, for out-of-fold target statistics and for validation.

A row is trained on the statistics of the other folds, so related rows must share a fold. If one
search's rows were split, they would leak each other's clicks, and the model would rely on
information that a new search never has.
"""

from dataclasses import replace
from functools import reduce
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.columns import Names
from esmm.dataset.dataset import Dataset, without_columns
from esmm.dataset.dispersion import dispersion
from esmm.dataset.duplicates import feature_hashes, has_copied_rows
from esmm.features.encoded import FOLDS, chunks
from esmm.features.encoder import UNKNOWN, Encoder, Field
from esmm.features.fitting import LEAST_REPEATED
from esmm.features.hashes import mixed
from esmm.features.shards import own_chunks, process_group_of
from esmm.features.store import written
from esmm.features.unusable_values import recurring
from esmm.impressions.schema import Schema
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings

LONGEST_RUN = 128
LEAST_RUNS = 200  # in a short log the runs shrink, so that every fold still spans it
SAMPLE = 500_000
# Rows that compete for a few clicks, as a search's do, vary far less than chance allows.
GROUP_CLICKS, GROUP_DISPERSION = 5, -4
RISING = 0.3  # the correlation with time
LEAST_LATER = 0.1  # the share of rows that must follow their id's first, for its history to help

Times = NDArray[np.float64]


def run_length(rows: int) -> int:
    return max(1, min(LONGEST_RUN, rows // LEAST_RUNS))


def keeps_history(settings: Settings, encoder: Encoder) -> bool:
    """Whether a new model gets history features."""
    return encoder.time is not None and settings.history_features is not False


def with_folds(
    encoder: Encoder,
    dataset: Dataset,
    group: str | None,
    seed: int,
    scratch: Scratch,
    *,
    by_time: bool = False,
) -> Dataset:
    """Assign folds by the first rule that applies.

    1. By time period. A short-lived group, such as a search, takes the period of its first row.
    2. By group, whether the user named it or it was detected.
    3. By a hash of the features, if many rows are copies of others.
    4. By runs of neighbouring rows.

    With `by_time`, fold 0 is the latest period, and a date's rows may be split between periods.
    """
    rng, rows, run = np.random.default_rng(seed), len(dataset), run_length(len(dataset))
    fold_of_run, fold_of_period = _deal(rows // run + 1, rng), _deal(FOLDS, rng)
    codes, names = dataset.features.codes, [field.role.name for field in encoder.singles]
    column = names.index(group) if group in names else None
    edges, time = _periods(encoder, dataset, column, scratch, may_split_ties=by_time)
    if by_time:
        fold_of_period = np.arange(FOLDS, dtype=np.uint8)[::-1]
    periods = edges is not None
    may_repeat = not (periods or dataset.labels.has_counts)
    if group is None and may_repeat and (column := _find_group(encoder, dataset)) is not None:
        progress.notice(f"Rows with the same {names[column]!r} compete for clicks: kept together.")
    has_copies = column is None and may_repeat and _find_copies(encoder, dataset)
    if column is not None:
        field = encoder.singles[column]
        fold_of_group = _deal(field.size, rng)

    def folds_of(chunk: slice) -> NDArray[np.uint8]:
        row_numbers = np.arange(chunk.start, chunk.stop)
        folds: NDArray[np.uint8] = fold_of_run[row_numbers // run]
        if has_copies:
            hashes = mixed(feature_hashes(dataset.features, row_numbers) + np.uint64(seed))
            folds = (hashes % np.uint64(FOLDS)).astype(np.uint8)
        if column is not None:
            groups = codes[chunk, column]
            folds = np.where(_is_alone(groups, field), folds, fold_of_group[groups])
        if edges is not None:
            of_period = fold_of_period[edges.searchsorted(time[chunk], "right")]
            folds = np.where(np.isnan(time[chunk]), folds, of_period)
        return folds

    return replace(
        dataset,
        folds=written(map(folds_of, chunks(rows)), scratch),
        has_periods=periods,
        holds_out_latest=periods and by_time,
        group=None if column is None else names[column],
    )


def without_passing_ids(
    encoder: Encoder, dataset: Dataset, schema: Schema, settings: Settings, scratch: Scratch
) -> tuple[Encoder, Dataset, dict[str, str]]:
    """Leave out ids that stay within one fold, as request ids do: a later row won't have them.

    Ids that live long enough for a history, as those of sessions and news items do, are kept.
    """
    named = Names(name for key in settings.history_key for name in key)
    has_history, lag = keeps_history(settings, encoder), settings.lag_seconds[0]
    columns, bunched = [], set()
    is_split = dataset.labels.has_counts and not (dataset.has_periods or dataset.group)
    for column, (everywhere, counts) in enumerate(
        recurring(encoder, dataset.features, dataset.folds)
    ):
        field = encoder.singles[column]
        is_group = field.role.name == schema.group
        if field.missing_code > 0 and is_group:
            counts[field.missing_code] = 0
        is_unwanted = is_group and not schema.group_is_feature
        is_passing = counts.sum() < LEAST_REPEATED * len(dataset) and not is_split
        if is_passing and has_history and field.role.name in encoder.id_columns:
            is_passing = not (
                named.find(field.role.name)
                or (
                    field.role.name != encoder.request  # its rows all read the history at its start
                    and _has_later_rows(dataset, column, field, lag, scratch)
                )
            )
        if is_unwanted or is_passing:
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
        or (has_history and _is_rising_id(encoder, dataset, index))
    ]
    left_out = dict.fromkeys(sorted(passing), "its values never come back later")
    if schema.group in passing:
        left_out[schema.group] = "the group"
    fields = [field for index, field in enumerate(encoder.fields) if index not in columns]
    scales = [scale for index, scale in enumerate(encoder.scales) if index not in ids]
    encoder = replace(encoder, fields=fields, scales=scales)
    return encoder, without_columns(dataset, columns, ids, scratch), left_out


def _is_rising_id(encoder: Encoder, dataset: Dataset, number: int) -> bool:
    """Whether a number is an id that rises with time, so that later ones lie beyond its range.

    As a number it would stand for the id's age, which the history measures properly.
    """
    role, sampled = encoder.scales[number].role, slice(None, None, len(dataset) // 10_000 + 1)
    if not role.numbered or role.name not in encoder.id_columns:
        return False
    pairs = np.stack([dataset.features.numbers[sampled, number], dataset.labels.time[sampled]])
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    return bool(pairs.size and np.ptp(pairs, axis=1).all() and np.corrcoef(pairs)[0, 1] > RISING)


def _deal(count: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Random folds for `count` things in a sequence. Each block of `FOLDS` covers every fold."""
    blocks = np.tile(np.arange(FOLDS, dtype=np.uint8), (count // FOLDS + 1, 1))
    return rng.permuted(blocks, axis=1).ravel()[:count]


def _is_alone(codes: NDArray[np.int32], field: Field) -> NDArray[np.bool_]:
    """Whether each row belongs to no group, because its id is missing or unknown."""
    return np.asarray((codes == UNKNOWN) | (codes == field.missing_code))


def _first_times(dataset: Dataset, column: int, field: Field, scratch: Scratch) -> Times:
    """For each row, the earliest time among those that share its code in `column`."""
    time, codes, first = dataset.labels.time, dataset.features.codes, np.full(field.size, np.nan)
    for rows in own_chunks(codes):
        np.fmin.at(first, codes[rows, column], time[rows])
    first = reduce(np.fmin, process_group_of(codes).gather(first))

    def of_rows(chunk: slice) -> Times:
        groups = codes[chunk, column]
        return np.where(_is_alone(groups, field), time[chunk], first[groups])

    return written(map(of_rows, chunks(len(time))), scratch)


def _outlast_periods(first: Times, time: Times) -> bool:
    """Whether groups span more than one time fold, as users do and searches don't.

    Folds by first time would then sort the groups by kind, and no longer be periods.
    """
    sampled = slice(None, None, len(time) // SAMPLE + 1)
    start, end = np.nanquantile(time[sampled], [0.01, 0.99])
    return bool(np.nanmean(time[sampled] - first[sampled]) > (end - start) / FOLDS)


def _periods(
    encoder: Encoder, dataset: Dataset, group: int | None, scratch: Scratch, *, may_split_ties: bool
) -> tuple[Times | None, Times]:
    """Return the periods' edges if there can be periods, and the time that places each row."""
    time, codes, run = dataset.labels.time, dataset.features.codes, run_length(len(dataset))
    if group is not None:
        time = _first_times(dataset, group, encoder.singles[group], scratch)

    def untied(rows: slice) -> Times:
        """Add less than a second to each time. The rows of a group or a run get the same."""
        units = np.arange(rows.start, rows.stop) // run if group is None else codes[rows, group]
        return time[rows] + mixed(units.astype(np.uint64)) / 2.0**64

    edges = _period_edges(time)
    if edges is None and may_split_ties and np.fmin.reduce(time) < np.fmax.reduce(time):
        edges = _period_edges(time := written(map(untied, chunks(len(time))), scratch))
    if edges is not None and group is not None and _outlast_periods(time, dataset.labels.time):
        return None, time
    return edges, time


def _period_edges(time: Times) -> Times | None:
    """The edges between periods with equally many rows, unless the times are too coarse."""
    sample = np.sort(time[:: len(time) // SAMPLE + 1])
    if not len(sample := sample[~np.isnan(sample)]):
        return None
    starts = sample[np.arange(FOLDS) * len(sample) // FOLDS]
    return starts[1:] if (np.diff(starts) > 0).all() else None


def _has_later_rows(
    dataset: Dataset, column: int, field: Field, lag: float, scratch: Scratch
) -> bool:
    """Whether many rows come at least `lag` after the first with their id."""
    time = dataset.labels.time
    first = _first_times(dataset, column, field, scratch)
    later = sum(np.count_nonzero(time[c] - first[c] >= lag) for c in chunks(len(time)))
    return bool(later >= LEAST_LATER * len(time))


def _find_copies(encoder: Encoder, dataset: Dataset) -> bool:
    if has_copied_rows(dataset, max((field.size for field in encoder.singles), default=0)):
        progress.notice("Many rows are copies of others, so identical rows share a fold.")
        return True
    return False


def _find_group(encoder: Encoder, dataset: Dataset) -> int | None:
    """The column, if any, whose rows compete for clicks as the results of one search do."""
    click, step = dataset.labels.click, len(dataset) // SAMPLE + 1
    rate, codes = float(click.mean()), dataset.features.codes
    scores = {}
    for column, field in enumerate(encoder.singles):
        if field.size > max(FOLDS, dataset.funnel.clicks / GROUP_CLICKS):
            # A large log is sampled by value, since whole groups are needed.
            sampled = [rows[codes[rows, column] % step == step - 1] for rows in own_chunks(codes)]
            rows = np.concatenate([*chain.from_iterable(process_group_of(codes).gather(sampled))])
            variance = np.full(len(rows), rate * (1 - rate))
            values = codes[rows, column].astype(np.int64)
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
