"""A trained model on a new log: its scores."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm import progress
from esmm.data.columns import Batch, Column
from esmm.data.impressions import Impressions
from esmm.data.labels import Labeller
from esmm.data.log import Log, Result
from esmm.data.readers.frames import FEW_ROWS, FramePart
from esmm.data.sides import CommonRecords, KeptSide, Side
from esmm.data.writer import as_text_cells
from esmm.errors import DataError, SettingsError
from esmm.features.dataset import Dataset, encode_dataset
from esmm.features.encoded import Encoded
from esmm.features.encoder import Encoder
from esmm.features.gaps import LEAST_ROWS, GapWatch
from esmm.files import Scratch
from esmm.model.model import SCORES, Model
from esmm.settings import Settings
from esmm.team import current_team

_SCORE = pa.float32()


def predictions(
    model: Model, log: Log, keep: Sequence[str], settings: Settings, scratch: Scratch
) -> Iterator[pa.RecordBatch]:
    """The columns `keep` as they were, then the scores, in the log's order."""
    keep = list(dict.fromkeys(log.require(name, "--keep names it. ") for name in keep))
    for name in set(keep).intersection(SCORES):
        raise SettingsError(f"Can't keep {name!r}: a score has that name. Rename the column.")
    types = _kept_types(log, keep)
    schema = pa.schema(types | dict.fromkeys(SCORES, _SCORE))

    def table_of(batch: Batch, encoded: Encoded) -> pa.RecordBatch:
        scores = model.score(encoded)
        originals = [batch[name].original for name in keep]
        kept = [
            array if array.type == kind else as_text_cells(array).cast(pa.string())
            for array, kind in zip(originals, types.values(), strict=True)
        ]
        return pa.record_batch([*kept, *(pa.array(own, _SCORE) for own in scores)], schema)

    yield from map_encoded(model, log, keep, settings, scratch, table_of)
    if not log.rows:
        yield pa.record_batch([pa.nulls(0, kind) for kind in schema.types], schema)


def encode_labelled(
    encoder: Encoder,
    kept: Sequence[KeptSide],
    labeller: Labeller,
    scratch: Scratch,
    usual_ctr: float | None = None,
) -> Dataset:
    """Rows that the encoder was not fitted on, to be scored more than once."""
    labeller.start(encoder.time, scratch, usual_ctr=usual_ctr)
    impressions = impressions_for(encoder, kept, labeller.log, labeller.settings)
    return encode_dataset(encoder, impressions, labeller, scratch)


def impressions_for(
    encoder: Encoder, kept: Sequence[KeptSide], log: Log, settings: Settings
) -> Impressions:
    """`log` with a model's side tables, or with the fresher ones that `settings` name."""
    roles = encoder.roles
    sides: list[Side] = list(kept)
    for table, key in settings.join:
        fresh = Side(Log.open(table, settings, "the side table"), key)
        index = _replaced_side(kept, fresh)
        own = [role for role in roles if role.side == index]
        sides[index] = KeptSide.of(Side(fresh.table, sides[index].key), own)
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
    watch = GapWatch(encoder, model.record.usual_gaps)

    def work(batch: Batch) -> Result:
        encoded = encoder.encode(batch, shared)
        watch.add(encoded)
        return finish(batch, encoded)

    yield from impressions.map(
        "Scoring", work, [*also, *filter(log.names.find, encoder.optional_columns)]
    )
    current_team().summed(watch.counts)
    _warn(model, watch)


def few_scores(model: Model, frame: FramePart) -> NDArray[np.float32] | None:
    """A short way for the few rows of one request. None where the frame needs the long one."""
    labels = frame.labels
    is_plain = len(labels) == len(frame.columns) and model.columns.keys() <= labels.keys()
    if not (is_plain and 0 < frame.rows <= FEW_ROWS) or model.needs_records:
        return None
    names = {name: name for name in model.columns}
    names |= {
        name: own for name in model.encoder.optional_columns if (own := frame.names.find(name))
    }
    columns = {name: Column(own, frame.array(own), frame.place) for name, own in names.items()}
    encoded = model.encode(Batch(columns, 0, frame.rows))
    if frame.rows >= LEAST_ROWS:
        (watch := GapWatch(model.encoder, model.record.usual_gaps)).add(encoded)
        _warn(model, watch)
    return model.score(encoded)


def _warn(model: Model, watch: GapWatch) -> None:
    for column, message in watch.alarms().items():
        if column not in model.warned_of:  # a loop of small calls is told once
            progress.notice(f"Warning: {message}")
            model.warned_of.add(column)


def _replaced_side(kept: Sequence[KeptSide], fresh: Side) -> int:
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
