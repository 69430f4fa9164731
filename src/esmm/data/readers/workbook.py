"""A reader for Excel and OpenDocument workbooks, which converts each sheet to CSV text."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa

from esmm.data.parsing.columns import normalize_name
from esmm.data.parsing.numbers import LARGEST_EXACT
from esmm.data.readers.delimited import HEAD_LINES, DelimitedPart
from esmm.data.readers.formats import check_archive
from esmm.errors import DataError, requiring_extra
from esmm.runtime import progress


class SheetPart(DelimitedPart):
    """One sheet, held in memory as compressed CSV."""

    def __init__(self, path: Path, sheet: str, rows: list[list[Any]]) -> None:
        # Quoting every cell leaves no doubt about any quote or line break within one.
        csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(_as_text(rows))
        with pa.CompressedOutputStream(stored := pa.BufferOutputStream(), "zstd") as stream:
            stream.write(text.getvalue().encode())
        self._text = stored.getvalue()
        super().__init__(path, "utf-8", name=f"{path}, sheet {sheet!r}")
        self.rows = len(rows)

    @contextmanager
    def open_bytes(self) -> Iterator[pa.NativeFile]:
        with pa.input_stream(self._text, compression="zstd") as stream:
            yield stream

    def _detect_separator(self, head: bytes) -> str:
        return ","

    def _locate(self, line: int) -> str:
        reader = csv.reader(self.lines())
        row = next(row for row, _ in enumerate(reader, 1) if reader.line_num >= line)
        return f"{self.name}, row {row:,}"


def open_workbook(path: Path) -> list[SheetPart]:
    """Open the largest visible sheet, and every other that has the same columns."""
    sheets, hidden = _read_sheets(path)
    if not sheets:
        raise DataError(f"{path} is empty.")
    largest = max(sheets, key=lambda name: sum(len(row) - row.count("") for row in sheets[name]))
    table = SheetPart(path, largest, sheets[largest])
    parts = []
    for name, rows in sheets.items():
        if name == largest:
            parts.append(table)
        elif _has_header(rows, table.columns):
            parts.append(SheetPart(path, name, rows))
        else:
            progress.warn(
                f"{path}: sheet {name!r} is left out, since it lacks the "
                f"columns of the largest sheet, {largest!r}. To use it, save it as its own file."
            )
    for name in hidden:
        progress.warn(f"{path}: sheet {name!r} is left out, since it is hidden.")
    if len(parts) > 1:
        progress.notice(f"{path}: {len(parts)} sheets have the same columns, and are one table.")
    return parts


def _read_sheets(path: Path) -> tuple[dict[str, list[list[Any]]], list[str]]:
    """Return the rows of each visible sheet that is not empty, and the hidden sheets' names."""
    with requiring_extra("excel"):
        import python_calamine as calamine

    check_archive(path)
    sheets, hidden = {}, []
    try:
        # calamine is given an open file, since it would trust a path's extension.
        with path.open("rb") as file, calamine.load_workbook(file) as workbook:
            for entry in workbook.sheets_metadata:
                if entry.typ != calamine.SheetTypeEnum.WorkSheet:
                    continue
                if entry.visible != calamine.SheetVisibleEnum.Visible:
                    hidden.append(entry.name)
                    continue
                has_merged_ranges = path.suffix.lower() != ".ods"
                sheet = workbook.get_sheet_by_name(entry.name, load_merged_cells=has_merged_ranges)
                rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                _fill_down(rows, sheet.merged_cell_ranges if has_merged_ranges else [])
                if any(str(cell).strip() for row in rows for cell in row):
                    sheets[entry.name] = rows
    except calamine.CalamineError as error:
        raise DataError(f"{path} is damaged, has a password, or is no workbook: {error}") from None
    return sheets, hidden


def _fill_down(
    rows: list[list[Any]], merged: list[tuple[tuple[int, int], tuple[int, int]]]
) -> None:
    """Copy the value of each vertically merged cell from its first row to the others."""
    for (top, left), (bottom, right) in merged:
        for row in rows[top + 1 : bottom + 1] if left == right < len(rows[0]) else ():
            row[left] = rows[top][left]


def _has_header(rows: list[list[Any]], columns: list[str]) -> bool:
    """Whether an early row has most of `columns`. The log later reports any that are missing."""
    names = {normalize_name(name) for name in columns} - {""}
    shared = (names & set(map(normalize_name, row)) for row in _as_text(rows[:HEAD_LINES]))
    return any(len(common) > 0.7 * len(names) for common in shared)


def _as_text(rows: list[list[Any]]) -> Iterator[tuple[str, ...]]:
    columns = []
    for cells in zip(*rows, strict=True):
        # calamine gives midnight as a date, even in a column of times.
        has_times = any(type(cell) is datetime for cell in cells)
        columns.append([_cell_text(cell, has_times) for cell in cells])
    return zip(*columns, strict=True)


def _cell_text(cell: Any, has_times: bool) -> str:
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if type(cell) in (int, float):
        # Larger numbers have lost digits, so they keep an exponent and can't pass for exact ids.
        if abs(cell) > LARGEST_EXACT:
            return f"{cell:.15e}"
        return str(int(cell)) if cell % 1 == 0 else repr(cell)
    if type(cell) is date and has_times:
        return f"{cell} 00:00:00"
    return str(getattr(cell, "value", cell))  # An error cell's value is its text, such as #N/A.
