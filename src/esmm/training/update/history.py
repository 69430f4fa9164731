"""Continuing a model's level and history with an update's rows, by the rule that training uses."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import DAY
from esmm.dataset.dataset import Dataset
from esmm.features.encoded import chunks
from esmm.features.hashes import Hashes
from esmm.features.store import writable, written
from esmm.history.events import Lags
from esmm.history.history import History
from esmm.history.level import Level
from esmm.history.replay import by_visibility
from esmm.history.rows import as_flags, identified
from esmm.model.learned import Learned
from esmm.model.model import Model
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.stages.expected import expected_rates
from esmm.training.history.inputs import events_of, key_ids_of, with_history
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

    whole, columns, lags = (
        additions.dataset,
        old.history.features.columns,
        Lags(*settings.lag_seconds),
    )
    end, ids = learned.ends[-1], key_ids_of(whole, grown.encoder, columns, scratch)
    in_context = _expected(
        old, grown, whole, level.base_rates, scratch, old.history.features.hidden_fields
    )
    events = partial(
        events_of,
        whole,
        ids,
        in_context,
        unit=level.dynamics[0].unit_weight,
        end=end,
        scratch=scratch,
    )
    history = replace(old.history, level=level, delays=whole.delays, live=None)
    history, dataset = with_history(
        replace(history, new_ids=list(map(list, history.new_ids))),
        old.history.trained.copy(lags),
        events(additions.outcomes),
        end,
        dataset,
        key_ids_of(dataset, grown.encoder, columns, scratch),
        settings.seed,
        scratch,
    )
    if old.history.live or old.history.observed.segments:
        live = old.history.forked(lags).started()
        # The new model keeps what the old one has observed, and counts none of it twice.
        unobserved = writable((len(whole),), np.uint16, scratch)
        batch_ends = additions.recognised.batch_ends
        for identities, _, rows in identified(hashes, whole.labels, batch_ends, scratch):
            observed = live.rows.outcomes(identities)
            unobserved[rows] = additions.recognised.new_outcomes[rows] & ~observed
        added = events(lambda rows: as_flags(unobserved[rows], len(whole.goals) + 1))
        for piece in by_visibility(added, stream := live.stream, scratch):
            live.add(piece)
        stream.close(max(end, stream.clock, old.history.end))
        history = replace(history, trained=stream, observed=live.rows)
    if len(learned.ends) > settings.forget_after + 1:
        for table in history.trained.tables[1:]:
            table.keep_since(learned.ends[-settings.forget_after - 2])
    return level, history, dataset


def _continued_level(
    old: Model, grown: Model, additions: Additions, settings: Settings, scratch: Scratch
) -> Level:
    whole, level = additions.dataset, old.level
    tasks = [] if level else tasks_of(whole)
    base_rates = level.base_rates if level else [mean_prediction(grown, task) for task in tasks]
    expected = _expected(old, grown, whole, base_rates, scratch)
    if level is None:
        has_times = old.encoder.time is not None and not old.encoder.time.relative
        may_be_pending = has_times and whole.delays is None
        pending = settings.window_seconds * may_be_pending
        level = new_level(tasks, expected, DAY / 4 if has_times else DAY, pending, CALIBRATED_STD)
        # That model was calibrated as a whole, so its own mean is level 0.
        dynamics = [
            each._replace(bias=_log_odds(mean) - _log_odds(_mean(task, expected, mean)))
            for each, task, mean in zip(level.dynamics, tasks, base_rates, strict=True)
        ]
        level = replace(level, dynamics=dynamics, base_rates=base_rates, has_times=has_times)
    if settings.conversion_lag:
        level = replace(level, pending=0)
    return with_rows(level, whole, expected, additions.counts)


def _expected(
    old: Model,
    grown: Model,
    dataset: Dataset,
    base_rates: Sequence[float],
    scratch: Scratch,
    hidden_fields: Sequence[int] = (),
) -> NDArray[np.float32]:
    """The old additive model's rates, which have not seen these rows' labels."""
    rates = partial(
        expected_rates, grown.target_statistics, old.weights["position_terms"], base_rates
    )
    pieces = (rates(dataset.features, chunk, None, hidden_fields) for chunk in chunks(len(dataset)))
    return written(pieces, scratch)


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
