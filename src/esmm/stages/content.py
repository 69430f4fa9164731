"""The additive model's content terms, which are linear in a list, a text's words or a long vector.

An id's coefficient says nothing about a new id, but these terms do. Like the other target
statistics, each has a table for each fold in training, and keeps only the last, of all folds.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Encoded, Ragged, Rows
from esmm.features.encoder import UNKNOWN, Encoder, Field
from esmm.features.vectors import product
from esmm.jit import kernel
from esmm.ops.embeddings import Codes, Floats, pool
from esmm.stages.terms import crossed_codes

MOST_MATCHES = 3  # a list that holds the row's id more often counts as holding it this often
NO_FIELD = -1
ARRAYS = "coefficients", "sums", "matches"


class Features(NamedTuple):
    """A term's design matrix for some rows, with one record for all the rows that share it."""

    records: Ragged | Floats  # sparse, or else [records, entries]
    of_row: Rows

    def times(self, table: Floats) -> Floats:
        """Multiply the records by `table`, [entries, width]."""
        if not isinstance(lists := self.records, Ragged):
            return product(lists, table)
        sums = np.empty((len(lists.offsets) - 1, table.shape[1]), np.float32)
        pool(table, np.zeros(1, np.int64), lists.codes, lists.offsets, lists.weights, sums)
        return sums


class Source(NamedTuple):
    """What a term is made of. Its entries depend on `sort`:

    - list: each id of the list.
    - vector: each number of the vector.
    - cross: each pair of an id of the list and the row's id in `other`, hashed as in `Cross`.
    - match: each count of how often the list holds the row's id in `other`.
    """

    sort: Literal["list", "vector", "cross", "match"]
    column: int  # among the encoder's list fields, or among its long vectors
    other: int = NO_FIELD  # among its fields with one id
    buckets: int = 0
    stride: int = 0

    def size(self, encoder: Encoder) -> int:
        """The number of entries. But for a vector, the first stands for the unknown, and is 0."""
        if self.sort == "vector":
            return encoder.vector_roles[self.column].length
        sizes = {"list": self.field(encoder).size, "cross": self.buckets + 1}
        return sizes.get(self.sort, MOST_MATCHES + 2)

    def width(self, goals: int) -> int:
        """A term gives a coefficient for each goal, and a list also a target encoding for each."""
        return 2 * goals if self.sort == "list" else goals

    def field(self, encoder: Encoder) -> Field:
        return encoder.fields[len(encoder.singles) + self.column]

    def matches(self, encoder: Encoder) -> Codes:
        """For a match, the code that each of the list's ids has in `other`."""
        if self.sort != "match":
            return np.empty(0, np.int32)
        codes = encoder.singles[self.other].index.exact_codes(self.field(encoder).vocabulary)
        return np.append(np.int32(UNKNOWN), codes)

    def features(self, encoded: Encoded, rows: Rows, matches: Codes) -> Features:
        if self.sort == "vector":
            values, owners = encoded.vectors[self.column]
            records, of_row = np.unique(owners[rows], return_inverse=True)
            return Features(values[records], of_row)
        table, bags = encoded.bags(self.column, rows)
        if self.sort == "cross":
            others = encoded.codes[rows, self.other]
            pairs, of_row = np.unique(bags << 31 | others, return_inverse=True)
            lists = table.take(pairs >> 31)[0]
            others = (pairs & 2**31 - 1).repeat(np.diff(lists.offsets))
            codes = crossed_codes(lists.codes.astype(np.int64), others, self.stride, self.buckets)
            return Features(_normalised(lists._replace(codes=codes.astype(np.int32))), of_row)
        records, of_row = np.unique(bags, return_inverse=True)
        lists = table.take(records)[0]
        if self.sort == "list":
            return Features(_normalised(lists), of_row)
        ids = encoded.codes[rows, self.other]
        counts = _count_matches(matches[lists.codes], lists.offsets, of_row, ids)
        if encoded.unseen_matches is not None:
            counts += encoded.unseen_matches[rows, self.column, self.other]
        ends = np.arange(MOST_MATCHES + 2)
        one_hot = Ragged(1, ends[1:].astype(np.int32), ends, np.ones(len(ends) - 1, np.float32))
        return Features(one_hot, counts.clip(max=MOST_MATCHES))


class ContentTerm(NamedTuple):
    source: Source
    # The id field that the content belongs to, as a title does to an item, if there is one.
    owner: int
    coefficients: Floats  # [entries, folds, source.width]
    sums: Floats  # [entries, goals, 3], for updates: the precision, the positives and the trials
    matches: Codes  # as `Source.matches` gives them

    def is_matched(self, size: int) -> NDArray[np.bool_]:
        """For a match, whether the list has a code for each of the other field's `size` codes."""
        is_matched = np.zeros(size, bool)
        is_matched[self.matches] = True
        is_matched[UNKNOWN] = False
        return is_matched

    def in_all_tables(self, encoded: Encoded, rows: Rows) -> tuple[Floats, Rows]:
        """Return the term's values, [records, folds, width], and each row's record."""
        features = self.source.features(encoded, rows, self.matches)
        entries, *shape = self.coefficients.shape
        values = features.times(self.coefficients.reshape(entries, -1))
        return values.reshape(-1, *shape), features.of_row


def content_values(
    terms: Sequence[ContentTerm], encoded: Encoded, rows: Rows, folds: NDArray[np.uint8] | None
) -> Floats | None:
    """The terms' values side by side, [rows, width]. Only training gives all the rows' `folds`."""
    if not terms:
        return None
    if encoded.content is not None:
        return encoded.content[rows]
    tables = 0 if folds is None else folds[rows]
    of_terms = (term.in_all_tables(encoded, rows) for term in terms)
    return np.hstack([values[of_row, tables] for values, of_row in of_terms])


def _normalised(lists: Ragged) -> Ragged:
    """Scale each list to unit length, so that a long one has no larger effect than a short one."""
    _normalise(lists.codes, lists.offsets, lists.weights)
    return lists


@kernel
def _normalise(codes: Codes, offsets: Rows, weights: Floats) -> None:
    for bag in range(len(offsets) - 1):
        squares = 0.0
        for entry in range(offsets[bag], offsets[bag + 1]):
            squares += np.float64(weights[entry]) ** 2
        scale = 1 / np.sqrt(squares) if squares else 0
        for entry in range(offsets[bag], offsets[bag + 1]):
            weights[entry] *= scale * (codes[entry] != UNKNOWN)


@kernel
def _count_matches(codes: Codes, offsets: Rows, bags: Rows, ids: Codes) -> Rows:
    counts = np.zeros(len(bags), np.int64)
    for row, bag in enumerate(bags):
        if ids[row] != UNKNOWN:
            for code in codes[offsets[bag] : offsets[bag + 1]]:
                counts[row] += code == ids[row]
    return counts
