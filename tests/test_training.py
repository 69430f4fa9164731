"""Training recovers the simulator's true rates, and follows its settings."""

import os

import numpy as np
import pytest
import torch
from helpers import fit, labelled, needs_gpu, scores
from sklearn.metrics import roc_auc_score

import esmm
from esmm.runtime import cores

SHOP = {"users": 1000, "items": 300, "ctr": 0.15, "cvr": 0.25}


@pytest.mark.parametrize("preset", [None, "paper"])
def test_pcvr_follows_the_truth_on_unclicked_rows_too(preset):
    model = fit(esmm.simulate(200_000, **SHOP)[0], epochs=6, preset=preset, members=1)
    test, truth = (table.to_pandas() for table in esmm.simulate(50_000, seed=1, **SHOP))
    predicted, unclicked = model.predict(test), test.click == 0
    assert np.corrcoef(predicted.pcvr[unclicked], truth.pcvr[unclicked])[0, 1] > 0.8
    selection_bias = truth.pcvr[~unclicked].mean() - truth.pcvr[unclicked].mean()
    error = predicted.pcvr[unclicked].mean() - truth.pcvr[unclicked].mean()
    assert abs(error) < selection_bias / 2
    assert roc_auc_score(test.click, predicted.pctr) > roc_auc_score(test.click, truth.pctr) - 0.03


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
    monkeypatch.setattr("esmm.dataset.splits.WINDOW", 8192)  # so that the log fills many windows
    log = labelled(100_001, ctr=0.2, item="abc").sort_values("click")
    log["row_number"] = np.arange(1, len(log) + 1)
    batches, validated = [], set()

    def recording(logits, click, conversion, weight):
        """A row is recognised by its weight, which arrives divided by the mean weight."""
        rows = (weight.double() * log.row_number.mean()).round().int().tolist()
        if torch.is_grad_enabled():
            batches.append((rows, click.mean().item()))
        else:
            validated.update(rows)
        return esmm.esmm_loss(logits, click, conversion, weight)

    size = {"members": 1, "hidden": 4, "epochs": 1, "batch_size": 2048}
    fit(log, objective=recording, weight="row_number", **size)
    trained = [row for rows, _ in batches for row in rows]
    np.testing.assert_array_equal(np.sort([*trained, *validated]), log.row_number)
    assert len(trained) == pytest.approx(90_000, rel=0.01)
    np.testing.assert_allclose([ctr for _, ctr in batches[:-1]], 0.2, atol=0.06)


def test_bfloat16_costs_no_accuracy():
    log, test = (esmm.simulate(30_000, seed, **SHOP)[0] for seed in (0, 1))
    settings = {"statistics": False, "members": 1, "epochs": 3, "seed": 1}  # no tie for best epoch
    full, half = (
        fit(log, precision=precision, **settings).evaluate(test)
        for precision in ("float32", "bfloat16")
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


@needs_gpu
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
