"""Properties of one training step that no trained model shows."""

import numpy as np
import pytest
import torch
from helpers import labelled, needs_gpu

import esmm
from esmm.data.log import Log
from esmm.dataset.splits import Split
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.training.fitting import untrained
from esmm.training.preparation import prepare
from esmm.training.statistics import fit_statistics
from esmm.training.step import Trainer


def prepared(log, **settings):
    settings = Settings.of(settings)
    with Scratch(None) as scratch:
        return prepare(Log.open(log, settings), settings, scratch), settings


def test_the_step_never_reads_a_value_back_from_its_device():
    """Meta tensors have no values, and can't be mixed with the host's."""
    log = esmm.simulate(2000, histories=True, users=300, delay=1)[0]
    found, settings = prepared(log, members=2, position="position", converted_at="converted_at")
    model = untrained(found, fit_statistics(found.encoder, found.dataset, settings), settings)
    trainer = Trainer(model.move(torch.device("meta")), found.dataset)
    shapes = []
    trainer.adam.step = lambda gradients, rate: shapes.extend(g.shape for g in gradients)
    trainer.step(Split.by_fold(found.dataset, 2)[0], np.arange(64), 1)
    assert shapes == [weights.shape for weights in trainer.adam.weights]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_gpus_way_to_a_step_gives_the_kernels_gradients(device):
    """Its rows stay on the device, as far as they fit, and are looked up in tensor operations."""
    log = esmm.simulate(2000, histories=True, users=300, delay=1)[0]
    found, settings = prepared(log, members=2, position="position", converted_at="converted_at")
    statistics, gradients = fit_statistics(found.encoder, found.dataset, settings), []
    for room in (None, np.inf, found.dataset.features.codes.nbytes + 1):
        trainable = untrained(found, statistics, settings)
        trainable.network.ctr_tower.weights[-1].data.fill_(0.1)
        if room:
            trainable.move(torch.device(device))
            trainable.has_kernels, trainable.placement.room = False, room
        trainer = Trainer(trainable, found.dataset)
        trainer.adam.step = lambda dense, rate: gradients.append([g.cpu() for g in dense])
        trainer.step(Split.by_fold(found.dataset, 2)[0], np.arange(0, 2000, 7), 1)
    for other in gradients[1:]:
        torch.testing.assert_close(other, gradients[0], atol=1e-4, rtol=1e-4)


def test_ids_are_hidden_at_the_unseen_rate():
    found, settings = prepared(
        labelled(5000, user_id=[f"u{n}" for n in range(900)], item="abc"),
        members=1,
        statistics=False,
        unseen_rate=0.4,
    )
    trainer, fields = (
        Trainer(untrained(found, None, settings), found.dataset),
        found.encoder.singles,
    )
    hidden, rows = np.zeros((20_000, len(fields))), np.arange(20_000) % 5000
    hidden.put(trainer.hidden_ids(found.dataset.features.codes, rows, np.random.default_rng(0)), 1)
    wanted = [0.4 * (field.role.name == "user_id") for field in fields]
    np.testing.assert_allclose(hidden.mean(axis=0), wanted, atol=0.015)


def test_a_sample_of_the_unclicked_rows_gives_the_whole_gradient_on_average(shop):
    found, settings = prepared(shop, members=1, statistics=False, unseen_rate=0)
    model, split = untrained(found, None, settings), Split.whole(found.dataset)
    trainer, gradients = Trainer(model, found.dataset), []
    trainer.adam.step = lambda dense, rate: gradients.append(
        torch.cat([g.flatten() for g in dense])
    )
    assert trainer.objective.unclicked_share < 0.5
    for step in range(200):
        trainer.step(split, np.random.default_rng(step).permutation(len(shop)), step)
    trainer.objective.unclicked_share = 1
    trainer.step(split, np.arange(len(shop)), 0)
    sampled, whole = torch.stack(gradients[:-1]), gradients[-1]
    assert (sampled.mean(0) - whole).norm() < (sampled[0] - whole).norm() / 4
