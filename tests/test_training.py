"""What training learns, held against the simulator's true rates."""

import os

import numpy as np
import pytest
import torch
from helpers import fit, labelled, needs_gpu, scores
from sklearn.metrics import roc_auc_score

import esmm
from esmm.data.log import Log
from esmm.dataset import splits
from esmm.dataset.splits import Split
from esmm.runtime import cores
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.training.fitting import untrained
from esmm.training.preparation import prepare
from esmm.training.statistics import fit_statistics
from esmm.training.step import Trainer

SHOP = {"users": 1000, "items": 300, "ctr": 0.15, "cvr": 0.25}


def prepared(log, **settings):
    settings = Settings.of(settings)
    with Scratch(None) as scratch:
        return prepare(Log.open(log, settings), settings, scratch), settings


@pytest.mark.parametrize("preset", [None, "paper"])
def test_pcvr_follows_the_truth_on_unclicked_rows_too(preset):
    model = fit(esmm.simulate(200_000, **SHOP)[0], epochs=6, preset=preset, members=1)
    test, truth = (table.to_pandas() for table in esmm.simulate(50_000, seed=1, **SHOP))
    found, unclicked = model.predict(test), test.click == 0
    assert np.corrcoef(found.pcvr[unclicked], truth.pcvr[unclicked])[0, 1] > 0.8
    selection_bias = truth.pcvr[~unclicked].mean() - truth.pcvr[unclicked].mean()
    error = found.pcvr[unclicked].mean() - truth.pcvr[unclicked].mean()
    assert abs(error) < selection_bias / 2
    assert roc_auc_score(test.click, found.pctr) > roc_auc_score(test.click, truth.pctr) - 0.03


def test_the_paper_preset_adds_nothing():
    model = fit(labelled(user="abcde", item="xyz"), preset="paper")
    shapes = {name: tuple(weights.shape) for name, weights in model.network_.named_parameters()}
    assert shapes.pop("embeddings.0.weight") == (6 + 4, 18)
    for tower in ("ctr_tower", "cvr_tower"):
        layers = [shapes.pop(f"{tower}.weights.{layer}") for layer in range(3)]
        assert layers == [(1, 36, 200), (1, 200, 80), (1, 80, 1)]
    assert all("biases" in name for name in shapes)
    assert (model.settings_.pooling, model.settings_.unseen_rate) == ("sum", 0)


def test_training_stops_early_and_keeps_the_best_state(shop):
    held_out = shop[2000:]
    model = fit(shop[:2000], valid=held_out, epochs=200, preset="paper")
    history = model.summary_.history
    assert history.best.epoch < history.checks[-1].epoch < 200
    assert history.best.loss == min(check.loss for check in history.checks)
    kept = model.evaluate(held_out)
    assert kept.ctr.logloss == pytest.approx(model.summary_.validation.ctr.logloss)
    assert kept.ctr.logloss + kept.ctcvr.logloss == pytest.approx(history.best.loss, rel=1e-5)


def test_each_column_has_its_own_width(shop):
    model = fit(shop, feature=["brand", "country", "device"], dim=["4", "Brand=12"], members=2)
    tables = model.network_.embeddings.tables
    assert [(table.fields, table.dim, table.members) for table in tables] == [(2, 4, 2), (1, 12, 2)]


def test_a_log_of_numbers_alone():
    x = np.random.default_rng(1).normal(size=3000)
    log = labelled(3000, ctr=1 / (1 + np.exp(-x)), x=np.exp(5 * x))
    assert np.corrcoef(scores(fit(log, epochs=10), log)[:, 0], x)[0, 1] > 0.9


def test_an_epoch_has_each_row_once_and_is_mixed_on_a_sorted_log(monkeypatch):
    monkeypatch.setattr(splits, "WINDOW", 8192)
    log = labelled(100_001, ctr=0.2, item="abc").sort_values("click")
    dataset = prepared(log)[0].dataset
    training, validation = Split.by_fold(dataset, members=1)
    epoch = list(training.shuffled(2048, np.random.default_rng(0)))
    rows = np.concatenate([*epoch, validation.sample(len(log))])
    np.testing.assert_array_equal(np.sort(rows), np.arange(len(log)))
    assert sum(map(len, epoch)) == len(training) == pytest.approx(90_000, rel=0.01)
    rates = [dataset.labels.click[rows].mean() for rows in epoch[:-1]]
    np.testing.assert_allclose(rates, 0.2, atol=0.06)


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
        trainer.adam.step = lambda own, rate: gradients.append([g.cpu() for g in own])
        trainer.step(Split.by_fold(found.dataset, 2)[0], np.arange(0, 2000, 7), 1)
    for other in gradients[1:]:
        torch.testing.assert_close(other, gradients[0], atol=1e-4, rtol=1e-4)


def test_ids_are_hidden_at_the_unseen_rate():
    found, settings = prepared(
        esmm.simulate(5000, users=900, items=50)[0], members=1, statistics=False, unseen_rate=0.4
    )
    trainer, fields = (
        Trainer(untrained(found, None, settings), found.dataset),
        found.encoder.singles,
    )
    hidden, rows = np.zeros((20_000, len(fields))), np.arange(20_000) % 5000
    hidden.put(trainer._hidden(found.dataset.features.codes, rows, np.random.default_rng(0)), 1)
    wanted = [0.4 * (field.role.name == "user_id") for field in fields]
    np.testing.assert_allclose(hidden.mean(axis=0), wanted, atol=0.015)


def test_a_sample_of_the_unclicked_rows_gives_the_whole_gradient_on_average(shop):
    found, settings = prepared(shop, members=1, statistics=False, unseen_rate=0)
    model, split = untrained(found, None, settings), Split.whole(found.dataset)
    trainer, gradients = Trainer(model, found.dataset), []
    trainer.adam.step = lambda own, rate: gradients.append(torch.cat([g.flatten() for g in own]))
    assert trainer.unclicked_share < 0.5
    for step in range(200):
        trainer.step(split, np.random.default_rng(step).permutation(len(shop)), step)
    trainer.unclicked_share = 1
    trainer.step(split, np.arange(len(shop)), 0)
    sampled, whole = torch.stack(gradients[:-1]), gradients[-1]
    assert (sampled.mean(0) - whole).norm() < (sampled[0] - whole).norm() / 4


def test_bfloat16_costs_no_accuracy():
    log, test = (esmm.simulate(30_000, seed, **SHOP)[0] for seed in (0, 1))
    settings = {"statistics": False, "members": 1, "epochs": 3, "seed": 1}  # no tie for best epoch
    full, half = (
        fit(log, precision=own, **settings).evaluate(test) for own in ("float32", "bfloat16")
    )
    assert half != full
    for task in full.tasks:
        assert half[task]["auc"] == pytest.approx(full[task]["auc"], abs=0.002)


@pytest.mark.parametrize(("quota", "threads"), [("50000 100000", "1"), ("max 100000", None)])
def test_threads_keep_to_a_containers_quota(quota, threads, monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(cores, "QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "environ", {})
    cores.keep_to_quota()
    assert os.environ.get("OMP_NUM_THREADS") == threads


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_cuda_trains_the_model_that_the_cpu_does(shop):
    cpu, cuda = (fit(shop, device=device, unseen_rate=0) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(scores(cuda, shop), scores(cpu, shop), atol=0.01)


def test_simulated_labels_follow_their_true_rates():
    tables = esmm.simulate(300_000, carts=True, histories=True, ctr=0.2, cvr=0.3)
    log, truth = (table.to_pandas() for table in tables)
    clicked = log.click == 1
    assert log.click.mean() == pytest.approx(0.2, rel=0.03)
    for rate, label in [(truth.pctr, log.click), (truth.pcvr[clicked], log.conversion[clicked])]:
        fifth = rate.rank(pct=True) // 0.2001
        np.testing.assert_allclose(
            label.groupby(fifth).mean(), rate.groupby(fifth).mean(), atol=0.01
        )
    assert truth.pcvr[clicked].mean() > 1.2 * truth.pcvr[~clicked].mean()
    assert log.click[log.position == 1].mean() > 2 * log.click[log.position == 10].mean()
    assert log.item_id.value_counts()[:40].sum() > 0.2 * len(log)
    assert (log.cart <= log.click).all()
    assert (
        log.conversion[log.cart == 1].mean() > 3 * log.conversion[clicked & (log.cart == 0)].mean()
    )
    assert log.history.map(len).min() == 0 < log.history.map(len).median()


def test_simulated_delays_hide_late_conversions():
    log, truth = (table.to_pandas() for table in esmm.simulate(200_000, delay=2, days=20))
    assert (log.converted_at.notna() == log.conversion).all()
    early, late = slice(0, 50_000), slice(195_000, None)
    assert (log.converted_at - log.time)[early].mean().days in (1, 2)
    assert log.conversion[early].sum() == pytest.approx(truth.pctcvr[early].sum(), rel=0.1)
    assert log.conversion[late].sum() < 0.3 * truth.pctcvr[late].sum()
