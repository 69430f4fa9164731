"""A hash table over Arrow strings, which finds ids without making a Python object of each."""

import secrets
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.damaged_ids import DamagedIds, Find, retry_unknown
from esmm.data.parsing.ids import TEXT, spelled
from esmm.data.parsing.text import Distinct, as_numpy, matches
from esmm.jit import inlined, kernel

SPARSEST = 4  # a table by number may be so many times as large as the hash table

UUID = r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
BARE_UUID = r"^[0-9a-f]{32}$"
_WHOLE = pa.int64()
_LARGEST = pa.scalar(2**63 - 1, pa.decimal128(19))

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int64]
Codes = NDArray[np.int32]


class Index:
    """Gives each of the distinct, spelled `ids` its place counted from 1, and any other id 0.

    An id that is plainly a known one in a damaged spelling is found too. Warnings name `column`.
    """

    def __init__(self, ids: pa.Array, column: str = "") -> None:
        self._column = column
        self._salt = secrets.randbits(62)  # so that no log can be made whose ids all collide
        self._ids, self._strings = ids, _buffers(ids)
        self._slots = np.zeros(1 << (2 * len(ids)).bit_length(), np.int32)
        _insert(self._slots, *self._strings, as_numpy(ids.is_valid()), self._salt)

    def codes(self, ids: pa.Array | Distinct) -> Codes:
        """A `Distinct` is spelled already. Most raw ids are too, so they are tried as they are."""
        if isinstance(ids, Distinct):
            codes = self._find(ids.values)
            if np.count_nonzero(codes) < len(codes) and self._has_bare_uuids:
                bare = self._find(pc.replace_substring(ids.values, "-", ""))
                codes = np.where((codes == 0) & matches(ids.values, UUID), bare, codes)
            retry_unknown(ids.values, codes, self._damaged.codes)
            return codes[ids.of_row]
        if isinstance(ids, pa.IntegerArray):
            if ids.type == _WHOLE and not ids.null_count and self._by_number is not None:
                codes = _find_numbers(ids.to_numpy(), *self._by_number)
            else:
                codes = self._find(ids.cast(pa.large_string()))
            is_final = not self._damaged.may_be_whole_numbers or codes.all()
            return codes if is_final else self.codes(spelled(ids))
        if not isinstance(ids, TEXT):
            return self.codes(spelled(ids))
        codes = self._find(ids)
        retry_unknown(ids, codes, lambda unknown: self.codes(spelled(unknown)))
        return codes

    def numbers(self) -> tuple[NDArray[np.int64], Codes]:
        """The ids that an int64 can spell, and their codes."""
        places = np.flatnonzero(matches(self._ids, r"^(0|-?[1-9][0-9]{0,18})$"))
        digits = self._ids.take(places).cast(pa.decimal128(19))
        fits = as_numpy(pc.less_equal(pc.abs(digits), _LARGEST))
        return as_numpy(digits.filter(fits).cast(_WHOLE)), (places[fits] + 1).astype(np.int32)

    @cached_property
    def _damaged(self) -> DamagedIds:
        return DamagedIds(self._ids, self._column, self._find, self._finder)

    def _finder(self, ids: pa.Array) -> Find:
        return self._find if ids.equals(self._ids) else Index(ids)._find

    @cached_property
    def _has_bare_uuids(self) -> bool:
        """Without dashes, as models before format 3 hold typed ones."""
        return bool(matches(self._ids, BARE_UUID).any())

    @cached_property
    def _by_number(self) -> tuple[int, Codes] | None:
        """The lowest id and each one's code from there on, where they lie close together."""
        numbers, codes = self.numbers()
        lowest, highest = (int(numbers.min()), int(numbers.max())) if len(numbers) else (0, 0)
        if highest - lowest > SPARSEST * len(self._slots):
            return None
        table = np.zeros(highest - lowest + 1, np.int32)
        table[numbers - lowest] = codes
        return lowest, table

    def _find(self, ids: pa.Array) -> Codes:
        return _find(self._slots, *self._strings, *_buffers(ids), self._salt)


def _buffers(text: pa.Array) -> tuple[Offsets, Bytes]:
    """Always of the same types, so that the kernels are compiled once."""
    if not len(text):
        return np.zeros(1, np.int64), np.frombuffer(b"", np.uint8)
    text = text.fill_null("") if text.null_count else text
    (_, offsets, characters), width = text.buffers(), 4 if isinstance(text, pa.StringArray) else 8
    ends = np.frombuffer(offsets, f"i{width}", len(text) + 1, text.offset * width)
    return ends.astype(np.int64), np.frombuffer(
        memoryview(characters or b"").toreadonly(), np.uint8
    )


@inlined
def _hash(data: Bytes, start: int, end: int, salt: int) -> int:
    """FNV-1a, with the well-mixed high bits brought down."""
    state = salt
    for at in range(start, end):
        state = (state ^ data[at]) * 0x100000001B3
    return ((state ^ (state >> 29)) * 0x2545F4914F6CDD1D) >> 32


@kernel
def _insert(slots: Codes, ends: Offsets, data: Bytes, valid: NDArray[np.bool_], salt: int) -> None:
    last = len(slots) - 1
    for index in range(len(valid)):
        if valid[index]:
            slot = _hash(data, ends[index], ends[index + 1], salt) & last
            while slots[slot]:
                slot = (slot + 1) & last
            slots[slot] = index + 1


@kernel
def _find_numbers(numbers: NDArray[np.int64], lowest: int, table: Codes) -> Codes:
    codes = np.zeros(len(numbers), np.int32)
    for row, number in enumerate(numbers):
        if lowest <= number <= lowest + (len(table) - 1):
            codes[row] = table[number - lowest]
    return codes


@kernel
def _find(
    slots: Codes, known_ends: Offsets, known: Bytes, ends: Offsets, data: Bytes, salt: int
) -> Codes:
    codes, last = np.empty(len(ends) - 1, np.int32), len(slots) - 1
    for row in range(len(codes)):
        start, length = ends[row], ends[row + 1] - ends[row]
        slot = _hash(data, start, start + length, salt) & last
        while slots[slot]:
            other, same = known_ends[slots[slot] - 1], 0
            if known_ends[slots[slot]] - other == length:
                while same < length and known[other + same] == data[start + same]:
                    same += 1
                if same == length:
                    break
            slot = (slot + 1) & last
        codes[row] = slots[slot]
    return codes
