"""Text handling that all parsers share: trimming, missing values and booleans."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MISSING_VALUES = ("", "null", "nan", "nat", "\\n", "<na>", "n/a", "#n/a", "(null)")
# These mean missing only among numbers and times. As a category, "na" may be Namibia.
MISSING_IF_NUMERIC = (
    *("na", "n.a.", "none", "undefined", "(none)", "(not set)"),
    *("-", "--", "---", "'-", "'--", "\N{EN DASH}", "\N{EM DASH}", "\N{MINUS SIGN}"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "#spill!", "#calc!", "#error!"),
)
TRIAL_CAST_ROWS = 64
EMPTY_STRING = pa.scalar("")


class Distinct(NamedTuple):
    """A dictionary-encoded column, so that work on text is done once for each distinct value."""

    values: pa.Array
    of_row: NDArray[np.int32]  # each row's index into `values`

    @classmethod
    def of(cls, array: pa.Array) -> "Distinct":
        encoded = pc.dictionary_encode(array, null_encoding="encode")
        return cls(encoded.dictionary, encoded.indices.to_numpy())

    def expand(self) -> pa.Array:
        return self.values.take(self.of_row)


def normalize_text(text: pa.Array, *, numeric: bool = False) -> pa.Array:
    """Trim whitespace, write booleans as 1 and 0, and turn every missing value into null."""
    text = pc.utf8_trim_whitespace(text)
    words, meanings = _special_words(numeric)
    word_index = pc.index_in(pc.ascii_lower(text), words)
    if word_index.null_count == len(text):
        return text
    return pc.if_else(word_index.is_null(), text, meanings.take(word_index))


@cache
def _special_words(numeric: bool) -> tuple[pa.Array, pa.Array]:
    meanings = {"true": "1", "false": "0"} | dict.fromkeys(
        MISSING_VALUES + MISSING_IF_NUMERIC * numeric
    )
    return pa.array(meanings), pa.array(meanings.values())


def null_out(text: pa.Array, missing_values: pa.Array) -> pa.Array:
    """Replace `missing_values` with null."""
    is_missing = pc.is_in(text, missing_values)
    return pc.if_else(is_missing, None, text) if is_missing.true_count else text


def cast_failing_fast(text: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Cast `text`, trying a few values first, because a failed cast of a whole array is slow."""
    if len(text) > TRIAL_CAST_ROWS:
        text[:TRIAL_CAST_ROWS].cast(dtype)
    return text.cast(dtype)


def characters(text: pa.Array) -> bytes:
    """Return the bytes of all the cells, to rule out a substring quickly.

    A match is no proof, since it may span two cells or lie under a null.
    """
    _, offsets, data = text.buffers()
    if not (len(text) and data):
        return b""
    width = 4 if isinstance(text, pa.StringArray) else 8
    bounds = np.frombuffer(offsets, f"i{width}", len(text) + 1, text.offset * width)
    return bytes(memoryview(data)[bounds[0] : bounds[-1]])


def matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    """Flag the cells in which the regular expression `pattern` is found."""
    return as_numpy(pc.match_substring_regex(text, pattern).fill_null(False))


def as_numpy(array: pa.Array) -> NDArray[Any]:
    """Convert an array, copying it if necessary. Nulls among floats become NaN."""
    return np.asarray(array.to_numpy(zero_copy_only=False))
