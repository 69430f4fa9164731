"""Reading labelled rows for a model's history, from a log or from one batch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from esmm.data.log import Log
from esmm.data.parsing.columns import Batch
from esmm.data.readers.frames import frame_part
from esmm.dataset.dataset import row_hashes
from esmm.errors import SettingsError
from esmm.features.encoded import Encoded, Ragged
from esmm.features.encoder import Encoder, TableKey
from esmm.features.hashes import Hashes
from esmm.features.store import ArrayFiles
from esmm.history.history import History
from esmm.history.observing import LabelledRows, has_bad_time
from esmm.history.rows import batch_ends_of
from esmm.impressions.funnel import Labels
from esmm.impressions.joined import joined
from esmm.impressions.labels import Labeller
from esmm.impressions.long_log import as_columns, open_labelled
from esmm.kinds import Values
from esmm.model.model import Model
from esmm.model.new_logs import impressions_for
from esmm.runtime.files import Scratch
from esmm.settings import Settings


def history_of(model: Model) -> History:
    if model.history is None:
        raise SettingsError(
            "The model keeps no history. Train one on a log that has the impressions' time, and "
            "without --history-features false or --preset paper."
        )
    return model.history


class KeyIds(NamedTuple):
    hashes: Hashes  # [rows, key columns]
    unknown: list[pa.Array]  # each column's ids that its vocabulary lacks


def key_ids(
    encoder: Encoder, columns: Sequence[str], values: Mapping[str, Values], encoded: Encoded
) -> KeyIds:
    hashes, unknown = np.empty((encoded.rows, len(columns)), np.uint64), []
    for index, name in enumerate(columns):
        hashes[:, index], ids = encoder.id_hashes(name, values, encoded)
        unknown.append(ids)
    return KeyIds(hashes, unknown)


def settings_for_events(model: Model, settings: Settings, log: Log) -> Settings:
    """Adapt the settings that a call has inherited from `model` to later events.

    Events are taken as complete, and as carrying their own labels if they have those columns.
    """
    changes: dict[str, object] = {"unclicked_kept": 1}
    settings = settings.model_copy(update={"value": None, "counts": model.settings.counts})
    for label in "click", "conversion":
        if log.names.find(getattr(settings, label)):
            changes[f"{label}s"] = None
    if settings.weight and not log.names.find(settings.weight):
        changes["weight"] = None
    has_table = "conversions" in settings.given or changes.get("conversions", settings.conversions)
    if settings.converted_at and not (has_table or settings.events):
        # An event table may have called its time as the log calls the impression's.
        column, time = log.names.find(settings.converted_at), model.encoder.time
        if column is None or (time and column == log.names.find(time.name)):
            changes["converted_at"] = None
    inherited = {name: value for name, value in changes.items() if name not in settings.given}
    return settings.model_copy(update=inherited)


def _labelled_batch(
    model: Model, batch: Batch, labeller: Labeller, lists: Mapping[TableKey, Ragged]
) -> LabelledRows:
    """Parse a batch that has been joined with the side tables, which hold `lists`."""
    encoder, history, settings = model.encoder, history_of(model), labeller.settings
    values, labels = encoder.read(batch), labeller.read(batch)
    encoded = encoder.encode(batch, lists, values)
    hashes = row_hashes(encoder, settings.id, batch, values, encoded, labels.time).sum(axis=1)
    # Rows that lack the model's weight column count once each.
    unit = history.level.dynamics[0].unit_weight if settings.weight else 1
    ids = key_ids(encoder, history.features.columns, values, encoded)
    expected, in_context = (
        model.expectation.rates(encoded, f) for f in ((), history.features.hidden_fields)
    )
    return LabelledRows(
        labels._replace(weight=labels.weight / np.float32(unit)),
        hashes,
        ids.hashes,
        expected,
        in_context,
        ids.unknown,
        None if settings.id else np.array([len(batch)]),
        may_be_pending=_may_be_pending(model, labeller, labels),
    )


def labelled_events(model: Model, batch: Batch) -> LabelledRows:
    """Parse and check a batch of live events, which changes nothing.

    It has the model's columns, the time, the labels and any --id, each with a cell for every row.
    It may have the optional columns, the weight and the conversion's time.
    """
    history, time = history_of(model), model.encoder.time
    assert time is not None
    header = Log([frame_part(pa.table(dict.fromkeys(batch.columns, pa.nulls(0))), "the events")])
    settings = as_columns(model.usual_settings).model_copy(
        update={"clicks": None, "conversions": None}
    )
    labeller = Labeller(header, settings_for_events(model, settings, header), model.goals)
    labeller.start(time, Scratch(None), read_time=True)
    with_sides = joined(batch, model.sides, model.encoder.roles)
    rows = _labelled_batch(model, with_sides, labeller, model.shared_lists)
    batch[time.name].refuse(
        has_bad_time(history, rows.labels.time), "is no time, or is decades from the model's."
    )
    labeller.report_missing_parents()
    return rows


def labelled_log(
    model: Model, data: Any, settings: Settings, scratch: Scratch
) -> tuple[LabelledRows, str]:
    """Parse a log of any size onto disk. Also returns its name."""
    log, settings = open_labelled(data, settings)
    labeller = Labeller(log, settings := settings_for_events(model, settings, log), model.goals)
    assert model.encoder.time is not None
    log.require(model.encoder.time.name, "The history needs each impression's time. ")
    labeller.start(model.encoder.time, scratch, read_time=True)
    columns = [*labeller.columns, *filter(log.names.find, model.encoder.optional_columns)]
    columns += [log.require(settings.id, "The model's --id names it. ")] if settings.id else []
    files, new_ids = ArrayFiles(scratch, len(Labels._fields) + 4), []
    impressions = impressions_for(model.encoder, model.sides, log, settings)
    lists = model.lists_of(impressions.sides, scratch)
    for rows in impressions.map(
        "Reading the history", lambda batch: _labelled_batch(model, batch, labeller, lists), columns
    ):
        files.append([*rows.labels, rows.hashes, rows.ids, rows.expected, rows.in_context])
        new_ids.append(rows.new_ids)
        if len(new_ids) > 64:
            new_ids = [_joined(new_ids)]
    labeller.finish()
    labeller.report_missing_parents()
    *label_arrays, hashes, ids, expected, in_context = files.finish()
    labels = Labels(*label_arrays)
    ends = None if settings.id else batch_ends_of(labels, log.part_rows)
    may_be_pending = _may_be_pending(model, labeller, labels)
    return LabelledRows(
        labels, hashes, ids, expected, in_context, _joined(new_ids), ends, may_be_pending
    ), log.name


def _may_be_pending(model: Model, labeller: Labeller, labels: Labels) -> list[int]:
    """Rows that have a goal's events, and no times for them, are taken as final."""
    delays = history_of(model).delays
    lacking = (
        goal for goal in (delays.shares if delays else ()) if not labels.positive[:, goal].any()
    )
    return sorted({*labeller.timed_goals, *lacking})


def _joined(new_ids: list[list[pa.Array]]) -> list[pa.Array]:
    return [pc.unique(pa.concat_arrays(pieces)) for pieces in zip(*new_ids, strict=True)]
