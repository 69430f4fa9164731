"""A sample of encoded rows as one matrix, which is all that the drift checks look at.

It has a column for each field and scale, and then one for each side table. NaN is a missing value,
an empty list, or a key that its side table lacks. Other entries are an id's code, the share of a
list's ids that are unseen, a number as the log had it, and 0 for a key that was found.
"""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.ids import canonical_ids
from esmm.data.parsing.text import Distinct
from esmm.features.encoded import Encoded, Ragged, Rows
from esmm.features.encoder import UNKNOWN, Encoder, Field
from esmm.jit import kernel
from esmm.kinds import Values

SAMPLE_ROWS = 4000
LIST_IDS = 100  # only this many ids of a longer list are looked at
_GOLDEN = (5**0.5 - 1) / 2

Sample = NDArray[np.float64]


@kernel
def spread_over(rows: int, count: int, phase: int) -> Rows:
    """Pick up to `count` rows evenly. A fixed stride could fall in step with a page's slots."""
    if rows <= count:
        return np.arange(rows)
    # One row comes from each of `count` equal stretches, so that none is taken twice.
    starts = np.arange(count + 1) * rows // count
    offsets = np.arange(phase, phase + count) * _GOLDEN % 1 * (starts[1:] - starts[:-1])
    return starts[:-1] + offsets.astype(np.int64)


def sample_of(
    encoder: Encoder,
    encoded: Encoded,
    values: Mapping[str, Values],
    unmatched: Sequence[NDArray[np.bool_]],
    rows: Rows,
) -> Sample:
    """Sample `rows`. `values` gave `encoded`; `unmatched` marks each side table's unknown keys."""
    is_whole = len(rows) == encoded.rows
    first = len(encoder.singles)
    sample = np.empty((len(rows), len(encoder.fields) + len(encoder.scales) + len(unmatched)))
    for column in _copy_codes(encoded.codes, rows, encoder.missing_codes, sample):
        field = encoder.singles[column]
        sample[:, column] = _code_of_unknown(field, values[field.role.name], rows)
    for table in encoded.lists:
        sample[:, first : first + table.fields] = unseen_shares(table, rows)
        first += table.fields
    inputs = sample[:, first:].T
    for block in encoder.numeric_blocks:
        numbers = values[block.role.name].numbers
        assert numbers is not None
        inputs[block.columns] = numbers if is_whole or numbers.shape[1] == 1 else numbers[:, rows]
    for column, is_unmatched in enumerate(unmatched, first + len(encoder.scales)):
        sample[:, column] = np.where(is_unmatched if is_whole else is_unmatched[rows], np.nan, 0)
    return sample


def unseen_shares(table: Ragged, rows: Rows) -> Sample:
    """Return the share of each list's ids that are unseen, [rows, fields]."""
    records = rows if table.owners is None else table.owners[rows]
    by_field = records if records.ndim == 2 else records[:, None]
    return _unseen_shares(table.codes, table.offsets, by_field, table.fields)


class FileSample:
    """An even sample of a log whose length is not known until its last batch."""

    def __init__(self, size: int = SAMPLE_ROWS) -> None:
        self.pieces: list[tuple[Sample, int]] = []
        self.size, self.rows = size, 0

    def rows_to_take(self, start: int, rows: int) -> Rows:
        """Pick enough rows of a batch for the sample to be full even if no batch follows."""
        return spread_over(rows, -(-self.size * rows // (start + rows)), 0)

    def add(self, piece: Sample, rows: int) -> None:
        self.pieces.append((piece, rows))
        self.rows += rows

    def finish(self) -> Sample:
        shares = ((piece, -(-self.size * rows // self.rows)) for piece, rows in self.pieces)
        return np.concatenate([piece[spread_over(len(piece), count, 0)] for piece, count in shares])


def _code_of_unknown(field: Field, values: Values, rows: Rows) -> float:
    """Tell whether rows that all have the unknown code are missing, one new id, or several.

    One new id gets a negative code of its own, so that one new user's candidates count as one user.
    """
    ids = values.ids[field.aspect]
    if field.kind.fixed_ids is not None:  # the first of these stands for a missing value
        return UNKNOWN if np.count_nonzero(ids.of_row) else np.nan
    ids = ids.expand() if isinstance(ids, Distinct) else ids
    distinct = canonical_ids(ids if len(ids) == 1 else ids.take(rows)).values
    if len(distinct) > 1:
        return UNKNOWN
    text = distinct[0].as_py()
    return -1 - zlib.crc32(text.encode()) if text else np.nan


@kernel
def _copy_codes(
    codes: NDArray[np.int32], rows: Rows, missing_codes: NDArray[np.int32], sample: Sample
) -> Rows:
    """Copy the codes, and return the fields in which several rows are all unknown."""
    is_unknown = np.full(codes.shape[1], len(rows) > 1)
    for index, row in enumerate(rows):
        for field in range(codes.shape[1]):
            code = codes[row, field]
            sample[index, field] = np.nan if code == missing_codes[field] else code
            is_unknown[field] &= code == UNKNOWN
    return np.flatnonzero(is_unknown)


@kernel
def _unseen_shares(
    codes: NDArray[np.int32],
    offsets: NDArray[np.int64],
    records: Rows,  # [rows, 1] or [rows, fields]
    fields: int,
) -> Sample:
    shares = np.empty((len(records), fields))
    for index in range(len(records)):
        for field in range(fields):
            bag = records[index, min(field, records.shape[1] - 1)] * fields + field
            length, unseen = min(offsets[bag + 1] - offsets[bag], LIST_IDS), 0
            for entry in range(offsets[bag], offsets[bag] + length):
                unseen += codes[entry] == UNKNOWN
            shares[index, field] = unseen / length if length else np.nan
    return shares
