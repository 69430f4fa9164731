"""Replaces encoded lists with those that a row carries, or that a request's context gives."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Batch, Column
from esmm.data.parsing.ids import ids
from esmm.data.parsing.lists import Lists, is_list
from esmm.data.parsing.text import Distinct, as_numpy
from esmm.features.encoded import Encoded, Ragged, Rows, chunks
from esmm.features.encoder import Encoder, Field
from esmm.features.store import RaggedFile
from esmm.impressions.joined import Impressions
from esmm.kinds import Role, Values, is_shared, kind_of, read_values
from esmm.runtime.files import Scratch

_NO_IDS = Distinct(pa.array([], pa.string()), np.empty(0, np.int32))


class GivenLists(NamedTuple):
    """A list column in which many rows may share a cell, which is then encoded and pooled once."""

    cells: Column
    cell_of_row: Rows


def carried_lists(encoder: Encoder, batch: Batch) -> dict[str, GivenLists]:
    """Return the side tables' list columns that `batch` has itself."""
    return {
        name: GivenLists(batch[name], np.arange(len(batch)))
        for fields in encoder.list_tables.values()
        for field in fields
        if is_shared(field.role) and (name := field.role.name) in batch.columns
    }


def read_others(
    encoder: Encoder, batch: Batch, given: Mapping[str, GivenLists]
) -> dict[str, Values]:
    """Do what `Encoder.read` does, but leave the `given` lists empty. `batch` may lack them."""
    roles = encoder.unshared_roles
    lists = Lists(np.zeros(len(batch), np.int64), _NO_IDS, np.empty(0, np.float32))

    def without_list(role: Role) -> Values:
        kind, (cells, cell_of_row) = kind_of(role), given[role.name]
        aspects = {kind.list_aspect: _NO_IDS}
        if kind.has_one_id:  # as a text does, beside its words
            whole = ids(cells)
            aspects["value"] = whole._replace(of_row=whole.of_row[cell_of_row])
        return Values(aspects, lists=lists)

    empty = {role.name: without_list(role) for role in roles if role.name in given}
    return encoder.values_of([role for role in roles if role.name not in given], batch) | empty


def with_given_lists(
    encoder: Encoder, encoded: Encoded, given: Mapping[str, GivenLists]
) -> Encoded:
    """Replace the lists, except where a given cell is missing. An empty list is not missing."""
    if not given:
        return encoded
    tables = zip(encoder.list_tables.values(), encoded.lists, strict=True)
    return encoded._replace(
        lists=[_replaced(fields, table, given, encoded.rows) for fields, table in tables]
    )


def with_carried_lists(
    encoder: Encoder, features: Encoded, impressions: Impressions, scratch: Scratch
) -> Encoded:
    """Replace the lists of a whole log. A table with a carried column gets lists for each row."""
    names = {role.name for role in impressions.carried if is_shared(role)}
    files = {
        index: RaggedFile(scratch)
        for index, fields in enumerate(encoder.list_tables.values())
        if any(field.role.name in names for field in fields)
    }
    if not files:
        return features
    for batch in impressions.log.batches(sorted(names)):
        encoded = features.take(batch.start + np.arange(len(batch)))
        tables = with_given_lists(encoder, encoded, carried_lists(encoder, batch)).lists
        for index, file in files.items():
            for rows in chunks(len(batch), 1024):
                file.append(_for_each_row(tables[index], rows))
    lists = [
        files[index].finish() if index in files else table
        for index, table in enumerate(features.lists)
    ]
    return features._replace(lists=lists)


def _replaced(
    fields: Sequence[Field], table: Ragged, given: Mapping[str, GivenLists], rows: int
) -> Ragged:
    """Add the given cells to a table as further records, each with one field filled."""
    if not any(field.role.name in given for field in fields):
        return table
    records = np.arange(rows)
    if not len(table.codes):  # one empty record serves all rows
        table = table._replace(offsets=table.offsets[: len(fields) + 1], owners=0 * records)
    elif table.owners is not None:
        table, _ = table.take(records)  # this avoids copying all of a large side table
    owners = np.repeat((records if table.owners is None else table.owners)[:, None], len(fields), 1)
    codes, lengths, weights = [table.codes], [np.diff(table.offsets)], [table.weights]
    for index, field in enumerate(fields):
        if (name := field.role.name) not in given:
            continue
        cells, cell_of_row = given[name]
        values = read_values([field.role], Batch({name: cells}, 0, len(cells)))[name]
        assert values.lists is not None
        first_record = sum(map(len, lengths)) // len(fields)
        is_given = is_filled(cells)[cell_of_row]
        owners[is_given, index] = first_record + cell_of_row[is_given]
        codes.append(field.codes(values))
        weights.append(values.lists.weights)
        lengths.append(np.outer(values.lists.lengths, np.arange(len(fields)) == index).ravel())
    offsets = np.append(0, np.concatenate(lengths).cumsum())
    return Ragged(len(fields), np.concatenate(codes), offsets, np.concatenate(weights), owners)


def is_filled(cells: Column) -> NDArray[np.bool_]:
    if is_list(cells.values.type):
        return as_numpy(cells.values.is_valid())
    return as_numpy(pc.not_equal(ids(cells).expand(), ""))


def _for_each_row(table: Ragged, rows: slice) -> Ragged:
    assert table.owners is not None
    owners = table.owners[rows]
    bags = owners.reshape(len(owners), -1) * table.fields + np.arange(table.fields)
    as_one_field = Ragged(1, table.codes, table.offsets, table.weights)
    return as_one_field.take(bags.ravel())[0]._replace(fields=table.fields)
