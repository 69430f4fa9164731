"""A trained model on a new log: its scores, and its figures."""

from collections.abc import Container, Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm import progress
from esmm.data.columns import Batch, folded
from esmm.data.impressions import Impressions
from esmm.data.labels import Labeller, Labels
from esmm.data.log import Log
from esmm.data.sides import CommonRecords, KeptSide, Side
from esmm.data.writer import as_text_cells
from esmm.errors import DataError, SettingsError
from esmm.features.delays import maturity
from esmm.features.encoded import Ragged
from esmm.features.encoder import TableKey
from esmm.features.store import ArrayFiles
from esmm.files import Scratch
from esmm.metrics.evaluation import Evaluation, evaluation
from esmm.model.model import Model
from esmm.nn.network import Scores
from esmm.settings import Settings


def predictions(
    model: Model, log: Log, keep: str | Sequence[str], settings: Settings, scratch: Scratch
) -> Iterator[pa.RecordBatch]:
    """The columns `keep` as they were, then the scores, in the log's order."""
    keep = [keep] if isinstance(keep, str) else keep
    keep = list(dict.fromkeys(log.require(str(name), "--keep names it. ") for name in keep))
    for name in set(keep).intersection(Scores._fields):
        raise SettingsError(f"Can't keep {name!r}: a score has that name. Rename the column.")
    types = _kept_types(log, keep)
    schema = pa.schema(types | dict.fromkeys(Scores._fields, pa.float32()))
    scored = _scored(model, log, keep, settings, scratch)
    yield pa.record_batch(
        [pa.nulls(0, kind) for kind in schema.types], schema
    )  # in case of no rows
    for batch, scores in scored:
        originals = [batch[name].original for name in keep]
        kept = [
            array if array.type == kind else as_text_cells(array).cast(pa.string())
            for array, kind in zip(originals, types.values(), strict=True)
        ]
        yield pa.record_batch([*kept, *scores], schema)


def evaluate(model: Model, log: Log, settings: Settings, scratch: Scratch) -> Evaluation:
    labeller = Labeller(log, settings)
    labeller.start(model.encoder.time, scratch)
    arrays = ArrayFiles(scratch, len(Labels._fields) + 2)
    for batch, (pctr, pcvr, _) in _scored(model, log, labeller.columns, settings, scratch):
        arrays.append([pctr, pcvr, *labeller.read(batch)])
    labeller.report()
    pctr, pcvr, *rest = arrays.finish()
    labels = Labels(*rest)
    return evaluation(*labels[:3], pctr, pcvr, maturity(labels, labeller, scratch))


def fitted_to(log: Log, settings: Settings, given: Container[str] = ()) -> Settings:
    """Without the model's weights or conversion times, where `log` lacks them and `given` too.

    A model trained on a fresh or weighted sample is often judged on a full and final log.
    """
    effects = {"weight": "its rows count equally"}
    if not settings.conversions:
        effects["converted_at"] = "its conversions are taken as final"
    for name, effect in effects.items():
        column = getattr(settings, name)
        if column and name not in given and not log.names.find(column):
            progress.notice(f"{log.name} has no column {column!r}, so {effect}.")
            settings = settings.model_copy(update={name: None})
    return settings


def impressions_for(model: Model, log: Log, settings: Settings) -> Impressions:
    """`log` with the model's side tables, or with the fresher ones that `settings` name."""
    roles = model.encoder.roles
    sides: list[Side] = list(model.sides)
    for table, key in settings.join:
        fresh = Side(Log.open(table, settings, "the side table"), key)
        index = _replaced_side(model, fresh)
        own = [role for role in roles if role.side == index]
        sides[index] = KeptSide.of(Side(fresh.table, sides[index].key), own)
    if any(role.side == len(sides) for role in roles):
        if not (records := CommonRecords.beside(log)):
            raise DataError("The model was trained on Ali-CCP, and scores sample_skeleton_X.csv.")
        sides += records
    return Impressions(log, sides, roles)


def _scored(
    model: Model, log: Log, also: Sequence[str], settings: Settings, scratch: Scratch
) -> Iterator[tuple[Batch, NDArray[np.float32]]]:
    impressions = impressions_for(model, log, settings)
    shared: dict[TableKey, Ragged] = {}
    for index, side in enumerate(impressions.sides):
        is_own = side in model.sides
        lists = model.shared_lists.get(index) if is_own else None
        if lists is None:
            lists = model.encoder.encode_shared(impressions, index, scratch)
        if is_own:
            model.shared_lists[index] = lists
        shared |= lists
    for batch in impressions.batches("Scoring", [*also, *model.encoder.optional_columns(log)]):
        yield batch, model.score(model.encoder.encode(batch, shared))


def _replaced_side(model: Model, fresh: Side) -> int:
    """Which of the model's side tables `fresh` stands in for: by key, then by columns."""

    def columns_lacking(index: int) -> int:
        names = model.sides[index].table.columns
        return sum(fresh.table.names.find(name) is None for name in names)

    key = set(map(folded, fresh.key))
    matching = [at for at, side in enumerate(model.sides) if set(map(folded, side.key)) == key]
    if not matching:
        keys = "; ".join(",".join(side.key) for side in model.sides) or "none"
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
