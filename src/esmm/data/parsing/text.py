"""What text means before its kind is known: blanks, missing values and booleans."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

GAPS = ("", "null", "nan", "nat", "\\n", "<na>", "n/a", "#n/a", "(null)")
GAPS_IN_AMOUNTS = (  # these can be a category's own values: Namibia, no discount
    *("na", "n.a.", "none", "undefined", "(none)", "(not set)"),
    *("-", "--", "---", "'-", "'--", "\N{EN DASH}", "\N{EM DASH}", "\N{MINUS SIGN}"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "#spill!", "#calc!", "#error!"),
)
FIRST_FEW = 64
NOTHING = pa.scalar("")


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


def tidy(text: pa.Array, *, amounts: bool = False) -> pa.Array:
    """Trim, write booleans as 1 and 0, and turn every spelling of a gap into null."""
    text = pc.utf8_trim_whitespace(text)
    words, meanings = _words(amounts)
    word = pc.index_in(pc.ascii_lower(text), words)
    if word.null_count == len(text):
        return text
    return pc.if_else(word.is_null(), text, meanings.take(word))


@cache
def _words(amounts: bool) -> tuple[pa.Array, pa.Array]:
    meanings = {"true": "1", "false": "0"} | dict.fromkeys(GAPS + GAPS_IN_AMOUNTS * amounts)
    return pa.array(meanings), pa.array(meanings.values())


def without(text: pa.Array, gaps: pa.Array) -> pa.Array:
    """With nulls for the values `gaps`."""
    is_gap = pc.is_in(text, gaps)
    return pc.if_else(is_gap, None, text) if is_gap.true_count else text


def cast_warily(text: pa.Array, kind: pa.DataType) -> pa.Array:
    """A cast that fails is slow, so a few values go first."""
    if len(text) > FIRST_FEW:
        text[:FIRST_FEW].cast(kind)
    return text.cast(kind)


def characters(text: pa.Array) -> bytes:
    """All the cells' bytes, and maybe more: what isn't in there is in no cell."""
    _, offsets, data = text.buffers()
    if not (len(text) and data):
        return b""
    width = 4 if isinstance(text, pa.StringArray) else 8
    ends = np.frombuffer(offsets, f"i{width}", len(text) + 1, text.offset * width)
    return bytes(memoryview(data)[ends[0] : ends[-1]])


def matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return as_numpy(pc.match_substring_regex(text, pattern).fill_null(False))


def as_numpy(array: pa.Array) -> NDArray[Any]:
    """Nulls in an array of floats become NaN."""
    return np.asarray(array.to_numpy(zero_copy_only=False))
