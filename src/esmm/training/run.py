"""A whole training run, from a log to a model and a summary of how it went."""

import time
from dataclasses import dataclass
from functools import partial

from esmm import progress
from esmm.data.labels import Funnel, Labeller
from esmm.data.log import Log
from esmm.errors import DataError
from esmm.features.dataset import Dataset
from esmm.files import Scratch
from esmm.metrics.evaluation import Evaluation
from esmm.model.judging import fitted_to
from esmm.model.model import Model
from esmm.model.scoring import encode_labelled
from esmm.settings import Settings
from esmm.training.fitting import device_of, fit, untrained_model
from esmm.training.loop import History
from esmm.training.preparation import Prepared, prepare
from esmm.training.statistics import fit_statistics


@dataclass(frozen=True)
class Summary:
    funnel: Funnel
    columns: dict[str, str]
    history: History
    validation: Evaluation
    seconds: float

    def __str__(self) -> str:
        history = self.history
        return (
            f"Trained on {self.funnel}.\n"
            f"Kept epoch {history.best.epoch:.1f} of {history.checks[-1].epoch:.1f}; "
            f"{history.rows_per_second:,.0f} rows/s, {self.seconds:,.1f} s in all.\n\n"
            f"On the validation rows:\n{self.validation}"
        )


def run(log: Log, settings: Settings, scratch: Scratch) -> tuple[Model, Summary]:
    started = time.perf_counter()
    prepared, valid = prepare_to_train(log, settings, scratch)
    dataset = prepared.dataset
    start = partial(untrained_model, prepared, fit_statistics(prepared.encoder, dataset, settings))
    model, history, figures = fit(start, dataset, valid, settings)
    seconds = time.perf_counter() - started
    return model, Summary(dataset.funnel, prepared.columns(), history, figures, seconds)


def prepare_to_train(
    log: Log, settings: Settings, scratch: Scratch
) -> tuple[Prepared, Dataset | None]:
    """The encoded log, if a model can be learned from it, and the user's own validation rows."""
    device_of(settings)
    valid = None if settings.valid is None else labeller_for(settings.valid, settings)
    prepared = prepare(log, settings, scratch)
    if objection := prepared.objection():
        raise DataError(objection)
    progress.notice(prepared.column_table())
    return prepared, encode_labelled(
        prepared.encoder, prepared.sides, valid, scratch
    ) if valid else None


def labeller_for(data: object, settings: Settings) -> Labeller:
    """For rows that come with the training log. Made early, it finds a wrong file at once."""
    log = Log.open(data, settings)
    return Labeller(log, fitted_to(log, settings.model_copy(update={"join": (), "group": None})))
