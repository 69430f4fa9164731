"""A trained model on a new log: its scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.log import Log, Result
from esmm.data.parsing.columns import Batch, Column, Names
from esmm.data.readers.frames import FEW_ROWS, FramePart
from esmm.data.writer import as_text_cells
from esmm.dataset.dataset import Dataset, encode_dataset
from esmm.errors import DataError, SettingsError
from esmm.features.drift.checks import Origin
from esmm.features.drift.sample import FileSample, Sample
from esmm.features.encoded import Encoded
from esmm.features.encoder import Encoder
from esmm.features.given_lists import with_carried_lists
from esmm.impressions.joined import Impressions, JoinedBatch
from esmm.impressions.labels import Labeller
from esmm.impressions.side_tables import CommonRecords, SideTable, StoredSideTable
from esmm.model.model import SCORES, Model, encode_joined
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings

_SCORE = pa.float32()


def predictions(
    model: Model, log: Log, keep: Sequence[str], settings: Settings, scratch: Scratch
) -> Iterator[pa.RecordBatch]:
    """The columns `keep` as they were, then the scores, in the log's order."""
    keep = log.kept_columns(keep)
    for name in set(keep).intersection(SCORES):
        raise SettingsError(f"Can't keep {name!r}: a score has that name. Rename the column.")
    types = _kept_types(log, keep)
    schema = pa.schema(types | dict.fromkeys(SCORES, _SCORE))

    def table_of(batch: Batch, encoded: Encoded) -> pa.RecordBatch:
        scores = model.score(encoded)
        columns = batch.columns | batch.carried if isinstance(batch, JoinedBatch) else batch.columns
        originals = [columns[name].original for name in keep]
        kept = [
            array if array.type == kind else as_text_cells(array).cast(pa.string())
            for array, kind in zip(originals, types.values(), strict=True)
        ]
        return pa.record_batch([*kept, *(pa.array(own, _SCORE) for own in scores)], schema)

    _tell_of_first_slot(model, log.names)
    yield from map_encoded(model, log, keep, settings, scratch, table_of)
    if not log.rows:
        yield pa.record_batch([pa.nulls(0, kind) for kind in schema.types], schema)


def encode_labelled(
    encoder: Encoder,
    kept: Sequence[StoredSideTable],
    labeller: Labeller,
    scratch: Scratch,
    usual_ctr: float | None = None,
) -> Dataset:
    """Rows that the encoder was not fitted on, to be scored more than once."""
    labeller.start(encoder.time, scratch, usual_ctr=usual_ctr)
    impressions = impressions_for(encoder, kept, labeller.log, labeller.settings)
    dataset = encode_dataset(encoder, impressions, labeller, scratch)
    features = with_carried_lists(encoder, dataset.features, impressions, scratch)
    return replace(dataset, features=features)


def impressions_for(
    encoder: Encoder, kept: Sequence[StoredSideTable], log: Log, settings: Settings
) -> Impressions:
    """`log` with a model's side tables, or with the fresher ones that `settings` name."""
    roles = encoder.roles
    sides: list[SideTable] = list(kept)
    for table, key in settings.join:
        fresh = SideTable(Log.open(table, settings, "the side table"), key)
        index = _replaced_side(kept, fresh)
        if sides[index] is not kept[index]:
            raise SettingsError(
                f"Two --join tables stand in for the model's side table on {','.join(key)}. "
                "Give one."
            )
        own = [role for role in roles if role.side == index]
        sides[index] = StoredSideTable.of(SideTable(fresh.table, sides[index].key), own)
    if any(role.side == len(sides) for role in roles):
        if not (records := CommonRecords.beside(log)):
            raise DataError("The model was trained on Ali-CCP, and scores sample_skeleton_X.csv.")
        sides += records
    return Impressions(log, sides, roles)


def map_encoded(
    model: Model,
    log: Log,
    also: Sequence[str],
    settings: Settings,
    scratch: Scratch,
    finish: Callable[[Batch, Encoded], Result],
) -> Iterator[Result]:
    """What `finish` makes of each batch, which has the columns `also`, and of its encoding."""
    encoder, impressions = model.encoder, impressions_for(model.encoder, model.sides, log, settings)
    is_own = impressions.sides == list(model.sides)
    shared = model.shared_lists if is_own else encoder.encode_shared(impressions.sides, scratch)
    sample = FileSample()

    def work(batch: Batch) -> tuple[Result, Sample, int]:
        rows = sample.rows_to_take(batch.start, len(batch))
        encoded, piece = encode_joined(encoder, batch, impressions.sides, shared, rows)
        return finish(batch, encoded), piece, len(batch)

    also = [*also, *filter(log.names.find, encoder.optional_columns)]
    for result, piece, rows in impressions.map("Scoring", work, also):
        sample.add(piece, rows)
        yield result
    if sample.rows > FEW_ROWS:
        for change in model.drift.changes(sample.finish(), Origin(is_log=True)).values():
            progress.warn(change.message)
    elif sample.rows:
        _watch(model, sample.finish())


def few_scores(model: Model, frame: FramePart) -> NDArray[np.float32] | None:
    """A short way for the few rows of one request. None where the frame needs the long one."""
    labels = frame.labels
    is_plain = len(labels) == len(frame.columns) and model.columns.keys() <= labels.keys()
    if not (is_plain and 0 < frame.rows <= FEW_ROWS) or model.needs_records:
        return None
    names = {name: name for name in model.columns}
    if len(labels) > len(names):
        names |= {name: own for name in model.optional_columns if (own := frame.names.find(name))}
        if any(
            frame.names.find_holder(name) for name in model.nested_columns.keys() - names.keys()
        ):
            return None
    columns = {name: Column(own, frame.array(own), frame.place) for name, own in names.items()}
    encoded, sample = model.encode_and_sample(Batch(columns, 0, frame.rows))
    _tell_of_first_slot(model, frame.names)
    _watch(model, sample)
    return model.score(encoded)


def _watch(model: Model, sample: Sample) -> None:
    """A loop of small calls is told of each change once."""
    for message in model.drift.add(sample):
        progress.warn(message)


def _tell_of_first_slot(model: Model, columns: Names) -> None:
    position = model.encoder.position
    if position is None or model.told_of_first_slot or not progress.is_shown():
        return
    if not columns.find(position.column):
        model.told_of_first_slot = True
        progress.notice(
            f"The rows have no column {position.column!r}, so these are first-slot rates: each "
            "row is scored as if it were shown first. They suit ranking, and differ from the "
            "log's average rates. Give the column for each row's own slot."
        )


def _replaced_side(kept: Sequence[StoredSideTable], fresh: SideTable) -> int:
    """Which of the model's side tables `fresh` stands in for: by key, then by columns."""

    def columns_lacking(index: int) -> int:
        names = kept[index].table.columns
        return sum(fresh.table.names.find(name) is None for name in names)

    matching = [at for at, side in enumerate(kept) if side.has_key(fresh.key)]
    if not matching:
        keys = "; ".join(",".join(side.key) for side in kept) or "none"
        raise SettingsError(
            f"The model has no side table on {','.join(fresh.key)}. The keys of its own: {keys}."
        )
    return min(matching, key=columns_lacking)


def _kept_types(log: Log, keep: Sequence[str]) -> dict[str, pa.DataType]:
    """A column's own type or, where the log's parts disagree, text, which loses nothing."""
    types: dict[str, pa.DataType] = {}
    for part in log.parts if keep else ():
        for batch in Log([part]).batches(keep):
            for name in keep:
                kind = batch[name].original.type
                types[name] = kind if types.get(name, kind) == kind else pa.string()
            break
    return {name: types.get(name, pa.string()) for name in keep}
