"""Scores a Spark DataFrame on its executors, which exchange rows with Python through Arrow."""

import hashlib
import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from esmm.data.log import Log
from esmm.errors import DataError, SettingsError
from esmm.features.requests import ALONE, LARGEST_REQUEST, request_ids
from esmm.model.model import Model
from esmm.model.pipeline import Pipeline
from esmm.model.predictions import prediction_batches
from esmm.runtime.files import Scratch
from esmm.settings import Settings

SETTINGS = "date_order", "quiet"  # The others need files, or the whole log in one place.

_loaded: dict[bytes, Pipeline] = {}  # Spark reuses its Python processes between tasks.


class _Job(NamedTuple):
    pickled_model: bytes
    digest: bytes
    columns: list[str]
    kept: list[str]
    settings: Settings


def is_spark_frame(data: Any) -> bool:
    sql = sys.modules.get("pyspark.sql")
    return sql is not None and isinstance(data, sql.DataFrame)


def with_scores(model: Model, frame: Any, keep: Sequence[str], settings: Settings) -> Any:
    """Return the columns `keep`, or else all those of `frame`, and then the scores."""
    from pyspark.sql import functions, types

    # Scoring no rows shows at once whether a column is lacking, and needs no Spark job.
    pipeline, log = Pipeline(model), Log.open(frame.limit(0).toArrow(), settings, "the DataFrame")
    _scores(pipeline, log, settings)
    kept = [log.require(name, "keep names it. ") for name in keep] or frame.columns
    for name in set(pipeline.output_names).intersection(map(str.lower, kept)):
        raise SettingsError(f"The DataFrame has a column {name!r}, as the scores do. Rename it.")
    if request := model.encoder.request:
        model.encoder.require_requests(log)
        # An id is the same with and without spaces around it.
        name = log.require(request)
        quoted = name if name not in frame.columns else f"`{name.replace('`', '``')}`"
        key = functions.trim(frame[quoted].cast("string"))
        frame = frame.repartition(key).sortWithinPartitions(key)
    fields = [frame.schema[name] for name in kept]
    fields += [types.StructField(name, types.FloatType()) for name in pipeline.output_names]
    pickled = pickle.dumps(model)  # Spark broadcasts a large function, so it is sent once.
    job = _Job(pickled, hashlib.sha256(pickled).digest(), frame.columns, kept, settings)
    # mapInArrow would read a dot in a column's name as the way to a field.
    numbered = frame.toDF(*(f"column{index}" for index in range(len(frame.columns))))
    return numbered.mapInArrow(partial(_score_partition, job), types.StructType(fields))


def _score_partition(job: _Job, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    if job.digest not in _loaded:
        _loaded.clear()
        _loaded[job.digest] = Pipeline(pickle.loads(job.pickled_model))
    pipeline, settings = _loaded[job.digest], job.settings
    batches = (batch.rename_columns(job.columns) for batch in batches)
    if request := pipeline.model.encoder.request:
        batches = _with_whole_requests(batches, request, settings)
    for batch in filter(len, batches):
        scores = _scores(pipeline, Log.open(batch, settings, "a batch of the DataFrame"), settings)
        columns = [
            *map(batch.column, job.kept),
            *(each.combine_chunks() for each in scores.columns),
        ]
        yield pa.record_batch(columns, [*job.kept, *scores.column_names])


def _scores(pipeline: Pipeline, log: Log, settings: Settings) -> pa.Table:
    with Scratch(None) as scratch:
        return pa.Table.from_batches(prediction_batches(pipeline, log, (), settings, scratch))


def _with_whole_requests(
    batches: Iterable[pa.RecordBatch], column: str, settings: Settings
) -> Iterator[pa.RecordBatch]:
    """Move each batch's last request to the next batch. The rows are sorted by request."""
    rest: list[pa.RecordBatch] = []
    for batch in filter(len, batches):
        log = Log.open(rows := pa.concat_batches([*rest, batch]), settings)
        ids = np.concatenate([request_ids(each, column) for each in log.batches([column])])
        end = len(ids) if ids[-1] == ALONE else int(np.argmax(ids == ids[-1]))
        if len(ids) - end > LARGEST_REQUEST:
            raise DataError(f"A value of {column!r} has more than {LARGEST_REQUEST:,} rows.")
        yield rows[:end]
        rest = [rows[end:]]
    yield from rest
