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

MOST_LOCAL_STEPS, LEAST_AVERAGES = 16, 8  # the second is for each epoch and worker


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
        for index, adagrad in enumerate(self.adagrads):
            self._merge_rows(adagrad, *self.agreed[index], touched[index], counts[:, index])
            self.is_touched[index].zero_()

    def _merge_rows(
        self, adagrad: SparseAdagrad, weight: Tensor, squares: Tensor, rows: Tensor, counts: Tensor
    ) -> None:
        """Add up the workers' changes to the agreed `weight` and `squares`, as one Adagrad would.

        A mean would shrink the step of a rare conversion, which only one worker has seen. So each
        change is turned back into a sum of gradients, and divided by the root of all the squares.
        """
        dim, longest = adagrad.table.dim, max(1, int(counts.max()))
        own_squares = adagrad.squares[rows]
        gradients = (adagrad.weight[rows] - weight[rows]) * own_squares.sqrt().repeat_interleave(
            dim, 1
        )
        # Each row's number travels in a first column, as the bits of a float.
        columns = [rows.int().view(torch.float32)[:, None], gradients, own_squares - squares[rows]]
        packed = weight.new_zeros(longest, sum(part.shape[1] for part in columns))
        packed[: len(rows)] = torch.cat(columns, dim=1)
        # The padding is row 0 with no change.
        gathered = self.process_group.gather_tensor(packed)
        rows, places = (
            gathered[:, 0].contiguous().view(torch.int32).long().unique(return_inverse=True)
        )
        sums = weight.new_zeros(len(rows), gathered.shape[1] - 1)
        # Unlike index_add_, this sums in a fixed order on CUDA.
        sums.index_put_((places,), gathered[:, 1:], accumulate=True)
        gradients, added = sums.split_with_sizes([weight.shape[1], squares.shape[1]], 1)
        adagrad.squares[rows] = squares[rows] = merged = squares[rows] + added
        step = gradients * merged.rsqrt().repeat_interleave(dim, 1)
        adagrad.weight[rows] = weight[rows] = weight[rows] + step
