"""CSV and its relatives. Every cell is read as text, since no reader's guess at types is safe."""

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
from esmm.data.readers.reports import NEIGHBOURS, filled
from esmm.data.readers.textfile import BLOCK, HEAD, TextPart, parse_csv
from esmm.errors import DataError, excerpt
from esmm.runtime import progress

SEPARATORS = ",;\t|\x01"
HEAD_LINES = 100
_HIVE_LISTS = bytes.maketrans(b"\x02\x03", b"|:")  # between an array's items, and after a map's key
_TOTALS, _FOOTNOTE, _CUT = "a totals row", "a footnote", "the last line, which is cut short"

csv.field_size_limit(max(csv.field_size_limit(), 4 * BLOCK))  # a quote may never close


class _Record(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]


class _Footer(NamedTuple):
    size: int  # in bytes
    rows: list[tuple[str, _Record]]  # what each is, with its lines counted from the footer's start


class DelimitedPart(TextPart):
    def __init__(self, path: Path, encoding: str | None, name: str | None = None) -> None:
        super().__init__(path, encoding, name)
        head = _head(self.lines())
        self.separator = self._separator_of(head)
        records = _head_records(head, self.separator)
        if not records:
            raise DataError(f"{self.name} is empty.")
        header, *body = records[reports.header_index([record.cells for record in records]) :]
        self.columns, self._lines_above = header.cells, header.last_line
        if self.separator == ";":
            cells = (cell for record in records for cell in record.cells)
            self.decimal_comma = any(re.fullmatch(r"\W*[\d.]+,\d+\W*", c) for c in cells) or None
        self._footer: _Footer | None = None
        self._has_totals = self._reported = False
        if reports.is_data(self.columns, [record.cells for record in body]):
            raise DataError(
                f"{self._line(header.first_line)} holds values, not the names of columns: "
                f"{excerpt(self.separator.join(self.columns))}. Add a header above it."
            )
        self._skip_to_first_row(body)

    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        empty_rows = 0

        def parsed(block: bytes) -> pa.RecordBatch:
            nonlocal empty_rows
            try:
                batch = self._parse(block)
            except (pa.ArrowInvalid, quoting.QuoteError) as error:
                self._check_lines()
                raise DataError(f"{self.name} can't be read: {error}") from None
            kept = _without_empty_rows(batch)
            empty_rows += len(batch) - len(kept)
            return kept.rename_columns(self.columns)

        yield from (partial(parsed, block) for block in self._body())
        if self._reported:
            return
        if self._has_totals:
            self._refuse_subtotals()
        if self._footer and self._footer.rows:
            above = self._lines_above + sum(len(block.splitlines()) for block in self._body())
            for kind, record in self._footer.rows:
                self._warn_left_out(above + record.first_line, kind, record.cells)
        if empty_rows:
            progress.notice(f"{self.name}: passed over {empty_rows:,} rows with every cell empty.")
        self._reported = True

    def place(self, row: int) -> str:
        line, _ = next(islice(self._rows(), row, None))
        return self._line(line)

    def _line(self, line: int) -> str:
        return f"{self.name}, line {line:,}"

    def _separator_of(self, head: bytes) -> str:
        # Bars below a first line without any are lists, not separators.
        barred = b"|" in head.partition(b"\n")[0].partition(b"\r")[0]
        marks = [mark for mark in SEPARATORS if mark.encode() in head and (barred or mark != "|")]
        return max(dict.fromkeys([",", *marks]), key=partial(_regularity, head))

    def _skip_to_first_row(self, body: list[_Record]) -> None:
        """Some reports put their totals right under the header."""
        rows = [record.cells for record in body]
        for index, (first_line, last_line, cells) in enumerate(body):
            if self._is_totals(cells, rows[index + 1 :]):
                self._warn_left_out(first_line, _TOTALS, cells)
                self._has_totals = True
            elif index or not reports.is_rule(cells):
                return
            self._lines_above = last_line

    def _is_totals(self, cells: list[str], neighbours: Sequence[list[str]]) -> bool:
        if len(self.columns) == 1 or len(cells) > len(self.columns):
            return False
        padded = cells + [""] * (len(self.columns) - len(cells))
        return reports.is_totals(padded, neighbours, bool(self.decimal_comma))

    def _warn_left_out(self, line: int, kind: str, cells: list[str]) -> None:
        progress.warn(
            f"{self._line(line)} is left out as {kind}: {excerpt(self.separator.join(cells))}."
        )

    def _body(self) -> Iterator[bytes]:
        """The blocks of the file, without what stands above and below the table's rows."""
        blocks = self.blocks()
        above = rb"\A(?:[^\r\n]*+(?:\r\n?+|\n)?+){%d}" % self._lines_above
        held = re.split(above, next(blocks, b""), maxsplit=1)[1]
        for block in blocks:
            # A footer must come with the rows above it.
            if len(block) < len(held) // 8 or not block.endswith((b"\n", b"\r")):
                held += block
                continue
            yield held
            held = block
        if self._footer is None:
            self._footer = self._find_footer(held)
            self._has_totals |= any(kind == _TOTALS for kind, _ in self._footer.rows)
        yield held[: len(held) - self._footer.size]

    def _end_of_last_row(self, block: bytes) -> int:
        if quoting.uses_backslashes(block, self.separator):  # an escaped quote opens no cell
            block = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        return super()._end_of_last_row(block)

    def _find_footer(self, block: bytes) -> _Footer:
        width = len(self.columns)
        if width == 1 or self._ends_in_ordinary_row(block):
            return _Footer(0, [])
        standard = quoting.with_standard_quotes(block, self.separator, width, strict=False)
        records = _last_records(standard, self.separator, width)
        lines, rows = block.splitlines(keepends=True), []
        unended_line = None if block.endswith((b"\n", b"\r")) else len(lines)
        for index, (record, is_set_apart) in enumerate(records):
            neighbours = [above.cells for above, _ in records[index + 1 : index + 1 + NEIGHBOURS]]
            if record.first_line < record.last_line:
                break
            if self._is_totals(record.cells, neighbours):
                rows.append((_TOTALS, record))
            elif reports.is_footnote(record.cells, width, is_set_apart):
                rows.append((_FOOTNOTE, record))
            elif record.first_line == unended_line and len(record.cells) < width:
                rows.append((_CUT, record))
            else:
                break
        kept = rows[-1][1].first_line - 1 if rows else len(lines)
        rows = [(kind, r._replace(first_line=r.first_line - kept)) for kind, r in reversed(rows)]
        return _Footer(sum(map(len, lines[kept:])), rows)

    def _ends_in_ordinary_row(self, block: bytes) -> bool:
        lines = block[-HEAD // 4 :].splitlines()
        padding = b" \t" + self.separator.encode()
        last = next((line for line in reversed(lines) if line.strip(padding)), b"")
        cells = next((record.cells for record in _records(last, self.separator)), [])
        if not reports.is_full(cells, len(self.columns)):
            return False
        return bool(cells[0].strip()) and not reports.has_total_label(cells)

    def _parse(self, block: bytes) -> pa.RecordBatch:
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
        dialect["ignore_empty_lines"] = len(self.columns) > 1  # else each is a missing value
        try:
            return parse_csv(block, types, **dialect)
        except pa.ArrowInvalid:
            # A blank row may have too few cells.
            blank = rb"(?m)^[%b \t]+(?=\r?$)" % self.separator.encode()
            return parse_csv(re.sub(blank, b"", block), types, **dialect)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row with the line that it starts on. Slow, and used only to locate a fault."""
        above, width = self._lines_above, len(self.columns)
        for block in self._body():
            try:
                standard = quoting.with_standard_quotes(block, self.separator, width)
            except quoting.QuoteError as error:
                raise self._refusal_of_quote(error, above) from None
            for record in _records(standard, self.separator):
                if filled(record.cells) or width == 1:
                    yield above + record.first_line, record.cells or [""]
            above += len(block.splitlines())

    def _refusal_of_quote(self, error: quoting.QuoteError, lines_above: int) -> DataError:
        opening = f"{self._line(lines_above + error.first_line)}: a quote opens here"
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
        deque(self.lines(), maxlen=0)  # the fault may be in the encoding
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
                    f"{self._line(line)} has {len(cells)} cells and the header has "
                    f"{width}: {fault}. Mend or remove the line."
                )

    def _refuse_subtotals(self) -> None:
        """A report with a totals row may have more of them among its rows."""
        above: deque[list[str]] = deque(maxlen=NEIGHBOURS)
        for line, cells in self._rows():
            if reports.has_total_label(cells) and self._is_totals(cells, above):
                raise DataError(
                    f"{self._line(line)} is a subtotal: {excerpt(self.separator.join(cells))}. "
                    "Export the report without subtotals."
                )
            above.appendleft(cells)


def _head(lines: Iterator[str]) -> bytes:
    head = list(islice(lines, HEAD_LINES))
    sizes = iter(np.cumsum([0, *map(len, head)]))
    return "".join(takewhile(lambda _: next(sizes) < 1 << 20, head)).encode()


def _head_records(head: bytes, separator: str) -> list[_Record]:
    """The rows that hold something."""
    records = _records(quoting.without_backslashes(head, separator), separator)
    return [record for record in records if filled(record.cells)]


def _last_records(text: bytes, separator: str, width: int) -> list[tuple[_Record, bool]]:
    """From the end upwards, each with whether an empty row parts it from the full rows above."""
    records: deque[tuple[_Record, bool]] = deque(maxlen=2 * NEIGHBOURS)
    is_set_apart = False
    for record in _records(text, separator):
        if not filled(record.cells):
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
    """How many rows a separator cuts into the same number of cells, and into how many."""
    # Text holds no tabs for quotes to hide, and a stray quote would hide the rows after it.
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
