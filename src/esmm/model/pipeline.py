"""Turns raw columns into scores. It is shared by files, frames, HTTP requests and evaluation.

Each batch takes the same steps: it is joined with the side tables, encoded, sampled for the drift
check, looked up in the history, and scored by the model. Callers only build the batches and present
the results.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.log import Log, Result
from esmm.data.parsing.columns import Batch, Column
from esmm.data.parsing.times import Seconds
from esmm.data.readers.frames import FEW_ROWS, frame_part
from esmm.features.drift.checks import Origin
from esmm.features.drift.sample import FileSample, Sample, spread_over
from esmm.features.drift.watch import LOG_ROWS, DriftWatch
from esmm.features.encoded import Encoded
from esmm.features.encoder import Encoder
from esmm.features.given_lists import GivenLists
from esmm.features.hashes import Hashes
from esmm.features.joined_batches import EncodedBatch, encode_joined
from esmm.features.store import ArrayFiles
from esmm.goals import outputs
from esmm.history.events import Lags
from esmm.history.history import History, Inputs
from esmm.history.observing import (
    LabelledRows,
    Observed,
    has_bad_time,
    observe,
    report_observed,
    take_in,
)
from esmm.impressions.joined import Impressions, joined
from esmm.impressions.labels import Labeller
from esmm.impressions.side_tables import SideTable
from esmm.kinds import Values, kind_of
from esmm.model.labelled_rows import (
    history_of,
    key_ids,
    labelled_batch,
    labelled_log,
    settings_for_events,
)
from esmm.model.model import Model
from esmm.model.new_logs import impressions_for
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings

Scores = NDArray[np.float32]  # [outputs, rows]


class ScoredBatch(NamedTuple):
    batch: Batch  # with the side tables' columns
    encoded: Encoded
    scores: Scores


class Pipeline:
    """Scores raw rows with a model. It keeps recent rows for the drift check.

    Threads may share a pipeline. `on_drift` is called with each new drift warning about small
    batches; a large log's warnings go to `progress.warn`.
    """

    def __init__(self, model: Model, on_drift: Callable[[str], None] = progress.warn) -> None:
        self.model, self._on_drift = model, on_drift
        self._has_noted_first_slot = self._has_noted_past = False

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(output.name for output in outputs(self.model.goals))

    @cached_property
    def drift(self) -> DriftWatch:
        """The drift check, which collects recent small batches until it has enough rows."""
        return DriftWatch(self.model.drift_check)

    def encode(self, batch: Batch) -> Encoded:
        """Join and encode a batch as `score` does, without scoring it or checking for drift."""
        return self._with_history(batch, self._encode(batch, None), self.model.history)[0]

    def score(
        self,
        batch: Batch,
        given_lists: Mapping[str, GivenLists] | None = None,
        *,
        is_request: bool = False,
    ) -> Scores:
        """Score one batch that has the model's columns, with the model's own side tables.

        Args:
            given_lists: list columns that override the batch's, as from a request's context.
            is_request: whether the rows are one request, in which a constant column is not drift.
        """
        parsed = self._encode(batch, given_lists)
        encoded, past, unlike_training = self._with_history(batch, parsed, self.model.history)
        if unlike_training or (past and not self._has_noted_past):
            self._has_noted_past |= progress.is_shown()
            _report_history(past, unlike_training, batch.rows)
        self._note_first_slot(batch.columns.__contains__)
        self._watch_drift(parsed.sample, is_request=is_request)
        return self.model.score(encoded)

    def read_events(self, batch: Batch) -> LabelledRows:
        """Parse and check a batch of labelled rows, and change nothing.

        It has the model's columns, the time, the labels and any --id, each with a cell for every
        row. It may have the optional columns, the weight and the conversion's time.
        """
        model, history = self.model, history_of(self.model)
        assert model.encoder.time is not None
        if (name := model.settings.converted_at) and name not in batch.columns:
            # Its clicks may still convert, and a conversion without its time is refused.
            no_times = Column(
                name, pa.nulls(batch.rows, pa.float64()), batch[model.encoder.time.name].place
            )
            batch = replace(batch, columns=batch.columns | {name: no_times})
        header = Log(
            [frame_part(pa.table(dict.fromkeys(batch.columns, pa.nulls(0))), "the events")]
        )
        settings = model.usual_settings.model_copy(update={"clicks": None, "conversions": None})
        labeller = Labeller(header, settings_for_events(model, settings, header), model.goals)
        labeller.start(model.encoder.time, Scratch(None), read_time=True)
        rows = labelled_batch(model, joined(batch, model.sides, model.encoder.roles), labeller)
        batch[model.encoder.time.name].refuse(
            has_bad_time(history, rows.labels.time), "is no time, or is decades from the model's."
        )
        labeller.report_missing_parents()
        return rows

    def observe(self, rows: LabelledRows) -> Observed:
        """Add rows from `read_events` to the model's history. Every later score sees them."""
        return observe(history_of(self.model), self.model.rows, rows)

    def score_log(
        self,
        log: Log,
        settings: Settings,
        scratch: Scratch,
        present: Callable[[ScoredBatch], Result],
        extra_columns: Sequence[str] = (),
        *,
        note_first_slot: bool = True,
    ) -> Iterator[Result]:
        """Score a log of any size, and yield what `present` makes of each batch, in order.

        Args:
            settings: any tables in `settings.join` replace the model's own side tables.
            present: turns a scored batch into a result, in the thread or process that scored it.
            extra_columns: the log's columns that `present` needs, beside the model's.
            note_first_slot: whether to tell the user if the log lacks the position column.
        """
        model, encoder = self.model, self.model.encoder
        if note_first_slot:
            self._note_first_slot(log.names.find)
        impressions = impressions_for(encoder, model.sides, log, settings)
        sides, log_sample = impressions.sides, FileSample()
        has_stored_sides = sides == list(model.sides)
        lists = model.shared_lists if has_stored_sides else encoder.encode_shared(sides, scratch)

        history, replayed = self._history_for(settings, scratch, log, sides)

        def score_batch(batch: Batch) -> tuple[Result, Sample, tuple[int, int, int]]:
            sampled = log_sample.rows_to_take(batch.start, len(batch))
            parsed = encode_joined(encoder, batch, sides, lists, sampled)
            encoded, past, unlike_training = self._with_history(batch, parsed, history)
            if replayed:
                rows = slice(batch.start, batch.start + len(batch))
                encoded = encoded._replace(
                    history=replayed.features[rows], levels=replayed.levels[rows]
                )
            result = present(ScoredBatch(batch, encoded, model.score(encoded)))
            return result, parsed.sample, (past, unlike_training, len(batch))

        columns = [*extra_columns, *filter(log.names.find, encoder.optional_columns)]
        columns += self._time_column(log)
        totals = np.array([*replayed[2:], 0] if replayed else [0, 0, 0])
        for result, sample, counts in impressions.map("Scoring", score_batch, columns):
            log_sample.add(sample, counts[-1])
            totals += counts
            yield result
        _report_history(*totals.tolist())
        if log_sample.rows > FEW_ROWS:
            for change in self.drift.changes(log_sample.finish(), Origin(is_log=True)).values():
                progress.warn(change.message)
        elif log_sample.rows:
            self._watch_drift(log_sample.finish())

    def _time_column(self, log: Log) -> list[str]:
        time = self.model.encoder.time
        return [time.name] if self.model.history and time and log.names.find(time.name) else []

    def _history_for(
        self, settings: Settings, scratch: Scratch, log: Log, sides: Sequence[SideTable]
    ) -> tuple[History | None, Inputs | None]:
        """The history in which to look up the rows of `log` or, under --history, their inputs."""
        model, encoder, lags = self.model, self.model.encoder, Lags(*settings.lag_seconds)
        if model.history is None or settings.history is None:
            live = model.history and model.history.live
            is_usual = model.history is None or not live or live.stream.lags == lags
            return model.history if is_usual else history_of(model).forked(lags), None
        assert encoder.time is not None
        log.require(encoder.time.name, "With --history, each scored row needs its time. ")
        history, events_log = model.history.forked(lags), Log.open(settings.history, settings)
        of_events = settings_for_events(model, settings, events_log)
        rows = labelled_log(model, events_log, of_events, scratch)
        events, observed = take_in(history, model.rows, rows, scratch)
        report_observed(observed, events_log.name)

        # Only the key columns and the time are read in this pass.
        columns = history.features.columns
        fields = [encoder.singles[encoder.id_columns[name]] for name in columns]
        keys = Encoder(fields, [], encoder.time, None)

        def query(batch: Batch) -> tuple[Hashes, Seconds]:
            values = keys.read(batch)
            ids = key_ids(keys, columns, values, keys.encode(batch, {}, values))
            return ids.hashes, self._times(batch, values)

        files, impressions = ArrayFiles(scratch, 2), Impressions(log, sides, keys.roles, True)
        for arrays in impressions.map("Reading the keys", query, [encoder.time.name]):
            files.append(arrays)
        if not log.rows:
            return None, None
        ids, times = files.finish()
        return None, history.replayed(events, ids, times, scratch)

    def _with_history(
        self, batch: Batch, parsed: EncodedBatch, history: History | None
    ) -> tuple[Encoded, int, int]:
        """Also return how many rows were from the past, and how many met an unusual stream."""
        encoder, encoded = self.model.encoder, parsed.encoded
        if history is None:
            return encoded, 0, 0
        if history.has_new_ids:
            ids = key_ids(encoder, history.features.columns, parsed.values, encoded).hashes
        else:
            ids = encoder.known_id_hashes(history.features.columns, encoded.codes)
        features, levels, *counts = history.look_up(ids, self._times(batch, parsed.values))
        return encoded._replace(history=features, levels=levels), counts[0], counts[1]

    def _times(self, batch: Batch, values: Mapping[str, Values]) -> Seconds:
        role = self.model.encoder.time
        assert role is not None
        times = values[role.name].times if role.name in values else None
        if times is None and role.name in batch.columns:
            times = kind_of(role).times(batch[role.name], role)
        # One cell may stand for all the rows.
        return np.full(batch.rows, np.nan if times is None else times)

    def _encode(self, batch: Batch, given_lists: Mapping[str, GivenLists] | None) -> EncodedBatch:
        model = self.model
        batch = joined(batch, model.sides, model.encoder.roles)
        sampled = spread_over(batch.rows, LOG_ROWS, 0)
        return encode_joined(
            model.encoder, batch, model.sides, model.shared_lists, sampled, given_lists
        )

    def _watch_drift(self, sample: Sample, *, is_request: bool = False) -> None:
        """Add a small batch to the drift check, which reports each change only once."""
        for message in self.drift.add(sample, is_request=is_request):
            self._on_drift(message)

    def _note_first_slot(self, has_column: Callable[[str], object]) -> None:
        """Say once that rows without the position column are scored in the first slot."""
        position = self.model.encoder.position
        if position is None or self._has_noted_first_slot or not progress.is_shown():
            return
        if not has_column(position.column):
            self._has_noted_first_slot = True
            progress.notice(
                f"The rows have no column {position.column!r}, so these are first-slot rates: each "
                "row is scored as if it were shown first. They suit ranking, and differ from the "
                "log's average rates. Give the column for each row's own slot."
            )


def _report_history(past: int, unlike_training: int, rows: int) -> None:
    if past:
        progress.notice(
            f"{past:,} of {rows:,} rows are no later than the model's history, or have no time. "
            "They are scored from lasting effects, without recency features."
        )
    if unlike_training:
        progress.warn(
            "The recent events' volume or click rate is far from the training log's, so "
            f"{unlike_training:,} of {rows:,} rows are scored as if no event had come since "
            "training. The history needs every impression, clicked or not. If the traffic has "
            "truly changed, update the model with --init."
        )
