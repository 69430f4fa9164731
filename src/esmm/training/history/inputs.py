"""Replaying a training log, to give each row the history that a scored row would have had.

A scored row's history may be seconds or weeks old. So each training row reads the history at a
random time before its own, and the network takes that history's age as an input.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from esmm.data.parsing.times import DAY, Seconds
from esmm.dataset.dataset import Dataset
from esmm.features.encoded import chunks, sampling_rng
from esmm.features.encoder import Encoder
from esmm.features.requests import request_times, row_draws
from esmm.features.shards import local_part, process_group_of, sharded
from esmm.features.store import computed, writable, written
from esmm.history.events import Events, Lags
from esmm.history.features import OUTDATED, WITHOUT_HISTORY, HistoryFeatures
from esmm.history.history import History
from esmm.history.replay import ROWS_AT_ONCE, Queries, replay
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings

# The shares of rows whose history is fresh, up to a day old, and up to half the log's span old.
# The others have none, as rows from the past don't.
FRESH, DAY_OLD, STALE = 0.45, 0.22, 0.23
HIDDEN = 0.5  # the share of the rows with a history whose key ids are hidden
SAMPLE_ROWS = 50_000
LEAST_SPREAD = 0.05  # a feature that hardly varied in training is not magnified beyond this

Outcomes = Callable[[slice], NDArray[np.float32]]  # the weights that rows add, [rows, outcomes]


def reading_times(times: Seconds, oldest: float, sorts: Seconds, ages: Seconds) -> Seconds:
    """When each row reads the history, from two uniform draws. It is -inf if the row gets none."""
    sort = np.cumsum([FRESH, DAY_OLD, STALE]).searchsorted(sorts)
    longest = np.array([0, min(DAY, oldest), oldest, np.inf])[sort]
    return np.asarray(np.fmax(times - longest * (1 - ages), -np.inf))


class TrainingLog(NamedTuple):
    """What a log's events are made of."""

    dataset: Dataset
    encoder: Encoder
    in_context: NDArray[np.float32]  # [rows, goals], the expected rates with the ids hidden
    end: float  # later rows have stray times

    def events(self, history: History, outcomes: Outcomes, scratch: Scratch) -> Events:
        dataset, unit = self.dataset, np.float32(history.level.dynamics[0].unit_weight)

        def of_rows(rows: slice) -> Events:
            labels = dataset.labels.take(rows)
            weights = outcomes(rows) / unit * (labels.time <= self.end)[:, None]
            ids = self.encoder.known_id_hashes(
                history.features.columns, dataset.features.codes[rows]
            )
            return Events.of(dataset.goals, labels, weights, self.in_context[rows], ids)

        pieces = map(of_rows, chunks(len(dataset)))
        return Events.written(pieces, scratch, process_group_of(dataset.features.codes))


def with_history(
    history: History,
    log: TrainingLog,
    outcomes: Outcomes,
    dataset: Dataset,
    settings: Settings,
    scratch: Scratch,
) -> tuple[History, Dataset]:
    """Return `history` with the log's `outcomes` added, and `dataset` with its history features.

    If the rows are sharded, every worker counts all events, and makes its own rows' features.
    """
    spec, since, end = history.features, history.end, log.end
    times = request_times(dataset.features.request_ids, dataset.labels.time, scratch)
    stream, events = (
        history.trained.copy(Lags(*settings.lag_seconds)),
        log.events(history, outcomes, scratch),
    )
    codes, group = dataset.features.codes, process_group_of(dataset.features.codes)
    ids = computed(
        lambda rows: log.encoder.known_id_hashes(spec.columns, codes.take(rows, 0)), codes, scratch
    )
    if strays := sum(np.count_nonzero(times[c] > end) for c in chunks(len(times))):
        progress.notice(
            f"{strays:,} rows are dated far beyond the others. They are trained on, and left out "
            "of the history."
        )
    rng, step = sampling_rng(settings.seed), len(dataset) // SAMPLE_ROWS + 1

    def draws(rows: slice, purpose: int) -> Seconds:
        return row_draws(dataset.features, rows, rng, 3 * settings.seed + purpose + 1)

    def of_own_rows(values: Callable[[slice], NDArray[Any]]) -> NDArray[Any]:
        return written((values(c)[group.owned(np.r_[c])] for c in chunks(len(codes))), scratch)

    read_at = of_own_rows(
        lambda c: reading_times(times[c], spec.span / 2, draws(c, 0), draws(c, 1))
    )
    is_hidden = of_own_rows(lambda chunk: draws(chunk, 2) < HIDDEN)
    own_times = of_own_rows(times.__getitem__) if group.size > 1 else times
    # Half precision is ample for training, and halves the scratch space.
    features, volumes = writable((len(read_at), spec.width), np.float16, scratch), [np.empty(0)]
    with progress.bar("Replaying the history", len(read_at)) as advance:
        for rows, entries in replay(stream, events, Queries(local_part(ids), read_at), scratch):
            row_times = own_times[rows]
            unscaled = spec.unscaled(entries, row_times)
            is_without = np.isinf(read_at[rows]) | (row_times <= since) | (row_times > end)
            unscaled[is_without, WITHOUT_HISTORY] = 1
            unscaled[:, OUTDATED] = is_hidden[rows]
            features[rows] = _cast(spec.scaled(unscaled) if spec.scaling else unscaled, torch.half)
            is_typical = (rows % step == 0) & (read_at[rows] == row_times) & ~is_without
            volumes.append(
                spec.volume(entries[0][is_typical & (unscaled[:, WITHOUT_HISTORY] == 0)])
            )
            advance(len(rows))
    stream.close(end)
    seen = np.concatenate(group.gather(np.concatenate(volumes)))
    changes: dict[str, object] = {"volumes": _volumes(seen, spec)}
    of_all = sharded(features, len(dataset), group, scratch)
    if is_first := not spec.scaling:
        sample = np.concatenate(group.gather(features[::step]))
        changes["scaling"] = _scaling(sample.astype(np.float32), spec).tolist()
    spec = spec.replaced(**changes)
    for chunk in chunks(len(features), ROWS_AT_ONCE) if is_first else ():
        features[chunk] = _cast(spec.scaled(_cast(features[chunk], torch.float)), torch.half)
    dataset = replace(dataset, features=dataset.features._replace(history=of_all))
    return replace(history, features=spec, trained=stream), dataset


def _cast(array: NDArray[Any], dtype: torch.dtype) -> NDArray[Any]:
    """PyTorch converts half precision in SIMD, several times as fast as NumPy."""
    return torch.from_numpy(array).to(dtype).numpy()


def _volumes(seen: NDArray[np.float64], spec: HistoryFeatures) -> tuple[float, float]:
    """The range of the daily volume. An update can only widen it."""
    low, high = np.quantile(seen, [0.01, 0.99]) if len(seen) else spec.volumes
    return (min(low, spec.volumes[0]) if spec.scaling else low), max(high, spec.volumes[1])


def _scaling(sample: NDArray[np.float32], spec: HistoryFeatures) -> NDArray[np.float64]:
    if not len(sample := sample[sample[:, WITHOUT_HISTORY] == 0]):
        return np.zeros((spec.width, 4))
    factors = 1 / np.maximum(sample.std(axis=0), LEAST_SPREAD)
    if spec.is_down_sampled:
        factors *= spec.survives_sampling()
    scaling = np.stack([sample.min(axis=0), sample.max(axis=0), sample.mean(axis=0), factors], 1)
    scaling[OUTDATED] = 0, 1, 0, 1
    return scaling.astype(np.float64)
