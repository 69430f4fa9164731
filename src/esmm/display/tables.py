"""Tables of results, for the terminal and for the report."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len


class Table(NamedTuple):
    header: Sequence[str]  # may be empty
    rows: Sequence[Sequence[str]]
    labels: int = 1  # the first columns, which hold words and stand to the left

    def __str__(self) -> str:
        # A user's value must not move the cursor or start a line.
        lines = [
            [t if t.isprintable() else repr(t) for t in row]
            for row in (self.header, *self.rows)
            if row
        ]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

        def padded(column: int, text: str) -> str:
            space = " " * (widths[column] - cell_len(text))
            return text + space if column < self.labels else space + text

        return "\n".join("  ".join(map(padded, range(len(line)), line)).rstrip() for line in lines)


def cell(figure: float | None, digits: int, sign: str = "") -> str:
    return "undefined" if figure is None else f"{figure:{sign}.{digits}f}"


def ends(interval: tuple[float, float] | None, digits: int, sign: str = "") -> str:
    return f" [{', '.join(cell(end, digits, sign) for end in interval)}]" if interval else ""
