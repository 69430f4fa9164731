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

LOCAL_STEPS = 16  # between averages


class Averager:
    def __init__(self, process_group: ProcessGroup, adagrads: Sequence[SparseAdagrad]) -> None:
        self.process_group, self.adagrads = process_group, adagrads
        self.is_touched = [
            adagrad.weight.new_zeros(len(adagrad.weight), dtype=torch.bool) for adagrad in adagrads
        ]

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
            self._average_rows(adagrad, touched[index], counts[:, index])
            self.is_touched[index].zero_()

    def _average_rows(self, adagrad: SparseAdagrad, rows: Tensor, counts: Tensor) -> None:
        """A row is averaged over the workers that changed it, so that a rare id loses nothing."""
        weight, squares, longest = adagrad.weight, adagrad.squares, max(1, int(counts.max()))
        # Each row's number travels in a first column, as the bits of a float.
        columns = [rows.int().view(torch.float32)[:, None], weight[rows], squares[rows]]
        packed = weight.new_zeros(longest, sum(part.shape[1] for part in columns))
        packed[: len(rows)] = torch.cat(columns, dim=1)
        is_real = (torch.arange(longest) < counts[:, None]).flatten().to(weight.device)
        gathered = self.process_group.gather_tensor(packed)[is_real]
        all_rows = gathered[:, 0].contiguous().view(torch.int32).long()
        rows, places, workers = all_rows.unique(return_inverse=True, return_counts=True)
        sums = weight.new_zeros(len(rows), gathered.shape[1] - 1)
        # Unlike index_add_, this sums in a fixed order on CUDA.
        means = sums.index_put_((places,), gathered[:, 1:], accumulate=True) / workers[:, None]
        weight[rows], squares[rows] = means.split_with_sizes([weight.shape[1], squares.shape[1]], 1)
