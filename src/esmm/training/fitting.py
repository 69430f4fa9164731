"""From an encoded log to a trained and calibrated model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from esmm.dataset.dataset import Dataset
from esmm.dataset.splits import Split
from esmm.jit.threads import on_torch_threads
from esmm.metrics.evaluation import Evaluation
from esmm.model.model import Model
from esmm.nn.defaults import pytorch_defaults
from esmm.runtime import progress
from esmm.settings import STRENGTHS, Settings
from esmm.training.calibration import fit_calibration
from esmm.training.checkpoints import Checkpoints
from esmm.training.devices import on_device
from esmm.training.held_out import HeldOut
from esmm.training.history.views import calibrated_views
from esmm.training.loop import LearningCurve, train
from esmm.training.mean_rates import mean_rates
from esmm.training.objective import start_at_base_rates
from esmm.training.preparation import Prepared
from esmm.training.statistics import Statistics
from esmm.training.trainable import Trainable
from esmm.training.trees import add_trees
from esmm.training.unseen import unseen_coefficients

MEMBERS = 5
LARGE_ROWS, LARGE_CELLS = 20_000, 2_000_000  # beyond either, an ensemble gains too little
MOST_VALIDATED = 1_000_000  # rows


class Fitted(NamedTuple):
    model: Model
    history: LearningCurve
    validation: Evaluation


def fit(
    start: Callable[[Settings], Trainable],
    dataset: Dataset,
    valid: Dataset | None,
    settings: Settings,
    checkpoints: Checkpoints | None = None,
) -> Fitted:
    """Train the model that `start` makes for each strength of the method, and keep the best."""
    cells = dataset.features.codes.size + dataset.features.numbers.size
    members = settings.members or (
        1 if len(dataset) * len(dataset.goals) > 2 * LARGE_ROWS or cells > LARGE_CELLS else MEMBERS
    )
    strengths: Sequence[float | None] = (
        [settings.strength] if settings.strength else STRENGTHS.get(settings.method, [None])
    )

    def with_strength(strength: float | None) -> Fitted:
        chosen = settings.model_copy(update={"members": members, "strength": strength})
        with pytorch_defaults(), on_device(chosen) as device:
            fitted = _fit(start, dataset, valid, chosen, checkpoints or Checkpoints(), device)
        if len(strengths) > 1 and (auc := fitted.validation.cvr.auc) is not None:
            progress.notice(f"With --strength {strength:g}, validation's CVR AUC is {auc:.4f}.")
        return fitted

    return max(map(with_strength, strengths), key=lambda fitted: fitted.validation.cvr.auc or 0)


@on_torch_threads()
def _fit(
    start: Callable[[Settings], Trainable],
    dataset: Dataset,
    valid: Dataset | None,
    settings: Settings,
    checkpoints: Checkpoints,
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
        calibration = trainable.backend.calibration.cpu().double().numpy()
        # In an update, the level alone follows the mean rates, so the towers must keep them.
        keeps_means = settings.init and trainable.model.level
        before = mean_rates(trainable, dataset, calibration) if keeps_means else {}
        history = train(trainable, training, validation, rows, checkpoints)
    held_out = HeldOut.of(trainable, validation, rows)
    if settings.calibrate and not settings.init:
        calibration = fit_calibration(trainable, calibration, held_out, dataset)
    for goal, mean in mean_rates(trainable, dataset, calibration).items() if before else ():
        calibration[goal, 2] += mean.shift_to(before[goal].predicted)
    of_network = calibration
    if settings.trees and not (settings.init or settings.objective):
        calibration, held_out = add_trees(trainable, training, held_out, calibration)
    metrics = held_out.metrics(of_network)
    trainable.move(torch.device("cpu"))  # where changes to the statistics' arrays take effect
    unseen = None
    if settings.calibrate and settings.statistics and settings.unseen_rate:
        unseen = unseen_coefficients(trainable, dataset, calibration)
    if trainable.model.history and settings.calibrate:
        trainable.model.history = calibrated_views(trainable, dataset, calibration, unseen)
    trainable.backend.calibration.copy_(torch.from_numpy(calibration))
    model = trainable.finished()
    if (statistics := model.target_statistics) is not None and unseen is not None:
        statistics.coefficients[statistics.terms.starts, 0, : len(model.goals)] = unseen
    model.record.validation_losses, model.record.best_epoch = history.checks, history.best.epoch
    return Fitted(model, history, metrics)


@torch.no_grad()
def untrained(prepared: Prepared, statistics: Statistics | None, settings: Settings) -> Trainable:
    """Make a model that starts from the additive model or, without one, from the base rates."""
    settings = settings.model_copy(update=prepared.chosen)
    model = Model(
        settings,
        prepared.encoder,
        prepared.sides,
        statistics.target_statistics if statistics else None,
        prepared.dataset.goals,
    )
    model.level, model.history, model.rows = prepared.level, prepared.history, prepared.rows
    model.request = prepared.request
    model.record.learned, model.record.ctr = prepared.learned, prepared.dataset.funnel.ctr
    model.record.has_custom_objective = settings.objective is not None
    trainable = Trainable(model)
    start_at_base_rates(trainable, prepared.dataset.funnel)
    if statistics:
        trainable.backend.position_terms.copy_(torch.from_numpy(statistics.position_terms))
        model.running_counts, model.record.priors = statistics.sums, statistics.priors
    return trainable
