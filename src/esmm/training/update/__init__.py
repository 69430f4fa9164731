"""Going on from an earlier model with new rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.log import Log
from esmm.data.parsing.columns import Names
from esmm.dataset.dataset import encode_dataset, without_columns
from esmm.dataset.folds import with_folds
from esmm.errors import ModelFileError, SettingsError, excerpt
from esmm.features.counting import ValueCounts
from esmm.features.encoded import FOLDS, Encoded
from esmm.features.encoder import Field
from esmm.features.given_lists import with_carried_lists
from esmm.impressions.joined import Impressions
from esmm.impressions.labels import Labeller
from esmm.impressions.schema import Schema
from esmm.impressions.side_tables import StoredSideTable
from esmm.kinds import Aspect, Role, is_shared
from esmm.kinds.category import Category
from esmm.model.model import Model
from esmm.model.scoring import impressions_for
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.training.learned import new_rows
from esmm.training.preparation import LEAST_ROWS, Prepared
from esmm.training.update.drift import SampledImpressions, check_columns, medians
from esmm.training.update.growth import grown_field, grown_model, old_codes
from esmm.training.update.unlearned import NothingNewError, unlearned


def settings_of_update(old: Model, given: Mapping[str, Any]) -> Settings:
    if old.record.learned is None:
        raise ModelFileError(
            "That model does not record which rows it was trained on, so it can't be updated. "
            "Train once without --init; the new model can be updated."
        )
    settings, used = old.settings.for_update(given), Names(r.name for r in old.encoder.roles)
    if old.record.own_objective and settings.objective is None:
        raise SettingsError(
            "That model has a loss of your own. Update it in Python, with objective=."
        )
    for name in set(settings.ignore) - set(old.settings.ignore):
        if any(map(Names([name]).find_holder, used.exact)):
            raise SettingsError(f"An update can't drop the column {name!r}. Train without --init.")
    return settings


def prepare_update(old: Model, log: Log, settings: Settings, scratch: Scratch) -> Prepared:
    """Columns are read as `old` reads them."""
    learned = old.record.learned
    assert learned is not None
    labeller = Labeller(log, settings, old.goals)
    labeller.check_first_rows()
    known = Names([*learned.columns, *old.optional_columns, *labeller.columns, *settings.ignore])
    if learned.columns and (new := [name for name in log.columns if not known.find_holder(name)]):
        progress.notice(f"An update takes up no new column, so it leaves out {excerpt(new, 200)}.")
    usual_ctr = None if "unclicked_kept" in settings.model_fields_set else old.record.ctr
    labeller.start(old.encoder.time, scratch, read_time=True, usual_ctr=usual_ctr)
    impressions = impressions_for(old.encoder, old.sides, log, settings)
    # A group that is no feature is encoded only to draw the folds by.
    group = learned.group if learned.group and log.names.find(learned.group) else None
    passing = []
    if group and all(role.name != group for role in impressions.roles):
        passing = [Role(name=group, source=group, kind=Category.name)]
    impressions = replace(impressions, roles=[*impressions.roles, *passing])

    schema = Schema(impressions, old.encoder.time, {}, None, group, set())
    ids = _ids_in(schema, settings, scratch)
    fields = [
        grown_field(field, ids[field.role.name, field.aspect], idle >= settings.forget_after)
        for field, idle in zip(old.encoder.fields, old.idle, strict=True)
    ]
    encoder = replace(old.encoder, fields=fields)
    sides = [side for side in impressions.sides if isinstance(side, StoredSideTable)]
    of_group = [Field(role, "value", 1, ids[role.name, "value"]) for role in passing]
    reading = replace(encoder, fields=[*of_group, *fields])
    sampled = SampledImpressions(impressions, old)
    given = encode_dataset(reading, sampled, labeller, scratch)
    given = replace(
        given, features=with_carried_lists(reading, given.features, impressions, scratch)
    )
    sample = sampled.of_new_rows(given.features, new_rows(given, labeller, learned, scratch))
    by_column = {name: values for (name, aspect), values in ids.items() if aspect == "value"}
    check_columns(old, sample, by_column, Names(settings.trust), log.name)

    def pcvr_so_far(encoded: Encoded) -> NDArray[np.float32]:
        return np.asarray(grown.score(encoded._replace(codes=encoded.codes[:, len(passing) :]))[1])

    grown = grown_model(old, encoder)
    dataset, learned = unlearned(given, labeller, learned, pcvr_so_far, scratch, encoder)
    learned.medians = learned.medians | medians(old, sample)
    if len(dataset) < LEAST_ROWS:
        progress.notice(f"An update needs {LEAST_ROWS} new rows, so these wait for the next.")
        raise NothingNewError
    has_groups = all(field.size > FOLDS for field in of_group)
    dataset = with_folds(reading, dataset, group if has_groups else None, settings.seed, scratch)
    dataset = without_columns(dataset, range(len(passing)), (), scratch)

    stayed = sum(map(np.count_nonzero, map(old_codes, old.encoder.fields, fields)))
    added, dropped = (sum(f.count for f in own) - stayed for own in (fields, old.encoder.fields))
    progress.notice(f"{added:,} ids are new to the model, and {dropped:,} are forgotten.")
    return Prepared(log.name, encoder, sides, dataset, learned, {})


def _ids_in(
    schema: Schema, settings: Settings, scratch: Scratch
) -> dict[tuple[str, Aspect], pa.Array]:
    """Each field's ids in the new log, with those of a side table's lists that its rows carry."""
    ids = {
        key: counts.vocabulary
        for key, counts in ValueCounts(schema, settings, scratch).counts.items()
    }
    carried = filter(is_shared, schema.impressions.carried)
    if roles := [role.model_copy(update={"side": None}) for role in carried]:
        of_rows = replace(schema, impressions=Impressions(schema.impressions.log, [], roles))
        for key, counts in ValueCounts(of_rows, settings, scratch).counts.items():
            ids[key] = pc.unique(pa.concat_arrays([ids[key], counts.vocabulary]))
    return ids
