"""CSV and its relatives. Every cell is read as text, since no reader's guess at types is safe."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial, reduce
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from esmm import progress
from esmm.data.readers.part import Piece
from esmm.data.readers.textfile import LONGEST_LINE, TextPart, parse_csv
from esmm.data.text import characters
from esmm.errors import DataError, excerpt

SEPARATORS = ",;\t|"
HEAD_LINES = 100

csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))


class DelimitedPart(TextPart):
    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(path, encoding)
        head = list(islice(self.lines(), HEAD_LINES))
        # Bars below a first line without any are lists, not separators.
        separators = SEPARATORS if "|" in head[0] else SEPARATORS.replace("|", "")
        self.separator = max(separators, key=lambda mark: _regularity(_records(head, mark)))
        records = _records(head, self.separator)
        if not records:
            raise DataError(f"{self.name} is empty.")
        # A title or a note above the header fills fewer cells than a row of the table does.
        usual = Counter(len(cells) for _, cells in records).most_common(1)[0][0]
        fullest = max(_filled(cells) for _, cells in records if len(cells) == usual)
        self.header_line, self.columns = next(
            (line, cells) for line, cells in records if _filled(cells) >= 0.7 * fullest
        )
        if self.separator == ";":
            cells = (cell for _, cells in records for cell in cells)
            self.decimal_comma = any(re.fullmatch(r"\W*[\d.]+,\d+\W*", c) for c in cells) or None
        self._empty_rows_told = False

    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        check_lines = cache(self._check_lines)
        empty_rows = 0

        def parsed(block: bytes, skip_rows: int) -> pa.RecordBatch:
            nonlocal empty_rows
            try:
                batch = self._parse(block, skip_rows)
            except pa.ArrowInvalid as error:
                check_lines()
                raise DataError(f"{self.name} can't be read: {error}") from None
            # An unclosed quote swallows the lines after it, and Arrow doesn't object.
            if any(b"\n" in characters(text) for text in batch.columns):
                check_lines()
            filled = _without_empty_rows(batch)
            empty_rows += len(batch) - len(filled)
            return filled.rename_columns(self.columns)

        for index, block in enumerate(self.blocks()):
            yield partial(parsed, block, 0 if index else self.header_line)
        if empty_rows and not self._empty_rows_told:
            progress.notice(f"{self.name}: passed over {empty_rows:,} rows with every cell empty.")
            self._empty_rows_told = True

    def place(self, row: int) -> str:
        line, _ = next(islice(self._rows(), row, None))
        return f"{self.name}, line {line:,}"

    def _parse(self, block: bytes, skip_rows: int) -> pa.RecordBatch:
        types = {str(index): pa.string() for index in range(len(self.columns))}
        dialect = {"delimiter": self.separator, "newlines_in_values": True}
        dialect["ignore_empty_lines"] = len(self.columns) > 1  # else each is a missing value
        try:
            return parse_csv(block, types, skip_rows, **dialect)
        except pa.ArrowInvalid:
            # A blank row may have too few cells.
            blank = rb"(?m)^[%b \t]+(?=\r?$)" % self.separator.encode()
            return parse_csv(re.sub(blank, b"", block), types, skip_rows, **dialect)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row with the line that it starts on. Slow, and used only to locate a fault."""
        lines = islice(self.lines(), self.header_line, None)
        reader = csv.reader(lines, delimiter=self.separator, strict=True)
        line = self.header_line + 1
        try:
            for cells in reader:
                if _filled(cells) or len(self.columns) == 1:
                    yield line, cells or [""]
                line = self.header_line + reader.line_num + 1
        except csv.Error:
            raise DataError(
                f"{self.name}, line {line:,}: a quote opens here and does not close where its "
                'cell ends. Write a quote inside a quoted cell as "".'
            ) from None

    def _check_lines(self) -> None:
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
                    f"{self.name}, line {line:,} has {len(cells)} cells and the header has "
                    f"{width}: {fault}. Mend or remove the line."
                )


def _records(lines: list[str], separator: str) -> list[tuple[int, list[str]]]:
    """The rows that hold something, each with the line that it ends on."""
    sizes = iter(np.cumsum([0, *map(len, lines)]))
    reader = csv.reader(takewhile(lambda _: next(sizes) < 1 << 20, lines), delimiter=separator)
    return [(reader.line_num, cells) for cells in reader if _filled(cells)]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _regularity(records: list[tuple[int, list[str]]]) -> tuple[int, int]:
    """How many rows a separator cuts into the same number of cells, and into how many."""
    widths = Counter(len(cells) for _, cells in records if len(cells) > 1)
    return max(((rows, width) for width, rows in widths.items()), default=(0, 0))


def _without_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    def is_blank(text: pa.Array) -> pa.Array:
        return pc.equal(pc.ascii_trim_whitespace(text), "")

    # In a table of one column, an empty cell is a row whose value is missing.
    if batch.num_columns == 1 or not all(is_blank(text).true_count for text in batch.columns):
        return batch
    return batch.filter(pc.invert(reduce(pc.and_, map(is_blank, batch.columns))))
