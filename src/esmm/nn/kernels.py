"""The CPU's gather and update of embedding rows.

`offsets` and `weights` are None where each bag holds one id; Numba then compiles them away.
Each output row is written by one thread in a fixed order, so results don't depend on timing.
"""

import numpy as np
from numba import prange
from numpy.typing import NDArray

from esmm.jit import inlined, kernel
from esmm.nn.threads import parallel_kernel

Floats = NDArray[np.float32]


@parallel_kernel
def pool(
    table: Floats,
    starts: NDArray[np.int64],
    codes: NDArray[np.int32],
    offsets: NDArray[np.int64] | None,
    weights: Floats | None,
    pooled: Floats,
) -> None:
    """Fill `pooled`, [bags, width], with each bag's weighted sum of rows."""
    fields, width = len(starts), table.shape[1]
    for record in prange(len(pooled) // fields):
        for field in range(fields):
            bag = np.int64(record) * fields + field
            first, end = (bag, bag + 1) if offsets is None else (offsets[bag], offsets[bag + 1])
            total = pooled[bag]
            for column in range(width):
                total[column] = 0
            for entry in range(first, end):
                vector = table[starts[field] + codes[entry]]
                weight = np.float32(1) if weights is None else weights[entry]
                for column in range(width):
                    total[column] += weight * vector[column]


@inlined
def _summed_field(
    field: int | np.int64,
    slots: NDArray[np.int32],
    starts: NDArray[np.int64],
    codes: NDArray[np.int32],
    offsets: NDArray[np.int64] | None,
    weights: Floats | None,
    gradient: Floats,
) -> tuple[NDArray[np.int64], Floats]:
    """The rows that one field's bags touch, and each one's gradient, given `pool`'s.

    `slots`, -1 between calls, says meanwhile where among the sums each touched row is.
    """
    fields, width, entries = len(starts), gradient.shape[1], 0
    for bag in range(field, len(gradient), fields):
        entries += 1 if offsets is None else offsets[bag + 1] - offsets[bag]
    rows, sums, touched = np.empty(entries, np.int64), np.empty((entries, width), np.float32), 0
    for bag in range(field, len(gradient), fields):
        first, end = (bag, bag + 1) if offsets is None else (offsets[bag], offsets[bag + 1])
        incoming = gradient[bag]
        for entry in range(first, end):
            row = starts[field] + codes[entry]
            if slots[row] < 0:
                slots[row], rows[touched] = touched, row
                for column in range(width):
                    sums[touched, column] = 0
                touched += 1
            total = sums[slots[row]]
            weight = np.float32(1) if weights is None else weights[entry]
            for column in range(width):
                total[column] += weight * incoming[column]
    for slot in range(touched):
        slots[rows[slot]] = -1
    return rows[:touched], sums[:touched]


@kernel
def summed(
    slots: NDArray[np.int32],
    starts: NDArray[np.int64],
    codes: NDArray[np.int32],
    offsets: NDArray[np.int64] | None,
    weights: Floats | None,
    gradient: Floats,
) -> list[tuple[NDArray[np.int64], Floats]]:
    return [
        _summed_field(f, slots, starts, codes, offsets, weights, gradient)
        for f in range(len(starts))
    ]


@parallel_kernel
def adagrad(
    table: Floats,
    squares: Floats,
    slots: NDArray[np.int32],
    starts: NDArray[np.int64],
    codes: NDArray[np.int32],
    offsets: NDArray[np.int64] | None,
    weights: Floats | None,
    gradient: Floats,
    rate: float,
) -> None:
    """One row-wise Adagrad step on the rows that the bags touch, given `pool`'s gradient.

    A row's gradients are summed before its one update. Fields own their rows, so they can go in
    parallel.
    """
    members = squares.shape[1]
    dim = table.shape[1] // members
    for field in prange(len(starts)):
        rows, sums = _summed_field(
            np.int64(field), slots, starts, codes, offsets, weights, gradient
        )
        for slot, row in enumerate(rows):
            for member in range(members):
                total = sums[slot, member * dim : (member + 1) * dim]
                square = np.float32(0)
                for column in range(dim):
                    square += total[column] * total[column]
                squares[row, member] += square / np.float32(dim)
                step = np.float32(rate) / np.sqrt(squares[row, member])
                vector = table[row, member * dim : (member + 1) * dim]
                for column in range(dim):
                    vector[column] -= step * total[column]
