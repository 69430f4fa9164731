"""Recognising known ids whose spelling was damaged, such as by a spreadsheet dropping zeros.

A damaged id is matched to the known one where that is safe. Otherwise it is reported in a warning.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.ids import (
    ISO_TIME,
    KEY_SEPARATOR,
    SCIENTIFIC,
    has_lost_digits,
    map_components,
    with_canonical_numbers,
    with_canonical_times,
)
from esmm.data.parsing.text import as_numpy, characters, matches
from esmm.runtime import progress

SAMPLE_IDS = 1000
# Ids are case-sensitive if more than the first share look like "x7Kq", or if more than the second
# share differ from another id only in case.
MIXED_CASE_SHARE = 0.3
CASE_COLLISION_SHARE = 0.02
# Among more than FEW_IDS ids, those shorter than LONG_ID can differ only in case by chance.
FEW_IDS, LONG_ID = 50, 8

Codes = NDArray[np.int32]  # positions among the known ids, counted from 1; 0 means unknown
Flags = NDArray[np.bool_] | np.bool_
Find = Callable[[pa.Array], Codes]
Rewrite = Callable[[pa.Array], pa.Array]


def retry_unknown(ids: pa.Array, codes: Codes, find: Find) -> None:
    """Look up the ids whose code is 0 again with `find`, and update `codes` in place."""
    if (known_count := np.count_nonzero(codes)) < len(codes):
        unknown = (codes == 0).nonzero()[0]
        codes[unknown] = find(ids.take(unknown) if known_count else ids)


class NormalForm:
    """A lookup that applies `rewrite` to both the known ids and the queries before comparing."""

    def __init__(self, known: pa.Array, rewrite: Rewrite, make_find: Callable[[pa.Array], Find]):
        rewritten = rewrite(known)
        self._rewrite, self._find = rewrite, make_find(rewritten)
        # For each code, this says whether several known ids have the same normal form.
        self.is_shared = np.bincount(self._find(rewritten.drop_null()), minlength=1) > 1

    def codes(self, ids: pa.Array) -> Codes:
        return self._find(self._rewrite(ids))


class DamagedIds:
    """Tries repairs on the ids that an exact lookup did not find.

    Most unknown ids are simply new, so a quick test first rules out each kind of damage. `find` is
    the exact lookup in `known`, and `make_find` builds such a lookup over other ids.
    """

    def __init__(
        self, known: pa.Array, column: str, find: Find, make_find: Callable[[pa.Array], Find]
    ) -> None:
        self._known, self._column, self._find, self._make_find = known, column, find, make_find
        self._forms: dict[Rewrite, NormalForm] = {}
        self._warnings: dict[str, str] = {}

    @cached_property
    def may_be_whole_numbers(self) -> bool:
        """Whether an integer could match a known id that is written differently, such as 007."""
        return self._has_zero_padding or self._has_decimals_or_times

    def codes(self, unknown: pa.Array) -> Codes:
        """Look up canonical ids that `find` missed. Those still unknown get 0."""
        codes = np.zeros(len(unknown), np.int32)
        for repair in self._repairs(unknown):
            retry_unknown(unknown, codes, repair)
        return codes

    def _repairs(self, unknown: pa.Array) -> Iterator[Find]:
        if not (text := characters(unknown)):
            return
        if self._has_decimals_or_times:
            yield self._by_value
        if b"e+" in text or b"E+" in text or (b"." in text and self._has_numbers):
            yield self._by_digits
        if self._has_zero_padding or (self._has_numbers and _may_be_padded(unknown, text)):
            yield self._by_zeros
        if not text.isascii():
            yield self._by_unicode_form
        if self._letter_cases and len(self._letter_cases | _letter_cases(text)) > 1:
            yield self._by_case

    def _by_value(self, ids: pa.Array) -> Codes:
        """Match times and decimals, whose text depends on their unit or scale."""
        # Version 17.10 follows 17.9, and is not the number 17.1.
        is_version = self._find(pc.replace_substring_regex(ids, r"\.10$", ".9")) > 0
        is_safe = ~is_version & (not self._has_versions)
        return self._match_normal_form(
            ids, _canonical_values, is_safe, "in how a number or a time is written"
        )

    def _by_digits(self, ids: pa.Array) -> Codes:
        """Match whole numbers that were written as floats."""
        if (lost := has_lost_digits(ids)).any():
            self._warn(
                "that have lost digits",
                f"{ids[int(lost.argmax())].as_py()!r}. They count as unseen. Export the column as "
                "text, and keep it from being read as floats",
            )
        return self._find(with_canonical_numbers(ids, trim=False))

    def _by_zeros(self, ids: pa.Array) -> Codes:
        """Match ids regardless of leading zeros. This is safe only if all codes have one width."""
        lengths = as_numpy(pc.binary_length(ids))
        if (lengths == self._code_width).all():
            return np.zeros(len(ids), np.int32)
        return self._match_normal_form(
            ids, _without_zeros, lengths < self._code_width, "in leading zeros"
        )

    def _by_unicode_form(self, ids: pa.Array) -> Codes:
        return np.maximum(*(self._find(pc.utf8_normalize(ids, form)) for form in ("NFC", "NFD")))

    def _by_case(self, ids: pa.Array) -> Codes:
        if self._is_case_sensitive and len(self._known) > FEW_IDS:
            has_one_case = pc.or_(pc.utf8_is_lower(ids), pc.utf8_is_upper(ids))
            if has_one_case.true_count:
                is_long = as_numpy(pc.utf8_length(ids)) >= LONG_ID
                suspects = ids.filter(as_numpy(has_one_case) & is_long)
                self._match_normal_form(suspects, _caseless, np.False_, "in letter case")
            return np.zeros(len(ids), np.int32)
        return self._match_normal_form(
            ids, _caseless, np.bool_(not self._is_case_sensitive), "in letter case"
        )

    def _match_normal_form(
        self, ids: pa.Array, rewrite: Rewrite, is_safe: Flags, difference: str
    ) -> Codes:
        """Match ids after `rewrite`. An unsafe or ambiguous match gives a warning and code 0."""
        form = self._form(rewrite)
        codes = form.codes(ids)
        if not np.count_nonzero(codes):
            return codes
        if (is_ambiguous := (codes > 0) & (form.is_shared[codes] | ~is_safe)).any():
            first = int(is_ambiguous.argmax())
            unknown_id, known_id = ids[first].as_py(), self._known[int(codes[first]) - 1].as_py()
            self._warn(
                f"that differ from known ones only {difference}",
                f"{unknown_id!r} beside {known_id!r}. They may be other ids, so they count as "
                "unseen. If they are the same, spell them alike",
            )
            codes[is_ambiguous] = 0
        return codes

    def _form(self, rewrite: Rewrite) -> NormalForm:
        if rewrite not in self._forms:
            self._forms[rewrite] = NormalForm(self._known, rewrite, self._make_find)
        return self._forms[rewrite]

    def _warn(self, damage: str, example: str) -> None:
        """Warn with the first example seen, so that a loop of small calls repeats one message."""
        subject = f"Column {self._column!r}" if self._column else "A key column"
        message = f"{subject} has ids {damage}, such as {example}."
        progress.warn(self._warnings.setdefault(damage, message))

    @cached_property
    def _sample(self) -> pa.Array:
        """A sample of the known ids, with composite keys split into their components."""
        ids = self._known.take(np.arange(0, len(self._known), len(self._known) // SAMPLE_IDS + 1))
        return pc.split_pattern(ids, KEY_SEPARATOR).flatten()

    @cached_property
    def _has_numbers(self) -> bool:
        return bool(pc.ascii_is_decimal(self._sample).true_count)

    @cached_property
    def _has_decimals_or_times(self) -> bool:
        return bool(matches(self._sample, rf"^-?\d+\.\d+$|{SCIENTIFIC}|{ISO_TIME}").any())

    @cached_property
    def _has_versions(self) -> bool:
        return bool(matches(self._sample, r"^\d+\.\d+\.\d").any())

    @cached_property
    def _has_zero_padding(self) -> bool:
        leading_zero = self._known.filter(pc.starts_with(self._known, "0"))
        return any(matches(ids, r"^0\d+$").any() for ids in (self._sample, leading_zero))

    @cached_property
    def _code_width(self) -> int:
        """The length that all numeric ids share if they are zero-padded, and otherwise 0."""
        if not self._has_zero_padding:
            return 0
        widths = pc.binary_length(self._known.filter(pc.ascii_is_decimal(self._known))).unique()
        return int(widths[0].as_py()) if len(widths) == 1 else 0

    @cached_property
    def _letter_cases(self) -> set[str]:
        return _letter_cases(characters(self._known))

    @cached_property
    def _is_case_sensitive(self) -> bool:
        if matches(self._sample, r"^\S*[a-z]\d*[A-Z]\S*$").mean() > MIXED_CASE_SHARE:
            return True
        return bool(self._form(_caseless).is_shared.sum() > CASE_COLLISION_SHARE * len(self._known))


def _letter_cases(text: bytes) -> set[str]:
    """Return which of "lower" and "upper" case the text may contain."""
    if not text.isascii():
        return {"lower", "upper"}
    return {
        case
        for case, converted in (("lower", text.upper()), ("upper", text.lower()))
        if converted != text
    }


def _may_be_padded(ids: pa.Array, text: bytes) -> bool:
    return f"{KEY_SEPARATOR}0".encode() in text or bool(pc.starts_with(ids, "0").true_count)


def _canonical_values(ids: pa.Array) -> pa.Array:
    return with_canonical_times(with_canonical_numbers(ids, trim=True))


def _without_zeros(ids: pa.Array) -> pa.Array:
    return map_components(ids, lambda parts: pc.replace_substring_regex(parts, r"^0+(\d+)$", r"\1"))


def _caseless(ids: pa.Array) -> pa.Array:
    if characters(ids).isascii():
        return pc.ascii_upper(ids)
    # Upper case unifies the two Greek sigmas. Python's upper case of a sharp s is "SS".
    return pc.utf8_upper(pc.utf8_normalize(pc.replace_substring(ids, "ß", "ss"), "NFD"))
