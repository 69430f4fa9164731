"""Telling a table's rows from what a report puts around them: titles, totals and footnotes."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

Row = Sequence[str]

NEIGHBOURS = 100  # rows that a possible totals row is compared with

_PLAINLY_TOTAL = re.compile(r"\W*((grand|sub)\W?totals?\b|totals?\s*:|totals\W*$)", re.IGNORECASE)
_MAYBE_TOTAL = re.compile(
    r"\W*(tota(l|le|al|ux)\b.*|.*\stotal|sum(me|a)?|gesamt\w*|all|overall|[合总總総小][计計]|итого|всего)\W*",
    re.IGNORECASE,
)
_FOOTNOTE = re.compile(
    r"\W*(\d[\d,]* (rows?|records?)\b|(source|notes?|rows|records|row count|report \w+)\s*:"
    r"|(generated|exported|downloaded|created|printed)(:| (on|at|by|from)\b)|end of |copyright\b)"
    r"|\s*(©|#\s|--\s|\*+\s|```)",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[\s$€£¥]*(-?\d[\d.,'\s]*)[$€£¥%\s]*")
_NO_VALUE = re.compile(r"[\s\-\u2013\u2014]*|null|nan|n/a|\\n", re.IGNORECASE)


def filled(cells: Row) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def header_index(rows: Sequence[Row]) -> int:
    """A title or a note above the header fills fewer cells than a row of the table does."""
    usual = Counter(map(len, rows)).most_common(1)[0][0]
    fullest = max(filled(cells) for cells in rows if len(cells) == usual)
    return next(
        index
        for index, cells in enumerate(rows)
        # pandas gives its index column no name.
        if filled(cells) >= 0.7 * fullest or (len(cells) == usual > 1 and all(cells[1:]))
    )


def is_data(header: Row, rows: Sequence[Row]) -> bool:
    """Whether a header is really the first row of data: it has a number above all the numbers."""
    columns = [
        (name, values)
        for name, values in zip(header, _columns(rows, len(header)), strict=False)
        if not _NO_VALUE.fullmatch(name)
    ]
    numbered = [(name, values) for name, values in columns if _NUMBER.fullmatch(name)]
    if not numbered:
        return False
    if [name for name, _ in numbered] == list(map(str, range(len(numbered)))):  # pandas' names
        return False
    named = (values for name, values in columns if not _NUMBER.fullmatch(name))
    if any(all(map(_NUMBER.fullmatch, values)) for values in named):
        return False
    return any(name in values or not name.isdigit() for name, values in numbered)


def is_rule(cells: Row) -> bool:
    """The line of dashes that SQL clients print under a header."""
    return all(re.fullmatch(r"\s*[-+=]{2,}\s*|-", cell) for cell in cells) and "--" in "".join(
        cells
    )


def is_full(cells: Row, width: int) -> bool:
    return len(cells) == width and filled(cells) > 1


def is_footnote(cells: Row, width: int, after_empty_row: bool) -> bool:
    if is_full(cells, width):
        return False
    is_prose = re.search(r"[^\W\d]\W? +\w", cells[0]) is not None
    return bool(_FOOTNOTE.match(cells[0])) or (after_empty_row and is_prose)


def has_total_label(cells: Row) -> bool:
    return any(map(_is_total_label, cells))


def is_totals(cells: Row, neighbours: Sequence[Row], decimal_comma: bool) -> bool:
    """Whether a row sums up `neighbours`, which are given nearest first.

    Its label is not enough, since Total is also a brand. So each cell is evidence: a sum or an
    unusual blank speaks for a totals row, and an ordinary value against.
    """
    labels = [cell for cell in cells if _is_total_label(cell)]
    if not labels and cells[0].strip():
        return False
    rows = [row for row in neighbours if len(row) == len(cells) and not has_total_label(row)]
    if len(rows) < 2:
        return False
    columns = _columns(rows, len(cells))
    if labels and len(rows) >= 20 and _are_unsaved_formulas(cells, columns):
        return True
    sums = blanks = ordinary = 0
    for cell, values in zip(cells, columns, strict=True):
        numbers = [
            _number(value, decimal_comma) for value in values if not _NO_VALUE.fullmatch(value)
        ]
        number = _number(cell, decimal_comma)
        if _NO_VALUE.fullmatch(cell):
            blanks += len(numbers) == len(values)
        elif _is_summary(number, numbers, labelled=bool(labels)):
            sums += 1
        elif cell not in labels and len(set(values)) > 1 and number != sum(numbers):
            ordinary += cell in values or math.isnan(number)
    if not labels:  # as from SQL's ROLLUP, or Excel's AutoSum
        return bool(sums and blanks and not ordinary)
    if any(map(_PLAINLY_TOTAL.match, labels)):
        return 2 * sums + blanks + 1 > ordinary
    ordinary += sum(labels[0] in row for row in neighbours) > 1
    return 2 * sums + max(blanks - 1, 0) > ordinary


def _are_unsaved_formulas(cells: Row, columns: list[Row]) -> bool:
    """Libraries that write workbooks save every formula's value as 0."""
    if not all(cell in ("", "0") or _is_total_label(cell) for cell in cells):
        return False
    pairs = zip(cells, columns, strict=True)
    return any(cell == "0" and all(_number(v, False) > 0 for v in values) for cell, values in pairs)


def _is_total_label(cell: str) -> bool:
    return len(cell) < 100 and bool(_PLAINLY_TOTAL.match(cell) or _MAYBE_TOTAL.fullmatch(cell))


def _is_summary(number: float, numbers: list[float], *, labelled: bool) -> bool:
    """Whether it is a count, a rate, or the sum of the nearest few numbers or of these and more."""
    if len(numbers) >= 20 and labelled and not math.isnan(number):
        is_count = all(map(math.isnan, numbers))  # under a column of text
        if is_count or (set(numbers) == {0, 1} and number not in (0, 1)):
            return True
    if not numbers or math.isnan(sum(numbers)) or not number > max(numbers):
        return False
    if sum(value > 0 for value in numbers) >= 10 and number > 0.999 * sum(numbers):
        return True
    return labelled and any(math.isclose(number, s, rel_tol=1e-3) for s in accumulate(numbers))


def _number(cell: str, decimal_comma: bool) -> float:
    match = _NUMBER.fullmatch(cell)
    digits = re.sub(r"[.'\s]" if decimal_comma else r"[,'\s]", "", match[1]) if match else ""
    try:
        return float(digits.replace(",", "."))
    except ValueError:
        return math.nan


def _columns(rows: Sequence[Row], width: int) -> list[Row]:
    return list(zip(*(row for row in rows if len(row) == width), strict=True))
