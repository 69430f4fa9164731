"""Row-wise Adagrad, which updates only the embeddings that a batch has used.

Autograd would build a gradient as large as the table at every step. Here the looked-up vectors are
the leaves of the graph, and row-wise Adagrad carries their gradient to the touched rows alone.
"""

from typing import Any

import torch
from torch import Tensor

from esmm.jit.threads import threads
from esmm.nn.embeddings import Bags, Table
from esmm.ops import embeddings as kernels

INITIAL_SQUARES = 1.0  # damps the first steps, so that a rare id can't be learned by heart


class SparseAdagrad:
    """It uses tensor operations of fixed shape, so that a GPU never waits for the host."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.weight = table.weight.detach()
        self.squares = self.weight.new_full((len(self.weight), table.members), INITIAL_SQUARES)
        self.workspace = self._workspace()

    def _workspace(self) -> Tensor:
        return torch.zeros_like(self.weight)  # summed gradients, zero between steps

    @torch.no_grad()
    def gather(self, bags: Bags) -> Tensor:
        return self.table.forward(bags)

    def update(self, bags: Bags, gradient: Tensor, rate: float) -> None:
        rows, bag = self.table.locate(bags)
        if bag is not None:
            gradient = gradient[bag]
        if bags.weights is not None:
            gradient = gradient * bags.weights[:, None]
        rows = rows.long()
        # Unlike index_add_, this sums in a fixed order on CUDA.
        summed = self.workspace.index_put_((rows,), gradient, accumulate=True)[rows]
        self.workspace.index_fill_(0, rows, 0)
        # A repeated row is written several times, with the same value.
        summed = summed.unflatten(1, (self.table.members, self.table.dim))
        squares = self.squares[rows] + summed.square().mean(dim=2)
        self.squares[rows] = squares
        self.weight[rows] -= (rate * summed * squares.rsqrt()[:, :, None]).flatten(1)


class KernelAdagrad(SparseAdagrad):
    """The same optimiser in Numba kernels, for the CPU."""

    def _workspace(self) -> Tensor:
        return torch.full((len(self.weight),), -1, dtype=torch.int32)

    def gather(self, bags: Bags) -> Tensor:
        count = bags.codes.numel() if bags.offsets is None else len(bags.offsets) - 1
        pooled = torch.empty(count, self.weight.shape[1])
        kernels.pool(self.weight.numpy(), *self._ids(bags), pooled.numpy())
        return pooled

    def update(self, bags: Bags, gradient: Tensor, rate: float) -> None:
        state = self.weight.numpy(), self.squares.numpy(), self.workspace.numpy()
        kernels.adagrad(*state, *self._ids(bags), gradient.contiguous().numpy(), rate, threads())

    def _ids(self, bags: Bags) -> tuple[Any, Any, Any, Any]:
        return (
            self.table.starts.numpy(),
            bags.codes.flatten().numpy(),
            None if bags.offsets is None else bags.offsets.numpy(),
            None if bags.weights is None else bags.weights.numpy(),
        )


def sparse_adagrad(table: Table) -> SparseAdagrad:
    return (KernelAdagrad if table.weight.is_cpu else SparseAdagrad)(table)
