"""A comparison's runs, as a table, as JSON and as a chart."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from statistics import fmean, stdev
from typing import Any

from esmm.display.charts import Axis, line_chart
from esmm.display.tables import Displayed, Section, Table, format_metric
from esmm.errors import DataError, SettingsError
from esmm.goals import CLICK, title_of
from esmm.io.outputs import PLOT, check_replaceable
from esmm.metrics.evaluation import TITLES, Evaluation
from esmm.metrics.measures import Measure
from esmm.runtime.files import atomic_write
from esmm.runtime.object_storage import Location, location

_CHART = 560, 420


@dataclass(frozen=True)
class Comparison(Displayed):
    runs: dict[float, dict[str, list[Evaluation]]]  # by the share of rows trained on, and method
    shares_pctr: bool  # whether all methods use the pCTR of one network

    @property
    def _first_run(self) -> Evaluation:
        return next(iter(self.runs[max(self.runs)].values()))[0]

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Each method's means at the largest share. With several shares, `fractions` has each."""
        entries = {name: _means(runs) for name, runs in self.runs[max(self.runs)].items()}
        for name, entry in entries.items() if len(self.runs) > 1 else ():
            entry["fractions"] = {
                f"{share:g}": _means(methods[name]) for share, methods in self.runs.items()
            }
        return entries

    def __getitem__(self, method: str) -> dict[str, Any]:
        return self.to_dict()[method]

    def sections(self) -> Iterator[Section]:
        first = self._first_run
        columns = _columns(first)
        header = ["method", *(f"{title_of(task)} {TITLES[metric]}" for task, metric in columns)]
        for share, methods in self.runs.items():
            means = {name: _means(runs) for name, runs in methods.items()}
            rows = [
                [name, *(_cell(entry, *column) for column in columns)]
                for name, entry in means.items()
            ]
            titles = (
                [] if list(self.runs) == [1] else [f"Trained on {_percent(share)} of the rows:"]
            )
            yield *titles, Table(header, rows)
        repeats = len(next(iter(methods.values())))
        note = (
            f"Means of {repeats} runs ± their standard deviation."
            if repeats > 1
            else "One run each."
        )
        shared = (
            " All methods have the pCTR of one CTR network, as in the paper." * self.shares_pctr
        )
        yield note + shared, *first.notes()

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write CVR and CTCVR AUC against the training size, as SVG."""
        check_plot(location(path))
        places = [math.log10(share) for share in self.runs]
        ticks = places if len(places) > 1 else [places[0] - 1, places[0]]
        x, (width, height) = (
            Axis("rows trained on", lambda place: _percent(10**place), ticks),
            _CHART,
        )
        charts = []
        for index, task in enumerate(_beyond_the_click(self._first_run)):
            lines = {
                name: (
                    places,
                    [_means(methods[name])[task]["auc"] for methods in self.runs.values()],
                )
                for name in self.runs[max(self.runs)]
            }
            if any(None in aucs for _, aucs in lines.values()):
                raise DataError(f"There is nothing to plot: {title_of(task)} AUC is undefined.")
            title = f"{title_of(task)} AUC"
            chart = line_chart(title, lines, x, Axis(title), size=_CHART)
            charts.append(f'<svg x="{index * width}" width="{width}">{chart}</svg>')
        frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {len(charts) * width} {height}"'
        with atomic_write(location(path)) as file:
            file.write(f"<svg {frame}>{''.join(charts)}</svg>\n".encode())


def check_plot(path: Location, inputs: Iterable[Location] = ()) -> None:
    check_replaceable(path, PLOT, inputs)
    if path.suffix.lower() != ".svg":
        raise SettingsError(f"The plot is SVG, so its name must end in .svg, and {path} doesn't.")


def _beyond_the_click(run: Evaluation) -> list[str]:
    """The tasks that the methods are meant to improve, which are all but CTR."""
    return [task for task in run.tasks if task != CLICK.rate]


def _columns(run: Evaluation) -> list[tuple[str, str]]:
    """The task and the metric of each column of the table."""
    aucs = [(task, "auc") for task in (*_beyond_the_click(run), CLICK.rate)]
    conditional = (goal.rate for goal in run.goals if goal != CLICK)
    return [*aucs, *product(conditional, ("logloss", "calibration"))]


def _means(runs: list[Evaluation]) -> dict[str, Any]:
    """One method's entry in the JSON. Its "spread" holds standard deviations over the runs."""
    entry: dict[str, Any] = {}
    for task, first in runs[0].tasks.items():
        means, deviations = dict.fromkeys(Measure.NAMES), dict.fromkeys(Measure.NAMES)
        for metric in Measure.NAMES:
            if None not in (values := [getattr(run.tasks[task], metric) for run in runs]):
                means[metric] = fmean(values)
                deviations[metric] = stdev(values) if len(values) > 1 else None
        counts = {"rows": first.rows, "positives": first.positives}
        entry[task] = {**counts, **means, "spread": deviations}
        if runs[0].slot:
            entry[task]["slots"] = {metric: runs[0].slot_of(metric) for metric in Measure.NAMES}
    return entry | {"runs": [run.to_dict() for run in runs]}


def _cell(means: dict[str, Any], task: str, metric: str) -> str:
    digits, deviation = 4 - (metric == "calibration"), means[task]["spread"][metric]
    mean = format_metric(means[task][metric], digits)
    return mean if deviation is None else f"{mean} ± {deviation:.{digits}f}"


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"
