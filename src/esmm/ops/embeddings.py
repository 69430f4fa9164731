"""Kernels that pool embeddings, and that update them with sparse Adagrad.

`offsets` and `weights` are None where each bag holds one id; Numba then compiles them away.
Each output row is written by one thread in a fixed order, so results don't depend on timing.
"""

from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from esmm.jit import inlined
from esmm.jit.threads import parallel_kernel
from esmm.jit.vectors import load, prefetch, store, total, zeros

STRIDE = 8  # columns at a time
AHEAD = 16  # entries

Floats = NDArray[np.float32]
Codes = NDArray[np.int32]
Offsets = NDArray[np.int64]


@inlined
def _add(target: Floats, row: Any, source: Floats, other: Any, scale: Any, span: range) -> None:
    """`target[row, span] += scale * source[other, span]`."""
    column = span.start
    while column + STRIDE <= span.stop:
        added = scale * load(STRIDE, source, other, column)
        store(load(STRIDE, target, row, column) + added, target, row, column)
        column += STRIDE
    while column < span.stop:
        target[row, column] += np.float32(scale) * source[other, column]
        column += 1


@inlined
def _clear(target: Floats, row: Any) -> None:
    column = 0
    while column + STRIDE <= target.shape[1]:
        store(zeros(STRIDE), target, row, column)
        column += STRIDE
    while column < target.shape[1]:
        target[row, column] = 0
        column += 1


@inlined
def _sum_of_squares(source: Floats, row: int, span: range) -> Any:
    column, squares = span.start, zeros(STRIDE)
    while column + STRIDE <= span.stop:
        squares = squares + load(STRIDE, source, row, column) * load(STRIDE, source, row, column)
        column += STRIDE
    result = total(squares)
    while column < span.stop:
        result += source[row, column] * source[row, column]
        column += 1
    return result


@parallel_kernel
def pool(
    table: Floats,
    starts: Offsets,
    codes: Codes,
    offsets: Offsets | None,
    weights: Floats | None,
    pooled: Floats,
) -> None:
    """Fill `pooled`, [bags, width], with each bag's weighted sum of rows."""
    fields = len(starts)
    for record in prange(len(pooled) // fields):
        for field in range(fields):
            bag = np.int64(record) * fields + field
            first, end = (bag, bag + 1) if offsets is None else (offsets[bag], offsets[bag + 1])
            _clear(pooled, bag)
            for entry in range(first, end):
                later = min(entry + 2 * fields, len(codes) - 1)
                prefetch(table, starts[field] + codes[later], 0)
                weight = np.float32(1) if weights is None else weights[entry]
                row = starts[field] + codes[entry]
                _add(pooled, bag, table, row, weight, range(table.shape[1]))


@inlined
def _summed_field(
    field: int,
    places: Codes,
    starts: Offsets,
    codes: Codes,
    offsets: Offsets | None,
    weights: Floats | None,
    gradient: Floats,
) -> tuple[Offsets, Floats]:
    """Sum the gradient of `pool`'s output by table row, for the rows that one field's bags touch.

    `places` is workspace, and is -1 between calls. It holds each touched row's index in the sums.
    """
    fields, width, entries = len(starts), gradient.shape[1], 0
    for bag in range(field, len(gradient), fields):
        entries += 1 if offsets is None else offsets[bag + 1] - offsets[bag]
    rows, sums, touched = np.empty(entries, np.int64), np.empty((entries, width), np.float32), 0
    for bag in range(field, len(gradient), fields):
        first, end = (bag, bag + 1) if offsets is None else (offsets[bag], offsets[bag + 1])
        prefetch(gradient, bag + AHEAD * fields, 0)
        for entry in range(first, end):
            prefetch(places, starts[field] + codes[min(entry + AHEAD * fields, len(codes) - 1)])
            row = starts[field] + codes[entry]
            if places[row] < 0:
                places[row], rows[touched] = touched, row
                _clear(sums, touched)
                touched += 1
            weight = np.float32(1) if weights is None else weights[entry]
            _add(sums, places[row], gradient, bag, weight, range(width))
    for place in range(touched):
        places[rows[place]] = -1
    return rows[:touched], sums[:touched]


@parallel_kernel
def adagrad(
    table: Floats,
    squares: Floats,
    places: Codes,
    starts: Offsets,
    codes: Codes,
    offsets: Offsets | None,
    weights: Floats | None,
    gradient: Floats,
    rate: float,
    threads: int,
) -> None:
    """One row-wise Adagrad step on the rows that the bags touch, given `pool`'s gradient.

    A row's gradients are summed before its one update. No two fields share a row, so each
    thread takes whole fields.
    """
    members = squares.shape[1]
    dim = table.shape[1] // members
    for thread in prange(threads):
        for field in range(np.int64(thread), len(starts), threads):
            rows, sums = _summed_field(field, places, starts, codes, offsets, weights, gradient)
            for place, row in enumerate(rows):
                later = rows[min(place + AHEAD, len(rows) - 1)]
                prefetch(table, later, 0)
                prefetch(squares, later, 0)
                for member in range(members):
                    span = range(member * dim, (member + 1) * dim)
                    squares[row, member] += _sum_of_squares(sums, place, span) / np.float32(dim)
                    step = np.float32(rate) / np.sqrt(squares[row, member])
                    _add(table, row, sums, place, -step, span)
