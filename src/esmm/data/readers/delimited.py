"""A reader for CSV and other delimited text.

Every cell is read as text, because type inference would damage ids such as 007. Titles, totals and
footnotes around the table are recognised by `reports`, and irregular quotes by `quoting`.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from esmm.data.parsing.text import characters
from esmm.data.readers import quoting, reports
from esmm.data.readers.part import Piece
from esmm.data.readers.reports import NEIGHBOURS, count_filled
from esmm.data.readers.textfile import BLOCK, HEAD, TextPart, parse_csv
from esmm.errors import DataError, excerpt
from esmm.runtime import progress

SEPARATORS = ",;\t|\x01"
HEAD_LINES = 100
# Hive puts byte 2 between an array's items, and byte 3 after a map's key.
_HIVE_LISTS = bytes.maketrans(b"\x02\x03", b"|:")
_TOTALS, _FOOTNOTE, _CUT = "a totals row", "a footnote", "the last line, which is cut short"

# An unclosed quote makes a very long field.
csv.field_size_limit(max(csv.field_size_limit(), 4 * BLOCK))


class _Record(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]


class _Footer(NamedTuple):
    """The totals, footnotes or truncated line at the end of a file."""

    size: int  # in bytes
    # Each row comes with a description. Its lines are counted from the start of the footer.
    rows: list[tuple[str, _Record]]


class DelimitedPart(TextPart):
    """A delimited text file, whose separator and header are detected from its first lines."""

    def __init__(self, path: Path, encoding: str | None, name: str | None = None) -> None:
        super().__init__(path, encoding, name)
        head = _head(self.lines())
        self.separator = self._detect_separator(head)
        records = _head_records(head, self.separator)
        if not records:
            raise DataError(f"{self.name} is empty.")
        header, *body = records[reports.header_index([record.cells for record in records]) :]
        self.columns, self._lines_above = header.cells, header.last_line
        if self.separator == ";":
            cells = (cell for record in records for cell in record.cells)
            self.decimal_comma = (
                any(re.fullmatch(r"\W*[\d.]+,\d+\W*", cell) for cell in cells) or None
            )
        self._footer: _Footer | None = None
        self._has_totals = self._reported = False
        if reports.is_data(self.columns, [record.cells for record in body]):
            raise DataError(
                f"{self._locate(header.first_line)} holds values, not the names of columns: "
                f"{excerpt(self.separator.join(self.columns))}. Add a header above it."
            )
        self._skip_to_first_row(body)

    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        empty_rows = 0

        def parse_block(block: bytes) -> pa.RecordBatch:
            nonlocal empty_rows
            try:
                batch = self._parse(block)
            except (pa.ArrowInvalid, quoting.QuoteError) as error:
                self._check_lines()
                raise DataError(f"{self.name} can't be read: {error}") from None
            kept = _without_empty_rows(batch)
            empty_rows += len(batch) - len(kept)
            return kept.rename_columns(self.columns)

        yield from (partial(parse_block, block) for block in self._body())
        if self._reported:
            return
        if self._has_totals:
            self._refuse_subtotals()
        if self._footer and self._footer.rows:
            lines_above = self._lines_above + sum(len(block.splitlines()) for block in self._body())
            for kind, record in self._footer.rows:
                self._warn_left_out(lines_above + record.first_line, kind, record.cells)
        if empty_rows:
            progress.notice(f"{self.name}: passed over {empty_rows:,} rows with every cell empty.")
        self._reported = True

    def place(self, row: int) -> str:
        line, _ = next(islice(self._rows(), row, None))
        return self._locate(line)

    def _locate(self, line: int) -> str:
        return f"{self.name}, line {line:,}"

    def _detect_separator(self, head: bytes) -> str:
        # If the first line has no bar, then bars on later lines separate list items and not cells.
        header_has_bar = b"|" in head.partition(b"\n")[0].partition(b"\r")[0]
        candidates = [
            candidate
            for candidate in SEPARATORS
            if candidate.encode() in head and (header_has_bar or candidate != "|")
        ]
        return max(dict.fromkeys([",", *candidates]), key=partial(_regularity, head))

    def _skip_to_first_row(self, body: list[_Record]) -> None:
        """Skip a line of dashes or a totals row directly under the header."""
        rows = [record.cells for record in body]
        for index, (first_line, last_line, cells) in enumerate(body):
            if self._is_totals(cells, rows[index + 1 :]):
                self._warn_left_out(first_line, _TOTALS, cells)
                self._has_totals = True
            elif index or not reports.is_dashed_line(cells):
                return
            self._lines_above = last_line

    def _is_totals(self, cells: list[str], neighbours: Sequence[list[str]]) -> bool:
        if len(self.columns) == 1 or len(cells) > len(self.columns):
            return False
        padded = cells + [""] * (len(self.columns) - len(cells))
        return reports.is_totals(padded, neighbours, bool(self.decimal_comma))

    def _warn_left_out(self, line: int, kind: str, cells: list[str]) -> None:
        progress.warn(
            f"{self._locate(line)} is left out as {kind}: {excerpt(self.separator.join(cells))}."
        )

    def _body(self) -> Iterator[bytes]:
        """Yield the file's blocks, without the lines above and below the table's rows."""
        blocks = self.blocks()
        preamble = rb"\A(?:[^\r\n]*+(?:\r\n?+|\n)?+){%d}" % self._lines_above
        pending = re.split(preamble, next(blocks, b""), maxsplit=1)[1]
        for block in blocks:
            # A footer must be in the same block as the rows that it is compared with.
            if len(block) < len(pending) // 8 or not block.endswith((b"\n", b"\r")):
                pending += block
                continue
            yield pending
            pending = block
        if self._footer is None:
            self._footer = self._find_footer(pending)
            self._has_totals |= any(kind == _TOTALS for kind, _ in self._footer.rows)
        yield pending[: len(pending) - self._footer.size]

    def _end_of_last_row(self, block: bytes) -> int:
        # An escaped quote does not open a cell.
        if quoting.uses_backslashes(block, self.separator):
            block = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        return super()._end_of_last_row(block)

    def _find_footer(self, block: bytes) -> _Footer:
        """Walk up from the end of the last block until a row looks like ordinary data."""
        width = len(self.columns)
        if width == 1 or self._ends_in_ordinary_row(block):
            return _Footer(0, [])
        standard = quoting.with_standard_quotes(block, self.separator, width, strict=False)
        records = _last_records(standard, self.separator, width)
        lines, rows = block.splitlines(keepends=True), []
        unterminated_line = None if block.endswith((b"\n", b"\r")) else len(lines)
        for index, (record, follows_empty_row) in enumerate(records):
            neighbours = [above.cells for above, _ in records[index + 1 : index + 1 + NEIGHBOURS]]
            if record.first_line < record.last_line:
                break
            if self._is_totals(record.cells, neighbours):
                rows.append((_TOTALS, record))
            elif reports.is_footnote(record.cells, width, follows_empty_row):
                rows.append((_FOOTNOTE, record))
            elif record.first_line == unterminated_line and len(record.cells) < width:
                rows.append((_CUT, record))
            else:
                break
        kept_lines = rows[-1][1].first_line - 1 if rows else len(lines)
        rows = [
            (kind, record._replace(first_line=record.first_line - kept_lines))
            for kind, record in reversed(rows)
        ]
        return _Footer(sum(map(len, lines[kept_lines:])), rows)

    def _ends_in_ordinary_row(self, block: bytes) -> bool:
        lines = block[-HEAD // 4 :].splitlines()
        padding = b" \t" + self.separator.encode()
        last = next((line for line in reversed(lines) if line.strip(padding)), b"")
        cells = next((record.cells for record in _records(last, self.separator)), [])
        if not reports.is_full(cells, len(self.columns)):
            return False
        return bool(cells[0].strip()) and not reports.has_total_label(cells)

    def _parse(self, block: bytes) -> pa.RecordBatch:
        """Parse a block directly if its quotes look standard, and otherwise repair them first."""
        if quoting.looks_standard(block, self.separator):
            with suppress(pa.ArrowInvalid):
                batch = self._parse_standard(block)
                # An unclosed quote swallows the lines after it, and Arrow doesn't object.
                texts = map(characters, batch.columns if b'"' in block else [])
                if not any(b"\n" in text or b"\r" in text for text in texts):
                    return batch
        width = len(self.columns)
        return self._parse_standard(quoting.with_standard_quotes(block, self.separator, width))

    def _parse_standard(self, block: bytes) -> pa.RecordBatch:
        types = {str(index): pa.string() for index in range(len(self.columns))}
        if not block:
            return pa.RecordBatch.from_pylist([], pa.schema(types))
        if self.separator == "\x01":
            block = block.translate(_HIVE_LISTS)
        dialect = {"delimiter": self.separator, "newlines_in_values": b'"' in block}
        # In a table of one column, an empty line is a missing value.
        dialect["ignore_empty_lines"] = len(self.columns) > 1
        try:
            return parse_csv(block, types, **dialect)
        except pa.ArrowInvalid:
            # A blank row may have too few cells.
            blank = rb"(?m)^[%b \t]+(?=\r?$)" % self.separator.encode()
            return parse_csv(re.sub(blank, b"", block), types, **dialect)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row with its first line. This is slow, and serves only to locate problems."""
        lines_above, width = self._lines_above, len(self.columns)
        for block in self._body():
            try:
                standard = quoting.with_standard_quotes(block, self.separator, width)
            except quoting.QuoteError as error:
                raise self._quote_error(error, lines_above) from None
            for record in _records(standard, self.separator):
                if count_filled(record.cells) or width == 1:
                    yield lines_above + record.first_line, record.cells or [""]
            lines_above += len(block.splitlines())

    def _quote_error(self, error: quoting.QuoteError, lines_above: int) -> DataError:
        opening = f"{self._locate(lines_above + error.first_line)}: a quote opens here"
        if error.last_line is None:
            return DataError(
                f"{opening} and does not close where its cell ends. Write a quote inside a quoted "
                'cell as "".'
            )
        return DataError(
            f"{opening} and closes on line {lines_above + error.last_line:,}, yet each of these "
            "lines could be a row. If they are rows, put both cells in quotes and write the quote "
            'inside as "". If they are one cell, save the table as Parquet or JSON Lines.'
        )

    def _check_lines(self) -> None:
        """Raise an error that names the first line with the wrong number of cells, if any."""
        deque(self.lines(), maxlen=0)  # Decode every line first, in case the encoding is wrong.
        width = len(self.columns)
        for line, cells in self._rows():
            if len(cells) != width:
                last = min(len(cells), width) - 1
                fault = (
                    f"it is cut after {excerpt(cells[last])} in column {self.columns[last]!r}"
                    if len(cells) < width
                    else f"{excerpt(cells[width])} follows the last column, {self.columns[last]!r}"
                )
                raise DataError(
                    f"{self._locate(line)} has {len(cells)} cells and the header has "
                    f"{width}: {fault}. Mend or remove the line."
                )

    def _refuse_subtotals(self) -> None:
        """Raise an error at a subtotal, which a report with a totals row may also contain."""
        above: deque[list[str]] = deque(maxlen=NEIGHBOURS)
        for line, cells in self._rows():
            if reports.has_total_label(cells) and self._is_totals(cells, above):
                raise DataError(
                    f"{self._locate(line)} is a subtotal: {excerpt(self.separator.join(cells))}. "
                    "Export the report without subtotals."
                )
            above.appendleft(cells)


def _head(lines: Iterator[str]) -> bytes:
    """Return the first lines of a file, up to about a megabyte."""
    head = list(islice(lines, HEAD_LINES))
    sizes = iter(np.cumsum([0, *map(len, head)]))
    return "".join(takewhile(lambda _: next(sizes) < 1 << 20, head)).encode()


def _head_records(head: bytes, separator: str) -> list[_Record]:
    """Parse the first lines of a file, and drop the empty rows."""
    records = _records(quoting.without_backslashes(head, separator), separator)
    return [record for record in records if count_filled(record.cells)]


def _last_records(text: bytes, separator: str, width: int) -> list[tuple[_Record, bool]]:
    """List the last rows in reverse, each with whether an empty row parts it from the table."""
    records: deque[tuple[_Record, bool]] = deque(maxlen=2 * NEIGHBOURS)
    is_set_apart = False
    for record in _records(text, separator):
        if not count_filled(record.cells):
            is_set_apart = True
            continue
        records.appendleft((record, is_set_apart))
        is_set_apart &= not reports.is_full(record.cells, width)
    return list(records)


def _records(text: bytes, separator: str) -> Iterator[_Record]:
    lines = (line.decode(errors="replace") for line in text.splitlines(keepends=True))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    first_line = 1
    for cells in reader:
        yield _Record(first_line, reader.line_num, cells)
        first_line = reader.line_num + 1


def _regularity(head: bytes, separator: str) -> tuple[int, int]:
    """Score a separator by how many rows it splits into equally many cells, and by that width."""
    # Cells don't contain tabs, so quotes can be ignored. A stray one would hide the rows after it.
    records = _head_records(head if separator.isprintable() else head.replace(b'"', b""), separator)
    widths = Counter(len(record.cells) for record in records if len(record.cells) > 1)
    return max(((rows, width) for width, rows in widths.items()), default=(0, 0))


def _without_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    def is_blank(text: pa.Array) -> pa.Array:
        return pc.equal(pc.ascii_trim_whitespace(text), "")

    # In a table of one column, an empty cell is a row whose value is missing.
    if batch.num_columns == 1 or not all(is_blank(text).true_count for text in batch.columns):
        return batch
    return batch.filter(pc.invert(reduce(pc.and_, map(is_blank, batch.columns))))
