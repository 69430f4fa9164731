"""`esmm.backtest`: training on the past and testing on the next period, again and again."""

import math
import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from esmm.backtesting.by_time import LogByTime
from esmm.backtesting.results import AGES, Backtest, Period
from esmm.data.log import Log
from esmm.data.parsing.times import DAY
from esmm.dataset.timeline import end_and_span
from esmm.errors import DataError, SettingsError
from esmm.evaluation.evaluate import evaluate_log
from esmm.impressions.long_log import open_labelled
from esmm.metrics.evaluation import Evaluation
from esmm.model.model import Model
from esmm.model.pipeline import Pipeline
from esmm.report import shown_name
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.runtime.workspace import workspace
from esmm.settings import Settings, duration_seconds
from esmm.settings.unused import check_all_used, check_is_for_training
from esmm.training.run import run
from esmm.training.update import settings_of_update
from esmm.training.update.unlearned import NothingNewError

FIRST_SHARE = 1 / 3  # of the periods, on which the first model is trained
MOST_PERIODS = 2000
NOT_FOR_BACKTESTS = "init", "valid", "checkpoints", "workers"


def backtest(data: Any, every: str, **settings: Any) -> Backtest:
    """Test each period of length `every`, such as "7d", with a model of what was known before it.

    The first model is trained on a third of the periods, and each later one is an update. The
    settings are those of `ESMM`, and `against_scores` as in `evaluate`.
    """
    logged = Settings.of({"against_scores": settings.pop("against_scores", {})}).against_scores
    length, parsed = (
        duration_seconds(Settings.of({"every": every}).every or ""),
        Settings.of(settings),
    )
    check_is_for_training(parsed)
    check_all_used(settings.keys() - {"lag", "conversion_lag"}, parsed)
    for name in settings.keys() & NOT_FOR_BACKTESTS:
        raise SettingsError(f"A backtest takes no {name}.")
    with workspace(parsed) as scratch:
        log, _ = open_labelled(data, parsed, is_first=True)
        by_time = LogByTime(log, parsed, scratch)
        # The logged scores are no features.
        given = settings | {"time": by_time.time.name, "ignore": [*parsed.ignore, *logged.values()]}
        periods = list(_periods(by_time, length, given, logged))
        return Backtest(periods, shown_name(log), by_time.shown(end_and_span(by_time.times)[0]))


def _periods(
    log: LogByTime, length: float, given: Mapping[str, Any], logged: Mapping[str, str]
) -> Iterator[Period]:
    settings, warned = Settings.of(given), set[str]()
    end, edges = _edges(log, length)
    # A label that has no time of its own is known only a lag after its impression.
    lag = settings.lag_seconds[log.has_untimed_goals]
    if log.has_untimed_goals and settings.conversion_lag is None:
        progress.notice(
            f"Conversions have no times, so each is taken as known {settings.lag} after its "
            "impression. If they take longer, give --converted-at or --conversion-lag."
        )
    models, trained_until = deque[Model](maxlen=max(AGES) + 1), -np.inf
    for start, stop in pairwise(edges[math.ceil(FIRST_SHARE * (len(edges) - 1)) :]):
        old = models[0] if models else None
        progress.notice(
            f"{'Updating' if old else 'Training'} for the period from {log.shown(start)}."
        )
        with _quietly(warned):
            # Recent clicks are given again, since they may have converted meanwhile.
            since = trained_until - (
                old.settings.window_seconds if old and old.settings.converted_at else 0
            )
            model = _trained(
                log.between(since, start - lag, start), log.shown(start - 1), given, old
            )
            trained_until = trained_until if model is old else start - lag
            models.appendleft(model)
            if (test := log.between(start, min(stop, end + 1))) is None:
                continue
            as_of = settings.as_of or log.shown(end)
            tested = {
                age: _tested(models[age], test, as_of, {} if age else logged, settings)
                for age in (0, *AGES)
                if age < len(models)
            }
        yield Period(log.shown(start), log.shown(stop), tested.pop(0), tested)


def _edges(log: LogByTime, length: float) -> tuple[float, list[float]]:
    """The log's last time, and the periods' edges. Stray dates at either end are left out."""
    end, span = end_and_span(log.times)
    unit = min(length, DAY)
    first = (end - span) // unit * unit
    if not 2 <= (count := int((end - first) // length) + 1) <= MOST_PERIODS:
        raise DataError(
            f"{log.log.name} covers {(end - first) / DAY:,.1f} days, or {count:,} of --every. "
            f"A backtest needs 2 to {MOST_PERIODS:,} periods."
        )
    if left_out := len(log.times) - np.count_nonzero(log.times <= end):
        progress.warn(f"{left_out:,} rows have no time or a stray one, and are left out.")
    return end, [first + index * length for index in range(count + 1)]


def _trained(log: Log | None, as_of: str, given: Mapping[str, Any], old: Model | None) -> Model:
    """Train the first model, or update `old`. A failed update keeps it, as in production."""
    if log is None:
        if old is None:
            raise DataError("No rows are left to train on. Check --lag and --conversion-lag.")
        return old
    is_timed = old.settings.converted_at if old else given.get("converted_at")
    given = {**given, "as_of": as_of if is_timed else None}
    if Settings.parsed(given).history_features is False:
        given = {name: value for name, value in given.items() if not name.endswith("lag")}
    settings = settings_of_update(old, given) if old else Settings.of(given)
    try:
        with Scratch(settings.scratch) as scratch:
            return run(log, settings, old, scratch)[0]
    except (DataError, NothingNewError) as error:
        if old is None:
            raise
        progress.warn(f"The model was not updated with {log.name}. {error}")
        return old


def _tested(
    model: Model, log: Log, as_of: str, logged: Mapping[str, str], settings: Settings
) -> Evaluation:
    given = {
        "as_of": as_of if model.settings.converted_at else None,
        "date_order": settings.date_order,
        "against_scores": logged,
    }
    with Scratch(settings.scratch) as scratch:
        return evaluate_log(
            Pipeline(model), log, model.settings.for_other_rows(given), scratch
        ).metrics


@contextmanager
def _quietly(warned: set[str]) -> Iterator[None]:
    """Hide the notices, and give each sort of warning once, whatever the numbers in it."""
    messages: list[str] = []
    with progress.shown(False), progress.warnings_to(messages.append):
        yield
    for message in messages:
        if (sort := re.sub(r"[\d,.]+", "", message)) not in warned:
            warned.add(sort)
            progress.warn(message)
