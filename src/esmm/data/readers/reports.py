"""Heuristics that tell a table's rows from the titles, totals and footnotes of a report."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

Row = Sequence[str]

NEIGHBOURS = 100  # A possible totals row is compared with this many rows.

_CLEAR_TOTAL_LABEL = re.compile(
    r"\W*((grand|sub)\W?totals?\b|totals?\s*:|totals\W*$)", re.IGNORECASE
)
_POSSIBLE_TOTAL_LABEL = re.compile(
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


def count_filled(cells: Row) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def header_index(rows: Sequence[Row]) -> int:
    """Find the header: the first row that is about as full as the table's, unlike a title."""
    usual_width = Counter(map(len, rows)).most_common(1)[0][0]
    most_filled = max(count_filled(cells) for cells in rows if len(cells) == usual_width)
    return next(
        index
        for index, cells in enumerate(rows)
        # pandas gives its index column no name.
        if count_filled(cells) >= 0.7 * most_filled
        or (len(cells) == usual_width > 1 and all(cells[1:]))
    )


def is_data(header: Row, rows: Sequence[Row]) -> bool:
    """Whether a header is really data: each of its numeric columns is named by a number."""
    columns = [
        (name, values)
        for name, values in zip(header, _columns(rows, len(header)), strict=False)
        if not _NO_VALUE.fullmatch(name)
    ]
    numeric_headers = [(name, values) for name, values in columns if _NUMBER.fullmatch(name)]
    if not numeric_headers:
        return False
    # pandas names columns 0, 1, 2 by default.
    if [name for name, _ in numeric_headers] == list(map(str, range(len(numeric_headers)))):
        return False
    under_text_headers = (values for name, values in columns if not _NUMBER.fullmatch(name))
    if any(all(map(_NUMBER.fullmatch, values)) for values in under_text_headers):
        return False
    return any(name in values or not name.isdigit() for name, values in numeric_headers)


def is_dashed_line(cells: Row) -> bool:
    """Whether a row is the line of dashes that SQL clients print under a header."""
    return all(re.fullmatch(r"\s*[-+=]{2,}\s*|-", cell) for cell in cells) and "--" in "".join(
        cells
    )


def is_full(cells: Row, width: int) -> bool:
    return len(cells) == width and count_filled(cells) > 1


def is_footnote(cells: Row, width: int, after_empty_row: bool) -> bool:
    if is_full(cells, width):
        return False
    is_prose = re.search(r"[^\W\d]\W? +\w", cells[0]) is not None
    return bool(_FOOTNOTE.match(cells[0])) or (after_empty_row and is_prose)


def has_total_label(cells: Row) -> bool:
    return any(map(_is_total_label, cells))


def is_totals(cells: Row, neighbours: Sequence[Row], decimal_comma: bool) -> bool:
    """Whether a row is the total of `neighbours`, which are ordered nearest first.

    A label is not enough, since Total is also a brand. So each cell votes: a sum or an unusual
    blank counts for a totals row, and an ordinary value counts against.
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
    if not labels:  # SQL's ROLLUP and Excel's AutoSum write no label.
        return bool(sums and blanks and not ordinary)
    if any(map(_CLEAR_TOTAL_LABEL.match, labels)):
        return 2 * sums + blanks + 1 > ordinary
    ordinary += sum(labels[0] in row for row in neighbours) > 1
    return 2 * sums + max(blanks - 1, 0) > ordinary


def _are_unsaved_formulas(cells: Row, columns: list[Row]) -> bool:
    """Whether a row holds formulas that were never computed, which libraries save as 0."""
    if not all(cell in ("", "0") or _is_total_label(cell) for cell in cells):
        return False
    pairs = zip(cells, columns, strict=True)
    return any(
        cell == "0" and all(_number(value, False) > 0 for value in values) for cell, values in pairs
    )


def _is_total_label(cell: str) -> bool:
    return len(cell) < 100 and bool(
        _CLEAR_TOTAL_LABEL.match(cell) or _POSSIBLE_TOTAL_LABEL.fullmatch(cell)
    )


def _is_summary(number: float, numbers: list[float], *, labelled: bool) -> bool:
    """Whether `number` is a count, a rate or a sum of its column's `numbers`.

    A sum may cover only the nearest few of them, or all of them and further rows.
    """
    if len(numbers) >= 20 and labelled and not math.isnan(number):
        is_count = all(map(math.isnan, numbers))  # A number under a column of text is a count.
        if is_count or (set(numbers) == {0, 1} and number not in (0, 1)):
            return True
    if not numbers or math.isnan(sum(numbers)) or not number > max(numbers):
        return False
    if sum(value > 0 for value in numbers) >= 10 and number > 0.999 * sum(numbers):
        return True
    return labelled and any(
        math.isclose(number, running_sum, rel_tol=1e-3) for running_sum in accumulate(numbers)
    )


def _number(cell: str, decimal_comma: bool) -> float:
    match = _NUMBER.fullmatch(cell)
    digits = re.sub(r"[.'\s]" if decimal_comma else r"[,'\s]", "", match[1]) if match else ""
    try:
        return float(digits.replace(",", "."))
    except ValueError:
        return math.nan


def _columns(rows: Sequence[Row], width: int) -> list[Row]:
    return list(zip(*(row for row in rows if len(row) == width), strict=True))
