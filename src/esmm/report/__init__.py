"""The HTML report on a model and a labelled log. The page has no script and loads nothing."""

from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from esmm.data.log import Log
from esmm.display.charts import Axis, line_chart
from esmm.evaluation.evaluate import EvaluationRun
from esmm.goals import outputs, title_of
from esmm.impressions.funnel import Funnel
from esmm.impressions.labels import Labeller
from esmm.metrics.curves import Curves
from esmm.metrics.outcomes import Outcomes
from esmm.model.model import Model
from esmm.model.new_logs import encode_labelled
from esmm.model.record import Record
from esmm.report.importance import importance
from esmm.runtime import progress
from esmm.runtime.files import Scratch, atomic_write

MOST_COLUMNS = 20


def write_report(path: Path, model: Model, run: EvaluationRun, scratch: Scratch) -> None:
    metrics, outcomes, labeller = run

    def curves_of(outcomes: Outcomes) -> dict[str, Curves]:
        defined = (
            output for output in outputs(outcomes.goals) if not metrics.tasks[output.rate].undefined
        )
        return {title_of(output.rate): Curves(outcomes.of(output)) for output in defined}

    curves = curves_of(outcomes)
    ranked = curves_of(outcomes.as_ranked()) if outcomes.first_slot is not None else curves
    second_pass = Labeller(labeller.log, labeller.settings, labeller.goals)
    with progress.shown(False):  # the evaluation has already given these notices
        dataset = encode_labelled(model.encoder, model.sides, second_pass, scratch)
    if model.history:
        dataset = model.history.on_disk(model.encoder, dataset, scratch)
    importances = {
        label: sorted(by_column.items(), key=lambda pair: -pair[1])[:MOST_COLUMNS]
        for label, by_column in importance(model, dataset, scratch).items()
    }
    templates = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    page = templates.get_template("page.html").render(
        log=_name(labeller.log),
        settings=model.settings,
        funnel=labeller.funnel,
        funnel_bars=_funnel_bars(labeller.funnel),
        metrics=metrics,
        ranking=_ranking_charts(ranked) if ranked else {},
        calibration={task: _calibration_chart(task, curve) for task, curve in curves.items()},
        training=_training_chart(model.record) if model.record.validation_losses else None,
        importances=importances,
    )
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))


def _name(log: Log) -> str:
    """The log's name without its folders, since reports are passed on to others."""
    first = log.parts[0].name
    return Path(first).name + log.name.removeprefix(first)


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
