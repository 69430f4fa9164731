"""A streaming parser for JSON records, so that a file of any size takes little memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO

from esmm.data.readers.textfile import LONGEST_LINE
from esmm.errors import DataError, excerpt

Record = dict[str, Any]

# Numbers stay as text, so that neither a 64-bit id nor a late 1.6 among integers is rounded.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).raw_decode
_RECORDS_BEGIN = re.compile(r"\[\s*\{")
_TABLE_KEYS = {"data", "rows", "records", "results"}
_REMEDY = (
    "Write one object for each row, one after another or in one array, as pandas' "
    'to_json(orient="records") does.'
)


class JsonRecords:
    """Iterates over consecutive objects, arrays of objects, or an array wrapped in one object."""

    def __init__(self, file: TextIO, name: str, *, is_lines: bool) -> None:
        """`is_lines` says that the file is named as JSON Lines, so a lone object is a row."""
        self._file, self._name, self._is_lines = file, name, is_lines
        self._text, self._has_more = "", True
        # The next character to read and the start of the last value, as indices into `_text`.
        self._position = self._value_start = 0
        self._lines_before = self._characters_before = 0

    @property
    def line(self) -> int:
        """The line on which the last record began."""
        return self._lines_before + self._text.count("\n", 0, self._value_start) + 1

    @property
    def characters(self) -> int:
        """The number of characters consumed so far."""
        return self._characters_before + self._position

    def __iter__(self) -> Iterator[Record]:
        if self._peek() == "{" and self._is_wrapper():
            yield from self._wrapped_records()
        while token := self._peek():
            if token == "[":
                yield from self._array()
            else:
                yield self._record()

    def _is_wrapper(self) -> bool:
        """Whether the first object wraps the table, as {"data": [...]} does, and is not a row."""
        try:
            first, end = _decode(self._text, self._position)
        except (ValueError, RecursionError):  # The object may be too long for the buffer.
            return self._has_more and not self._is_lines
        if end - self._position > LONGEST_LINE:
            return not self._is_lines
        if self._has_more or self._text[end:].strip():
            return False
        values = list(first.values())
        tables = [key for key, value in first.items() if _is_table(key, value)]
        if tables and (len(first) == 1 or _TABLE_KEYS.intersection(tables)):
            return not self._is_lines
        is_indexed = _is_list_of(values, dict) and len({tuple(value) for value in values}) == 1
        # It may instead be a row whose only column is a record.
        if len(values) == 1 and is_indexed:
            is_indexed = not self._is_lines and all(map(str.isdecimal, values[0]))
        is_listed = _is_list_of(values, list) and not self._is_lines
        if is_indexed or is_listed:
            raise DataError(f"{self._name} holds a table by columns or by index. {_REMEDY}")
        return False

    def _wrapped_records(self) -> Iterator[Record]:
        """Yield the wrapped array's records, and skip metadata such as a schema or a count."""
        has_table, token = False, self._expect("{")
        while token != "}":
            self._peek()
            key = self._value()
            self._expect(":")
            self._peek()
            if not _RECORDS_BEGIN.match(self._text, self._position):
                has_table |= _is_table(key, self._value())
            elif has_table:
                raise DataError(
                    f"{self._name} has a second array of records, {excerpt(key)}. Save each table "
                    "in a file of its own."
                )
            else:
                has_table = True
                yield from self._array()
            token = self._expect(",}")
        if not has_table:
            raise DataError(f"{self._name} is one long object with no array of rows. {_REMEDY}")
        if self._peek():
            self._value_start = self._position
            self._refuse("follows the object that holds the table.")

    def _array(self) -> Iterator[Record]:
        token = self._expect("[")
        if self._peek() == "]":
            token = self._expect("]")
        while token != "]":
            self._peek()
            yield self._record()
            token = self._expect(",]")

    def _record(self) -> Record:
        if not isinstance(record := self._value(), dict):
            self._refuse("is not one whole JSON object.")
        return record

    def _value(self) -> Any:
        """Decode the value at the current position. `_peek` must have been called first."""
        self._value_start = self._position
        try:
            value, self._position = _decode(self._text, self._position)
        except (ValueError, RecursionError):
            if self._has_more and self._text.find("\n", self._position) < 0:
                self._refuse_length()
            self._refuse("is not one whole JSON object.")
        if self._position - self._value_start > LONGEST_LINE:
            self._refuse_length()
        return value

    def _expect(self, tokens: str) -> str:
        """Consume and return the next character, which must be one of `tokens`."""
        if not (token := self._peek()):
            raise DataError(f"{self._name} is cut short: it ends before its closing {tokens[-1]}")
        if token not in tokens:
            self._value_start = self._position
            self._refuse(f"stands where JSON needs {' or '.join(map(repr, tokens))}.")
        self._position += 1
        return token

    def _peek(self) -> str:
        """Return the next character that is not a space, and buffer a whole record after it."""
        while True:
            text, position = self._text, self._position
            while position < len(text) and text[position].isspace():
                position += 1
            self._position = position
            if not self._has_more or len(text) - position > LONGEST_LINE:
                return text[position : position + 1]
            self._lines_before += self._text.count("\n", 0, self._position)
            self._characters_before += self._position
            chunk = self._file.read(LONGEST_LINE)
            self._text, self._position, self._has_more = (
                self._text[self._position :] + chunk,
                0,
                bool(chunk),
            )

    def _refuse_length(self) -> NoReturn:
        self._refuse(f"is broken, or over {LONGEST_LINE >> 20} MB, the limit for a record.")

    def _refuse(self, problem: str) -> NoReturn:
        text = self._text[self._value_start : self._value_start + 100].partition("\n")[0].strip()
        raise DataError(
            f"{self._name}, line {self.line:,}: {excerpt(text)} {problem} {_REMEDY}"
        ) from None


def _is_table(key: str, value: Any) -> bool:
    return _is_list_of(value, dict) or (value == [] and key in _TABLE_KEYS)


def _is_list_of(value: Any, item_type: type) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, item_type) for item in value)
    )
