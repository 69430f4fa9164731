"""The HTML report on a model and a labelled log. The page has no script and loads nothing."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from esmm.data.log import Log
from esmm.dataset.dataset import Dataset
from esmm.display.charts import Axis, line_chart
from esmm.evaluation.evaluate import EvaluationRun
from esmm.explanation.contributions import Explainer
from esmm.explanation.effects import Effect, effects
from esmm.features.encoded import sample_of
from esmm.goals import outputs, title_of
from esmm.impressions.funnel import Funnel
from esmm.metrics.curves import Curves
from esmm.metrics.outcomes import Outcomes
from esmm.model.model import Model
from esmm.model.record import Record
from esmm.runtime.files import atomic_write
from esmm.runtime.object_storage import Location
from esmm.stages.numpy_backend import METHODS

MOST_COLUMNS, MOST_EFFECTS, EFFECT_ROWS = 20, 3, 4000

Importances = Mapping[str, Mapping[str, float]]


def write_report(
    path: Location, model: Model, run: EvaluationRun, dataset: Dataset, importances: Importances
) -> None:
    """`importances` were measured on `dataset`, which holds the evaluated rows."""
    metrics, outcomes, labeller = run

    def curves_of(outcomes: Outcomes) -> dict[str, Curves]:
        defined = (
            output for output in outputs(outcomes.goals) if not metrics.tasks[output.rate].undefined
        )
        return {title_of(output.rate): Curves(outcomes.of(output)) for output in defined}

    curves = curves_of(outcomes)
    ranked = curves_of(outcomes.as_ranked()) if outcomes.first_slot is not None else curves
    plurals = {f"p{goal.rate}": goal.plural for goal in model.goals}
    most_important = {
        plurals[name]: list(each.items())[:MOST_COLUMNS] for name, each in importances.items()
    }
    write_page(
        path,
        "page.html",
        effects=dict(_effects(model, dataset, importances))
        if model.settings.method in METHODS
        else {},
        log=shown_name(labeller.log),
        settings=model.settings,
        funnel=labeller.funnel,
        funnel_bars=_funnel_bars(labeller.funnel),
        metrics=metrics,
        ranking=_ranking_charts(ranked) if ranked else {},
        calibration={task: _calibration_chart(task, curve) for task, curve in curves.items()},
        training=_training_chart(model.record) if model.record.validation_losses else None,
        importances=most_important,
    )


def write_page(path: Location, template: str, **contents: Any) -> None:
    templates = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    with atomic_write(path) as file:
        file.write(templates.get_template(template).render(contents).encode(errors="replace"))


def shown_name(log: Log) -> str:
    """The log's name without its folders, since reports are passed on to others."""
    first = log.parts[0].name
    return Path(first).name + log.name.removeprefix(first)


def _effects(
    model: Model, dataset: Dataset, importances: Importances
) -> Iterator[tuple[str, list[Effect]]]:
    """How each goal's most important columns move its odds, under a title for each."""
    explainer = Explainer(model)
    for index, goal in enumerate(model.goals):
        of_goal = importances.get(f"p{goal.rate}", {})
        columns = [name for name, importance in of_goal.items() if importance > 0]
        share = EFFECT_ROWS / max(dataset.funnel.eligible(index), 1)
        if columns and len(
            rows := sample_of(len(dataset), partial(dataset.eligible, index), share)
        ):
            by_column = effects(
                explainer, dataset.features.take(rows), index, columns[:MOST_COLUMNS]
            )
            for name, shown in list(by_column.items())[:MOST_EFFECTS]:
                yield f"{name}, for {goal.plural}", shown


def _funnel_bars(funnel: Funnel) -> list[tuple[str, float, str]]:
    """Each goal's name, its share of the impressions, and its count and rate as text."""
    return [
        (
            goal.plural,
            funnel.positive_weights[index] / (funnel.row_weight or 1),
            f"{funnel.totals[index + 1]:,} ({funnel.rate(index):.2%})",
        )
        for index, goal in enumerate(funnel.goals)
    ]


def _ranking_charts(curves: dict[str, Curves]) -> dict[str, str]:
    tenths, shares = range(1, 11), np.linspace(0, 1, 6).tolist()
    observed = {task: curve.deciles()[1] for task, curve in curves.items()}
    return {
        "ROC": line_chart(
            "ROC curves",
            {task: curve.roc() for task, curve in curves.items()},
            Axis("false positive rate", ticks=shares),
            Axis("true positive rate", ticks=shares),
            ("chance", ([0, 1], [0, 1])),
        ),
        "Lift by decile": line_chart(
            "Lift by decile",
            {task: (tenths, rates / rates.mean()) for task, rates in observed.items()},
            Axis("decile, highest scores first", ticks=tenths),
            Axis("rate over the mean", "{:g}\N{MULTIPLICATION SIGN}".format),
            ("mean", ([1, 10], [1, 1])),
        ),
    }


def _calibration_chart(task: str, curves: Curves) -> str:
    predicted, observed = curves.deciles()
    ends = [0, max(predicted.max(), observed.max())]
    x, y = (Axis(name, lambda rate: f"{100 * rate:.4g}%") for name in ("predicted", "observed"))
    lines = {"deciles": (predicted, observed)}
    return line_chart(f"{task} calibration", lines, x, y, ("perfect", (ends, ends)), (380, 340))


def _training_chart(record: Record) -> str:
    epochs, losses = zip(*record.validation_losses, strict=True)
    kept = "kept", ([record.best_epoch] * 2, [min(losses), max(losses)])
    lines = {"validation loss": (epochs, losses)}
    return line_chart("Training curve", lines, Axis("epoch"), Axis("loss", "{:.6g}".format), kept)
