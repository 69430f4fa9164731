"""A comparison's runs, as a table, as JSON and as a chart."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from esmm.display.charts import Axis, line_chart
from esmm.display.tables import Table, cell
from esmm.errors import DataError, SettingsError
from esmm.io.outputs import PLOT, check_replaceable
from esmm.metrics.evaluation import Evaluation
from esmm.metrics.measures import Measure
from esmm.runtime.files import whole_file

_COLUMNS = {
    "CVR AUC": ("cvr", "auc"),
    "CTCVR AUC": ("ctcvr", "auc"),
    "CTR AUC": ("ctr", "auc"),
    "CVR log loss": ("cvr", "logloss"),
    "CVR predicted/observed": ("cvr", "calibration"),
}
_CHART = 560, 420


@dataclass(frozen=True)
class Comparison:
    runs: dict[float, dict[str, list[Evaluation]]]  # by the share of rows trained on, and method
    shares_pctr: bool

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Each method's means at the largest share. With several shares, `fractions` has each."""
        found = {name: _means(runs) for name, runs in self.runs[max(self.runs)].items()}
        for name, own in found.items() if len(self.runs) > 1 else ():
            own["fractions"] = {f"{share:g}": _means(of[name]) for share, of in self.runs.items()}
        return found

    def __getitem__(self, method: str) -> dict[str, Any]:
        return self.to_dict()[method]

    def __str__(self) -> str:
        sections = []
        for share, methods in self.runs.items():
            means = {name: _means(runs) for name, runs in methods.items()}
            rows = [
                [name, *(_cell(own, *c) for c in _COLUMNS.values())] for name, own in means.items()
            ]
            title = "" if list(self.runs) == [1] else f"Trained on {_percent(share)} of the rows:\n"
            sections.append(f"{title}{Table(['method', *_COLUMNS], rows)}")
        repeats = len(next(iter(methods.values())))
        note = (
            f"Means of {repeats} runs ± their standard deviation."
            if repeats > 1
            else "One run each."
        )
        shared = (
            " All methods have the pCTR of one CTR network, as in the paper." * self.shares_pctr
        )
        first = next(iter(methods.values()))[0]
        return "\n\n".join([*sections, "\n".join([note + shared, *first.notes()])])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write CVR and CTCVR AUC against the training size, as SVG."""
        check_plot(Path(path))
        places = [math.log10(share) for share in self.runs]
        ticks = places if len(places) > 1 else [places[0] - 1, places[0]]
        x, (width, height) = Axis("rows trained on", lambda at: _percent(10**at), ticks), _CHART
        charts = []
        for index, task in enumerate(["cvr", "ctcvr"]):
            lines = {
                name: (
                    places,
                    [_means(methods[name])[task]["auc"] for methods in self.runs.values()],
                )
                for name in self.runs[max(self.runs)]
            }
            if any(None in aucs for _, aucs in lines.values()):
                raise DataError(f"There is nothing to plot: {task.upper()} AUC is undefined.")
            title = f"{task.upper()} AUC"
            chart = line_chart(title, lines, x, Axis(title), size=_CHART)
            charts.append(f'<svg x="{index * width}" width="{width}">{chart}</svg>')
        frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * width} {height}"'
        with whole_file(Path(path)) as file:
            file.write(f"<svg {frame}>{''.join(charts)}</svg>\n".encode())


def check_plot(path: Path, inputs: Iterable[Path] = ()) -> None:
    check_replaceable(path, PLOT, inputs)
    if path.suffix.lower() != ".svg":
        raise SettingsError(f"The plot is SVG, so its name must end in .svg, and {path} doesn't.")


def _means(runs: list[Evaluation]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for task in runs[0].tasks:
        first = runs[0].tasks[task]
        values = {name: [getattr(run.tasks[task], name) for run in runs] for name in Measure.NAMES}
        means = {name: None if None in own else fmean(own) for name, own in values.items()}
        spread = {
            n: None if None in own or len(own) < 2 else stdev(own) for n, own in values.items()
        }
        found[task] = {"rows": first.rows, "positives": first.positives, **means, "spread": spread}
        if runs[0].slot:
            found[task]["slots"] = {name: runs[0].slot_of(name) for name in Measure.NAMES}
    return found | {"runs": [run.to_dict() for run in runs]}


def _cell(means: dict[str, Any], task: str, figure: str) -> str:
    digits, spread = 4 - (figure == "calibration"), means[task]["spread"][figure]
    return cell(means[task][figure], digits) + ("" if spread is None else f" ± {spread:.{digits}f}")


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"
