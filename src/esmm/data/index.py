"""A hash table over Arrow strings, which finds ids without making a Python object of each."""

import secrets

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.ids import TEXT, spelled
from esmm.data.text import Distinct, as_numpy
from esmm.jit import inlined, kernel

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int64]
Codes = NDArray[np.int32]


class Index:
    """Gives each of the distinct, spelled `ids` its place counted from 1, and any other id 0."""

    def __init__(self, ids: pa.Array) -> None:
        self._salt = secrets.randbits(62)  # so that no log can be made whose ids all collide
        self._strings = _buffers(ids)
        self._slots = np.zeros(1 << (2 * len(ids)).bit_length(), np.int32)
        _insert(self._slots, *self._strings, as_numpy(ids.is_valid()), self._salt)

    def codes(self, ids: pa.Array | Distinct) -> Codes:
        """A `Distinct` is spelled already. Most raw ids are too, so they are tried as they are."""
        if isinstance(ids, Distinct):
            return self._find(ids.values)[ids.of_row]
        if isinstance(ids, pa.IntegerArray):
            return self._find(ids.cast(pa.large_string()))
        if not isinstance(ids, TEXT):
            return self.codes(spelled(ids))
        if not (codes := self._find(ids)).all():
            others = np.flatnonzero(codes == 0)
            codes[others] = self.codes(spelled(ids.take(others)))
        return codes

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
