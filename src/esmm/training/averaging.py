"""Local SGD: each worker takes steps on its own rows, and now and then they average their weights.

Exchanging gradients would make every worker wait for the slowest at every step, and apply all the
others' embedding updates.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from esmm.distributed import ProcessGroup
from esmm.nn.embeddings import Bags
from esmm.nn.sparse_adagrad import SparseAdagrad

MOST_LOCAL_STEPS = 16
LEAST_AVERAGES = 8  # An epoch has at least this many averages, times the number of workers.


def local_steps(steps_per_epoch: int, workers: int) -> int:
    """The steps between averages. Many workers on a small log would otherwise drift apart."""
    if workers == 1:
        return 1
    return min(max(steps_per_epoch // (LEAST_AVERAGES * workers), 1), MOST_LOCAL_STEPS)


class Averager:
    def __init__(self, process_group: ProcessGroup, adagrads: Sequence[SparseAdagrad]) -> None:
        self.process_group, self.adagrads = process_group, adagrads
        self.is_touched = [
            adagrad.weight.new_zeros(len(adagrad.weight), dtype=torch.bool) for adagrad in adagrads
        ]
        self.agreed: list[tuple[Tensor, Tensor]] = []  # each table's last common state

    def start(self) -> None:
        """Call this once the initial weights are in place."""
        self.agreed = [(each.weight.clone(), each.squares.clone()) for each in self.adagrads]

    def note(self, bags: Sequence[Bags]) -> None:
        """Record which rows of each table a step has changed."""
        for adagrad, is_touched, ids in zip(self.adagrads, self.is_touched, bags, strict=True):
            is_touched.index_fill_(0, adagrad.table.locate(ids)[0].long(), True)

    @torch.no_grad()
    def average(self, dense: Sequence[Tensor]) -> None:
        """Make `dense` and the tables the same on all workers."""
        group, touched = self.process_group, [each.nonzero().flatten() for each in self.is_touched]
        device = dense[0].device
        counts = group.gather_tensor(torch.tensor([list(map(len, touched))], dtype=torch.int64))
        flat = torch.cat([part.flatten().to(device) for part in dense])
        group.sum_tensor(flat)
        means = (flat / group.size).split_with_sizes([part.numel() for part in dense])
        for part, mean in zip(dense, means, strict=True):
            part.copy_(mean.view_as(part))
        for table, rows in enumerate(touched):
            self._merge_rows(table, rows, counts[:, table].tolist())

    def _merge_rows(self, table: int, rows: Tensor, counts: list[int]) -> None:
        """Add up the workers' changes to a table since they last agreed, as one Adagrad would.

        A mean would shrink the step of a rare conversion, which only one worker has seen. So each
        change is turned back into a sum of gradients, and divided by the root of all the squares.
        """
        adagrad, is_touched = self.adagrads[table], self.is_touched[table]
        weight, squares = self.agreed[table]
        dim, group = adagrad.table.dim, self.process_group
        own_squares = adagrad.squares.index_select(0, rows)
        changes = adagrad.weight.index_select(0, rows).sub_(weight.index_select(0, rows))
        changes.unflatten(1, (-1, dim)).mul_(own_squares.sqrt()[:, :, None])
        # Each row's number travels in a first column, as the bits of a float.
        numbers = rows.int().view(torch.float32)[:, None]
        columns = [numbers, changes, own_squares - squares.index_select(0, rows)]
        packed = weight.new_zeros(max(1, *counts), sum(part.shape[1] for part in columns))
        torch.cat(columns, dim=1, out=packed[: len(rows)])
        gathered = group.gather_tensor(packed).chunk(group.size)
        parts = [part[:count] for part, count in zip(gathered, counts, strict=True)]
        rows_of = [part[:, 0].contiguous().view(torch.int32).long() for part in parts]
        # No row comes twice in a part, so `index_add_` is deterministic on CUDA too.
        for rows, part in zip(rows_of, parts, strict=True):
            squares.index_add_(0, rows, part[:, 1 + weight.shape[1] :].contiguous())
        for rows, part in zip(rows_of, parts, strict=True):
            gradients = part[:, 1 : 1 + weight.shape[1]].unflatten(1, (-1, dim))
            steps = gradients * squares.index_select(0, rows).rsqrt()[:, :, None]
            weight.index_add_(0, rows, steps.flatten(1))
            is_touched.index_fill_(0, rows, True)
        rows = is_touched.nonzero().flatten()
        adagrad.weight.index_copy_(0, rows, weight.index_select(0, rows))
        adagrad.squares.index_copy_(0, rows, squares.index_select(0, rows))
        is_touched.zero_()
