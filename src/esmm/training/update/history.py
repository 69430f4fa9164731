"""Continuing a model's level and history with an update's rows, by the rule that training uses."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import DAY
from esmm.dataset.dataset import Dataset
from esmm.features.hashes import Hashes
from esmm.history.history import History
from esmm.history.level import Level
from esmm.history.live import Live
from esmm.history.replay import by_visibility
from esmm.history.rows import Changes, Segment, hours_of, identified, stated_counts
from esmm.model.learned import Learned
from esmm.model.model import Model
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.stages.expected import Expectation
from esmm.training.history.inputs import TrainingLog, with_history
from esmm.training.history.levels import new_level, with_levels, with_rows
from esmm.training.statistics.tasks import Task, tasks_of
from esmm.training.update.checks import SAMPLE_ROWS, mean_prediction
from esmm.training.update.unlearned import Additions

CALIBRATED_STD = 0.05  # of the level of a model that has been calibrated, and has no level yet


def continued(
    old: Model,
    grown: Model,
    additions: Additions,
    dataset: Dataset,
    hashes: Hashes,
    learned: Learned,
    settings: Settings,
    scratch: Scratch,
) -> tuple[Level | None, History | None, Dataset]:
    """Return the new level and history, and `dataset`, the rows to train on, with their inputs."""
    if old.level is None and not settings.calibrate:
        return None, None, dataset
    level = _continued_level(old, grown, additions, settings, scratch)
    dataset = with_levels(dataset, level, scratch)
    if old.history is None:
        return level, None, dataset

    whole, hidden_fields = additions.dataset, old.history.features.hidden_fields
    in_context = _expectation(old, grown, level.base_rates).rates(
        whole.features, hidden_fields, scratch
    )
    log = TrainingLog(whole, grown.encoder, in_context, learned.ends[-1])
    new_ids = list(map(list, old.history.new_ids))
    history = replace(old.history, level=level, delays=whole.delays, new_ids=new_ids, live=None)
    history, dataset = with_history(history, log, additions.weights, dataset, settings, scratch)
    if old.history.live or old.history.observed.segments:
        observed = old.history.forked(history.trained.lags)
        live = _with_log(observed, log, hashes, additions, scratch)
        history = replace(history, trained=live.stream, observed=live.rows)
    if len(learned.ends) > settings.forget_after + 1:
        for table in history.trained.tables[1:]:
            table.keep_since(learned.ends[-settings.forget_after - 2])
    return level, history, dataset


def _with_log(
    observed: History, log: TrainingLog, hashes: Hashes, additions: Additions, scratch: Scratch
) -> Live:
    """Add the rows that the old model had not observed to those that it had, and settle them."""
    live, (dataset, recognised) = observed.started(), (log.dataset, additions.recognised)
    labels, unobserved = dataset.labels, Changes.none(dataset.labels, scratch)
    for identities, outcomes, rows in identified(hashes, labels, recognised.batch_ends, scratch):
        bits = recognised.changes.outcomes[rows] & ~live.rows.outcomes(identities)
        stated, added = stated_counts(labels, rows), recognised.changes.counts[rows]
        counted = live.rows.counts(identities, stated - added)
        adds = unobserved.note(rows, bits, stated - counted, np.zeros(len(rows), bool))
        if labels.has_counts:  # the observed counts would otherwise outlive their restatement
            restated = Segment(identities, outcomes, hours_of(labels.time[rows]), stated)
            live.rows = live.rows.plus(Segment._make(a[adds] for a in restated), now=log.end)
    events = log.events(observed, partial(unobserved.weights, labels), scratch)
    for piece in by_visibility(events, live.stream, scratch):
        live.add(piece)
    live.stream.close(max(log.end, live.stream.clock, observed.end))
    return live


def _continued_level(
    old: Model, grown: Model, additions: Additions, settings: Settings, scratch: Scratch
) -> Level:
    whole, level = additions.dataset, old.level
    tasks = [] if level else tasks_of(whole)
    base_rates = level.base_rates if level else [mean_prediction(grown, task) for task in tasks]
    expected = _expectation(old, grown, base_rates).rates(whole.features, scratch=scratch)
    if level is None:
        has_times = old.encoder.time is not None and not old.encoder.time.relative
        may_be_pending = has_times and whole.delays is None
        pending = [settings.window_seconds * may_be_pending * goal.delayed for goal in whole.goals]
        level = new_level(tasks, expected, DAY / 4 if has_times else DAY, pending, CALIBRATED_STD)
        # That model was calibrated as a whole, so its own mean is level 0.
        dynamics = [
            each._replace(bias=_log_odds(mean) - _log_odds(_mean(task, expected, mean)))
            for each, task, mean in zip(level.dynamics, tasks, base_rates, strict=True)
        ]
        level = replace(level, dynamics=dynamics, base_rates=base_rates, has_times=has_times)
    if settings.conversion_lag:
        level = replace(level, pending=[0] * len(whole.goals))
    return with_rows(level, whole, expected, additions.counts)


def _expectation(old: Model, grown: Model, base_rates: Sequence[float]) -> Expectation:
    """That of the old additive model, which has not seen the new rows' labels."""
    return Expectation(grown.target_statistics, old.weights["position_terms"], base_rates)


def _mean(task: Task, rates: NDArray[np.float32], default: float) -> float:
    rows = task.sample(SAMPLE_ROWS)
    _, weight, maturity = task.trials(rows)
    return (
        float(np.average(rates[rows, task.index], weights=weight * maturity))
        if weight.any()
        else default
    )


def _log_odds(rate: float) -> float:
    return float(np.log(rate / (1 - rate)))
