"""Gradient-boosted trees as flat arrays. Their logit is blended with the network's.

A tree's inputs are the towers' numeric inputs, followed by the codes of the id fields. A row goes
to a node's first child if its input lies in (low, high], and otherwise to the second. That covers a
threshold, and a test for one category. A leaf is its own first child, and takes every value.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.jit import kernel

BLOCK = 64  # rows that descend a tree together, so that their loads overlap

Floats = NDArray[np.float32]
Indices = NDArray[np.int32]


class Trees(NamedTuple):
    """Every value is already multiplied by the trees' share in its goal's blend."""

    roots: Indices  # [trees, 3]: the root node, the depth and the goal
    links: Indices  # [nodes, 2]: the input that a node tests, and its first child
    bounds: Floats  # [nodes, 2]
    values: Floats  # [nodes]
    # The trees start from the part of the additive model that they can't learn, such as the ids'
    # coefficients. These are the weights of the numeric inputs that give it, [inputs, goals].
    linear: Floats
    shares: Floats  # [goals]

    def leaf_sums(self, inputs: Floats) -> Floats:
        """[rows, inputs] to [goals, rows]."""
        sums = np.zeros((len(self.shares), len(inputs)), np.float32)
        _add_leaves(np.ascontiguousarray(inputs), *self[:4], sums)
        return sums

    def leaf_changes(self, inputs: Floats) -> tuple[Floats, Floats]:
        """Split `leaf_sums` into each input's part, [goals, rows, inputs], and that of inputs of 0.

        Each step on a row's path gets the change in the leaf that a row of zeros would then reach.
        """
        changes = np.zeros((len(self.shares), *inputs.shape), np.float32)
        of_zeros = _add_changes(np.ascontiguousarray(inputs), *self[:4], changes)
        sums = np.bincount(self.roots[:, 2], of_zeros[self.roots[:, 0]], len(self.shares))
        return changes, sums.astype(np.float32)

    def check(self, numeric_width: int, fields: int, goals: int) -> None:
        """The kernel does no bounds checks, and a model file may be crafted."""
        nodes, trees = len(self.values), len(self.roots)
        shapes = [(trees, 3), (nodes, 2), (nodes, 2), (nodes,), (numeric_width, goals), (goals,)]
        types: list[np.dtype[Any]] = [np.dtype(np.int32)] * 2 + [np.dtype(np.float32)] * 4
        if [(a.shape, a.dtype) for a in self] != list(zip(shapes, types, strict=True)) or not (
            ((self.roots >= 0) & (self.roots < [nodes, 64, goals])).all()
            and ((self.links >= 0) & (self.links < [numeric_width + fields, nodes - 1])).all()
        ):
            raise ValueError("its trees don't fit its columns")


@kernel
def _add_leaves(
    inputs: Floats, roots: Indices, links: Indices, bounds: Floats, values: Floats, sums: Floats
) -> None:
    nodes = np.empty(BLOCK, np.uint32)
    for first in range(0, len(inputs), BLOCK):
        block = inputs[first : first + BLOCK]
        for tree in range(len(roots)):
            nodes[:] = roots[tree, 0]
            for _ in range(roots[tree, 1]):
                for row in range(len(block)):
                    node = nodes[row]
                    value = block[row, np.uint32(links[node, 0])]
                    is_outside = (value <= bounds[node, 0]) | (value > bounds[node, 1])
                    nodes[row] = links[node, 1] + is_outside
            for row in range(len(block)):
                sums[roots[tree, 2], first + row] += values[nodes[row]]


@kernel
def _add_changes(
    inputs: Floats, roots: Indices, links: Indices, bounds: Floats, values: Floats, changes: Floats
) -> Floats:
    of_zeros = values.copy()
    for node in range(len(values) - 1, -1, -1):  # a node's children come after it
        if links[node, 1] > node:
            of_zeros[node] = of_zeros[links[node, 1] + (not bounds[node, 0] < 0 <= bounds[node, 1])]
    for row in range(len(inputs)):
        for root, depth, goal in roots:
            node = root
            for _ in range(depth):
                tested = links[node, 0]
                child = links[node, 1] + (
                    not bounds[node, 0] < inputs[row, tested] <= bounds[node, 1]
                )
                changes[goal, row, tested] += of_zeros[child] - of_zeros[node]
                node = child
    return of_zeros
