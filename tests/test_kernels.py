"""The Numba kernels and the GPU's tensor operations against plain PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from esmm.features.encoded import Ragged
from esmm.nn.embeddings import Bags, Table
from esmm.nn.evidence import Evidence
from esmm.nn.terms import Cross, Terms
from esmm.nn.touched import INITIAL_SQUARES, TouchedRows, TouchedRowsOnCPU

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
PATHS = [
    (TouchedRowsOnCPU, "cpu"),
    (TouchedRows, "cpu"),
    pytest.param(TouchedRows, "cuda", marks=needs_gpu),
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
        if rows % 2:
            touched.update(bags, incoming.to(device), 0.1)
        else:  # as between workers
            touched.update_rows(*touched.summed(bags, incoming.to(device)), 0.1)
        [gradient] = torch.autograd.grad(dense @ plain, plain, incoming)
        squares += gradient.square().view(-1, members, dim).mean(2)
        plain.data -= 0.1 * gradient / squares.sqrt().repeat_interleave(dim, dim=1)
        torch.testing.assert_close(table.weight.cpu(), plain)


@given(
    sizes=st.lists(st.integers(1, 30), max_size=3),
    numbers=st.integers(1, 3),
    rows=st.integers(1, 20),
)
def test_looking_up_evidence_matches_tensor_operations(sizes, numbers, rows):
    torch.manual_seed(rows)
    terms = Terms(sizes, numbers, [Cross(0, 2, 7, 66), Cross(1, 2, 131_071, 66)])
    entries, lanes = sum(terms.sizes), 3
    shapes = (lanes, 2), (entries, lanes, 4), (sum(sizes), lanes, 3)
    embedded = torch.randint(9, (sum(sizes), lanes), dtype=torch.int32)
    evidence = Evidence(terms, *map(torch.rand, shapes), embedded)
    codes, scores = (
        (torch.rand(rows, len(sizes)) * torch.tensor(sizes)).int(),
        torch.randn(rows, numbers),
    )
    scores[scores > 1], scores[0, 0] = torch.nan, terms.edges[rows]
    inputs = codes, scores, torch.randint(lanes, (rows,), dtype=torch.uint8)
    torch.testing.assert_close(evidence(*inputs), evidence.in_tensors(*inputs))


def test_with_one_column_the_update_is_pytorchs_adagrad():
    torch.manual_seed(0)
    table = Table([6, 3], 1)
    plain = table.weight.detach().clone().requires_grad_()
    optimizer = torch.optim.Adagrad([plain], 0.1, initial_accumulator_value=INITIAL_SQUARES)
    touched = TouchedRowsOnCPU(table)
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
