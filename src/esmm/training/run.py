"""A whole training run, from a log to a model and a summary of how it went."""

import time
from dataclasses import dataclass

import torch

from esmm import progress
from esmm.data.labels import Funnel, Labeller
from esmm.data.log import Log
from esmm.errors import DataError, SettingsError
from esmm.features.dataset import encode_dataset
from esmm.files import Scratch
from esmm.metrics.evaluation import Evaluation
from esmm.model.model import Model
from esmm.model.scoring import fitted_to, impressions_for
from esmm.settings import Settings
from esmm.training.calibration import HeldOut
from esmm.training.loop import History, train
from esmm.training.preparation import Prepared, prepare
from esmm.training.splits import Split
from esmm.training.statistics import fit_evidence

MEMBERS, LARGE_LOG = 5, 500_000  # on a large log, more members gain little
MOST_VALIDATED = 1_000_000  # rows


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
    labeller = None if valid is None else Labeller(valid, fitted_to(valid, settings))
    prepared = prepare(log, settings, scratch)
    if objection := prepared.objection():
        raise DataError(objection)
    progress.notice(prepared.column_table())
    dataset = prepared.dataset
    members = settings.members or (MEMBERS if len(dataset) <= LARGE_LOG else 1)

    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(settings.seed)
        model = untrained_model(prepared, settings.model_copy(update={"members": members}))
        if labeller is None:
            training, validation = Split.by_fold(dataset, members)
        else:
            labeller.start(model.encoder.time, scratch)
            impressions = impressions_for(model, labeller.log, settings.for_other_rows({}))
            own = encode_dataset(model.encoder, impressions, labeller, scratch)
            training, validation = Split.whole(dataset, members), Split.whole(own, members)
        rows = validation.sample(MOST_VALIDATED)
        history = train(model.to(device), training, validation, rows)

    held_out = HeldOut.of(model, validation, rows)
    model.cpu()
    if settings.calibrate:
        model.correction.blend.copy_(torch.from_numpy(held_out.blend()))
    if model.evidence is not None:
        model.evidence.keep_last_lane()
    figures = held_out.figures(model.correction.blend.double().numpy())
    seconds = time.perf_counter() - started
    return model, Summary(dataset.funnel, prepared.columns(), history, figures, seconds)


@torch.no_grad()
def untrained_model(prepared: Prepared, settings: Settings) -> Model:
    """It starts from the additive model where there is one, and else from the base rates."""
    encoder, funnel = prepared.encoder, prepared.dataset.funnel
    if settings.statistics:
        evidence, of_slots = fit_evidence(encoder, prepared.dataset, settings)
        model, start = Model(settings, encoder, prepared.sides, evidence), [0.0, 0.0]
        model.correction.slots.copy_(torch.from_numpy(of_slots))
    else:
        model = Model(settings, encoder, prepared.sides, None)
        start = torch.tensor([funnel.ctr, funnel.cvr]).logit(eps=1e-6).tolist()
    model.network.ctr_tower.start_at(start[0])
    model.network.cvr_tower.start_at(start[1])
    return model


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SettingsError(f"PyTorch finds no device {name!r} here. Use --device cpu.")
    return device
