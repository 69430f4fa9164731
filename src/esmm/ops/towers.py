"""A kernel that runs trained towers, for scoring without PyTorch.

Each sum is taken in one order, so a row's logit is the same to the last digit in any batch.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from esmm.jit import kernel
from esmm.jit.vectors import REGISTER, at_least, load, store

ROWS, COLUMNS = 6, 2 * REGISTER  # of a tile, whose sums fill twelve registers

Floats = NDArray[np.float32]


class Towers:
    """A layer has weights, [towers, inputs, outputs], and biases, [towers, 1, outputs]."""

    def __init__(self, layers: Sequence[tuple[Floats, Floats]]) -> None:
        self.layers = [(_in_strips(weights), _in_strips(biases)) for weights, biases in layers]

    def logits(self, inputs: Floats) -> Floats:
        """[copies, rows, width] to [towers, rows]. Tower t reads the copy t % copies."""
        return self.outputs(inputs)[:, :, 0]

    def outputs(self, inputs: Floats) -> Floats:
        """All of the last layer's outputs, with some padding: [towers, rows, outputs]."""
        inputs = np.ascontiguousarray(inputs)  # or the kernel would be compiled a second time
        for index, (weights, biases) in enumerate(self.layers, 1):
            inputs = _layer(inputs, weights, biases, -np.inf if index == len(self.layers) else 0.0)
        return inputs


def _in_strips(matrices: Floats) -> Floats:
    """To [towers, strips, inputs, COLUMNS], the order in which `_layer` reads them."""
    padded = np.pad(matrices, [(0, 0), (0, 0), (0, -matrices.shape[2] % COLUMNS)])
    return np.stack(np.split(padded, padded.shape[2] // COLUMNS, axis=2), axis=1).copy()


@kernel
def _layer(inputs: Floats, weights: Floats, biases: Floats, floor: float) -> Floats:
    towers, strips, width, _ = weights.shape
    rows = inputs.shape[1]
    outputs = np.empty((towers, rows, strips * COLUMNS), np.float32)
    for tower in range(towers):
        x = inputs[tower % len(inputs)]
        for r0 in range(0, rows, ROWS):
            # Past the last row, the last row is computed again.
            r1, r2, r3 = min(r0 + 1, rows - 1), min(r0 + 2, rows - 1), min(r0 + 3, rows - 1)
            r4, r5 = min(r0 + 4, rows - 1), min(r0 + 5, rows - 1)
            for strip in range(strips):
                a = b = c = d = e = f = load(COLUMNS, biases, tower, strip, 0, 0)
                for column in range(width):
                    w = load(COLUMNS, weights, tower, strip, column, 0)
                    a, b, c = a + w * x[r0, column], b + w * x[r1, column], c + w * x[r2, column]
                    d, e, f = d + w * x[r3, column], e + w * x[r4, column], f + w * x[r5, column]
                for row, sums in ((r0, a), (r1, b), (r2, c), (r3, d), (r4, e), (r5, f)):
                    store(at_least(sums, floor), outputs, tower, row, strip * COLUMNS)
    return outputs
