"""A model's history: as training left it, and as later events have changed it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.times import Seconds
from esmm.dataset.dataset import Dataset
from esmm.dataset.delays import Delays
from esmm.features.encoded import chunks
from esmm.features.encoder import Encoder
from esmm.features.hashes import Hashes
from esmm.features.requests import request_times
from esmm.features.store import ArrayFiles, writable, written
from esmm.history.centring import Centring
from esmm.history.counts import MOST_ENTRIES, Entries
from esmm.history.events import Events, Lags
from esmm.history.features import LATEST_TIME, OUTDATED, WITHOUT_HISTORY, Floats, HistoryFeatures
from esmm.history.level import Level
from esmm.history.live import Live
from esmm.history.live_level import LiveLevel
from esmm.history.replay import ROWS_AT_ONCE, Queries, replay
from esmm.history.rows import RowSet
from esmm.history.stream import Stream, hashes_of
from esmm.runtime.files import Scratch
from esmm.runtime.threads import for_each

Flags = NDArray[np.bool_]

CACHED_ROWS = 4096  # so many rows' entries fit in a core's cache
LOCK = threading.RLock()  # reading a live stream moves it, so threads take turns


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
    def stream(self) -> Stream:
        """The live stream if there is one, or else the trained one."""
        return self.live.stream if self.live else self.trained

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

    def started(self) -> Live:
        """The live history, which begins as a copy of the trained one."""
        if self.live is None:
            self.live = self._live_copy(self.trained.lags)
        return self.live

    def forked(self, lags: Lags) -> Self:
        """A history that can take events, and other lags, without changing this one."""
        with LOCK:
            return replace(self, live=self._live_copy(lags), new_ids=list(map(list, self.new_ids)))

    def _live_copy(self, lags: Lags) -> Live:
        if self.live:
            return self.live.copy(lags)
        level, centring = LiveLevel(self.level, self.delays), Centring(self.features)
        return Live(self.trained.copy(lags), level, centring, self.observed)

    def look_up(self, ids: Hashes, times: Seconds) -> Inputs:
        """The inputs of rows in any order, each from the events that are visible at its time."""
        if self.live is None:
            return self._look_up_frozen(ids, times)
        with LOCK:
            stream = self.live.stream
            readable = np.fmax(times, stream.settled_until)
            if (readable == readable[0]).all():
                entries = stream.read(ids, readable)
            else:
                order = readable.argsort()
                places = order.argsort()
                entries = stream.read(ids[order], readable[order])
                entries = [each[places] if len(each) > 1 else each for each in entries]
            is_past = ~(times > stream.settled_until)
            features, is_unlike = self._live_features(ids, times, entries, is_past)
            return self._inputs(features, times, is_past, is_unlike)

    def _look_up_frozen(self, ids: Hashes, times: Seconds) -> Inputs:
        if (count := len(times)) <= CACHED_ROWS:
            features, is_past = self._frozen(ids, times), ~(times > self.end)
            return self._inputs(self._scaled(features, is_past), times, is_past, None)
        features = np.empty((count, self.features.width), np.float32)
        levels = np.empty((count, len(self.level.goals)), np.float32)

        def fill(rows: slice) -> int:
            features[rows], levels[rows], past, _ = self._look_up_frozen(ids[rows], times[rows])
            return past

        return Inputs(features, levels, sum(for_each(fill, [*chunks(count, CACHED_ROWS)], count)))

    def on_disk(self, encoder: Encoder, dataset: Dataset, scratch: Scratch) -> Dataset:
        """Add the history to the rows of an encoded log, such as a validation set."""
        files, features = ArrayFiles(scratch, 2), dataset.features
        times = request_times(features.request_ids, dataset.labels.time, scratch)
        for chunk in chunks(len(dataset), ROWS_AT_ONCE):
            ids = encoder.known_id_hashes(self.features.columns, features.codes[chunk])
            files.append(self.look_up(ids, times[chunk])[:2])
        history, levels = files.finish()
        return replace(dataset, features=features._replace(history=history, levels=levels))

    def replayed(self, events: Events, ids: Hashes, times: Seconds, scratch: Scratch) -> Inputs:
        """Do what `look_up` does for a log on disk, while adding `events`. Use a fork for it."""
        live, count = self.started(), len(times)
        since, centring = live.stream.settled_until, live.centring
        if len(events.time):
            earliest = min(
                events.visible(live.stream.lags, c).min() for c in chunks(len(events.time))
            )
            centring.forget_terms(earliest, since)
        # The centring's sample is read in the same pass, after the rows.
        sampled = centring.unscored(np.inf)
        queries = Queries(
            written([*(ids[c] for c in chunks(count)), centring.sample.ids[sampled]], scratch),
            written(
                chain(
                    (np.fmax(times[c], since) for c in chunks(count)),
                    [centring.sample.times[sampled]],
                ),
                scratch,
            ),
        )
        features = writable((count, self.features.width), np.float32, scratch)
        is_unlike = writable((count,), np.bool_, scratch)
        for rows, entries in replay(live.stream, events, queries, scratch):
            if (is_sampled := rows >= count).any():
                centring.score(sampled[rows[is_sampled] - count], [e[is_sampled] for e in entries])
                rows, entries = rows[~is_sampled], [each[~is_sampled] for each in entries]
            features[rows], is_unlike[rows] = self._live_features(
                ids.take(rows, axis=0), times[rows], entries, ~(times[rows] > since)
            )
        levels, past = writable((count, len(self.level.goals)), np.float32, scratch), 0
        for c in chunks(count):
            inputs = self._inputs(features[c], times[c], ~(times[c] > since), is_unlike[c])
            levels[c], past = inputs.levels, past + inputs.past
        return Inputs(features, levels, past, int(np.count_nonzero(is_unlike)))

    def _live_features(
        self, ids: Hashes, times: Seconds, entries: list[Entries], is_past: Flags
    ) -> tuple[Floats, Flags]:
        """Also return which rows meet a stream unlike training's, and so get the frozen ones."""
        spec, overall = self.features, entries[0]
        features = spec.unscaled(entries, times)
        for index in spec.outdating_keys:
            trained = self.trained.tables[index + 1].read(hashes_of(spec.keys[index], ids))
            outdated = spec.outdated(entries[index + 1], trained)
            features[:, OUTDATED] = np.maximum(features[:, OUTDATED], outdated)
        is_unlike = spec.is_unlike_training(overall) & (spec.newest(overall) > self.end) & ~is_past
        if is_unlike.any():
            features[is_unlike] = self._frozen(ids[is_unlike], times[is_unlike])
        return self._scaled(features, is_past), is_unlike

    def _scaled(self, features: Floats, is_past: Flags) -> Floats:
        features[is_past, WITHOUT_HISTORY] = 1
        return self.features.scaled(features)

    def _inputs(
        self, features: Floats, times: Seconds, is_past: Flags, is_unlike: Flags | None
    ) -> Inputs:
        """Add each row's level. `is_unlike` is None if no event has come since training."""
        levels = np.empty((len(times), len(self.level.goals)), np.float32)
        levels[:] = self.level.final
        if past := int(np.count_nonzero(is_past)):
            is_trained = times <= self.end
            levels[is_trained] = self.level.in_hindsight(times[is_trained])
        if self.live is None or is_unlike is None:
            return Inputs(features, levels + self.features.bias_of(features), past)
        if (is_live := (times > self.end) & ~is_unlike).any():
            rows = slice(None) if is_live.all() else is_live
            level, shift = self.live.at(np.minimum(times[rows], LATEST_TIME)).swapaxes(0, 1)
            levels[rows] = level + shift * features[rows, OUTDATED, None]
        levels += self.features.bias_of(features)
        return Inputs(features, levels, past, int(np.count_nonzero(is_unlike)))

    def _frozen(self, ids: Hashes, times: Seconds) -> Floats:
        return self.features.unscaled(self.trained.read_added(ids), times)
