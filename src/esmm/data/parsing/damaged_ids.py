"""Unknown ids that are known ones in another spelling: matched where that is safe, else named."""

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
    by_part,
    has_lost_digits,
    with_plain_numbers,
    with_plain_times,
)
from esmm.data.parsing.text import as_numpy, characters, matches
from esmm.runtime import progress

SAMPLE = 1000  # ids
RANDOM_CASE = 0.3  # above this share of ids like "x7Kq", letter case tells ids apart
CASE_TWINS = 0.02  # and so it does above this share of ids that differ in nothing else
FEW_IDS, LONG_ID = 50, 8  # among more ids, shorter ones differ only in case by chance

Codes = NDArray[np.int32]
Flags = NDArray[np.bool_] | np.bool_
Find = Callable[[pa.Array], Codes]
Rewrite = Callable[[pa.Array], pa.Array]


def retry_unknown(ids: pa.Array, codes: Codes, find: Find) -> None:
    """Put what `find` gives in place of the `codes` that are 0."""
    if (known := np.count_nonzero(codes)) < len(codes):
        unknown = (codes == 0).nonzero()[0]
        codes[unknown] = find(ids.take(unknown) if known else ids)


class NormalForm:
    """The known ids, found by what `rewrite` makes of them."""

    def __init__(self, known: pa.Array, rewrite: Rewrite, finder: Callable[[pa.Array], Find]):
        rewritten = rewrite(known)
        self._rewrite, self._find = rewrite, finder(rewritten)
        # By code: whether several known ids have this form.
        self.is_shared = np.bincount(self._find(rewritten.drop_null()), minlength=1) > 1

    def codes(self, ids: pa.Array) -> Codes:
        return self._find(self._rewrite(ids))


class DamagedIds:
    """Most unknown ids are simply new, so each kind of damage is first ruled out by a quick test.

    `find` gives the codes of `known` ids, and `finder` makes such a function for other ids.
    """

    def __init__(
        self, known: pa.Array, column: str, find: Find, finder: Callable[[pa.Array], Find]
    ) -> None:
        self._known, self._column, self._find, self._finder = known, column, find, finder
        self._forms: dict[Rewrite, NormalForm] = {}
        self._warnings: dict[str, str] = {}

    @cached_property
    def may_be_whole_numbers(self) -> bool:
        """Whether an integer can be a known id that is written in another way."""
        return self._has_padded or self._has_values

    def codes(self, unknown: pa.Array) -> Codes:
        """Of distinct, spelled ids that `find` didn't find. 0 where they stay unknown."""
        codes = np.zeros(len(unknown), np.int32)
        for repair in self._repairs(unknown):
            retry_unknown(unknown, codes, repair)
        return codes

    def _repairs(self, unknown: pa.Array) -> Iterator[Find]:
        if not (text := characters(unknown)):
            return
        if self._has_values:
            yield self._by_value
        if b"e+" in text or b"E+" in text or (b"." in text and self._has_numbers):
            yield self._by_digits
        if self._has_padded or (self._has_numbers and _may_be_padded(unknown, text)):
            yield self._by_zeros
        if not text.isascii():
            yield self._by_unicode_form
        if self._cases and len(self._cases | _cases(text)) > 1:
            yield self._by_case

    def _by_value(self, ids: pa.Array) -> Codes:
        """Times and decimals, whose text differs with their unit or scale."""
        # Version 17.10 follows 17.9, and is not 17.1.
        is_version = self._find(pc.replace_substring_regex(ids, r"\.10$", ".9")) > 0
        is_safe = ~is_version & (not self._has_versions)
        return self._matched(ids, _plain_values, is_safe, "in how a number or a time is written")

    def _by_digits(self, ids: pa.Array) -> Codes:
        """Whole numbers that were written as floats."""
        if (lost := has_lost_digits(ids)).any():
            self._warn(
                "that have lost digits",
                f"{ids[int(lost.argmax())].as_py()!r}. They count as unseen. Export the column as "
                "text, and keep it from being read as floats",
            )
        return self._find(with_plain_numbers(ids, trim=False))

    def _by_zeros(self, ids: pa.Array) -> Codes:
        """Only among codes of one width is 2134 certain to be 02134."""
        lengths = as_numpy(pc.binary_length(ids))
        if (lengths == self._code_width).all():
            return np.zeros(len(ids), np.int32)
        return self._matched(ids, _without_zeros, lengths < self._code_width, "in leading zeros")

    def _by_unicode_form(self, ids: pa.Array) -> Codes:
        return np.maximum(*(self._find(pc.utf8_normalize(ids, form)) for form in ("NFC", "NFD")))

    def _by_case(self, ids: pa.Array) -> Codes:
        if self._is_case_sensitive and len(self._known) > FEW_IDS:
            has_one_case = pc.or_(pc.utf8_is_lower(ids), pc.utf8_is_upper(ids))
            if has_one_case.true_count:
                is_long = as_numpy(pc.utf8_length(ids)) >= LONG_ID
                suspects = ids.filter(as_numpy(has_one_case) & is_long)
                self._matched(suspects, _caseless, np.False_, "in letter case")
            return np.zeros(len(ids), np.int32)
        return self._matched(
            ids, _caseless, np.bool_(not self._is_case_sensitive), "in letter case"
        )

    def _matched(self, ids: pa.Array, rewrite: Rewrite, is_safe: Flags, difference: str) -> Codes:
        form = self._form(rewrite)
        codes = form.codes(ids)
        if not np.count_nonzero(codes):
            return codes
        if (doubtful := (codes > 0) & (form.is_shared[codes] | ~is_safe)).any():
            at = int(doubtful.argmax())
            self._warn(
                f"that differ from known ones only {difference}",
                f"{ids[at].as_py()!r} beside {self._known[int(codes[at]) - 1].as_py()!r}. They may "
                "be other ids, so they count as unseen. If they are the same, spell them alike",
            )
            codes[doubtful] = 0
        return codes

    def _form(self, rewrite: Rewrite) -> NormalForm:
        if rewrite not in self._forms:
            self._forms[rewrite] = NormalForm(self._known, rewrite, self._finder)
        return self._forms[rewrite]

    def _warn(self, damage: str, example: str) -> None:
        """Always with the first example, so that a loop of small calls repeats one warning."""
        subject = f"Column {self._column!r}" if self._column else "A key column"
        message = f"{subject} has ids {damage}, such as {example}."
        progress.warn(self._warnings.setdefault(damage, message))

    @cached_property
    def _sample(self) -> pa.Array:
        """Of the known ids, or of their parts where they are keys of several columns."""
        ids = self._known.take(np.arange(0, len(self._known), len(self._known) // SAMPLE + 1))
        return pc.split_pattern(ids, KEY_SEPARATOR).flatten()

    @cached_property
    def _has_numbers(self) -> bool:
        return bool(pc.ascii_is_decimal(self._sample).true_count)

    @cached_property
    def _has_values(self) -> bool:
        return bool(matches(self._sample, rf"^-?\d+\.\d+$|{SCIENTIFIC}|{ISO_TIME}").any())

    @cached_property
    def _has_versions(self) -> bool:
        return bool(matches(self._sample, r"^\d+\.\d+\.\d").any())

    @cached_property
    def _has_padded(self) -> bool:
        starts = self._known.filter(pc.starts_with(self._known, "0"))
        return any(matches(ids, r"^0\d+$").any() for ids in (self._sample, starts))

    @cached_property
    def _code_width(self) -> int:
        """0 unless some ids are padded with zeros, and all that are digits have one width."""
        if not self._has_padded:
            return 0
        widths = pc.binary_length(self._known.filter(pc.ascii_is_decimal(self._known))).unique()
        return int(widths[0].as_py()) if len(widths) == 1 else 0

    @cached_property
    def _cases(self) -> set[str]:
        return _cases(characters(self._known))

    @cached_property
    def _is_case_sensitive(self) -> bool:
        if matches(self._sample, r"^\S*[a-z]\d*[A-Z]\S*$").mean() > RANDOM_CASE:
            return True
        return bool(self._form(_caseless).is_shared.sum() > CASE_TWINS * len(self._known))


def _cases(text: bytes) -> set[str]:
    """The letter cases that the text may have."""
    if not text.isascii():
        return {"lower", "upper"}
    return {
        case for case, same in (("lower", text.upper()), ("upper", text.lower())) if same != text
    }


def _may_be_padded(ids: pa.Array, text: bytes) -> bool:
    return f"{KEY_SEPARATOR}0".encode() in text or bool(pc.starts_with(ids, "0").true_count)


def _plain_values(ids: pa.Array) -> pa.Array:
    return with_plain_times(with_plain_numbers(ids, trim=True))


def _without_zeros(ids: pa.Array) -> pa.Array:
    return by_part(ids, lambda parts: pc.replace_substring_regex(parts, r"^0+(\d+)$", r"\1"))


def _caseless(ids: pa.Array) -> pa.Array:
    if characters(ids).isascii():
        return pc.ascii_upper(ids)
    # Upper case joins the two Greek sigmas, and Python's writes a sharp s as two letters.
    return pc.utf8_upper(pc.utf8_normalize(pc.replace_substring(ids, "ß", "ss"), "NFD"))
