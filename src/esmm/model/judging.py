"""A trained model on a labelled log."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from esmm import progress
from esmm.data.columns import Names
from esmm.data.funnel import Labels
from esmm.data.labels import Labeller
from esmm.data.log import Log
from esmm.features.delays import delays_of, maturity
from esmm.features.store import ArrayFiles
from esmm.files import Scratch
from esmm.metrics.evaluation import Evaluation, evaluation
from esmm.metrics.tasks import Outcomes
from esmm.model.classes import Grouper, Slicer, Sorter
from esmm.model.model import Model
from esmm.model.scoring import map_encoded
from esmm.settings import Settings


class Judged(NamedTuple):
    figures: Evaluation
    outcomes: Outcomes
    labeller: Labeller


def judge(
    model: Model,
    log: Log,
    settings: Settings,
    scratch: Scratch,
    by: Sequence[str] = (),
    other: Model | None = None,
    usual_ctr: float | None = None,
) -> Judged:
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

    arrays = ArrayFiles(scratch, len(Labels._fields) + 2)
    also = labeller.columns + [name for name, _ in sorters if not joined.find(name)]
    for batch, encoded in map_encoded(model, log, also, ours, scratch, lambda *both: both):
        arrays.append([*model.score(encoded)[:2], *labeller.read(batch)])
        for name, sorter in sorters:
            sorter.add(batch[name])
    labeller.finish()
    pctr, pcvr, *rest = arrays.finish()
    labels, groups = Labels(*rest), grouper.classes() if settings.group else None
    labeller.report(labels)
    ripeness = maturity(labels, delays_of(labels, labeller), labeller.end, scratch)
    outcomes = Outcomes(*labels[:3], pctr, pcvr, ripeness, groups)

    theirs = None
    if other is not None:
        arrays, its_own = ArrayFiles(scratch, 2), _for(other, model, settings)
        for encoded in map_encoded(other, log, (), its_own, scratch, lambda _, encoded: encoded):
            arrays.append(other.score(encoded)[:2])
        pctr, pcvr = arrays.finish()
        theirs = pctr, pcvr
    slices = {name: slicer.classes() for name, slicer in slicers.items()}
    return Judged(evaluation(outcomes, slices, theirs), outcomes, labeller)


def _for(model: Model, other: Model | None, settings: Settings) -> Settings:
    """Without the fresher side tables that only `other` has a use for."""

    def uses(own: Model | None, key: Sequence[str]) -> bool:
        return own is not None and any(side.has_key(key) for side in own.sides)

    join = [
        keyed for keyed in settings.join if uses(model, keyed.keys) or not uses(other, keyed.keys)
    ]
    return settings.model_copy(update={"join": tuple(join)})


def fitted_to(log: Log, settings: Settings, given: Container[str] = ()) -> Settings:
    """Without the model's weights, groups or conversion times, where `log` and `given` lack them.

    A model trained on a fresh or weighted sample is often judged on a full and final log.
    """
    effects = {"weight": "its rows count equally", "group": "its rows are taken as independent"}
    if not settings.conversions:
        effects["converted_at"] = "its conversions are taken as final"
    for name, effect in effects.items():
        column = getattr(settings, name)
        if column and name not in given and not log.names.find(column):
            progress.notice(f"{log.name} has no column {column!r}, so {effect}.")
            settings = settings.model_copy(update={name: None})
    return settings
