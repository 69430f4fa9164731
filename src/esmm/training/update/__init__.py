"""Updating a trained model with new rows (`train --init`): its settings and its dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from esmm.data.log import Log
from esmm.data.parsing.columns import Names
from esmm.dataset.dataset import encode_dataset, without_columns
from esmm.dataset.delays import Delays
from esmm.dataset.folds import with_folds
from esmm.dataset.thinning import with_split_counts
from esmm.errors import DataError, ModelFileError, SettingsError, excerpt
from esmm.features.counting import ValueCounts
from esmm.features.encoded import FOLDS, chunks
from esmm.features.encoder import Field
from esmm.features.given_lists import with_carried_lists
from esmm.features.store import written
from esmm.impressions.joined import Impressions
from esmm.impressions.labels import Labeller
from esmm.impressions.schema import Schema
from esmm.impressions.side_tables import StoredSideTable
from esmm.kinds import Aspect, Role, is_shared
from esmm.kinds.category import Category
from esmm.model.model import Model
from esmm.model.new_logs import impressions_for
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.training.learned import learned_from, recognised, summed_hashes
from esmm.training.preparation import Prepared
from esmm.training.update.checks import check_leaks, check_rates
from esmm.training.update.drift import SampledImpressions, check_columns, medians
from esmm.training.update.growth import grown_field, grown_model, old_codes
from esmm.training.update.history import continued
from esmm.training.update.unlearned import Additions, without_old_times


def settings_of_update(old: Model, given: Mapping[str, Any]) -> Settings:
    """Return the model's settings with `given` applied, or refuse what an update can't do."""
    if old.record.learned is None:
        raise ModelFileError(
            "That model does not record which rows it was trained on, so it can't be updated. "
            "Train once without --init; the new model can be updated."
        )
    settings = old.settings.for_update(given)
    if old.record.has_custom_objective and settings.objective is None:
        raise SettingsError(
            "That model has a loss of your own. Update it in Python, with objective=."
        )
    for name in set(settings.ignore) - set(old.settings.ignore):
        if any(map(Names([name]).find_enclosing, (role.name for role in old.encoder.roles))):
            raise SettingsError(f"An update can't drop the column {name!r}. Train without --init.")
    if given.get("history_features") not in (None, old.history is not None):
        raise SettingsError("An update can't change --history-features. Train without --init.")
    for name in "lag", "conversion_lag":
        if old.history is None and getattr(settings, name) != getattr(old.settings, name):
            raise SettingsError(f"That model keeps no history, so {name} would have no effect.")
    return settings


def prepare_update(old: Model, log: Log, settings: Settings, scratch: Scratch) -> Prepared:
    """Grow the vocabularies of `old`, and encode the rows of `log` that it has not learned."""
    learned = old.record.learned
    assert learned is not None
    labeller = Labeller(log, settings, old.goals)
    labeller.check_first_rows()
    known = Names(
        [
            *learned.columns,
            *old.optional_columns,
            *labeller.columns,
            *settings.ignore,
            settings.id or "",
            settings.value or "",
        ]
    )
    if learned.columns and (
        added := [name for name in log.columns if not known.find_enclosing(name)]
    ):
        progress.notice(f"An update can't add columns, so it leaves out {excerpt(added, 200)}.")
    usual_ctr = None if "unclicked_kept" in settings.model_fields_set else old.record.ctr
    labeller.start(old.encoder.time, scratch, read_time=True, usual_ctr=usual_ctr)
    impressions = impressions_for(old.encoder, old.sides, log, settings)
    # A group column that is not a feature is encoded only to assign the folds, and then dropped.
    group = learned.group if learned.group and log.names.find(learned.group) else None
    group_roles = []
    if group and all(role.name != group for role in impressions.roles):
        group_roles = [Role(name=group, source=group, kind=Category.name)]
    impressions = replace(impressions, roles=[*impressions.roles, *group_roles])

    schema = Schema(impressions, old.encoder.time, {}, None, group, set())
    ids = _ids_in(schema, settings, scratch)
    fields = [
        grown_field(field, ids[field.role.name, field.aspect], idle >= settings.forget_after)
        for field, idle in zip(old.encoder.fields, old.updates_since_seen, strict=True)
    ]
    encoder = replace(old.encoder, fields=fields)
    sides = [side for side in impressions.sides if isinstance(side, StoredSideTable)]
    group_fields = [Field(role, "value", 1, ids[role.name, "value"]) for role in group_roles]
    encoder_with_group = replace(encoder, fields=[*group_fields, *fields])
    sampled = SampledImpressions(impressions, old)
    all_rows = encode_dataset(encoder_with_group, sampled, labeller, scratch, hashed_as=encoder)
    if encoder.request and all_rows.is_down_sampled:
        raise DataError(
            f"{log.name} is down-sampled, and the model compares the rows of each request "
            "(--request). Update it with whole requests."
        )
    features = with_carried_lists(encoder_with_group, all_rows.features, impressions, scratch)
    all_rows = replace(all_rows, features=features)
    hashes = summed_hashes(all_rows, slice(None), scratch)
    rows = recognised(all_rows, hashes, labeller, old, scratch)
    sample = sampled.of_new_rows(features, rows.is_new)
    ids_by_column = {name: values for (name, aspect), values in ids.items() if aspect == "value"}
    check_columns(old, sample, ids_by_column, Names(settings.trust), log.name)

    after = learned_from(all_rows, labeller, encoder, rows, learned)
    after.medians = learned.medians | medians(old, sample)
    grown, window = grown_model(old, encoder), settings.window_seconds
    delays = Delays(window, after.delay_shares) if learned.as_of is not None else None
    dataset = replace(all_rows, delays=delays)
    if group_roles:
        dataset = without_columns(dataset, [0], (), scratch)
    additions = Additions(dataset, rows, learned.as_of, labeller.end)
    chosen, trainable = additions.rows_to_train_on(grown, scratch)
    check_rates(grown, trainable, log.name)
    level, history, trainable = continued(
        old, grown, additions, trainable, hashes, after, settings, scratch
    )

    # The folds are drawn by the group, and then the rows are taken without it again.
    grouped = trainable
    if group_roles:
        codes = written((features.codes[chosen[c]] for c in chunks(len(chosen))), scratch)
        grouped = replace(trainable, features=trainable.features._replace(codes=codes))
    has_groups = all(field.size > FOLDS for field in group_fields)
    grouped = with_folds(
        encoder_with_group, without_old_times(grouped, scratch), group if has_groups else None,
        settings.seed, scratch, by_time=history is not None,
    )  # fmt: skip
    dataset = replace(grouped, features=trainable.features)
    check_leaks(grown, dataset, log.name, settings)
    dataset = replace(
        with_split_counts(encoder, dataset, settings.seed, scratch), has_periods=False
    )

    _report_vocabulary_changes(old.encoder.fields, fields)
    return Prepared(
        log.name, encoder, sides, dataset, after, rows.rows, {}, level=level, history=history
    )


def _report_vocabulary_changes(before: Sequence[Field], after: Sequence[Field]) -> None:
    kept = sum(map(np.count_nonzero, map(old_codes, before, after)))
    added, dropped = (sum(field.count for field in fields) - kept for fields in (after, before))
    progress.notice(f"{added:,} ids are new to the model, and {dropped:,} are forgotten.")


def _ids_in(
    schema: Schema, settings: Settings, scratch: Scratch
) -> dict[tuple[str, Aspect], pa.Array]:
    """Collect each field's ids in the new log, including side-table lists that its rows carry."""
    ids = {
        key: counts.vocabulary
        for key, counts in ValueCounts(schema, settings, scratch).counts.items()
    }
    carried = filter(is_shared, schema.impressions.carried)
    if roles := [role.model_copy(update={"side": None}) for role in carried]:
        carried_schema = replace(schema, impressions=Impressions(schema.impressions.log, [], roles))
        for key, counts in ValueCounts(carried_schema, settings, scratch).counts.items():
            ids[key] = pc.unique(pa.concat_arrays([ids[key], counts.vocabulary]))
    return ids
