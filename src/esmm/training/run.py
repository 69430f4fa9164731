"""A whole training run, from a log to a model and a summary of how it went."""

import time
from dataclasses import dataclass

import torch

from esmm import progress
from esmm.data.labels import Funnel, Labeller, Labels
from esmm.data.log import Log
from esmm.errors import DataError, SettingsError
from esmm.features.dataset import encode_dataset
from esmm.features.store import ArrayFiles
from esmm.files import Scratch
from esmm.metrics.evaluation import Evaluation, evaluation
from esmm.model.model import Model
from esmm.model.scoring import impressions_for, with_usable_weight
from esmm.settings import Settings
from esmm.training.batches import WINDOW, Split
from esmm.training.loop import History, train
from esmm.training.preparation import prepare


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
    device = _device(settings.device)
    valid = None if settings.valid is None else Log.open(settings.valid, settings)
    labeller = None if valid is None else Labeller(valid, with_usable_weight(settings, valid))
    prepared = prepare(log, settings, scratch)
    if objection := prepared.objection():
        raise DataError(objection)
    progress.notice(prepared.column_table())

    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(settings.seed)
        model = Model(settings, prepared.encoder, prepared.sides)
        if labeller is None:
            training, validation = Split.by_fold(prepared.dataset, settings.seed)
        else:
            labeller.match_events(model.encoder.time, scratch)
            impressions = impressions_for(model, labeller.log, settings.for_other_rows({}))
            held_out = encode_dataset(model.encoder, impressions, labeller, scratch)
            training, validation = Split.whole(prepared.dataset), Split.whole(held_out)
        model.to(device)
        history = train(model, training, validation)

    figures = _evaluate(model, validation, scratch)
    model.to(torch.device("cpu"))
    seconds = time.perf_counter() - started
    return model, Summary(prepared.dataset.funnel, prepared.columns(), history, figures, seconds)


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SettingsError(f"PyTorch finds no device {name!r} here. Use --device cpu.")
    return device


def _evaluate(model: Model, split: Split, scratch: Scratch) -> Evaluation:
    arrays = ArrayFiles(scratch, len(Labels._fields) + 2)
    for rows in split.in_order(WINDOW):
        pctr, pcvr, _ = model.score(split.dataset.features, rows)
        arrays.append([*(label[rows] for label in split.dataset.labels), pctr, pcvr])
    return evaluation(*arrays.finish())
