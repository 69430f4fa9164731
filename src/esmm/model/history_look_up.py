"""Giving scored rows their history: the model's own, or one with the events of --history."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.columns import Batch
from esmm.data.parsing.times import Seconds
from esmm.features.encoded import Encoded
from esmm.features.encoder import Encoder
from esmm.features.joined_batches import EncodedBatch
from esmm.features.requests import request_times
from esmm.features.store import ArrayFiles
from esmm.history.events import Lags
from esmm.history.history import History, Inputs
from esmm.history.observing import report_observed, take_in
from esmm.history.replay import Queries
from esmm.impressions.joined import Impressions
from esmm.kinds import Role, Values, kind_of
from esmm.model.labelled_rows import key_ids, labelled_log
from esmm.model.model import Model
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings

UNLIKE_TRAINING = "The recent events' volume or click rate is far from the training log's"


class RowCounts(NamedTuple):
    """How many rows were scored, and how many of them the history could not serve in full."""

    rows: int = 0
    past: int = 0
    unlike_training: int = 0

    def plus(self, other: "RowCounts") -> "RowCounts":
        return RowCounts._make(map(sum, zip(self, other, strict=True)))

    def report(self) -> None:
        if self.past:
            progress.notice(
                f"{self.past:,} of {self.rows:,} rows are no later than the model's history, or "
                "have no time. They are scored from lasting effects, without recency features."
            )
        if self.unlike_training:
            progress.warn(
                f"{UNLIKE_TRAINING}, so {self.unlike_training:,} of {self.rows:,} rows are scored "
                "as if no event had come since training. The history needs every impression, "
                "clicked or not. If the traffic has truly changed, update the model with --init."
            )


class HistoryLookUp(NamedTuple):
    model: Model
    history: History | None
    replayed: Inputs | None = None  # under --history, the inputs of all the log's rows
    times: Seconds | None = None  # in a log of requests, when each row's request began

    @classmethod
    def for_log(
        cls, model: Model, impressions: Impressions, settings: Settings, scratch: Scratch
    ) -> "HistoryLookUp":
        history, lags = model.history, Lags(*settings.lag_seconds)
        if history and settings.history is not None:
            return cls(
                model, None, _replayed(model, history.forked(lags), impressions, settings, scratch)
            )
        if history and history.live and history.live.stream.lags != lags:
            history = history.forked(lags)
        if history and model.request and impressions.log.names.find(_time_role(model).name):
            return cls(model, history, None, _queries(model, [], impressions, scratch).times)
        return cls(model, history)

    @property
    def columns(self) -> list[str]:
        """The columns that it reads if the log has them, beside the features."""
        return [_time_role(self.model).name] if self.history else []

    @property
    def replayed_counts(self) -> RowCounts:
        return RowCounts(0, *self.replayed[2:]) if self.replayed else RowCounts()

    def add_to(self, batch: Batch, parsed: EncodedBatch) -> tuple[Encoded, RowCounts]:
        encoder, encoded, history = self.model.encoder, parsed.encoded, self.history
        rows = slice(batch.start, batch.start + batch.rows)
        if self.replayed:
            features, levels = self.replayed.features[rows], self.replayed.levels[rows]
            return encoded._replace(history=features, levels=levels), RowCounts(batch.rows)
        if history is None:
            return encoded, RowCounts(batch.rows)
        if history.has_new_ids:
            ids = key_ids(encoder, history.features.columns, parsed.values, encoded).hashes
        else:
            ids = encoder.known_id_hashes(history.features.columns, encoded.codes)
        if self.times is None:
            times = _times(_time_role(self.model), batch, parsed.values)
            inputs = history.look_up(ids, request_times(encoded.request_ids, times, None))
        else:
            inputs = history.look_up(ids, self.times[rows])
        counts = RowCounts(batch.rows, inputs.past, inputs.unlike_training)
        return encoded._replace(history=inputs.features, levels=inputs.levels), counts


def _replayed(
    model: Model, history: History, scored: Impressions, settings: Settings, scratch: Scratch
) -> Inputs | None:
    """Add the events of --history, and look up every scored row on the way."""
    scored.log.require(_time_role(model).name, "With --history, each scored row needs its time. ")
    rows, log_name = labelled_log(model, settings.history, settings, scratch)
    events, observed = take_in(history, model.rows, rows, scratch)
    report_observed(observed, log_name)
    ids, times = _queries(model, history.features.columns, scored, scratch)
    return history.replayed(events, ids, times, scratch) if len(times) else None


def _queries(model: Model, columns: list[str], scored: Impressions, scratch: Scratch) -> Queries:
    """Read only the key `columns` of a log, and the time as of which each row is scored."""
    encoder, time = model.encoder, _time_role(model)
    fields = [encoder.singles[encoder.id_columns[name]] for name in columns]
    keys = Encoder(fields, [], time, None, encoder.request)

    def query(batch: Batch) -> list[NDArray[Any]]:
        values = keys.read(batch)
        encoded = keys.encode(batch, {}, values)
        arrays = key_ids(keys, columns, values, encoded).hashes, _times(time, batch, values)
        return [*arrays, *([] if encoded.request_ids is None else [encoded.request_ids])]

    files = ArrayFiles(scratch, 2 + bool(encoder.request))
    impressions = Impressions(scored.log, scored.sides, keys.roles, True)
    also = [time.name, *filter(scored.log.names.find, keys.optional_columns)]
    for arrays in impressions.map("Reading the keys", query, also):
        files.append(arrays)
    if not scored.log.rows:
        return Queries(np.empty((0, len(columns)), np.uint64), np.empty(0))
    ids, times, *requests = files.finish()
    return Queries(ids, request_times(requests[0], times, scratch) if requests else times)


def _time_role(model: Model) -> Role:
    assert model.encoder.time is not None
    return model.encoder.time


def _times(role: Role, batch: Batch, values: Mapping[str, Values]) -> Seconds:
    times = values[role.name].times if role.name in values else None
    if times is None and role.name in batch.columns:
        times = kind_of(role).times(batch[role.name], role)
    return np.full(batch.rows, np.nan if times is None else times)  # one cell may be for all rows
