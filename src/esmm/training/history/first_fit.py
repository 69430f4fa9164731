"""A new model's level and history."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import DAY
from esmm.dataset.dataset import Dataset
from esmm.dataset.folds import keeps_history
from esmm.dataset.timeline import end_and_span
from esmm.distributed import current_process_group
from esmm.goals import trials_of
from esmm.history.events import Lags
from esmm.history.features import HistoryFeatures
from esmm.history.history import History
from esmm.history.level import Level
from esmm.history.stream import Stream
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.stages.expected import Expectation
from esmm.training.history.inputs import TrainingLog, with_history
from esmm.training.history.keys import chosen_keys, hideable_fields
from esmm.training.history.levels import all_outcomes, new_level, with_levels, with_rows
from esmm.training.history.linear import fit_coefficients
from esmm.training.preparation import Prepared
from esmm.training.statistics import Statistics
from esmm.training.statistics.tasks import Task, tasks_of

FIRST_LEVEL_STD = 0.2
SHORTEST_SPAN = 60  # seconds


def with_level_and_history(
    prepared: Prepared, statistics: Statistics | None, settings: Settings, scratch: Scratch
) -> Prepared:
    encoder, dataset = prepared.encoder, prepared.dataset
    has_history = keeps_history(settings, encoder)
    if not (has_history or settings.calibrate):
        return prepared
    tasks, (end, span) = tasks_of(dataset), end_and_span(dataset.labels.time)
    tables, position_terms = statistics[:2] if statistics else (None, np.empty(0, np.float32))
    expectation = Expectation(tables, position_terms, [t.base_rate for t in tasks], dataset.folds)
    expected = expectation.rates(dataset.features, scratch=scratch)
    has_times = encoder.time is not None and (has_history or not encoder.time.relative)
    width = Level.width_for(span) if has_times else DAY
    level = new_level(
        tasks, expected, width, [each * has_times for each in prepared.pending], FIRST_LEVEL_STD
    )
    level = replace(level, has_times=has_times, tested_until=int(end // width) if has_times else 0)
    level = with_rows(level, dataset, expected, all_outcomes(dataset))
    prepared = replace(prepared, dataset=with_levels(dataset, level, scratch), level=level)
    if not has_history:
        return prepared
    return _with_history(prepared, level, tasks, expectation, expected, settings, scratch)


def _with_history(
    prepared: Prepared,
    level: Level,
    tasks: list[Task],
    expectation: Expectation,
    expected: NDArray[np.float32],
    settings: Settings,
    scratch: Scratch,
) -> Prepared:
    encoder, dataset, from_leader = (
        prepared.encoder,
        prepared.dataset,
        current_process_group().from_leader,
    )
    (end, span), funnel = end_and_span(dataset.labels.time), dataset.funnel
    spec = HistoryFeatures(
        columns=[],
        keys=[],
        trials=trials_of(dataset.goals),
        start=end - span,
        span=(span := max(span, SHORTEST_SPAN)),
        ctr=funnel.ctr,
        is_down_sampled=dataset.is_down_sampled,
        daily_trials=[funnel.eligible(task.index) * DAY / span for task in tasks],
    )
    tasks, candidates = [replace(task, dataset=dataset) for task in tasks], hideable_fields(encoder)
    in_context = expectation.rates(dataset.features, candidates, scratch)
    spec = from_leader(partial(chosen_keys, spec, encoder, tasks, in_context, end, settings))
    if spec.hidden_fields != candidates:
        in_context = expectation.rates(dataset.features, spec.hidden_fields, scratch)
    _report(spec, dataset, settings)

    sizes = [encoder.singles[encoder.id_columns[name]].size for name in spec.columns]
    stream = Stream(spec.keys, spec.outcomes, sizes, Lags(*settings.lag_seconds))
    history, with_features = with_history(
        History(spec, level, stream, dataset.delays, [[] for _ in spec.columns]),
        TrainingLog(dataset, encoder, in_context, end),
        lambda rows: dataset.labels.take(rows).outcome_weights,
        dataset,
        settings,
        scratch,
    )
    tasks = [replace(task, dataset=with_features) for task in tasks]
    coefficients = from_leader(partial(fit_coefficients, spec, tasks, expected, in_context))
    history.features = history.features.replaced(coefficients=coefficients)
    return replace(prepared, dataset=with_features, history=history)


def _report(spec: HistoryFeatures, dataset: Dataset, settings: Settings) -> None:
    progress.notice(f"History is kept of: {', '.join(spec.names) or 'the overall rates alone'}.")
    if np.isnan(np.fmax.reduce(dataset.labels.delay[:, 1])) and settings.conversion_lag is None:
        progress.notice(
            f"Conversions have no times, so the history takes each as known {settings.lag} after "
            "its impression. If they take longer, give --converted-at or --conversion-lag."
        )
    if spec.is_down_sampled:
        progress.notice(
            "The log is down-sampled, so the history gives only rates. Counts and the times since "
            "an id was seen would give the clicks away."
        )
