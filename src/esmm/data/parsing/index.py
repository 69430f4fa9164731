"""A hash table over Arrow strings, which looks ids up without making Python objects of them."""

import secrets
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.damaged_ids import DamagedIds, Find, retry_unknown
from esmm.data.parsing.ids import TEXT, canonical_ids, is_surely_canonical
from esmm.data.parsing.text import Distinct, as_numpy, matches
from esmm.jit import inlined, kernel

# A direct table for integer ids may be this many times as large as the hash table.
MAX_DIRECT_TABLE_RATIO = 4
SMALL_CALL_IDS = 200

UUID = r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
BARE_UUID = r"^[0-9a-f]{32}$"
_INT64 = pa.int64()
_INT64_MAX = pa.scalar(2**63 - 1, pa.decimal128(19))

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int64]
Codes = NDArray[np.int32]


class Index:
    """Maps each of the distinct canonical `ids` to its position from 1, and any other id to 0.

    With `repairs`, a known id with a damaged spelling is found too, where that is safe. Warnings
    name `column`.
    """

    def __init__(self, ids: pa.Array, column: str = "", *, repairs: bool = True) -> None:
        self._column, self._repairs = column, repairs
        # A random salt keeps anyone from crafting a log whose ids all collide.
        self._salt = secrets.randbits(62)
        self._ids, self._strings = ids, _buffers(ids)
        self._slots = np.zeros(1 << (2 * len(ids)).bit_length(), np.int32)
        _insert(self._slots, *self._strings, as_numpy(ids.is_valid()), self._salt)

    def codes(self, ids: pa.Array | Distinct) -> Codes:
        """Look up raw ids, or a `Distinct` of canonical ones.

        Most raw ids are canonical already, so only those that are not found get converted.
        """
        if isinstance(ids, Distinct) and not self._repairs:
            return self._find(ids.values)[ids.of_row]
        if isinstance(ids, Distinct):
            codes = self._find(ids.values)
            if np.count_nonzero(codes) < len(codes) and self._has_bare_uuids:
                bare = self._find(pc.replace_substring(ids.values, "-", ""))
                codes = np.where((codes == 0) & matches(ids.values, UUID), bare, codes)
            retry_unknown(ids.values, codes, self._damaged.codes)
            return codes[ids.of_row]
        if isinstance(ids, pa.IntegerArray):
            if ids.type == _INT64 and not ids.null_count and self._direct_table is not None:
                codes = _find_numbers(ids.to_numpy(), *self._direct_table)
            else:
                codes = self._find(ids.cast(pa.large_string()))
            is_final = not self._damaged.may_be_whole_numbers or codes.all()
            return codes if is_final else self.codes(canonical_ids(ids))
        if not isinstance(ids, TEXT):
            return self.codes(canonical_ids(ids))
        codes = self._find(ids)
        retry_unknown(ids, codes, self._codes_of_unknown)
        return codes

    def exact_codes(self, ids: pa.Array) -> Codes:
        """Look up canonical ids as they are spelled. A null is unknown."""
        return np.where(as_numpy(ids.is_valid()), self._find(ids), 0)

    def _codes_of_unknown(self, ids: pa.Array) -> Codes:
        """Skip the conversion to canonical text if possible, since it dominates a small call."""
        if len(ids) <= SMALL_CALL_IDS and is_surely_canonical(ids) and not self._has_bare_uuids:
            return self._damaged.codes(ids)
        return self.codes(canonical_ids(ids))

    def numbers(self) -> tuple[NDArray[np.int64], Codes]:
        """Return the known ids that fit in an int64, and their codes."""
        positions = np.flatnonzero(matches(self._ids, r"^(0|-?[1-9][0-9]{0,18})$"))
        digits = self._ids.take(positions).cast(pa.decimal128(19))
        fits = as_numpy(pc.less_equal(pc.abs(digits), _INT64_MAX))
        return as_numpy(digits.filter(fits).cast(_INT64)), (positions[fits] + 1).astype(np.int32)

    @cached_property
    def _damaged(self) -> DamagedIds:
        return DamagedIds(self._ids, self._column, self._find, self._make_find)

    def _make_find(self, ids: pa.Array) -> Find:
        return self._find if ids.equals(self._ids) else Index(ids)._find

    @cached_property
    def _has_bare_uuids(self) -> bool:
        """Whether some known ids are UUIDs without dashes, which the dashed form also matches."""
        return bool(matches(self._ids, BARE_UUID).any())

    @cached_property
    def _direct_table(self) -> tuple[int, Codes] | None:
        """The lowest integer id and a table of codes indexed from it, if the ids are dense."""
        numbers, codes = self.numbers()
        lowest, highest = (int(numbers.min()), int(numbers.max())) if len(numbers) else (0, 0)
        if highest - lowest > MAX_DIRECT_TABLE_RATIO * len(self._slots):
            return None
        table = np.zeros(highest - lowest + 1, np.int32)
        table[numbers - lowest] = codes
        return lowest, table

    def _find(self, ids: pa.Array) -> Codes:
        return _find(self._slots, *self._strings, *_buffers(ids), self._salt)


def text_hashes(text: pa.Array) -> NDArray[np.uint64]:
    """Hash each string to 64 bits, in the same way on every machine."""
    return _hash_all(*_buffers(text))


def _buffers(text: pa.Array) -> tuple[Offsets, Bytes]:
    """Return a string array's offsets and bytes in fixed types, so the kernels compile once."""
    if not len(text):
        return np.zeros(1, np.int64), np.frombuffer(b"", np.uint8)
    text = text.fill_null("") if text.null_count else text
    (_, offsets, characters), width = text.buffers(), 4 if isinstance(text, pa.StringArray) else 8
    bounds = np.frombuffer(offsets, f"i{width}", len(text) + 1, text.offset * width)
    return bounds.astype(np.int64), np.frombuffer(
        memoryview(characters or b"").toreadonly(), np.uint8
    )


@inlined
def _fnv(data: Bytes, start: int, end: int, salt: int) -> np.uint64:
    """Hash with FNV-1a, in unsigned arithmetic: Numba leaves signed overflow undefined."""
    state = np.uint64(salt)
    for position in range(start, end):
        state = (state ^ np.uint64(data[position])) * np.uint64(0x100000001B3)
    return state


@inlined
def _hash(data: Bytes, start: int, end: int, salt: int) -> int:
    """Mix a string's hash, and return the high bits, which are the best mixed."""
    state = _fnv(data, start, end, salt)
    mixed = (state ^ (state >> np.uint64(29))) * np.uint64(0x2545F4914F6CDD1D)
    return int(np.int64(mixed >> np.uint64(32)))


@kernel
def _hash_all(offsets: Offsets, data: Bytes) -> NDArray[np.uint64]:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        hashes[row] = _fnv(data, offsets[row], offsets[row + 1], 0x4BF29CE484222325)
    return hashes


@kernel
def _insert(
    slots: Codes, offsets: Offsets, data: Bytes, valid: NDArray[np.bool_], salt: int
) -> None:
    """Fill `slots` by linear probing. A slot holds an id's code, or 0 if it is empty."""
    mask = len(slots) - 1
    for index in range(len(valid)):
        if valid[index]:
            slot = _hash(data, offsets[index], offsets[index + 1], salt) & mask
            while slots[slot]:
                slot = (slot + 1) & mask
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
    slots: Codes, known_offsets: Offsets, known: Bytes, offsets: Offsets, data: Bytes, salt: int
) -> Codes:
    """Probe the hash table for each string in `data`, comparing bytes with the known ids."""
    codes, mask = np.empty(len(offsets) - 1, np.int32), len(slots) - 1
    for row in range(len(codes)):
        start, length = offsets[row], offsets[row + 1] - offsets[row]
        slot = _hash(data, start, start + length, salt) & mask
        while slots[slot]:
            known_start, matched = known_offsets[slots[slot] - 1], 0
            if known_offsets[slots[slot]] - known_start == length:
                while matched < length and known[known_start + matched] == data[start + matched]:
                    matched += 1
                if matched == length:
                    break
            slot = (slot + 1) & mask
        codes[row] = slots[slot]
    return codes
