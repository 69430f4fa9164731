"""Quotes as writers really leave them, rewritten in the one way that Arrow reads (RFC 4180).

Spark escapes a quote with a backslash. Hive quotes nothing, so a cell may just begin with a quote,
and Arrow would take every row up to the next quote as part of that cell.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

BEYOND_CHANCE = 10  # lines of one cell that all look like rows, or such cells that close properly

_DOUBLED = rb'"[^"]*+(?:""[^"]*+)*+"'
_ESCAPED = rb'"[^"\\]*+(?:\\[\s\S][^"\\]*+)*+"'
_UNESCAPED = {b'\\"': b'""', b"\\\\": b"\\"}
_SAMPLE = 1 << 17  # bytes
_LINE_END = re.compile(rb"[\r\n]|\Z")


class AmbiguousQuotesError(Exception):
    """Two quotes could enclose one cell, or be stray characters in different rows."""

    def __init__(self, first_line: int, last_line: int) -> None:
        self.first_line, self.last_line = first_line, last_line  # in the text, from 1


class _Cell(NamedTuple):
    start: int
    end: int
    text: bytes  # without the spaces around it
    is_quoted: bool  # or else its first quote is not closed at the end of a cell


def is_simply_quoted(text: bytes, separator: str) -> bool:
    """Whether Arrow reads the text correctly as it is, with one row on each line."""
    if b'"' not in text:
        return True
    ends = _cell_ends(separator).decode()
    # Beside a backslash, a quote within an unquoted cell may be the end of one of Spark's cells.
    unquoted = f'[^"{ends}]*' if _has_escape(text) else f' *(?:[^" {ends}][^{ends}]*)?'
    cell = rf'(?:"(?:[^"\r\n]|"")*"|{unquoted})'
    return bool(pc.match_substring_regex(pa.scalar(text), f"^{cell}(?:[{ends}]{cell})*$").as_py())


def uses_backslashes(text: bytes, separator: str) -> bool:
    """Whether Spark's escape accounts for more of the quotes than doubling does."""
    if not _has_escape(text):
        return False
    first = text.index(b'\\"')
    start, end = text.rfind(b"\n", 0, max(0, first - _SAMPLE)), text.find(b"\n", first + _SAMPLE)
    sample = text[start + 1 : end if end > 0 else None]
    doubled, escaped = (_whole_cell(quoted, separator) for quoted in (_DOUBLED, _ESCAPED))
    return escaped.sub(b"", sample).count(b'"') < doubled.sub(b"", sample).count(b'"')


def without_backslashes(text: bytes, separator: str) -> bytes:
    if not uses_backslashes(text, separator):
        return text
    escaped, escape = _whole_cell(_ESCAPED, separator), re.compile(rb'\\["\\]')
    return escaped.sub(lambda cell: escape.sub(lambda pair: _UNESCAPED[pair[0]], cell[0]), text)


def with_standard_quotes(text: bytes, separator: str, width: int) -> bytes:
    """Rows of `width` cells, with the same line breaks and with stray quotes made part of cells."""
    text = without_backslashes(text, separator)
    cells = list(_irregular_cells(text, separator, width))
    like_rows = [c for c in cells if c.is_quoted and _rows_spanned(text, c, separator, width)]
    multiline = sum(cell.is_quoted and len(cell.text.splitlines()) > 1 for cell in cells)
    # A writer that quotes separators and line breaks leaves no stray quotes.
    with_separator = _whole_cell(rb'"[^"\r\n]*?\x%02x[^"\r\n]*+"' % ord(separator), separator)
    uses_quotes = multiline > len(like_rows) or bool(with_separator.search(text))
    if 0 < len(like_rows) < BEYOND_CHANCE and not uses_quotes:
        first = like_rows[0]
        raise AmbiguousQuotesError(
            *(len(text[:at].splitlines()) for at in (first.start + 1, first.end))
        )
    pieces: list[bytes] = []
    done = 0
    for cell in cells:
        if cell.is_quoted:
            pieces += text[done : cell.start], cell.text
        elif uses_quotes and cell.text.count(b'"') == 1:
            continue  # it is never closed, and the reader stops at it
        else:
            pieces += text[done : cell.start], b'"%b"' % cell.text.replace(b'"', b'""')
        done = cell.end
    return b"".join([*pieces, text[done:]])


def _irregular_cells(text: bytes, separator: str, width: int) -> Iterator[_Cell]:
    """Cells that begin with a quote, but for those that close on their line and have no padding."""
    ends = _cell_ends(separator)
    regular = re.compile(rb'(?:[^"]++|(?<![^%b])"(?:[^"\r\n]++|"")*+"(?![^%b]))*+' % (ends, ends))
    quoted, unquoted = _whole_cell(_DOUBLED, separator), re.compile(rb"[^%b]*" % ends)
    at = 0
    while (at := _end(regular, text, at)) < len(text):
        start = at
        while text[start - 1 : start] == b" ":
            start -= 1
        if match := quoted.match(text, start):
            cell = _Cell(start, match.end(), match[0].strip(b" "), is_quoted=True)
            rows = _rows_spanned(text, cell, separator, width)
            # Text holds commas, but hardly ever tabs in just the numbers that make up rows.
            if not (rows >= BEYOND_CHANCE or (rows and width > 2 and not separator.isprintable())):
                yield cell
                at = cell.end
                continue
        end = _end(unquoted, text, at)
        if text[at - 1 : at] in (b"", b"\r", b"\n", separator.encode()):
            yield _Cell(at, end, text[at:end], is_quoted=False)
        at = end


def _rows_spanned(text: bytes, cell: _Cell, separator: str, width: int) -> int:
    """How many lines a cell touches, if they are several and would be whole rows without it."""
    if b"\n" not in cell.text and b"\r" not in cell.text:
        return 0
    line_break = b"\n" if b"\n" in cell.text else b"\r"
    start = text.rfind(line_break, 0, cell.start) + 1
    line_end = _LINE_END.search(text, cell.end)
    lines = [line for line in text[start : line_end and line_end.start()].splitlines() if line]
    mark = separator.encode()
    rows = sum(line.count(mark) == width - 1 for line in lines)
    before, after = text[max(0, cell.start - 2) : cell.start], text[cell.end : cell.end + 2]
    is_deliberate = b'""' in cell.text[1:-1] or before == b'"' + mark or after == mark + b'"'
    if rows < BEYOND_CHANCE and (is_deliberate or width == 1):
        return 0
    return rows if rows > 0.9 * len(lines) else 0


def _has_escape(text: bytes) -> bool:
    return b"\\" in text and b'\\"' in text  # one byte is much quicker to look for


def _cell_ends(separator: str) -> bytes:
    return rb"\x%02x\r\n" % ord(separator)


def _whole_cell(pattern: bytes, separator: str) -> re.Pattern[bytes]:
    ends = _cell_ends(separator)
    return re.compile(rb"(?<![^%b]) *%b *(?![^%b])" % (ends, pattern, ends))


def _end(pattern: re.Pattern[bytes], text: bytes, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
