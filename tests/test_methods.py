"""Every method learns, and its scores and loss match independent formulas."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from helpers import fit, scores
from reference import FEATURES, reference_scores
from sklearn.metrics import roc_auc_score
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits

import esmm
from esmm.io.model_file import FORMAT, checksum
from esmm.nn.losses import Targets, seen_so_far
from esmm.nn.methods import METHODS
from esmm.nn.network import BaseRates, Heads, Logits
from esmm.settings import METHOD_NAMES, STRENGTHS

SHOP = {"users": 100, "items": 40, "ctr": 0.3, "cvr": 0.3, "carts": True, "histories": True}


@pytest.fixture(scope="module")
def log():
    return esmm.simulate(6000, **SHOP)[0].to_pandas()


@pytest.fixture(scope="module")
def unseen():
    return [table.to_pandas() for table in esmm.simulate(4000, seed=1, **SHOP)]


def test_every_name_is_a_method():
    assert tuple(METHODS) == METHOD_NAMES


@pytest.mark.parametrize("preset", [None, "paper"])
@pytest.mark.parametrize("method", METHODS)
def test_it_learns_scores_evaluates_and_is_stored(method, preset, log, unseen):
    size = {"hidden": [16, 8], "members": 2, "batch_size": 256, "learning_rate": 0.01}
    cart = {"action" if method == "esm2" else "ignore": "cart"}
    model = fit(log, method=method, preset=preset, epochs=3, **cart, **size)
    test, truth = unseen[0].drop(columns="cart"), unseen[1]
    predicted = scores(model, test)
    assert ((predicted >= 0) & (predicted <= 1)).all()
    np.testing.assert_allclose(predicted[:, 2], predicted[:, 0] * predicted[:, 1], atol=1e-6)
    assert np.corrcoef(predicted[:, 0], truth.pctr)[0, 1] > 0.6
    assert np.corrcoef(predicted[:, 1], truth.pcvr)[0, 1] > 0.4
    np.testing.assert_allclose(scores(model, test[7:8]), predicted[7:8], atol=1e-6)

    metrics = model.evaluate(test)
    assert metrics.ctcvr.auc == pytest.approx(
        roc_auc_score(test.conversion, predicted[:, 2]), abs=1e-5
    )
    if not preset:
        assert metrics.cvr.calibration == pytest.approx(1, abs=0.2)
    model.save("m.esmm")
    np.testing.assert_array_equal(scores(esmm.load("m.esmm"), test), predicted)


@pytest.mark.parametrize("preset", [None, "paper"])
@pytest.mark.parametrize("method", METHODS)
def test_scores_are_the_formulas_of_the_stored_weights(method, preset, log, unseen):
    """The weights are random, since training may leave a part of the network with no effect."""
    settings = {"method": method, "preset": preset, "hidden": [6, 4], "members": 2, "epochs": 1}
    settings |= {"action": "cart"} if method == "esm2" else {}
    settings |= {"strength": 0.5 + (method == "oversampling")} if method in STRENGTHS else {}
    settings |= {} if preset else {"crosses": 0, "history_features": False}
    fit(log[:1000], feature=FEATURES, position="position", **settings).save("m.esmm")
    arrays, rng = safetensors.numpy.load_file("m.esmm"), np.random.default_rng(0)
    for name, array in sorted(arrays.items()):
        if name.startswith(("network.", "position_terms", "list_gains", "calibration")):
            mean = 0.7 if name == "calibration" else 0
            arrays[name] = rng.normal(mean, 0.25, array.shape).astype(array.dtype)
    header = json.dumps({"format": FORMAT, "sha256": checksum(arrays)})
    safetensors.numpy.save_file(arrays, "m.esmm", {"esmm": header})

    model, rows = esmm.load("m.esmm"), unseen[0][::20].reset_index(drop=True)
    rows["price"] *= rng.uniform(0.9, 1.1, len(rows))  # so that none lies on the edge of a bin
    rows.loc[:2, "user_id"] = "new"
    level = model._model.level.final if model._model.level else np.zeros(2)
    expected = reference_scores(arrays, model.settings_, rows, level)
    assert expected.std(axis=0).min() > 0.003
    np.testing.assert_allclose(scores(model, rows), expected, atol=1e-6)


def ce(probability, label):
    return binary_cross_entropy(probability, label, reduction="none")


def reference_loss(method, p, q, third, y, z, a, f, k, base):
    """`f` is the maturity, and `k` the method's strength."""
    error, propensity = ce(q * f, z), p.detach().clamp(min=base / 10)
    esmm_terms = ce(p * q * f, z)
    guess = third
    return ce(p, y) + {
        "esmm-plus": esmm_terms + y * error,
        "likelihood": y * error,
        "base": y * error,
        "aman": y * error + k * (1 - y) * error,
        "oversampling": torch.where(z == 1, k * error, y * error),
        "unbias": y * error * base / propensity,
        "division": ce(third.sigmoid() * f, z),
        "esm2": esmm_terms + ce(p * third.sigmoid(), a),
        "escm2-ips": esmm_terms + k * y * error / propensity,
        "escm2-dr": esmm_terms
        + k * (guess.detach() + y * (error - guess.detach()) / propensity)
        + k * y * (error.detach() - guess) ** 2 / propensity,
    }.get(method, esmm_terms)


@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_the_loss_and_its_gradients_are_the_formulas(method, delayed):
    torch.manual_seed(0)
    leaves = [torch.randn(200, dtype=torch.float64).mul(2).requires_grad_() for _ in range(3)]
    y, z, a = (torch.rand(3, 200) < 0.5).double()
    f = torch.rand_like(y).mul(1.5).clamp(0.01, 1) if delayed else None
    logits = Logits(leaves[0][None], seen_so_far(leaves[1][None], f))
    targets = Targets(y, y * z, y * a, f, base_ctr=0.5, strength=0.3)
    loss = sum(METHODS[method].objective(Heads(logits, leaves[2][None]), targets))[0]
    p, q = leaves[0].sigmoid(), leaves[1].sigmoid()
    expected_loss = reference_loss(
        method, p, q, leaves[2], y, y * z, y * a, f if delayed else 1, 0.3, 0.5
    )
    torch.testing.assert_close(loss, expected_loss)
    gradients, expected = (
        torch.autograd.grad(x.sum(), leaves, materialize_grads=True) for x in (loss, expected_loss)
    )
    torch.testing.assert_close(gradients, expected)


def network_of(method):
    torch.manual_seed(0)
    kind = METHODS[method].network
    network = kind(esmm.Embeddings([5, 7], 3, kind.COPIES), hidden=(8, 4))
    return network, torch.randint(0, 5, (50, 2))


@pytest.mark.parametrize("method", METHODS)
def test_a_network_starts_at_the_base_rates(method):
    network, codes = network_of(method)
    rates = torch.tensor([0.1, 0.2, 0.25, 0.5, 0.1])  # 0.25 * 0.5 + 0.75 * 0.1 = 0.2
    network.start_at(BaseRates(*rates.logit().tolist()), (0.5, -1))
    parts = network.parts(network.embeddings(codes), None)
    pctr, pcvr, _ = esmm.funnel(network.heads(parts, torch.tensor([[0.5], [-1]])).logits)
    torch.testing.assert_close(torch.stack([pctr, pcvr], 1), rates[:2].expand(50, 2))


@pytest.mark.parametrize("method", ["base", "esmm-ns", "esmm", "mmoe", "ple"])
def test_only_the_separate_networks_share_nothing(method):
    network, codes = network_of(method)
    weights = list(network.parameters())
    click_gradient, conversion_gradient = (
        torch.cat(
            [
                g.flatten()
                for g in torch.autograd.grad(
                    x.sum(), weights, retain_graph=True, materialize_grads=True
                )
            ]
        )
        for x in network(codes)
    )
    assert bool((click_gradient * conversion_gradient).any()) == (method in ("esmm", "mmoe", "ple"))


@pytest.mark.parametrize("codes", [[5, 0], [0, -1], [0, 7]])
def test_a_code_outside_its_field_is_refused(codes):
    with pytest.raises(IndexError, match="below its size"):
        network_of("esmm")[0](torch.tensor([codes]))


def test_the_public_network_can_be_traced():
    network, codes = network_of("esmm")
    traced = torch.export.export(network, (codes,)).module()
    torch.testing.assert_close(tuple(traced(codes)), tuple(network(codes)))


def test_the_funnels_of_esm2_and_division():
    network, codes = network_of("esm2")
    parts = network.embeddings(codes)
    towers = network.action_tower, network.cvr_tower, network.direct_tower
    y2, y3, y4 = (tower(parts)[0].sigmoid() for tower in towers)
    torch.testing.assert_close(esmm.funnel(network(codes)).pcvr, y2 * y3 + (1 - y2) * y4)

    network, codes = network_of("division")
    heads = network.heads(
        network.embeddings(codes), torch.stack([torch.zeros(50), torch.randn(50)])
    )
    ratio = heads.third.sigmoid() / heads.logits.click.sigmoid()
    assert ratio.min() < 1 < ratio.max()
    torch.testing.assert_close(heads.logits.conversion.sigmoid(), ratio.clamp(max=1))


def test_validation_chooses_the_strength(log):
    settings = {"method": "oversampling", "preset": "paper", "ignore": "cart", "hidden": 8}
    aucs = {k: fit(log, strength=k, **settings).summary_.validation.cvr.auc for k in (2, 3, 5, 10)}
    assert fit(log, **settings).settings_.strength == max(aucs, key=aucs.get)


def test_a_custom_objective(log):
    def without_weights(logits, click, conversion):
        return esmm.esmm_loss(logits, click, conversion)

    def for_each_row(logits, click, conversion):
        terms = zip(logits, (click, conversion), (None, click), strict=True)
        return sum(
            binary_cross_entropy_with_logits(x[0], y, w, reduction="none") for x, y, w in terms
        )

    def trained(**settings):
        return fit(
            log, ignore="cart", members=2, unseen_rate=0, calibrate=False, epochs=1, **settings
        )

    paper = scores(trained(method="esmm"), log)
    for objective in (esmm.esmm_loss, without_weights):
        np.testing.assert_allclose(scores(trained(objective=objective), log), paper, atol=2e-3)
    model = trained(objective=for_each_row)
    np.testing.assert_allclose(
        scores(model, log), scores(trained(method="likelihood"), log), atol=2e-3
    )
    model.save("m.esmm")
    np.testing.assert_array_equal(scores(esmm.load("m.esmm"), log), scores(model, log))

    with pytest.raises(esmm.SettingsError, match="a loss of your own"):
        fit(log, init="m.esmm")

    for objective, settings, message in [
        (lambda logits: 0, {}, "must take"),
        (lambda *_: 1.0, {}, "must return a tensor"),
        (lambda *_: torch.ones(()), {}, "computed from its logits"),
        (without_weights, {"unclicked_kept": 0.5}, "rows have weights"),
    ]:
        with pytest.raises(esmm.SettingsError, match=message):
            trained(objective=objective, **settings)


def test_bad_methods_and_actions(log):
    with pytest.raises(esmm.SettingsError, match=r"'esmm-plus'.*'oversampling'.*'ple'"):
        esmm.ESMM(method="dien")
    with pytest.raises(esmm.SettingsError, match="esm2 needs --action"):
        fit(log, method="esm2")
    with pytest.raises(esmm.DataError, match="'cart' without a click"):
        fit(log.assign(cart=1 - log.click), method="esm2", action="cart")
    stray = log.assign(cart=log.cart | (log.index == log.click.idxmin()))
    with pytest.warns(esmm.DataWarning, match="1 rows have the action 'cart' without a click"):
        fit(stray, method="esm2", action="cart", members=1, epochs=1)
