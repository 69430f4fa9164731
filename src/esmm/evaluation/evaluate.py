"""A trained model on a labelled log."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from esmm.data.log import Log
from esmm.data.parsing.columns import Batch, Names, folded
from esmm.dataset.delays import delays_of, maturity
from esmm.evaluation.overlap import OverlapCheck
from esmm.evaluation.slices import Grouper, Slicer, Sorter
from esmm.evaluation.slots import at_first_slot, slot_column, slot_of_rates
from esmm.features.encoded import Encoded
from esmm.features.encoder import Position
from esmm.features.store import ArrayFiles
from esmm.impressions.funnel import Labels
from esmm.impressions.labels import Labeller
from esmm.kinds.roles import Role
from esmm.metrics.evaluation import Evaluation, evaluation, without_log_loss_verdicts
from esmm.metrics.outcomes import Outcomes, Rates
from esmm.model.model import Model
from esmm.model.scoring import map_encoded
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings


class EvaluationRun(NamedTuple):
    figures: Evaluation
    outcomes: Outcomes
    labeller: Labeller


def evaluate_log(
    model: Model,
    log: Log,
    settings: Settings,
    scratch: Scratch,
    by: Sequence[str] = (),
    other: Model | None = None,
    usual_ctr: float | None = None,
) -> EvaluationRun:
    roles = {role.name: role for role in (*model.encoder.roles, model.encoder.time) if role}
    joined = Names(
        name for name, role in roles.items() if role.side is not None and role.kind != "list"
    )

    def column(name: str, flag: str) -> str:
        return joined.find(name) or log.require(name, f"{flag} names it. ")

    by = [column(name, "--by") for name in by]
    slicers = {name: Slicer(roles.get(Names(roles).find(name) or ""), scratch) for name in by}
    grouper = Grouper(scratch)
    sorters: list[tuple[str, Sorter]] = [*slicers.items()]
    sorters += [(column(settings.group, "--group"), grouper)] if settings.group else []
    labeller = Labeller(log, ours := _for(model, other, settings))
    labeller.start(model.encoder.time, scratch, usual_ctr=usual_ctr)

    positions = (own.encoder.position for own in (model, other) if own)
    position = next(filter(None, positions), None)
    scores, arrays = (
        _Scores(model, log, position, scratch),
        ArrayFiles(scratch, len(Labels._fields)),
    )
    also = labeller.columns + [name for name, _ in sorters if not joined.find(name)]
    also += scores.overlap.columns
    for batch, encoded in map_encoded(model, log, also, ours, scratch, lambda *both: both):
        scores.add(batch, encoded)
        arrays.append(labeller.read(batch))
        for name, sorter in sorters:
            sorter.add(batch[name])
    labeller.finish()
    labels, groups = Labels(*arrays.finish()), grouper.classes() if settings.group else None
    labeller.report(labels)
    row_maturity = maturity(labels, delays_of(labels, labeller), labeller.end, scratch)
    rates, first_slot = scores.finish("The model", labels)
    outcomes = Outcomes(
        labeller.funnel.goals,
        labels.positive,
        labels.weight,
        rates,
        row_maturity,
        groups,
        first_slot=first_slot,
    )
    slices = {name: slicer.classes() for name, slicer in slicers.items()}
    slot = slot_of_rates(position, log)
    if other is None:
        return EvaluationRun(evaluation(outcomes, slices, slot=slot), outcomes, labeller)

    theirs, its_own = _Scores(other, log, position, scratch), _for(other, model, settings)
    also = theirs.overlap.columns
    for batch, encoded in map_encoded(other, log, also, its_own, scratch, lambda *both: both):
        theirs.add(batch, encoded)
    figures = evaluation(outcomes, slices, *theirs.finish("The other model", labels), slot)
    if folded(scores.slot_column or "") != folded(theirs.slot_column or ""):
        figures = without_log_loss_verdicts(figures)
    return EvaluationRun(figures, outcomes, labeller)


class _Scores:
    """One model's pCTR and pCVR for a log: in the logged slots and, if those matter, the first."""

    def __init__(self, model: Model, log: Log, position: Position | None, scratch: Scratch) -> None:
        self.model = model
        self.slot_column = position and slot_column(model.encoder, position)
        is_logged = self.slot_column and log.names.find(self.slot_column)
        self.position = position if is_logged else None
        self.rates = ArrayFiles(scratch, 4 if is_logged else 2)
        self.overlap = OverlapCheck(model.record.learned, model.encoder.time, log, scratch)

    def add(self, batch: Batch, encoded: Encoded) -> None:
        rates = [*self.model.score(encoded)[:2]]
        if self.position:
            first = at_first_slot(self.model.encoder, encoded, self.position)
            rates += [*self.model.score(first)[:2]]
        self.rates.append(rates)
        self.overlap.add(batch, encoded)

    def finish(self, model_name: str, labels: Labels) -> tuple[Rates, Rates | None]:
        """It warns if the model was trained on these rows."""
        self.overlap.warn(model_name, labels.click)
        pctr, pcvr, *first = self.rates.finish()
        return (pctr, pcvr), (first[0], first[1]) if first else None


def _for(model: Model, other: Model | None, settings: Settings) -> Settings:
    """Without the fresher side tables that only `other` has a use for."""

    def uses(own: Model | None, key: Sequence[str]) -> bool:
        return own is not None and any(side.has_key(key) for side in own.sides)

    join = [
        keyed for keyed in settings.join if uses(model, keyed.keys) or not uses(other, keyed.keys)
    ]
    return settings.model_copy(update={"join": tuple(join)})


def fitted_to(
    log: Log, settings: Settings, given: Container[str] = (), time: Role | None = None
) -> Settings:
    """Without the model's weights, groups or conversion times, where `log` and `given` lack them.

    A model trained on a fresh or weighted sample is often judged on a full and final log.
    `time` is the impressions', whose name a table of conversions may have had for its own time.
    """
    coefficients = {
        "weight": "its rows count equally",
        "group": "its rows are taken as independent",
    }
    coefficients["converted_at"] = "its conversions are taken as final"
    for name, effect in coefficients.items():
        if not (column := getattr(settings, name)) or name in given:
            continue
        table, events = log, settings.conversions if name == "converted_at" else None
        if events and (not log.names.find(column) or (time and Names([time.name]).find(column))):
            if events.table is None:  # a frame that must be given again, as the labeller will say
                continue
            table = Log.open(events.table, settings, "the event table")
        if not table.names.find(column):
            progress.notice(f"{table.name} has no column {column!r}, so {effect}.")
            settings = settings.model_copy(update={name: None})
    return settings
