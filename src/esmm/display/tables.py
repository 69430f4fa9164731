"""Tables of results, for the terminal and for the report."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len


class Table(NamedTuple):
    """A table of formatted cells, which prints as aligned text."""

    header: Sequence[str]  # may be empty
    rows: Sequence[Sequence[str]]
    labels: int = 1  # This many leading columns hold labels, and are left-aligned.

    def __str__(self) -> str:
        # Control characters in a user's value must not move the cursor or start a line.
        lines = [
            [text if text.isprintable() else repr(text) for text in row]
            for row in (self.header, *self.rows)
            if row
        ]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

        def padded(column: int, text: str) -> str:
            space = " " * (widths[column] - cell_len(text))
            return text + space if column < self.labels else space + text

        return "\n".join("  ".join(map(padded, range(len(line)), line)).rstrip() for line in lines)


def format_metric(value: float | None, digits: int, sign: str = "") -> str:
    """Format a metric to `digits` decimal places. Pass "+" as `sign` to always show the sign."""
    return "undefined" if value is None else f"{value:{sign}.{digits}f}"


def format_interval(interval: tuple[float, float] | None, digits: int, sign: str = "") -> str:
    """Format a confidence interval as " [low, high]", or as nothing if there is none."""
    return (
        f" [{', '.join(format_metric(end, digits, sign) for end in interval)}]" if interval else ""
    )
