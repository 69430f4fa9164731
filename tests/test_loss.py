"""ESMM's network and loss match the formulas of the paper."""

import itertools

import pytest
import torch
from torch.nn.functional import binary_cross_entropy

from esmm import Embeddings, ESMMNetwork, Logits, esmm_loss, funnel


def batch(rows=200):
    torch.manual_seed(0)
    logits = Logits(
        *(torch.randn(1, rows, dtype=torch.float64).mul(3).requires_grad_() for _ in "ab")
    )
    click, conversion = (torch.rand(2, rows) < 0.5).double()
    return logits, click, conversion


@pytest.mark.parametrize("term_weights", [(1, 1), (0.3, 2)])
def test_loss_and_gradients_are_two_cross_entropies(term_weights):
    logits, click, conversion = batch()
    p, q = logits.click[0].sigmoid(), logits.conversion[0].sigmoid()
    terms = binary_cross_entropy(p, click), binary_cross_entropy(p * q, click * conversion)
    expected = term_weights[0] * terms[0] + term_weights[1] * terms[1]
    loss = esmm_loss(logits, click, conversion, term_weights=term_weights)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, logits), torch.autograd.grad(expected, logits)
    )


@pytest.mark.parametrize(("y", "z"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_extreme_logits_lose_nothing(y, z):
    for pair in itertools.product([-50.0, 0.0, 50.0], repeat=2):
        a, b = exact = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in pair]
        # Each probability as a ratio of exponentials, which double precision holds at ±50.
        no_a, no_b = (-a).exp(), (-b).exp()
        ctr = (1 if y else no_a) / (1 + no_a)
        ctcvr = (1 if y * z else no_a + no_b + no_a * no_b) / ((1 + no_a) * (1 + no_b))
        expected = -ctr.log() - ctcvr.log()

        logits = Logits(*(torch.tensor([[x]], requires_grad=True) for x in pair))
        loss = esmm_loss(logits, torch.tensor([y]), torch.tensor([z]))
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5, abs=1e-6)
        gradients, expected_gradients = (
            torch.autograd.grad(loss, logits),
            torch.autograd.grad(expected, exact),
        )
        assert [g.item() for g in gradients] == pytest.approx(
            [g.item() for g in expected_gradients], abs=1e-5
        )


def test_a_weight_of_two_is_the_row_written_twice():
    logits, click, conversion = batch()
    weight = torch.randint(0, 4, click.shape)
    repeated = (x.repeat_interleave(weight, dim=-1) for x in (*logits, click, conversion))
    a, b, *labels = repeated
    torch.testing.assert_close(
        esmm_loss(logits, click, conversion, weight.double()), esmm_loss(Logits(a, b), *labels)
    )


def test_the_ctcvr_term_reaches_both_towers_and_the_shared_embeddings():
    _, click, conversion = batch()
    network = ESMMNetwork(Embeddings([5, 7], [4, 6]), hidden=(8,))
    codes = torch.randint(0, 5, (len(click), 2))

    def reached(term_weights):
        network.zero_grad()
        esmm_loss(network(codes), click, conversion, term_weights=term_weights).backward()
        return {name for name, weights in network.named_parameters() if weights.grad.any()}

    everything = {name for name, _ in network.named_parameters()}
    assert {name.split(".")[0] for name in everything} == {"embeddings", "ctr_tower", "cvr_tower"}
    assert reached((0, 1)) == everything
    assert reached((1, 0)) == {name for name in everything if "cvr_tower" not in name}


def test_network_is_embeddings_under_two_plain_mlps():
    torch.manual_seed(0)
    network = ESMMNetwork(Embeddings([5, 7], 3, members=2), numbers=2, hidden=(8, 4))
    codes, numbers = torch.randint(0, 5, (9, 2)), torch.randn(9, 2)
    logits = network(codes, numbers)
    [table] = network.embeddings.tables
    for member in range(2):
        vectors = table.weight[:, 3 * member : 3 * member + 3]
        shared = torch.cat([vectors[codes[:, 0]], vectors[5 + codes[:, 1]], numbers], dim=1)
        for tower, logit in zip((network.ctr_tower, network.cvr_tower), logits, strict=True):
            w, b = ([layer[member] for layer in part] for part in (tower.weights, tower.biases))
            expected = ((shared @ w[0] + b[0]).relu() @ w[1] + b[1]).relu() @ w[2] + b[2]
            torch.testing.assert_close(logit[member], expected[:, 0])
    pctr, pcvr, pctcvr = funnel(logits)
    torch.testing.assert_close(pcvr, logits.conversion.sigmoid().mean(0))
    torch.testing.assert_close(pctcvr, pctr * pcvr)
