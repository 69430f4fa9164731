"""From an encoded log to a trained and corrected model."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from esmm.dataset.dataset import Dataset
from esmm.dataset.splits import Split
from esmm.impressions.funnel import Funnel
from esmm.jit.threads import on_pytorchs_threads
from esmm.metrics.evaluation import Evaluation
from esmm.model.model import Model
from esmm.model.placement import on_device
from esmm.model.trainable import Trainable
from esmm.nn.defaults import pytorch_defaults
from esmm.nn.network import BaseRates
from esmm.runtime import progress
from esmm.settings import STRENGTHS, Settings
from esmm.training.calibration import calibrated
from esmm.training.checkpoints import Checkpoints
from esmm.training.held_out import HeldOut
from esmm.training.levels import recent_shifts
from esmm.training.loop import History, train
from esmm.training.preparation import Prepared
from esmm.training.statistics import Statistics
from esmm.training.statistics.lists import list_gains
from esmm.training.step import EMBEDDING_RATE
from esmm.training.unseen import unseen_coefficients

MEMBERS = 5
LARGE_ROWS, LARGE_CELLS = 150_000, 5_000_000  # past either, more members gain little
MOST_VALIDATED = 1_000_000  # rows


class Fitted(NamedTuple):
    model: Model
    history: History
    validation: Evaluation


def fit(
    start: Callable[[Settings], Trainable],
    dataset: Dataset,
    valid: Dataset | None,
    settings: Settings,
    checkpoints: Checkpoints | None = None,
    expected: Mapping[int, float] | None = None,
) -> Fitted:
    """`start` makes the untrained model. Of a method's strengths, the best CVR AUC wins.

    In an update, `expected` has the rates that the old model predicts for these rows.
    """
    cells = dataset.features.codes.size + dataset.features.numbers.size
    members = settings.members or (
        1 if len(dataset) > LARGE_ROWS or cells > LARGE_CELLS else MEMBERS
    )
    strengths: Sequence[float | None] = (
        [settings.strength] if settings.strength else STRENGTHS.get(settings.method, [None])
    )

    def with_strength(strength: float | None) -> Fitted:
        chosen = settings.model_copy(update={"members": members, "strength": strength})
        with pytorch_defaults(), on_device(chosen) as device:
            fitted = _fit(
                start, dataset, valid, chosen, checkpoints or Checkpoints(), expected or {}, device
            )
        if len(strengths) > 1 and (auc := fitted.validation.cvr.auc) is not None:
            progress.notice(f"With --strength {strength:g}, validation's CVR AUC is {auc:.4f}.")
        return fitted

    return max(map(with_strength, strengths), key=lambda fitted: fitted.validation.cvr.auc or 0)


@on_pytorchs_threads()
def _fit(
    start: Callable[[Settings], Trainable],
    dataset: Dataset,
    valid: Dataset | None,
    settings: Settings,
    checkpoints: Checkpoints,
    expected: Mapping[int, float],
    device: torch.device,
) -> Fitted:
    members = settings.members or 1
    if valid is None:
        training, validation = Split.by_fold(dataset, members)
    else:
        training, validation = Split.whole(dataset, members), Split.whole(valid, members)
    rows = validation.sample(MOST_VALIDATED)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        trainable = start(settings).move(device)
        history = train(trainable, training, validation, rows, checkpoints)
    held_out = HeldOut.of(trainable, validation, rows)
    blend = trainable.correction.blend.cpu().double().numpy()
    if settings.calibrate:
        blend = calibrated(trainable, blend, held_out, dataset, expected)
    figures = held_out.figures(blend)
    trainable.move(torch.device("cpu"))  # where it shares the statistics' arrays
    if settings.calibrate and dataset.periods is not None and valid is None and not expected:
        blend[:, 2] += recent_shifts(trainable, dataset, blend)
    trainable.correction.blend.copy_(torch.from_numpy(blend))
    unseen = None
    if settings.calibrate and settings.statistics and settings.unseen_rate:
        unseen = unseen_coefficients(trainable, dataset, blend)
    model = trainable.finished()
    if model.target_statistics is not None and unseen is not None:
        model.target_statistics.coefficients[model.target_statistics.terms.starts, 0, :2] = unseen
    model.record.checks, model.record.kept_epoch = history.checks, history.best.epoch
    return Fitted(model, history, figures)


@torch.no_grad()
def untrained(prepared: Prepared, statistics: Statistics | None, settings: Settings) -> Trainable:
    """It starts from the additive model where there is one, and else from the base rates."""
    settings = settings.model_copy(update=prepared.chosen)
    model = Model(
        settings,
        prepared.encoder,
        prepared.sides,
        statistics.target_statistics if statistics else None,
    )
    model.record.learned, model.record.ctr = prepared.learned, prepared.dataset.funnel.ctr
    model.record.own_objective = settings.objective is not None
    trainable, rates = Trainable(model), _base_rates(prepared.dataset.funnel)
    trainable.network.start_at(rates, rates[:2] if statistics else (0, 0))
    if statistics:
        trainable.correction.slots.copy_(torch.from_numpy(statistics.of_slots))
        model.sums, model.record.priors = statistics.sums, statistics.priors
    if statistics and not settings.init:
        gains = list_gains(model, prepared.dataset, EMBEDDING_RATE * settings.learning_rate)
        trainable.correction.of_lists.copy_(torch.from_numpy(gains))
    return trainable


def _base_rates(funnel: Funnel) -> BaseRates:
    clicks, actions, after = funnel.click_weight, funnel.action_weight, funnel.after_action_weight
    half = clicks / funnel.clicks / 2 if clicks else 1  # a click's, so that no rate is 0 or 1
    direct = funnel.conversion_weight - after
    pairs = (actions, clicks), (after, actions), (direct, clicks - actions)
    rates = [funnel.ctr, funnel.cvr, *((hits + half) / (tries + 2 * half) for hits, tries in pairs)]
    return BaseRates(*torch.tensor(rates).logit(eps=1e-6).tolist())
