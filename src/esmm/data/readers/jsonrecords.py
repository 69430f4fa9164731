"""The records of a JSON text, one at a time, so that a file of any size takes little memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO

from esmm.data.readers.textfile import LONGEST_LINE
from esmm.errors import DataError, excerpt

Record = dict[str, Any]

# Numbers stay as written, so that neither a 64-bit id nor a late 1.6 among integers is rounded.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).raw_decode
_RECORDS_BEGIN = re.compile(r"\[\s*\{")
_TABLE_KEYS = {"data", "rows", "records", "results"}
_REMEDY = (
    "Write one object for each row, one after another or in one array, as pandas' "
    'to_json(orient="records") does.'
)


class JsonRecords:
    """Objects one after another, arrays of them, or one object that wraps such an array."""

    def __init__(self, file: TextIO, name: str, *, is_lines: bool) -> None:
        """`is_lines` says that the file is named as JSON Lines, so that a lone object is a row."""
        self._file, self._name, self._is_lines = file, name, is_lines
        self._text, self._has_more = "", True
        self._at = self._start = 0  # in `_text`: the next character, and the last value's first
        self._lines_before = self._characters_before = 0

    @property
    def line(self) -> int:
        """Where the last record began."""
        return self._lines_before + self._text.count("\n", 0, self._start) + 1

    @property
    def characters(self) -> int:
        """How many have been read."""
        return self._characters_before + self._at

    def __iter__(self) -> Iterator[Record]:
        if self._peek() == "{" and self._is_wrapper():
            yield from self._wrapped()
        while mark := self._peek():
            if mark == "[":
                yield from self._array()
            else:
                yield self._record()

    def _is_wrapper(self) -> bool:
        try:
            first, end = _decode(self._text, self._at)
        except (ValueError, RecursionError):  # it may be too long to hold
            return self._has_more and not self._is_lines
        if end - self._at > LONGEST_LINE:
            return not self._is_lines
        if self._has_more or self._text[end:].strip():
            return False
        values = list(first.values())
        tables = [key for key, value in first.items() if _is_table(key, value)]
        if tables and (len(first) == 1 or _TABLE_KEYS.intersection(tables)):
            return not self._is_lines
        is_indexed = _is_list_of(values, dict) and len({tuple(value) for value in values}) == 1
        if len(values) == 1 and is_indexed:  # else a row whose only column is a record
            is_indexed = not self._is_lines and all(map(str.isdecimal, values[0]))
        is_listed = _is_list_of(values, list) and not self._is_lines
        if is_indexed or is_listed:
            raise DataError(f"{self._name} holds a table by columns or by index. {_REMEDY}")
        return False

    def _wrapped(self) -> Iterator[Record]:
        """What stands beside the array is about the file, such as a schema or a count."""
        has_table, mark = False, self._take("{")
        while mark != "}":
            self._peek()
            key = self._value()
            self._take(":")
            self._peek()
            if not _RECORDS_BEGIN.match(self._text, self._at):
                has_table |= _is_table(key, self._value())
            elif has_table:
                raise DataError(
                    f"{self._name} has a second array of records, {excerpt(key)}. Save each table "
                    "in a file of its own."
                )
            else:
                has_table = True
                yield from self._array()
            mark = self._take(",}")
        if not has_table:
            raise DataError(f"{self._name} is one long object with no array of rows. {_REMEDY}")
        if self._peek():
            self._start = self._at
            self._refuse("follows the object that holds the table.")

    def _array(self) -> Iterator[Record]:
        mark = self._take("[")
        if self._peek() == "]":
            mark = self._take("]")
        while mark != "]":
            self._peek()
            yield self._record()
            mark = self._take(",]")

    def _record(self) -> Record:
        if not isinstance(record := self._value(), dict):
            self._refuse("is not one whole JSON object.")
        return record

    def _value(self) -> Any:
        """The one that `_peek` has come to."""
        self._start = self._at
        try:
            value, self._at = _decode(self._text, self._at)
        except (ValueError, RecursionError):
            if self._has_more and self._text.find("\n", self._at) < 0:
                self._refuse_length()
            self._refuse("is not one whole JSON object.")
        if self._at - self._start > LONGEST_LINE:
            self._refuse_length()
        return value

    def _take(self, marks: str) -> str:
        if not (mark := self._peek()):
            raise DataError(f"{self._name} is cut short: it ends before its closing {marks[-1]}")
        if mark not in marks:
            self._start = self._at
            self._refuse(f"stands where JSON needs {' or '.join(map(repr, marks))}.")
        self._at += 1
        return mark

    def _peek(self) -> str:
        """The next character that is no space, with a record's worth of text read after it."""
        while True:
            text, at = self._text, self._at
            while at < len(text) and text[at].isspace():
                at += 1
            self._at = at
            if not self._has_more or len(text) - at > LONGEST_LINE:
                return text[at : at + 1]
            self._lines_before += self._text.count("\n", 0, self._at)
            self._characters_before += self._at
            more = self._file.read(LONGEST_LINE)
            self._text, self._at, self._has_more = self._text[self._at :] + more, 0, bool(more)

    def _refuse_length(self) -> NoReturn:
        self._refuse(f"is broken, or over {LONGEST_LINE >> 20} MB, the limit for a record.")

    def _refuse(self, problem: str) -> NoReturn:
        text = self._text[self._start : self._start + 100].partition("\n")[0].strip()
        raise DataError(
            f"{self._name}, line {self.line:,}: {excerpt(text)} {problem} {_REMEDY}"
        ) from None


def _is_table(key: str, value: Any) -> bool:
    return _is_list_of(value, dict) or (value == [] and key in _TABLE_KEYS)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)
