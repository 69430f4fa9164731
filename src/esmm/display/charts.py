"""Line charts as self-contained SVG, with no scripts and no external references."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple
from xml.etree import ElementTree

import leather

# The Okabe-Ito palette is readable with colour blindness.
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222"
AXIS_WIDTH = 60
GUIDE_COLOUR = "#999999"

Line = tuple[Iterable[float], Iterable[float]]  # the x values and the y values


class Axis(NamedTuple):
    name: str
    label: Callable[[float], str] = "{:.4g}".format  # formats a tick's value
    ticks: Sequence[float] | None = None


def line_chart(
    title: str,
    lines: Mapping[str, Line],
    x: Axis,
    y: Axis,
    guide: tuple[str, Line] | None = None,
    size: tuple[int, int] = (460, 360),
) -> str:
    """Draw `lines`. `title` is for screen readers, and `guide` is a dashed reference line."""
    chart, all_points = leather.Chart(), []
    series = [(*guide, GUIDE_COLOUR, True)] if guide else []
    for index, (name, colour) in enumerate(zip(lines, cycle(COLOURS))):
        series.append((name, lines[name], colour, index >= len(COLOURS)))
    for name, line, colour, dashed in series:
        all_points += (line_points := [(float(a), float(b)) for a, b in zip(*line, strict=True)])
        if len(line_points) == 1:
            chart.add_dots(line_points, name=name, fill_color=colour)
        else:
            chart.add_line(
                line_points, name=name, stroke_color=colour, stroke_dasharray="5,4" * dashed
            )
    for axis, values, side in zip((x, y), zip(*all_points, strict=True), "xy", strict=True):
        getattr(chart, f"set_{side}_scale")(_Scale(axis, min(values), max(values)))
        getattr(chart, f"add_{side}_axis")(name=axis.name)

    box = f"0 0 {size[0]} {size[1]}"
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=box, role="img")
    ElementTree.SubElement(svg, "title").text = title
    svg.append(chart.to_svg_group(*size))
    # Leather wraps the legend at the chart's full width, but starts it at the y axis.
    for legend in svg.iterfind(".//g/g/rect/../.."):
        legend.set("transform", f"translate({-AXIS_WIDTH}, 0)")
    for text in svg.iter("text"):
        text.attrib |= {"font-family": "system-ui, sans-serif", "font-size": "13", "fill": "#444"}
    return ElementTree.tostring(svg, "unicode")


class _Scale(leather.Linear):  # type: ignore[misc]
    """A linear scale that ends at its outermost tick or value. Leather's own adds a margin."""

    def __init__(self, axis: Axis, low: float, high: float) -> None:
        self.label, self.tick_values = axis.label, axis.ticks or _round_ticks(low, high)
        self.low, self.high = min(low, *self.tick_values), max(high, *self.tick_values)

    def contains(self, value: float) -> bool:
        return self.low <= value <= self.high

    def project(self, value: float, start: float, end: float) -> float:
        return round(start + (float(value) - self.low) / (self.high - self.low) * (end - start), 2)

    def ticks(self) -> Sequence[float]:
        return self.tick_values

    def format_tick(self, value: float, *_: int) -> str:
        return self.label(value)


def _round_ticks(low: float, high: float) -> list[float]:
    """Return about five ticks that cover the range, spaced by 1, 2 or 5 times a power of ten."""
    span = high - low if high - low > 1e-6 * abs(high) else abs(high) / 10 or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    step = next(unit * multiple for multiple in (1, 2, 5, 10) if unit * multiple >= span / 5)
    first = math.floor(low / step)
    return [step * index for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]
