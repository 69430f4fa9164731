"""Training recovers the simulator's true rates, and follows its settings."""

import numpy as np
import pytest
import torch
from helpers import fit, labelled, needs_gpu, scores
from sklearn.metrics import roc_auc_score

import esmm

SHOP = {"users": 1000, "items": 300, "ctr": 0.15, "cvr": 0.25}


@pytest.mark.parametrize("preset", [None, "paper"])
@pytest.mark.slow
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


@pytest.mark.slow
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


@needs_gpu
def test_cuda_trains_the_model_that_the_cpu_does(shop):
    cpu, cuda = (fit(shop, device=device, unseen_rate=0) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(scores(cuda, shop), scores(cpu, shop), atol=0.01)
