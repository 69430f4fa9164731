"""A model's history: as training left it, and as later events have changed it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from esmm.data.parsing.times import Seconds
from esmm.dataset.dataset import Dataset
from esmm.dataset.delays import Delays
from esmm.features.encoded import chunks
from esmm.features.encoder import Encoder
from esmm.features.hashes import Hashes
from esmm.features.store import ArrayFiles, writable, written
from esmm.history.counts import MOST_ENTRIES, Entries
from esmm.history.events import Events, Lags
from esmm.history.features import IDS_HIDDEN, LATEST_TIME, WITHOUT_HISTORY, Floats, HistoryFeatures
from esmm.history.level import Level
from esmm.history.live_level import LiveLevel
from esmm.history.replay import ROWS_AT_ONCE, Queries, replay
from esmm.history.rows import RowSet
from esmm.history.stream import Stream, hashes_of
from esmm.runtime.files import Scratch

LOCK = threading.RLock()  # reading a live stream moves it, so threads take turns


@dataclass
class Live:
    """A history with the events that came after training."""

    stream: Stream
    level: LiveLevel
    rows: RowSet  # the rows observed since training


class Inputs(NamedTuple):
    """What the history gives the forward pass, and how many rows it could not serve in full."""

    features: Floats  # [rows, width]
    levels: Floats  # [rows, goals]
    past: int = 0  # rows that are older than the history, or have no time
    unlike_training: int = 0  # rows that were scored as if frozen, because of the stream


@dataclass
class History:
    features: HistoryFeatures
    level: Level
    trained: Stream  # it has no buffered event, so reading doesn't change it
    delays: Delays | None
    # For each key column, the observed ids that its vocabulary lacks. Only ONNX needs their text.
    new_ids: list[list[pa.Array]]
    live: Live | None = None
    # The rows that an update's old model had observed. They are in `trained`, if not in training.
    observed: RowSet = field(default_factory=RowSet)

    @property
    def has_new_ids(self) -> bool:
        return any(self.new_ids)

    def note_new_ids(self, ids: Sequence[pa.Array]) -> None:
        for pieces, piece in zip(self.new_ids, ids, strict=True):
            pieces += [piece] if len(piece) else []
            while len(pieces) > 1 and len(pieces[-2]) <= 2 * len(pieces[-1]):
                latest_first = pc.unique(pa.concat_arrays(pieces[-2:])[::-1])
                pieces[-2:] = [latest_first[: 2 * MOST_ENTRIES][::-1]]

    @property
    def end(self) -> float:
        """The time of the last row in training."""
        return self.trained.settled_until

    @property
    def outdating_tables(self) -> list[int]:
        """The stream's tables whose new events put the hidden fields' statistics out of date."""
        return [1 + index for index in self.features.outdating_keys]

    def started(self) -> Live:
        """The live history, which begins as a copy of the trained one."""
        if self.live is None:
            stream, level = self.trained.copy(self.trained.lags), LiveLevel(self.level, self.delays)
            self.live = Live(stream, level, self.observed)
        return self.live

    def forked(self, lags: Lags) -> Self:
        """A history that can take events, and other lags, without changing this one."""
        with LOCK:
            old = self.live
            live = Live(
                (old.stream if old else self.trained).copy(lags),
                LiveLevel(self.level, self.delays, old.level.cells if old else None),
                old.rows if old else self.observed,
            )
            return replace(self, live=live, new_ids=list(map(list, self.new_ids)))

    def look_up(self, ids: Hashes, times: Seconds) -> Inputs:
        """The inputs of rows in any order, each from the events that are visible at its time."""
        if self.live is None:
            return self._inputs(ids, times, None, self.end)
        with LOCK:
            stream = self.live.stream
            # A row from the past reads nothing, so it needn't take events back.
            readable = np.fmax(times, stream.settled_until)
            order = readable.argsort() if (readable != readable[0]).any() else None
            if order is None:
                entries = stream.read(ids, readable)
                entries[0] = entries[0][:1]
            else:
                places = order.argsort()
                entries = [e[places] for e in stream.read(ids[order], readable[order])]
            return self._inputs(ids, times, entries, stream.settled_until)

    def on_disk(self, encoder: Encoder, dataset: Dataset, scratch: Scratch) -> Dataset:
        """Add the history to the rows of an encoded log, such as a validation set."""
        files, features = ArrayFiles(scratch, 2), dataset.features
        for chunk in chunks(len(dataset), ROWS_AT_ONCE):
            ids = encoder.known_id_hashes(self.features.columns, features.codes[chunk])
            files.append(self.look_up(ids, dataset.labels.time[chunk])[:2])
        history, levels = files.finish()
        return replace(dataset, features=features._replace(history=history, levels=levels))

    def replayed(self, events: Events, ids: Hashes, times: Seconds, scratch: Scratch) -> Inputs:
        """Do what `look_up` does for a log on disk, while adding `events`. It uses up the history."""
        stream = self.started().stream
        since, past, unlike = stream.settled_until, 0, 0
        features = writable((len(times), self.features.width), np.float32, scratch)
        levels = writable((len(times), len(self.level.goals)), np.float32, scratch)
        readable = written((np.fmax(times[c], since) for c in chunks(len(times))), scratch)
        for rows, entries in replay(stream, events, Queries(ids, readable), scratch):
            inputs = self._inputs(ids.take(rows, axis=0), times[rows], entries, since)
            features[rows], levels[rows] = inputs.features, inputs.levels
            past, unlike = past + inputs.past, unlike + inputs.unlike_training
        return Inputs(features, levels, past, unlike)

    def _inputs(
        self, ids: Hashes, times: Seconds, entries: list[Entries] | None, since: float
    ) -> Inputs:
        """`entries` are the live stream's, and rows up to the time `since` are from the past."""
        is_past, unlike = ~(times > since), 0
        levels = np.tile(self.level.final.astype(np.float32), (len(times), 1))
        if entries is None:
            features = self._frozen(ids, times)
        else:
            assert self.live is not None
            features, overall = self.features.unscaled(entries, times), entries[0]
            for table in self.outdating_tables:
                trained = self.trained.tables[table].read(hashes_of(self.trained.keys[table], ids))
                outdated = self.features.outdated(entries[table], trained)
                features[:, IDS_HIDDEN] = np.maximum(features[:, IDS_HIDDEN], outdated)
            is_unlike = self.features.is_unlike_training(overall)
            is_unlike = is_unlike & (self.features.newest(overall) > self.end) & ~is_past
            if unlike := int(np.count_nonzero(is_unlike)):
                features[is_unlike] = self._frozen(ids[is_unlike], times[is_unlike])
            if (is_live := (times > self.end) & ~is_unlike).any():
                levels[is_live] = self.live.level.at(np.minimum(times[is_live], LATEST_TIME))
        if past := int(np.count_nonzero(is_past)):
            features[is_past, WITHOUT_HISTORY] = 1
            is_trained = times <= self.end
            levels[is_trained] = self.level.in_hindsight(times[is_trained])
        return Inputs(self.features.scaled(features), levels, past, unlike)

    def _frozen(self, ids: Hashes, times: Seconds) -> Floats:
        return self.features.unscaled(self.trained.read_settled(ids), times)
