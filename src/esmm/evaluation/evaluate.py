"""Scoring a labelled log with one or two models, and computing their metrics."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.log import Log
from esmm.data.parsing.columns import Batch, Names, normalize_name
from esmm.data.parsing.times import Seconds
from esmm.dataset.delays import delays_of, maturity
from esmm.evaluation.logged_scores import LoggedScores
from esmm.evaluation.overlap import OverlapCheck
from esmm.evaluation.slices import Grouper, Partitioner, Slicer
from esmm.evaluation.slots import at_first_slot, slot_column, slot_of_rates
from esmm.features.encoded import chunks
from esmm.features.encoder import Position
from esmm.features.store import ArrayFiles
from esmm.goals import Goal
from esmm.impressions.events import has_event_times
from esmm.impressions.funnel import Labels
from esmm.impressions.labels import Labeller
from esmm.kinds import Role, is_shared
from esmm.metrics.evaluation import Evaluation, evaluation
from esmm.metrics.other import Other
from esmm.metrics.outcomes import Classes, Outcomes
from esmm.model.model import Model
from esmm.model.new_logs import has_time
from esmm.model.pipeline import Pipeline
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings

FEW_LATER = 0.05  # as a share of the rows

Floats = NDArray[np.float32]


class EvaluationRun(NamedTuple):
    """An evaluation, with what a report needs to draw its curves."""

    metrics: Evaluation
    outcomes: Outcomes
    labeller: Labeller


def evaluate_log(
    pipeline: Pipeline,
    log: Log,
    settings: Settings,
    scratch: Scratch,
    by: Sequence[str] = (),
    other: Pipeline | None = None,
    usual_ctr: float | None = None,
) -> EvaluationRun:
    """Score `log` and compute its metrics: overall, by the columns `by`, and against `other`."""
    model, other_model = pipeline.model, other.model if other else None
    roles = {role.name: role for role in (*model.encoder.roles, model.encoder.time) if role}
    joined = Names(
        name for name, role in roles.items() if role.side is not None and not is_shared(role)
    )

    def column(name: str, flag: str) -> str:
        return joined.find(name) or log.require(name, f"{flag} names it. ")

    for each in filter(None, [model, other_model]):
        each.encoder.require_requests(log)
    by = [column(name, "--by") for name in by]
    slicers = {name: Slicer(roles.get(Names(roles).find(name) or ""), scratch) for name in by}
    grouper = Grouper(scratch)
    partitioners: list[tuple[str, Partitioner]] = [*slicers.items()]
    partitioners += [(column(settings.group, "--group"), grouper)] if settings.group else []
    our_settings = _with_own_joins(model, other_model, settings)
    labeller = Labeller(log, our_settings, model.goals)
    is_live = settings.history is not None and has_time(model.encoder, log)
    labeller.start(model.encoder.time, scratch, read_time=is_live, usual_ctr=usual_ctr)

    position = model.encoder.position or (other_model.encoder.position if other_model else None)
    ours = _Predictions(pipeline, log, position, scratch)
    label_files = ArrayFiles(scratch, len(Labels._fields))
    extra_columns = labeller.columns + [name for name, _ in partitioners if not joined.find(name)]
    logged = LoggedScores(settings.against_scores, model.goals, log, scratch)
    for batch in ours.collect(our_settings, [*extra_columns, *logged.columns.values()]):
        label_files.append(batch_labels := labeller.read(batch))
        logged.add(batch, batch_labels)
        for name, partitioner in partitioners:
            partitioner.add(batch[name])
    labeller.finish()
    labels, groups = Labels(*label_files.finish()), grouper.classes() if settings.group else None
    labeller.report(labels)
    row_maturity = maturity(labels, delays_of(labels, labeller), labeller, scratch)
    rates, first_slot = ours.finish("The model", labels)
    outcomes = Outcomes.of_labels(model.goals, labels, rates, row_maturity, first_slot)
    amounts = (labels.amount, ours.amounts.finish()[0]) if settings.value and model.value else None
    groups_leak = groups is not None and _outlast_the_lag(groups, labels.time, settings)
    outcomes = replace(outcomes, groups=groups, amounts=amounts, groups_leak=groups_leak)
    slices = {name: slicer.classes() for name, slicer in slicers.items()}
    slot = slot_of_rates(position, log)
    # There is no telling which slot logged scores are for.
    compared = Other.of_scores(logged.finish())._replace(has_our_slots=slot is None)
    if other is not None:
        theirs = _Predictions(other, log, position, scratch)
        for _ in theirs.collect(_with_own_joins(other.model, model, settings)):
            pass
        slot_columns = {normalize_name(each.slot_column or "") for each in (ours, theirs)}
        compared = theirs.as_other(model.goals, labels)._replace(
            has_our_slots=len(slot_columns) == 1
        )
    return EvaluationRun(evaluation(outcomes, slices, compared, slot), outcomes, labeller)


def _outlast_the_lag(groups: Classes, times: Seconds, settings: Settings) -> bool:
    """Whether, under --history, many rows come late enough to see the labels of their group."""
    if settings.history is None or settings.group == settings.request:
        return False
    first = np.full(len(groups.names), np.nan)
    for chunk in chunks(len(times)):
        np.fmin.at(first, groups.of_row[chunk], times[chunk])
    ages = (times[chunk] - first[groups.of_row[chunk]] for chunk in chunks(len(times)))
    return sum(int((age >= settings.lag_seconds[0]).sum()) for age in ages) > FEW_LATER * len(times)


def _place_of(index: int, goals: Sequence[Goal], others: Sequence[Goal]) -> int | None:
    """Where `others` have the same goal, with the same parent."""

    def described(among: Sequence[Goal], goal: Goal) -> tuple[str, str | None]:
        return goal.name, None if goal.parent is None else among[goal.parent].name

    wanted = described(goals, goals[index])
    return next((i for i, goal in enumerate(others) if described(others, goal) == wanted), None)


class _Predictions:
    """One model's rates for a log, on disk: in the logged slots and, if those matter, the first."""

    def __init__(
        self, pipeline: Pipeline, log: Log, position: Position | None, scratch: Scratch
    ) -> None:
        self.pipeline, self.log, self.scratch, model = pipeline, log, scratch, pipeline.model
        self.slot_column = position and slot_column(model.encoder, position)
        is_logged = self.slot_column and log.names.find(self.slot_column)
        self.position = position if is_logged else None
        self.rates = ArrayFiles(scratch, len(model.goals) * (2 if is_logged else 1))
        self.amounts = ArrayFiles(scratch, 1)
        self.overlap = OverlapCheck(model.record.learned, model.encoder.time, log, scratch)

    def collect(self, settings: Settings, extra_columns: Sequence[str] = ()) -> Iterator[Batch]:
        """Score the log and store the rates. Each batch is yielded, with `extra_columns`."""
        model, columns = self.pipeline.model, [*extra_columns, *self.overlap.columns]
        goals = len(model.goals)  # the first outputs are the goals' rates given their parents
        for batch, encoded, scores in self.pipeline.score_log(
            self.log, settings, self.scratch, lambda scored: scored, columns, note_first_slot=False
        ):
            rates = [*scores[:goals]]
            if self.position:
                rates += [
                    *model.score(at_first_slot(model.encoder, encoded, self.position))[:goals]
                ]
            self.rates.append(rates)
            if model.value:
                self.amounts.append([scores[-2]])
            self.overlap.add(batch, encoded)
            yield batch

    def finish(self, model_name: str, labels: Labels) -> tuple[list[Floats], list[Floats] | None]:
        """Return the logged and first-slot rates, and warn if these were the training rows."""
        self.overlap.warn(model_name, labels.click)
        rates, goals = self.rates.finish(), len(self.pipeline.model.goals)
        return rates[:goals], rates[goals:] or None

    def as_other(self, goals: Sequence[Goal], labels: Labels) -> Other:
        """The rates in the order of another model's `goals`."""
        own = self.pipeline.model.goals
        places = [_place_of(index, goals, own) for index in range(len(goals))]
        rates, first_slot = self.finish("The other model", labels)
        first_slot = first_slot and [first_slot[place or 0] for place in places]
        lacking = [index for index, place in enumerate(places) if place is None]
        return Other.of_rates(goals, [rates[place or 0] for place in places], first_slot, lacking)


def _with_own_joins(model: Model, other: Model | None, settings: Settings) -> Settings:
    """`settings` without the --join tables that only `other` uses."""

    def uses(candidate: Model | None, key: Sequence[str]) -> bool:
        return candidate is not None and any(side.has_key(key) for side in candidate.sides)

    join = [
        keyed for keyed in settings.join if uses(model, keyed.keys) or not uses(other, keyed.keys)
    ]
    return settings.model_copy(update={"join": tuple(join)})


def without_absent_columns(
    log: Log, settings: Settings, given: Container[str] = (), time: Role | None = None
) -> Settings:
    """Drop the model's weight, group, count, value and conversion time columns if `log` lacks them.

    A model that was trained on a recent or weighted sample is often evaluated on a full and final
    log. The settings that the user has `given` are kept. `time` is the impressions' time column; a
    conversion table may have used the same name for its own time.
    """
    consequences = {
        "weight": "its rows count equally",
        "group": "its rows are taken as independent",
        "converted_at": "its conversions are taken as final",
        "value": "its revenue is not evaluated",
        "counts": "each row is taken as one impression",
    }
    for name, consequence in consequences.items():
        if not (column := getattr(settings, name)) or name in given:
            continue
        table, events = log, settings.conversions if name in ("converted_at", "value") else None
        if events and (not log.names.find(column) or (time and Names([time.name]).find(column))):
            if events.table is None:  # a frame that must be given again, as the labeller will say
                continue
            table = Log.open(events.table, settings, "the event table")
            if (
                name != "value"
                and not table.names.find(column)
                and has_event_times(table, events, time)
            ):
                continue
        if not table.names.find(column):
            progress.notice(f"{table.name} has no column {column!r}, so {consequence}.")
            settings = settings.model_copy(update={name: None})
    return settings
