"""Turns raw columns into scores. It is shared by files, frames, HTTP requests and evaluation.

Each batch takes the same steps: it is joined with the side tables, encoded, sampled for the drift
check, looked up in the history, compared with the rest of its request, and scored by the model.
Callers only build the batches and present the results.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.log import Log, Result
from esmm.data.parsing.columns import Batch
from esmm.data.readers.frames import FEW_ROWS
from esmm.features.drift.checks import Origin
from esmm.features.drift.sample import FileSample, Sample, spread_over
from esmm.features.drift.watch import LOG_ROWS, DriftWatch
from esmm.features.encoded import Encoded, Rows
from esmm.features.given_lists import GivenLists
from esmm.features.joined_batches import EncodedBatch, encode_joined
from esmm.impressions.joined import joined
from esmm.model.history_look_up import HistoryLookUp, RowCounts
from esmm.model.model import Model
from esmm.model.new_logs import impressions_for
from esmm.model.request_look_up import check_names_requests, request_features, with_own_requests
from esmm.model.unseen_matches import with_unseen_matches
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
        return self.model.architecture.output_names

    @cached_property
    def drift(self) -> DriftWatch:
        """The drift check, which collects recent small batches until it has enough rows."""
        return DriftWatch(self.model.drift_check)

    def encode(self, batch: Batch) -> Encoded:
        """Join and encode a batch as `score` does, without scoring it or checking for drift."""
        look_up = HistoryLookUp(self.model, self.model.history)
        return with_own_requests(self.model, look_up.add_to(batch, self._encode(batch, None))[0])

    def score(
        self,
        batch: Batch,
        given_lists: Mapping[str, GivenLists] | None = None,
        *,
        is_request: bool = False,
    ) -> Scores:
        return self.model.score(self.inputs(batch, given_lists, is_request=is_request))

    def inputs(
        self,
        batch: Batch,
        given_lists: Mapping[str, GivenLists] | None = None,
        *,
        is_request: bool = False,
    ) -> Encoded:
        """Prepare one batch that has the model's columns, with the model's own side tables.

        Args:
            given_lists: list columns that override the batch's, as from a request's context.
            is_request: whether the rows are one request, in which a constant column is not drift.
        """
        parsed = self._encode(batch, given_lists)
        encoded, counts = HistoryLookUp(self.model, self.model.history).add_to(batch, parsed)
        if counts.unlike_training or (counts.past and not self._has_noted_past):
            self._has_noted_past |= bool(counts.past) and progress.is_shown()
            counts.report()
        self._note_first_slot(batch.columns.__contains__)
        self._watch_drift(parsed.sample, is_request=is_request)
        return with_own_requests(self.model, encoded)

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
        check_names_requests(model, log)
        impressions = impressions_for(encoder, model.sides, log, settings)
        sides, log_sample = impressions.sides, FileSample()
        lists = model.lists_of(sides, scratch)
        look_up, total = HistoryLookUp.for_log(model, impressions, settings, scratch), RowCounts()

        optional = list(filter(log.names.find, [*encoder.optional_columns, *look_up.columns]))

        def parse(batch: Batch, sampled: Rows) -> EncodedBatch:
            parsed = encode_joined(encoder, batch, sides, lists, sampled)
            return with_unseen_matches(model, batch, sides, parsed)

        def encode(batch: Batch) -> Encoded:
            return look_up.add_to(batch, parse(batch, np.empty(0, np.int64)))[0]

        compared = request_features(model, impressions, encode, optional, scratch)

        def score_batch(batch: Batch) -> tuple[Result, Sample, RowCounts]:
            parsed = parse(batch, log_sample.rows_to_take(batch.start, len(batch)))
            encoded, counts = look_up.add_to(batch, parsed)
            if compared is not None:
                encoded = encoded._replace(request=compared[batch.start : batch.start + batch.rows])
            return present(ScoredBatch(batch, encoded, model.score(encoded))), parsed.sample, counts

        columns = [*extra_columns, *optional]
        for result, sample, counts in impressions.map("Scoring", score_batch, columns):
            log_sample.add(sample, counts.rows)
            total = total.plus(counts)
            yield result
        total.plus(look_up.replayed_counts).report()
        if log_sample.rows > FEW_ROWS:
            for change in self.drift.changes(log_sample.finish(), Origin(is_log=True)).values():
                progress.warn(change.message)
        elif log_sample.rows:
            self._watch_drift(log_sample.finish())

    def _encode(self, batch: Batch, given_lists: Mapping[str, GivenLists] | None) -> EncodedBatch:
        model = self.model
        batch = joined(batch, model.sides, model.encoder.roles)
        sampled = spread_over(batch.rows, LOG_ROWS, 0)
        parsed = encode_joined(
            model.encoder, batch, model.sides, model.shared_lists, sampled, given_lists
        )
        return with_unseen_matches(model, batch, model.sides, parsed, given_lists)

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
