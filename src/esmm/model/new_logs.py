"""Reading a new log with a fitted encoder and its side tables."""

from collections.abc import Sequence
from dataclasses import replace

from esmm.data.log import Log
from esmm.dataset.dataset import Dataset, encode_dataset
from esmm.errors import DataError, SettingsError
from esmm.features.encoder import Encoder
from esmm.features.given_lists import with_carried_lists
from esmm.impressions.joined import Impressions
from esmm.impressions.labels import Labeller
from esmm.impressions.side_tables import CommonRecords, SideTable, StoredSideTable
from esmm.impressions.versions import stored_side
from esmm.runtime.files import Scratch
from esmm.settings import Settings


def encode_labelled(
    encoder: Encoder,
    stored: Sequence[StoredSideTable],
    labeller: Labeller,
    scratch: Scratch,
    usual_ctr: float | None = None,
) -> Dataset:
    """Encode a validation or test log once, so that it can be scored many times."""
    labeller.start(
        encoder.time, scratch, read_time=has_time(encoder, labeller.log), usual_ctr=usual_ctr
    )
    impressions = impressions_for(encoder, stored, labeller.log, labeller.settings)
    dataset = encode_dataset(encoder, impressions, labeller, scratch)
    features = with_carried_lists(encoder, dataset.features, impressions, scratch)
    return replace(dataset, features=features)


def has_time(encoder: Encoder, log: Log) -> bool:
    return encoder.time is not None and log.names.find(encoder.time.name) is not None


def impressions_for(
    encoder: Encoder, stored: Sequence[StoredSideTable], log: Log, settings: Settings
) -> Impressions:
    """Join `log` with a model's side tables, or with newer ones that `settings.join` names."""
    roles = encoder.roles
    sides: list[SideTable] = list(stored)
    for keyed in settings.join:
        fresh = SideTable.open(keyed, settings)
        index, key = _replaced_side(stored, fresh), ",".join(fresh.key)
        if sides[index] is not stored[index]:
            raise SettingsError(
                f"Two --join tables stand in for the model's side table on {key}. Give one."
            )
        if (version := stored[index].version) and not fresh.version:
            raise SettingsError(
                f"The model's side table on {key} has versions, so the table that replaces it "
                f"needs them too. Name their time, as in --join TABLE:{key}@{version}."
            )
        side_roles = [role for role in roles if role.side == index]
        fresh = SideTable(fresh.table, stored[index].key, fresh.version)
        sides[index] = stored_side(fresh, side_roles, encoder.time)
    if any(role.side == len(sides) for role in roles):
        if not (records := CommonRecords.beside(log)):
            raise DataError("The model was trained on Ali-CCP, and scores sample_skeleton_X.csv.")
        sides += records
    return Impressions(log, sides, roles)


def _replaced_side(stored: Sequence[StoredSideTable], fresh: SideTable) -> int:
    """Find the side table that `fresh` replaces: it has the same key, and similar columns."""

    def columns_lacking(index: int) -> int:
        names = stored[index].table.columns
        return sum(fresh.table.names.find(name) is None for name in names)

    matching = [index for index, side in enumerate(stored) if side.has_key(fresh.key)]
    if not matching:
        keys = "; ".join(",".join(side.key) for side in stored) or "none"
        raise SettingsError(
            f"The model has no side table on {','.join(fresh.key)}. Its tables' keys: {keys}."
        )
    return min(matching, key=columns_lacking)
