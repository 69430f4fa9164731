"""Embedding tables, in plain differentiable PyTorch. `sparse_adagrad.py` trains them."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

INITIAL_DEVIATION = 0.01


class Bags(NamedTuple):
    """The ids that one table looks up: a bag per row and field, in row order.

    With one id to a bag, `codes` is [rows, fields] and the rest is None. Lists are ragged: bag `b`
    holds `codes[offsets[b]:offsets[b + 1]]`. Where impressions share their lists, as a user's
    history is shared, the rows are the distinct records and `owners` gives each impression's.
    """

    codes: Tensor  # int32, each counted from 0 within its own field
    offsets: Tensor | None = None  # int64 [rows * fields + 1]
    weights: Tensor | None = None  # float32, one per code
    owners: Tensor | None = None  # int64 [impressions]; in scoring also [impressions, fields]


def _take_rows(source: Tensor, rows: Tensor) -> Tensor:
    """With a backward pass that sums in a fixed order, so that a resumed run is the same.

    Indexing has one on CUDA and `index_select` has one on the CPU, and neither has on both.
    """
    return source[rows] if source.is_cuda else source.index_select(0, rows)


class Table(nn.Module):
    """Fields of equal width, end to end in one matrix, so that one call looks them all up."""

    starts: Tensor  # [fields], where each field's rows begin

    def __init__(self, sizes: Sequence[int], dim: int, members: int = 1) -> None:
        super().__init__()
        self.fields, self.dim, self.members = len(sizes), dim, members
        weight = torch.empty(sum(sizes), members * dim).normal_(std=INITIAL_DEVIATION)
        self.weight = nn.Parameter(weight)
        self.register_buffer("starts", torch.tensor([0, *accumulate(sizes[:-1])]), persistent=False)

    def forward(self, bags: Bags) -> Tensor:
        """Each bag's weighted sum, [bags, members * dim]."""
        rows, _ = self.locate(bags)
        if bags.offsets is None:
            return _take_rows(self.weight, rows)
        return embedding_bag(
            rows,
            self.weight,
            bags.offsets,
            mode="sum",
            per_sample_weights=bags.weights,
            include_last_offset=True,
        )

    def embed(self, bags: Bags) -> Tensor:
        """Look up and pool `bags`. Returns [members, impressions, fields * dim]."""
        return self.concatenate(self.forward(bags), bags.owners)

    def locate(self, bags: Bags) -> tuple[Tensor, Tensor | None]:
        """Each code's row of the matrix and, for lists, its bag."""
        if bags.offsets is None:
            return (bags.codes + self.starts).flatten(), None
        bag = torch.repeat_interleave(bags.offsets.diff(), output_size=len(bags.codes))
        return bags.codes + self.starts[bag % self.fields], bag

    def concatenate(self, pooled: Tensor, owners: Tensor | None = None) -> Tensor:
        """[bags, members * dim] to [members, impressions, fields * dim]."""
        pooled = pooled.view(-1, self.fields, self.members, self.dim)
        if owners is not None and owners.dim() == 2:
            pooled = pooled[owners, torch.arange(self.fields)]
        elif owners is not None:
            pooled = _take_rows(pooled, owners)
        return pooled.permute(2, 0, 1, 3).flatten(2)


class Embeddings(nn.Module):
    """Every field's embeddings, each field with its own vocabulary and width.

    Args:
        sizes: how many different codes each field has.
        dims: the width of all fields, or of each.
        members: how many networks are trained side by side.
        groups: a label per field. Neighbours with equal labels and widths share a `Table`.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        dims: int | Sequence[int] = 18,
        members: int = 1,
        groups: Sequence[object] | None = None,
    ) -> None:
        super().__init__()
        dims = [dims] * len(sizes) if isinstance(dims, int) else dims
        fields = zip(sizes, dims, groups or dims, strict=True)
        self.tables = [
            Table([size for size, _, _ in run], dim, members)
            for (dim, _), run in groupby(fields, key=lambda field: field[1:])
        ]
        for index, table in enumerate(self.tables):
            self.add_module(str(index), table)
        self.sizes, self.members, self.width = list(sizes), members, sum(dims)

    def forward(self, ids: Tensor | Sequence[Bags]) -> list[Tensor]:
        """One [members, rows, width] tensor per table."""
        if isinstance(ids, Tensor):
            # Such a code would be another field's. A traced graph can't branch on values.
            is_outside = (ids < 0) | (ids >= ids.new_tensor(self.sizes))
            if not torch.compiler.is_compiling() and is_outside.any():
                raise IndexError(f"Each field's codes go from 0 to below its size, {self.sizes}.")
            ids = [Bags(codes) for codes in ids.split([table.fields for table in self.tables], 1)]
        pairs = zip(self.tables, ids, strict=True)
        return [table.embed(bags) for table, bags in pairs]
