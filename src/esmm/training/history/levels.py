"""The level of a training log: each period's observed positives against the expected ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import DAY, Seconds, last_time
from esmm.dataset.dataset import Dataset
from esmm.dataset.delays import has_times
from esmm.features.encoded import chunks
from esmm.features.store import written
from esmm.goals import delayed_goals, title_of, trials_of
from esmm.history.level import Dynamics, Level, Series
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.training.statistics.tasks import Task

SAMPLE_ROWS = 50_000

Floats = NDArray[np.float32]
# For some rows, each goal's weight as a trial and as a positive, both [rows, goals].
Counter = Callable[[slice], tuple[Floats, Floats]]


def new_level(
    tasks: list[Task], expected: Floats, width: float, pending: Sequence[float], first_std: float
) -> Level:
    """A level with no periods yet. `expected` has the rates of the tasks' rows, [rows, goals]."""
    dynamics = []
    for task in tasks:
        rates = expected[task.sample(SAMPLE_ROWS), task.index].astype(float)
        slope = 1 - rates.var() / (rates.mean() * (1 - rates.mean())) if len(rates) else 1
        dynamics.append(Dynamics(float(slope), first_std, task.unit_weight))
    empty = Series(np.empty(0, np.int64), np.empty((0, len(tasks), 3)))
    base_rates = [task.base_rate for task in tasks]
    return Level(tasks[0].dataset.goals, width, dynamics, empty, base_rates, pending)


def all_outcomes(dataset: Dataset) -> Counter:
    """Count every row. One whose conversion may be pending counts as far as it has matured."""

    def count(rows: slice) -> tuple[Floats, Floats]:
        weights = dataset.labels.take(rows).outcome_weights
        return weights[:, trials_of(dataset.goals)] * dataset.maturity[rows], weights[:, 1:]

    return count


def with_rows(level: Level, dataset: Dataset, expected: Floats, count: Counter) -> Level:
    """Add a log's rows to `level`. Those with a missing or a stray time are left out."""
    end, series = last_time(dataset.labels.time), level.series.latest(0)
    end = max(end, (level.series.periods.max(initial=-(2**40)) + 1) * level.width)
    units = np.array([each.unit_weight for each in level.dynamics])[:, None]
    for chunk in chunks(len(dataset)):
        times, (trials, positives) = _times(level, dataset, chunk), count(chunk)
        sums = np.stack([trials, trials * expected[chunk], positives], axis=2)
        is_counted = ((times <= end) | (not level.has_times)) & (trials + positives).any(axis=1)
        added = Series.summed(level.periods_of(times[is_counted]), sums[is_counted])
        series = series.plus(added._replace(sums=added.sums / units))
    for goal in delayed_goals(level.goals) if dataset.has_pending_conversions else ():
        if not has_times(dataset.delays, goal):
            # The rows' maturity is only an estimate, and their conversions may be sent again later.
            first = min(
                dataset.labels.time[c][dataset.maturity[c, goal] < 1].min(initial=np.inf)
                for c in chunks(len(dataset))
            )
            series.sums[series.periods >= np.floor(first / level.width), goal] = 0
    level = level.refitted(series)
    for held in (level.goals[index] for index in level.held_up):
        progress.warn(
            "Recent clicks convert less, and the click rate has not fallen with them. Their "
            f"{held.plural} are probably still pending, so p{title_of(held.rate)} keeps its "
            "earlier level until the fall has outlasted --window. Give the conversions' times with "
            "--converted-at. If they come at once and the fall is real, say so with "
            "--conversion-lag 5m."
        )
    return level


def with_levels(dataset: Dataset, level: Level, scratch: Scratch) -> Dataset:
    """Give each row its period's level in hindsight, so that the network learns no level itself."""
    pieces = (
        level.in_hindsight(dataset.labels.time[chunk], with_pending=False).astype(np.float32)
        for chunk in chunks(len(dataset))
    )
    return replace(dataset, features=dataset.features._replace(levels=written(pieces, scratch)))


def _times(level: Level, dataset: Dataset, rows: slice) -> Seconds:
    """Without dates, all rows of a training run are taken as of the day after the last run's."""
    if level.has_times:
        return dataset.labels.time[rows]
    return np.full(rows.stop - rows.start, (level.series.periods.max(initial=-1) + 1) * DAY, float)
