"""A backtest's results, as tables, JSON and a report."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from esmm.display.charts import Axis, line_chart
from esmm.display.tables import Displayed, Section, Table, format_metric
from esmm.goals import title_of
from esmm.io.outputs import REPORT, check_replaceable
from esmm.metrics.evaluation import TITLES, Evaluation, with_interval
from esmm.report import write_page
from esmm.runtime.object_storage import location

AGES = 1, 2, 4  # periods by which a model is older than the newest
CHANGES = "auc", "logloss"
MOST_TICKS = 4


class Period(NamedTuple):
    start: str
    end: str  # the next period's start
    metrics: Evaluation  # of the model that was brought up to date at `start`
    older: dict[int, Evaluation]  # of the models before it, by their age in periods


@dataclass(frozen=True)
class Backtest(Displayed):
    periods: list[Period]
    log_name: str
    end: str  # the log's, which may be early in the last period

    @property
    def ages(self) -> list[int]:
        return [age for age in AGES if any(age in period.older for period in self.periods)]

    @property
    def _tasks(self) -> list[str]:
        return list(self.periods[0].metrics.tasks)

    def to_dict(self) -> dict[str, Any]:
        periods = [{"start": p.start, "end": p.end} | p.metrics.to_dict() for p in self.periods]
        return {"periods": periods, "staleness": [self._changes(age) for age in self.ages]}

    def _changes(self, age: int) -> dict[str, Any]:
        """An older model's mean metrics less the newest one's, on the periods that both scored."""
        pairs = [
            (period.older[age], period.metrics) for period in self.periods if age in period.older
        ]

        def change(task: str, metric: str) -> float | None:
            values = [[getattr(each.tasks[task], metric) for each in pair] for pair in pairs]
            defined = [older - newest for older, newest in values if None not in (older, newest)]
            return float(np.mean(defined)) if defined else None

        changes = {
            task: {metric: change(task, metric) for metric in CHANGES} for task in self._tasks
        }
        return {"age": age, "periods": len(pairs)} | changes

    def sections(self) -> Iterator[Section]:
        yield self.table(), self.note()
        if self.periods[0].metrics.against:
            yield "AUC minus that of the logged scores:", self.against_table()
        yield *([self.age_table()] if self.ages else []), self.age_note()

    def table(self) -> Table:
        goals = self.periods[0].metrics.goals
        rows = [
            [start, f"{metrics.ctr.rows:,}", f"{metrics.cvr.positives:,}"]
            + [with_interval(each, "auc", 3) for each in metrics.tasks.values()]
            + [format_metric(metrics.tasks[goal.rate].calibration, 2) for goal in goals]
            for start, (_, _, metrics, _) in zip(self._starts(), self.periods, strict=True)
        ]
        aucs = (f"{title_of(task)} AUC" for task in self._tasks)
        ratios = (f"{title_of(goal.rate)} pred./obs." for goal in goals)
        return Table(["from", "rows", "conversions", *aucs, *ratios], rows)

    def note(self) -> str:
        return f"In brackets are 95% intervals. Times are in UTC, and the log ends at {self.end}."

    def against_table(self) -> Table:
        """A period lacks a task where its logged scores have an empty cell."""
        tasks = [t for t in self._tasks if any(t in p.metrics.against for p in self.periods)]
        rows = []
        for start, (_, _, metrics, _) in zip(self._starts(), self.periods, strict=True):
            cells = dict(zip(metrics.against, metrics.auc_differences(), strict=True))
            rows.append([start, *(cells.get(task, "") for task in tasks)])
        return Table(["from", *map(title_of, tasks)], rows)

    def age_table(self) -> Table:
        columns = [(task, metric) for metric in CHANGES for task in self._tasks]
        rows = [
            [f"{changes['age']} period{'s' * (changes['age'] > 1)}", str(changes["periods"])]
            + [format_metric(changes[task][metric], 4, "+") for task, metric in columns]
            for changes in map(self._changes, self.ages)
        ]
        titles = (f"{title_of(task)} {TITLES[metric]}" for task, metric in columns)
        return Table(["model older by", "periods", *titles], rows)

    def age_note(self) -> str:
        if not self.ages:
            return "There are too few periods to say what an older model loses. Shorten --every."
        return (
            "Each figure is the older model's minus the newest one's, on the same periods. The "
            "older model has also had fewer rows to learn from."
        )

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write an HTML page with these tables, and charts of AUC and calibration over time."""
        check_replaceable(location(path), REPORT)
        starts = self._starts()
        ticks = (
            list(range(0, len(starts), -(-len(starts) // MOST_TICKS))) if starts[1:] else [-1, 0, 1]
        )
        x = Axis(
            "period from",
            lambda place: starts[int(place)][-14:] if 0 <= place < len(starts) else "",
            ticks,
        )
        drawings = {}
        for metric, guide in (
            ("auc", None),
            ("calibration", ("perfect", ([0, len(starts) - 1], [1, 1]))),
        ):
            lines = {}
            for task in self._tasks:
                values = (getattr(period.metrics.tasks[task], metric) for period in self.periods)
                if points := [pair for pair in enumerate(values) if pair[1] is not None]:
                    lines[title_of(task)] = (
                        [place for place, _ in points],
                        [value for _, value in points],
                    )
            if lines:
                drawings[TITLES[metric]] = line_chart(
                    TITLES[metric], lines, x, Axis(TITLES[metric]), guide
                )
        write_page(
            location(path), "backtest.html", log=self.log_name, backtest=self, drawings=drawings
        )

    def _starts(self) -> list[str]:
        """The periods' starts, as dates if they all begin at midnight."""
        starts = [period.start for period in self.periods]
        if all(start.endswith("T00:00:00") for start in starts):
            return [start.removesuffix("T00:00:00") for start in starts]
        return [start.replace("T", " ") for start in starts]
