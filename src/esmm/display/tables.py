"""Tables of results, for the terminal and for the report."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from html import escape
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

    def html(self) -> str:
        def line(cells: Sequence[str], tag: str) -> str:
            sides = ("left" if place < self.labels else "right" for place in range(len(cells)))
            tags = (
                f'<{tag} style="text-align: {s}">{escape(c)}</{tag}>'
                for c, s in zip(cells, sides, strict=True)
            )
            return f"<tr>{''.join(tags)}</tr>"

        body = "".join(line(row, "td") for row in self.rows)
        return f"<table><thead>{line(self.header, 'th')}</thead><tbody>{body}</tbody></table>"


Section = Sequence[str | Table]


class Displayed(ABC):
    """A result that prints as text, and shows as tables in a notebook."""

    @abstractmethod
    def sections(self) -> Iterable[Section]: ...

    def __str__(self) -> str:
        return "\n\n".join("\n".join(map(str, section)) for section in self.sections())

    def _repr_html_(self) -> str:
        return as_html(self.sections())


def as_html(sections: Iterable[Section]) -> str:
    parts = (part for section in sections for part in section)
    paragraph = '<p style="white-space: pre-wrap">{}</p>'
    return "".join(p.html() if isinstance(p, Table) else paragraph.format(escape(p)) for p in parts)


def format_metric(value: float | None, digits: int, sign: str = "") -> str:
    """Format a metric to `digits` decimal places. Pass "+" as `sign` to always show the sign."""
    return "undefined" if value is None else f"{value:{sign}.{digits}f}"


def format_interval(interval: tuple[float, float] | None, digits: int, sign: str = "") -> str:
    """Format a confidence interval as " [low, high]", or as nothing if there is none."""
    return (
        f" [{', '.join(format_metric(end, digits, sign) for end in interval)}]" if interval else ""
    )
