"""The Numba kernels and the GPU's tensor operations against plain PyTorch."""

import numpy as np
import pytest
import torch
from helpers import needs_gpu
from hypothesis import given, settings
from hypothesis import strategies as st

from esmm.features.encoded import Ragged
from esmm.features.encoder import _interpolated
from esmm.jit.threads import on_torch_threads
from esmm.nn.embeddings import Bags, Table
from esmm.nn.sparse_adagrad import INITIAL_SQUARES, KernelAdagrad, SparseAdagrad
from esmm.nn.towers import Tower
from esmm.ops.towers import Towers
from esmm.stages.statistics import TargetStatistics
from esmm.stages.terms import EDGES, Cross, Terms
from esmm.stages.torch_backend import TensorStatistics


@pytest.fixture(params=[1, 2], scope="module", autouse=True)
def _threads(request):
    """Each kernel is compiled once for one thread, and once for several."""
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    with on_torch_threads():
        yield
    torch.set_num_threads(before)


PATHS = [
    (KernelAdagrad, "cpu"),
    (SparseAdagrad, "cpu"),
    pytest.param(SparseAdagrad, "cuda", marks=needs_gpu),
]


def random_bags(sizes, rows, ragged):
    """The bags, and the same as a dense [bags, table rows] matrix of weights."""
    lengths = torch.randint(0, 5, (rows * len(sizes),)) if ragged else torch.ones(rows * len(sizes))
    dense, codes, weights = torch.zeros(len(lengths), sum(sizes)), [], []
    for bag, length in enumerate(lengths.int().tolist()):
        field = bag % len(sizes)
        for _ in range(length):
            codes.append(torch.randint(sizes[field], ()).item())
            weights.append(torch.rand(()).item() * 2 if ragged else 1)
            dense[bag, sum(sizes[:field]) + codes[-1]] += weights[-1]
    codes = torch.tensor(codes, dtype=torch.int32)
    if not ragged:
        return Bags(codes.view(rows, -1)), dense
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    return Bags(codes, offsets, torch.tensor(weights, dtype=torch.float32)), dense


@pytest.mark.parametrize(("path", "device"), PATHS)
@settings(max_examples=30)
@given(
    sizes=st.lists(st.integers(1, 30), min_size=1, max_size=4),
    dim=st.integers(1, 19),
    rows=st.integers(1, 20),
    ragged=st.booleans(),
    members=st.integers(1, 3),
)
def test_gather_and_update_match_dense_adagrad(path, device, sizes, dim, rows, ragged, members):
    torch.manual_seed(rows)
    table = Table(sizes, dim, members)
    plain = table.weight.detach().clone().requires_grad_()
    squares = torch.full((sum(sizes), members), INITIAL_SQUARES)
    touched = path(table.to(device))
    for _ in range(3):
        bags, dense = random_bags(sizes, rows, ragged)
        bags = Bags._make(part if part is None else part.to(device) for part in bags)
        torch.testing.assert_close(touched.gather(bags).cpu(), dense @ plain)

        incoming = torch.randn(len(dense), members * dim)
        touched.update(bags, incoming.to(device), 0.1)
        [gradient] = torch.autograd.grad(dense @ plain, plain, incoming)
        squares += gradient.square().view(-1, members, dim).mean(2)
        plain.data -= 0.1 * gradient / squares.sqrt().repeat_interleave(dim, dim=1)
        torch.testing.assert_close(table.weight.cpu(), plain)


@given(
    sizes=st.lists(st.integers(1, 30), max_size=3),
    numbers=st.integers(1, 3),
    rows=st.integers(1, 20),
    goals=st.integers(1, 4),
)
def test_looking_up_statistics_matches_tensor_operations(sizes, numbers, rows, goals):
    torch.manual_seed(rows)
    terms = Terms(sizes, numbers, [Cross(0, 2, 7, 66), Cross(1, 2, 131_071, 66)])
    entries, folds = sum(terms.sizes), 3
    shapes = (folds, goals), (entries, folds, 2 * goals), (sum(sizes), folds, goals + 1)
    embedding_index = torch.randint(9, (sum(sizes), folds), dtype=torch.int32)
    target_statistics = TargetStatistics(
        terms, *(torch.rand(shape).numpy() for shape in shapes), embedding_index.numpy()
    )
    codes, scores = (
        (torch.rand(rows, len(sizes)) * torch.tensor(sizes)).int(),
        torch.randn(rows, numbers),
    )
    scores[scores > 1], scores[0, 0] = torch.nan, float(EDGES[rows])
    inputs = codes, scores, torch.randint(folds, (rows,), dtype=torch.uint8)
    expected = TensorStatistics(target_statistics)(*inputs)
    actual = target_statistics.look_up(*(tensor.numpy() for tensor in inputs))
    torch.testing.assert_close(tuple(map(torch.from_numpy, actual)), expected)


def test_the_bins_edges_are_the_normal_distributions():
    np.testing.assert_allclose(EDGES, torch.special.ndtri(torch.arange(1, 65) / 64), atol=1e-6)


@given(
    widths=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    rows=st.integers(1, 20),
    members=st.integers(1, 3),
)
def test_scoring_towers_match_pytorchs_in_any_batch(widths, rows, members):
    torch.manual_seed(rows)
    tower, inputs = Tower(widths, members), torch.randn(members, rows, widths[0])
    tower.requires_grad_(False)
    layers = [
        (w.numpy(), b.normal_().numpy()) for w, b in zip(tower.weights, tower.biases, strict=True)
    ]
    found = Towers(layers).logits(inputs.numpy())
    np.testing.assert_allclose(found, tower([inputs]), atol=1e-5)
    np.testing.assert_array_equal(
        Towers(layers).logits(inputs.numpy()[:, -1:].copy()), found[:, -1:]
    )


@given(
    knots=st.sets(st.floats(-1e6, 1e6, width=32), min_size=1),
    amounts=st.lists(st.floats(-2e6, 2e6, width=32)),
)
def test_interpolation_is_numpys(knots, amounts):
    knots = np.array(sorted(knots))
    scores, amounts = (
        np.linspace(-3, 3, len(knots)),
        np.array([*amounts, *knots, np.nan], np.float32),
    )
    wanted = np.where(np.isnan(amounts), np.nan, np.interp(amounts, knots, scores))
    np.testing.assert_allclose(_interpolated(amounts, knots, scores), wanted, atol=1e-6)


def test_with_one_column_the_update_is_pytorchs_adagrad():
    torch.manual_seed(0)
    table = Table([6, 3], 1)
    plain = table.weight.detach().clone().requires_grad_()
    optimizer = torch.optim.Adagrad([plain], 0.1, initial_accumulator_value=INITIAL_SQUARES)
    touched = KernelAdagrad(table)
    for _ in range(5):
        bags, dense = random_bags([6, 3], 10, ragged=True)
        incoming = torch.randn(len(dense), 1)
        touched.update(bags, incoming, 0.1)
        optimizer.zero_grad()
        (dense @ plain).backward(incoming)
        optimizer.step()
    torch.testing.assert_close(table.weight, plain)


@given(
    lists=st.lists(
        st.lists(st.lists(st.integers(0, 9), max_size=4), min_size=2, max_size=2), min_size=1
    ),
    mean=st.booleans(),
    shared=st.booleans(),
)
def test_taking_lists_matches_python(lists, mean, shared):
    flat = [bag for row in lists for bag in row]
    codes = np.array([code for bag in flat for code in bag], np.int32)
    offsets = np.cumsum([0, *map(len, flat)])
    rng = np.random.default_rng(0)
    owners = rng.integers(0, len(lists), len(lists)) if shared else None
    rows = rng.integers(0, len(lists), 7)
    taken, totals = Ragged(2, codes, offsets, codes.astype(np.float32), owners).take(
        rows, mean=mean
    )
    for index, row in enumerate(rows):
        for field, wanted in enumerate(lists[owners[row] if shared else row]):
            bag = 2 * (taken.owners[index] if shared else index) + field
            entries = slice(*taken.offsets[bag : bag + 2])
            assert taken.codes[entries].tolist() == wanted
            assert totals[index, field] == sum(wanted)
            weights = np.array(wanted) / (max(1, sum(wanted)) if mean else 1)
            np.testing.assert_allclose(taken.weights[entries], weights, rtol=1e-6)
    if shared:
        assert len(taken.offsets) - 1 == 2 * len(set(owners[rows]))
