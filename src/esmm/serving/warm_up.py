"""Runs a model's kernels once, so that no request waits for them to be compiled or loaded."""

import copy
from contextlib import suppress
from dataclasses import replace

from esmm.errors import DataError
from esmm.features.drift.watch import LEAST_CALL_ROWS
from esmm.history.history import History
from esmm.kinds import kind_of
from esmm.model.model import Model
from esmm.model.pipeline import Pipeline
from esmm.runtime import progress
from esmm.serving.events import EventReader
from esmm.serving.requests import Row, batch_of
from esmm.serving.state_folder import without_trained_counts


def warm_up(model: Model) -> None:
    """The made-up rows reach neither the model's history nor the server's drift check."""
    blank: Row = dict.fromkeys(model.columns)
    examples = blank | {
        name: kind_of(role).json_value(role).example for name, role in model.columns.items() if role
    }
    with progress.warnings_to(lambda _: None):
        _score(Pipeline(model), [blank] * LEAST_CALL_ROWS)
        with suppress(DataError):  # a model that can't read the examples can still be served
            _score(Pipeline(model), [examples] * 2)
            if model.history:
                _use_history(model, model.history, examples)


def _use_history(model: Model, history: History, row: Row) -> None:
    stand_in, small = copy.copy(model), without_trained_counts(history)
    stand_in.history = replace(small, live=None, new_ids=[[] for _ in small.new_ids])
    pipeline, start, lag = Pipeline(stand_in), small.end + 1, small.trained.lags.untimed
    reader = EventReader(stand_in)
    event = row | dict.fromkeys(reader.labels.values(), 1) | {reader.time: start}
    event |= dict.fromkeys(filter(None, [reader.id, reader.counts]), "1")
    # Times that go back and forth make the history take events back.
    late, early = (row | {reader.time: time} for time in (start + 2 * lag + 1, start))
    for count in 1, 2:
        reader.observe(reader.read([event] * count))
        for rows in [late], [late, late], [late, early]:
            _score(pipeline, rows)


def _score(pipeline: Pipeline, rows: list[Row]) -> None:
    pipeline.score(*batch_of(rows, {}, pipeline.model), is_request=True)
