"""Conversion of non-standard CSV quoting to RFC 4180, the only form that Arrow reads.

Spark escapes a quote with a backslash. Hive quotes nothing, so a cell may happen to begin with a
quote, and Arrow would take every row up to the next quote as part of that cell.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

# This many cases are no coincidence: lines of one cell that all look like rows, or multi-line cells
# that close properly.
BEYOND_CHANCE = 10

# These match a quoted cell whose inner quotes are doubled, or are escaped with a backslash.
_DOUBLED = rb'"[^"]*+(?:""[^"]*+)*+"'
_ESCAPED = rb'"[^"\\]*+(?:\\[\s\S][^"\\]*+)*+"'
_UNESCAPED = {b'\\"': b'""', b"\\\\": b"\\"}
_SAMPLE_BYTES = 1 << 17
_SAMPLE_LINES = 300
_REST_OF_LINE = re.compile(rb"[^\r\n]*")


class QuoteError(Exception):
    """A quote is never closed. If `last_line` is set, it is closed there, but may be stray."""

    def __init__(self, first_line: int, last_line: int | None = None) -> None:
        self.first_line, self.last_line = first_line, last_line  # counted from 1


class _Cell(NamedTuple):
    start: int
    end: int
    text: bytes  # without the spaces around it
    is_quoted: bool  # If false, the cell's opening quote is not closed at the end of a cell.


def looks_standard(text: bytes, separator: str) -> bool:
    """Check quickly that the first lines with quotes are whole rows with standard quoting."""
    if uses_backslashes(text, separator):
        return False
    lines: list[bytes] = []
    end = 0
    while len(lines) < _SAMPLE_LINES and (quote := text.find(b'"', end)) >= 0:
        start = max(end, text.rfind(b"\n", end, quote))
        end = _match_end(_REST_OF_LINE, text, quote)
        lines.append(text[start:end])
    return not lines or not any(_irregular_cells(b"\n".join(lines), separator, width=1))


def uses_backslashes(text: bytes, separator: str) -> bool:
    """Whether Spark's backslash escape explains more of the quotes than doubling does."""
    # Searching for a single byte first is faster.
    if b"\\" not in text or (first := text.find(b'\\"')) < 0:
        return False
    start, end = (
        text.rfind(b"\n", 0, max(0, first - _SAMPLE_BYTES)),
        text.find(b"\n", first + _SAMPLE_BYTES),
    )
    sample = text[start + 1 : end if end > 0 else None]
    doubled, escaped = (_whole_cell(quoted, separator) for quoted in (_DOUBLED, _ESCAPED))
    return escaped.sub(b"", sample).count(b'"') < doubled.sub(b"", sample).count(b'"')


def without_backslashes(text: bytes, separator: str) -> bytes:
    """Rewrite backslash-escaped quotes as doubled ones, if the text uses that escape."""
    if not uses_backslashes(text, separator):
        return text
    escaped, escape = _whole_cell(_ESCAPED, separator), re.compile(rb'\\["\\]')
    return escaped.sub(lambda cell: escape.sub(lambda pair: _UNESCAPED[pair[0]], cell[0]), text)


def with_standard_quotes(text: bytes, separator: str, width: int, *, strict: bool = True) -> bytes:
    """Rewrite rows of `width` cells with standard quoting, keeping every line break.

    A stray quote becomes part of its cell. With `strict`, an unclosed or ambiguous one is an error.
    """
    if b'"' not in text:
        return text
    text = without_backslashes(text, separator)
    if not (cells := list(_irregular_cells(text, separator, width))):
        return text
    uses_quotes = _uses_quotes(text, separator, width)
    if strict and not uses_quotes:
        _refuse_ambiguous(text, [cell for cell in cells if cell.is_quoted], separator, width)
    pieces: list[bytes] = []
    copied_to = 0
    for cell in cells:
        if cell.is_quoted:
            pieces += text[copied_to : cell.start], cell.text
        elif uses_quotes and cell.text.count(b'"') == 1:
            if strict:
                raise QuoteError(_line_at(text, cell.start))
            continue
        else:
            pieces += text[copied_to : cell.start], b'"%b"' % cell.text.replace(b'"', b'""')
        copied_to = cell.end
    return b"".join([*pieces, text[copied_to:]])


def _refuse_ambiguous(text: bytes, cells: list[_Cell], separator: str, width: int) -> None:
    """Fail on quoted cells that could also be rows, unless many are short, as addresses are."""
    spans = {cell: rows for cell in cells if (rows := _rows_spanned(text, cell, separator, width))}
    if spans and (len(spans) < BEYOND_CHANCE or (width > 2 and max(spans.values()) > 2)):
        first = next(iter(spans))
        raise QuoteError(_line_at(text, first.start), _line_at(text, first.end - 1))


def _uses_quotes(text: bytes, separator: str, width: int) -> bool:
    """Whether quotes protect a separator or a line break. Such a writer leaves no stray quotes."""
    cell_end = re.compile(rb"[%b]" % _cell_ends(separator))
    cells = (_quoted_cell(match) for match in _whole_cell(_DOUBLED, separator).finditer(text))
    return any(
        cell_end.search(cell.text) and not _rows_spanned(text, cell, separator, width)
        for cell in cells
    )


def _irregular_cells(text: bytes, separator: str, width: int) -> Iterator[_Cell]:
    """Yield cells that begin with a quote and are unclosed, are padded or could hold a row."""
    cell_ends, separator_bytes = _cell_ends(separator), rb"\x%02x" % ord(separator)
    one_line, without_separator = rb'(?:[^"\r\n]++|"")*+', rb'(?:[^"%b]++|"")*+' % separator_bytes
    shorter_than_row = (
        rb"%b(?:%b%b){0,%d}+" % (without_separator, separator_bytes, without_separator, width - 2)
        if width > 1
        else one_line
    )
    within_cell = rb'(?<=[^ %b])"[^%b]*+' % (cell_ends, cell_ends)
    closed = rb'(?<![^%b])"(?:%b|%b)"(?![^%b])' % (cell_ends, one_line, shorter_than_row, cell_ends)
    regular = re.compile(rb'(?:[^"]++|%b|%b)*+' % (closed, within_cell))
    quoted, unquoted = _whole_cell(_DOUBLED, separator), re.compile(rb"[^%b]*" % cell_ends)
    position = 0
    while (position := _match_end(regular, text, position)) < len(text):
        start = position
        while text[start - 1 : start] == b" ":
            start -= 1
        if match := quoted.match(text, start):
            cell = _quoted_cell(match)
            rows = _rows_spanned(text, cell, separator, width)
            # Free text may have as many commas as a row does, but hardly ever as many tabs.
            if not (rows >= BEYOND_CHANCE or (rows and width > 2 and not separator.isprintable())):
                yield cell
                position = cell.end
                continue
        end = _match_end(unquoted, text, position)
        if text[position - 1 : position] in (b"", b"\r", b"\n", separator.encode()):
            yield _Cell(position, end, text[position:end], is_quoted=False)
        position = end


def _rows_spanned(text: bytes, cell: _Cell, separator: str, width: int) -> int:
    """Count the rows that a multi-line cell would be if its quotes were stray, or return 0."""
    if b"\n" not in cell.text and b"\r" not in cell.text:
        return 0
    line_break = b"\n" if b"\n" in cell.text else b"\r"
    start = text.rfind(line_break, 0, cell.start) + 1
    lines = list(filter(None, text[start : _match_end(_REST_OF_LINE, text, cell.end)].splitlines()))
    separator_bytes = separator.encode()
    rows = sum(line.count(separator_bytes) == width - 1 for line in lines)
    before, after = text[max(0, cell.start - 2) : cell.start], text[cell.end : cell.end + 2]
    is_deliberate = (
        b'""' in cell.text[1:-1]
        or before == b'"' + separator_bytes
        or after == separator_bytes + b'"'
    )
    if rows < BEYOND_CHANCE and (is_deliberate or width == 1):
        return 0
    return rows if rows > 0.9 * len(lines) else 0


def _quoted_cell(match: re.Match[bytes]) -> _Cell:
    return _Cell(match.start(), match.end(), match[0].strip(b" "), is_quoted=True)


def _line_at(text: bytes, offset: int) -> int:
    return len(text[: offset + 1].splitlines())


def _cell_ends(separator: str) -> bytes:
    return rb"\x%02x\r\n" % ord(separator)


def _whole_cell(pattern: bytes, separator: str) -> re.Pattern[bytes]:
    """Compile `pattern` so that it matches only an entire cell, allowing spaces around it."""
    ends = _cell_ends(separator)
    return re.compile(rb"(?<![^%b]) *%b *(?![^%b])" % (ends, pattern, ends))


def _match_end(pattern: re.Pattern[bytes], text: bytes, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
