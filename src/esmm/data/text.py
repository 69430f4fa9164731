"""What text means before its kind is known: blanks, missing values and booleans."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MISSING = pa.array(["", "null", "nan", "nat", "\\n", "<na>", "n/a", "#n/a", "(null)"])
# These can be a category's own values (Namibia, no discount), so they are gaps in amounts only.
MISSING_AMOUNT = pa.concat_arrays([MISSING, pa.array(["na", "none", "-"])])


class Distinct(NamedTuple):
    """A column as its distinct values, so that the work on text is done once for each."""

    values: pa.Array
    of_row: NDArray[np.int32]

    @classmethod
    def of(cls, array: pa.Array) -> "Distinct":
        encoded = pc.dictionary_encode(array, null_encoding="encode")
        return cls(encoded.dictionary, encoded.indices.to_numpy())

    def expand(self) -> pa.Array:
        return self.values.take(self.of_row)


def tidy(text: pa.Array, missing: pa.Array = MISSING) -> pa.Array:
    """Trim, write booleans as 1 and 0, and turn every spelling of a gap into null."""
    text = pc.utf8_trim_whitespace(text)
    lower = pc.ascii_lower(text)
    for word, digit in (("true", "1"), ("false", "0")):
        text = pc.if_else(pc.equal(lower, word), digit, text)
    return pc.if_else(pc.is_in(lower, missing), None, text)


def matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return as_numpy(pc.match_substring_regex(text, pattern).fill_null(False))


def as_numpy(array: pa.Array) -> NDArray[Any]:
    """Nulls in an array of floats become NaN."""
    return np.asarray(array.to_numpy(zero_copy_only=False))
