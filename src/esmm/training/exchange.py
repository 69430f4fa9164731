"""Making one step's gradients those of the whole team."""

from collections.abc import Sequence

import torch
from torch import Tensor

from esmm.distributed import ProcessGroup


def exchanged(
    process_group: ProcessGroup, dense: Sequence[Tensor], sparse: Sequence[tuple[Tensor, Tensor]]
) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
    """`sparse` holds each table's touched rows, once each, and their gradients.

    The dense gradients are summed. Of the tables, every worker gets all workers' rows.
    """
    # How many rows each worker has rides along, which saves a round trip. 2^24 rows stay exact.
    counts = torch.zeros(len(sparse), process_group.size)
    counts[:, process_group.rank] = torch.tensor([len(rows) for rows, _ in sparse])
    flat = torch.cat([*(own.flatten() for own in dense), counts.flatten().to(dense[0].device)])
    process_group.sum_tensor(flat)
    *sums, counts = flat.split_with_sizes([*(own.numel() for own in dense), counts.numel()])

    tables = []
    for (rows, gradient), most in zip(
        sparse, counts.view(-1, process_group.size).amax(1).tolist(), strict=True
    ):
        # The padding is row 0 with a gradient of 0, which changes nothing.
        packed = gradient.new_zeros(max(1, int(most)), 1 + gradient.shape[1])
        packed[: len(rows), 0], packed[: len(rows), 1:] = rows.int().view(torch.float32), gradient
        found = process_group.gather_tensor(packed)
        tables.append((found[:, 0].contiguous().view(torch.int32), found[:, 1:]))
    return [total.view_as(own) for total, own in zip(sums, dense, strict=True)], tables
