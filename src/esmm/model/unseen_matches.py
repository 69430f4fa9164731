"""Whether a row's list holds its own id, where a vocabulary lacks that id, as a new item's.

All unknown ids have one code, so these are compared by their text.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from esmm.data.parsing.columns import Batch, Column
from esmm.data.parsing.ids import canonical_ids
from esmm.data.parsing.text import Distinct, as_numpy
from esmm.features.encoded import Rows
from esmm.features.given_lists import GivenLists, is_filled
from esmm.features.joined_batches import EncodedBatch
from esmm.impressions.side_tables import SideTable, StoredSideTable
from esmm.kinds import Role, read_values
from esmm.model.model import Model
from esmm.stages.content import MOST_MATCHES


def with_unseen_matches(
    model: Model,
    batch: Batch,
    sides: Sequence[SideTable],
    parsed: EncodedBatch,
    given_lists: Mapping[str, GivenLists] | None = None,
) -> EncodedBatch:
    """`batch` has been joined with `sides`, and `parsed` is what it was encoded to."""
    statistics, encoder, encoded = model.target_statistics, model.encoder, parsed.encoded
    terms = [t for t in statistics.content if t.source.sort == "match"] if statistics else []
    if not terms:
        return parsed
    singles = len(encoder.singles)
    counts = np.zeros((batch.rows, len(encoder.fields) - singles, singles), np.uint8)
    for term in terms:
        source, other = term.source, encoder.singles[term.source.other]
        rows = np.flatnonzero(~term.is_matched(other.size)[encoded.codes[:, source.other]])
        ids = parsed.values[other.role.name].ids["value"]
        ids = ids.expand() if isinstance(ids, Distinct) else ids
        role = source.field(encoder).role
        for cells, cell_of_row, of_cells in _cells(role, batch, sides, given_lists or {}, rows):
            own = canonical_ids(ids.take(of_cells % len(ids)))  # one cell may stand for all rows
            found = _counts(role, cells, cell_of_row, own)
            counts[of_cells, source.column, source.other] = found.clip(max=MOST_MATCHES)
    return parsed._replace(encoded=encoded._replace(unseen_matches=counts))


def _cells(
    role: Role,
    batch: Batch,
    sides: Sequence[SideTable],
    given_lists: Mapping[str, GivenLists],
    rows: Rows,
) -> list[tuple[Column, Rows, Rows]]:
    """Return the rows' lists as distinct cells, each row's cell, and the rows that they serve."""
    given, parts = given_lists.get(role.name), []
    if given is None and role.name in batch.columns:
        given = GivenLists(batch[role.name], np.arange(batch.rows))
    if given is not None and len(rows):
        is_given = is_filled(given.cells)[given.cell_of_row[rows]]
        used, of_row = np.unique(given.cell_of_row[rows[is_given]], return_inverse=True)
        parts.append((Column(role.name, given.cells.values.take(used)), of_row, rows[is_given]))
        rows = rows[~is_given]
    if role.side is not None and isinstance(side := sides[role.side], StoredSideTable):
        used, of_row = np.unique(batch.links[role.side][rows], return_inverse=True)
        parts.append((side.column(role, used), of_row, rows))
    return [part for part in parts if len(part[2])]


def _counts(role: Role, cells: Column, cell_of_row: Rows, own: Distinct) -> Rows:
    """Count how often each row's list holds its `own` id."""
    lists = read_values([role], Batch({role.name: cells}, 0, len(cells)))[role.name].lists
    assert lists is not None
    texts = pc.unique(own.values)

    def numbered(ids: Distinct) -> Rows:
        places = pc.index_in(ids.values.cast(texts.type), texts).cast(pa.int64())
        return np.asarray(as_numpy(places.fill_null(len(texts)))[ids.of_row])

    stride = len(texts) + 1
    held = np.sort(np.arange(len(cells)).repeat(lists.lengths) * stride + numbered(lists.items))
    wanted = cell_of_row * stride + numbered(own)
    return held.searchsorted(wanted, "right") - held.searchsorted(wanted)
