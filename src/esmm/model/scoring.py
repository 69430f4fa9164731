"""A trained model on a new log: its scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from esmm.data.log import Log, Result
from esmm.data.parsing.columns import Batch
from esmm.data.readers.frames import FEW_ROWS
from esmm.dataset.dataset import Dataset, encode_dataset
from esmm.errors import DataError, SettingsError
from esmm.features.drift.checks import Origin
from esmm.features.drift.sample import FileSample, Sample
from esmm.features.encoded import Encoded
from esmm.features.encoder import Encoder
from esmm.features.given_lists import with_carried_lists
from esmm.impressions.joined import Impressions
from esmm.impressions.labels import Labeller
from esmm.impressions.side_tables import CommonRecords, SideTable, StoredSideTable
from esmm.model.model import Model, encode_joined
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings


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


def _watch(model: Model, sample: Sample) -> None:
    """A loop of small calls is told of each change once."""
    for message in model.drift.add(sample):
        progress.warn(message)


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
