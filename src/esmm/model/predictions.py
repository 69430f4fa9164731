"""The tables that go into a pipeline and come out of it, for `predict`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from esmm.data.log import Log
from esmm.data.parsing.columns import Batch, Column
from esmm.data.readers.frames import FEW_ROWS, FramePart
from esmm.data.writer import as_text_cells
from esmm.errors import SettingsError
from esmm.features.encoded import Encoded
from esmm.impressions.joined import JoinedBatch
from esmm.model.model import Model
from esmm.model.pipeline import Pipeline, ScoredBatch
from esmm.runtime.files import Scratch
from esmm.settings import Settings

_SCORE_TYPE = pa.float32()


def single_batch(model: Model, frame: FramePart) -> Batch | None:
    """Turn a small frame into one batch, which is much quicker than opening it as a log.

    Returns None if the frame must be read as a log: it is large or empty, its column names are
    repeated or not spelled as the model's, or it has nested columns to unpack.
    """
    labels = frame.labels
    has_exact_names = len(labels) == len(frame.columns) and model.columns.keys() <= labels.keys()
    if not (has_exact_names and 0 < frame.rows <= FEW_ROWS) or model.needs_records:
        return None
    sources = {name: name for name in model.columns}
    if len(labels) > len(sources):
        find = frame.names.find
        sources |= {name: source for name in model.optional_columns if (source := find(name))}
        if any(map(frame.names.find_enclosing, set(model.nested_columns) - sources.keys())):
            return None
    place = frame.place
    columns = {name: Column(source, frame.array(source), place) for name, source in sources.items()}
    return Batch(columns, 0, frame.rows)


class Added(NamedTuple):
    """Columns that follow the scores."""

    types: Mapping[str, pa.DataType] = {}
    of: Callable[[Encoded], Mapping[str, pa.Array]] = lambda _: {}


_NOTHING_ADDED = Added()


def prediction_batches(
    pipeline: Pipeline,
    log: Log,
    keep: Sequence[str],
    settings: Settings,
    scratch: Scratch,
    added: Added = _NOTHING_ADDED,
) -> Iterator[pa.RecordBatch]:
    """Yield the columns `keep`, unchanged, and then the scores, in the order of the log's rows."""
    keep = log.kept_columns(keep)
    for name in set(keep).intersection([*pipeline.output_names, *added.types]):
        raise SettingsError(f"Can't keep {name!r}: a score has that name. Rename the column.")
    kept_types = _column_types(log, keep)
    schema = pa.schema(
        {**kept_types, **dict.fromkeys(pipeline.output_names, _SCORE_TYPE), **added.types}
    )

    def to_record_batch(scored: ScoredBatch) -> pa.RecordBatch:
        batch = scored.batch
        columns = batch.columns | batch.carried if isinstance(batch, JoinedBatch) else batch.columns
        originals = [columns[name].for_output() for name in keep]
        kept = [
            array if array.type == kept_type else as_text_cells(array).cast(pa.string())
            for array, kept_type in zip(originals, kept_types.values(), strict=True)
        ]
        scores = [pa.array(output, _SCORE_TYPE) for output in scored.scores]
        return pa.record_batch([*kept, *scores, *added.of(scored.encoded).values()], schema)

    yield from pipeline.score_log(log, settings, scratch, to_record_batch, keep)
    if not log.rows:
        yield pa.record_batch([pa.nulls(0, column_type) for column_type in schema.types], schema)


def _column_types(log: Log, names: Sequence[str]) -> dict[str, pa.DataType]:
    """Each column keeps its type. If the log's parts disagree, it is text, which loses nothing."""
    types: dict[str, pa.DataType] = {}
    for part in log.parts if names else ():
        for batch in Log([part]).batches(names):
            for name in names:
                part_type = batch[name].original.type
                types[name] = part_type if types.get(name, part_type) == part_type else pa.string()
            break
    return {name: types.get(name, pa.string()) for name in names}
