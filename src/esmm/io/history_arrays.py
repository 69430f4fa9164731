"""A model's level, history and training rows as named arrays, for its file and for checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from esmm.dataset.delays import BINS, Delays
from esmm.features.encoder import Encoder
from esmm.goals import Goal
from esmm.history.centring import Centring, Sample
from esmm.history.events import Events, Lags
from esmm.history.features import HistoryFeatures
from esmm.history.history import LOCK, History
from esmm.history.level import Dynamics, Level, Series
from esmm.history.live import Live
from esmm.history.live_level import SUMS, Cells, LiveLevel
from esmm.history.rows import RowSet, Segment
from esmm.history.stream import Stream
from esmm.io.arrays import Arrays, json_bytes, table_bytes, table_of

Stored = Mapping[str, NDArray[Any]]


class Timeline(NamedTuple):
    """The parts of a model that change with time."""

    level: Level | None
    history: History | None
    rows: RowSet


class _Level(BaseModel):
    width: float
    dynamics: list[Dynamics]
    base_rates: list[float]
    pending: list[float]
    has_times: bool
    tested_until: int


class _History(BaseModel):
    features: HistoryFeatures
    lags: Lags
    delays: Delays | None
    is_live: bool


def timeline_arrays(timeline: Timeline) -> Arrays:
    level, history, rows = timeline
    arrays = _row_arrays("rows", rows)
    if level:
        about = _Level(**{name: getattr(level, name) for name in _Level.model_fields})
        arrays |= {"level": json_bytes(about), **_named("level", level.series)}
    if history:
        with LOCK:
            arrays |= _history_arrays(history)
    return arrays


def timeline_of(arrays: Stored, encoder: Encoder, goals: Sequence[Goal]) -> Timeline:
    """Raises ValueError or KeyError if the arrays don't fit, since the kernels check no index."""
    level = history = None
    if "level" in arrays:
        about = _Level.model_validate_json(arrays["level"].tobytes())
        series = Series._make(_parts(arrays, "level", Series._fields))
        _check(len(series.periods) > 0 < about.width and len(about.dynamics) == len(goals))
        _check(len(about.pending) == len(goals))
        _check(series.sums.shape == (len(series.periods), len(goals), 3))
        level = Level(goals, series=series, **dict(about))
    if level and "history" in arrays:
        history = _history_of(arrays, encoder, level)
    return Timeline(level, history, _row_set(arrays, "rows"))


def _history_arrays(history: History) -> Arrays:
    live = history.live
    about = _History(
        features=history.features,
        lags=history.trained.lags,
        delays=history.delays,
        is_live=live is not None,
    )
    arrays = {"history": json_bytes(about), **_stream_arrays("history.trained", history.trained)}
    arrays |= _row_arrays("history.observed", history.observed)
    for index, pieces in enumerate(history.new_ids):
        if pieces:
            ids = pa.table({"value": pa.concat_arrays(pieces)})
            arrays[f"history.new_ids.{index}"] = table_bytes(ids)
    if live:
        arrays |= _stream_arrays("history.live", live.stream)
        arrays |= _named("history.sample", live.centring.sample)
        arrays |= _named("history.level", live.level.cells) | _row_arrays("history.rows", live.rows)
    return arrays


def _history_of(arrays: Stored, encoder: Encoder, level: Level) -> History:
    about = _History.model_validate_json(arrays["history"].tobytes())
    spec = about.features
    _check(encoder.time is not None and len(spec.trials) == len(level.goals) and bool(spec.scaling))
    sizes = [encoder.singles[encoder.id_columns[name]].size for name in spec.columns]
    delays = about.delays
    for goal, shares in delays.shares.items() if delays else ():
        _check(0 <= goal < len(level.goals) and len(shares) == BINS + 1)

    def stream(name: str) -> Stream:
        return _filled(Stream(spec.keys, spec.outcomes, sizes, about.lags), arrays, name)

    live, names = None, (f"history.new_ids.{index}" for index in range(len(sizes)))
    new_ids: list[list[pa.Array]] = [
        table_of(arrays[name])["value"].chunks if name in arrays else [] for name in names
    ]
    if about.is_live:
        cells = Cells._make(_parts(arrays, "history.level", Cells._fields))
        _check(cells.sums.shape == (len(cells.keys), len(level.goals), SUMS))
        live_level = LiveLevel(level, delays, cells)
        sample = Sample._make(map(np.array, _parts(arrays, "history.sample", Sample._fields)))
        _check(sample.ids.shape == (len(sample.times), len(sizes)))
        live = Live(
            stream("history.live"),
            live_level,
            Centring(spec, sample),
            _row_set(arrays, "history.rows"),
        )
    observed = _row_set(arrays, "history.observed")
    return History(spec, level, stream("history.trained"), delays, new_ids, live, observed)


def _stream_arrays(name: str, stream: Stream) -> Arrays:
    arrays = _named(f"{name}.buffer", stream.buffer)
    arrays[f"{name}.times"] = np.append(stream.settled_until, stream.arrivals)
    for index, (hashes, entries) in enumerate(stream.settled()):
        arrays |= {f"{name}.{index}.hashes": hashes, f"{name}.{index}.entries": entries}
    return arrays


def _filled(stream: Stream, arrays: Stored, name: str) -> Stream:
    for index, table in enumerate(stream.tables):
        hashes, entries = _parts(arrays, f"{name}.{index}", ["hashes", "entries"])
        _check(hashes.dtype == np.uint64 and hashes.shape == entries.shape[:1])
        table.replace(hashes, entries)
    events = Events._make(_parts(arrays, f"{name}.buffer", Events._fields))
    for array, empty in zip(map(np.asarray, events), map(np.asarray, stream.buffer), strict=True):
        _check(array.dtype == empty.dtype and array.shape == (len(events.time), *empty.shape[1:]))
    stream.add(events)
    stream.settled_until, stream.arrivals = (
        float(arrays[f"{name}.times"][0]),
        arrays[f"{name}.times"][1:],
    )
    return stream


def _row_arrays(name: str, rows: RowSet) -> Arrays:
    arrays = {
        f"{name}.forgotten_hours": rows.forgotten_hours,
        f"{name}.floor": np.array([rows.floor]),
    }
    for index, segment in enumerate(rows.segments):
        arrays |= _named(f"{name}.{index}", segment)
    return arrays


def _row_set(arrays: Stored, name: str) -> RowSet:
    segments: list[Segment] = []
    while f"{(prefix := f'{name}.{len(segments)}')}.identities" in arrays:
        segments.append(Segment._make(_parts(arrays, prefix, Segment._fields)))
    return RowSet(segments, arrays[f"{name}.forgotten_hours"], float(arrays[f"{name}.floor"][0]))


def _named(prefix: str, parts: Events | Series | Cells | Segment | Sample) -> Arrays:
    return {f"{prefix}.{name}": np.ascontiguousarray(a) for name, a in parts._asdict().items()}


def _parts(arrays: Stored, prefix: str, names: Sequence[str]) -> list[NDArray[Any]]:
    return [arrays[f"{prefix}.{name}"] for name in names]


def _check(fits: bool) -> None:
    if not fits:
        raise ValueError("its history doesn't fit its columns")
