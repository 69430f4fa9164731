"""LightGBM's trees as the flat arrays that a model stores and scores with."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from esmm.stages.trees import Trees
from esmm.training.trees.boosting import Boosted
from esmm.training.trees.inputs import TreeInputs

_LARGEST = float(np.finfo(np.float32).max)
# LightGBM splits at plus or minus 1e-35 to set zero apart, and rounding errors can be larger.
_NEAR_ZERO = 1e-9


def as_arrays(by_goal: Mapping[int, Boosted], inputs: TreeInputs) -> Trees:
    roots, shares = [], np.zeros(inputs.linear.shape[1], np.float32)
    nodes: list[tuple[int, int, float, float, float]] = []  # input, first child, bounds, value
    for goal, (booster, share, _) in by_goal.items():
        shares[goal] = share
        for tree in booster.dump_model()["tree_info"]:
            root, depth, layer = len(nodes), -1, [tree["tree_structure"]]
            while layer:
                first_child, children = len(nodes) + len(layer), list[Any]()
                for node in layer:
                    if "leaf_value" in node:
                        nodes.append(
                            (0, len(nodes), -_LARGEST, _LARGEST, share * node["leaf_value"])
                        )
                        continue
                    column = inputs.columns[node["split_feature"]]
                    nodes.append((column, first_child + len(children), *_bounds(node), 0))
                    children += [node["left_child"], node["right_child"]]
                layer, depth = children, depth + 1
            roots.append((root, depth, goal))
    table = np.array([*nodes, (0, 0, 0, 0, 0)])  # so that even the last leaf has a second child
    links, bounds, values = table[:, :2].astype(np.int32), table[:, 2:4], table[:, 4]
    floats = (array.astype(np.float32) for array in (bounds, values, inputs.linear * shares))
    return Trees._make([np.array(roots, np.int32).reshape(-1, 3), links, *floats, shares])


def _bounds(node: Mapping[str, Any]) -> tuple[float, float]:
    """The inputs in (low, high] go to the left child."""
    if node["decision_type"] == "==":
        return int(node["threshold"]) - 0.5, int(node["threshold"]) + 0.5
    threshold = np.copysign(
        np.clip(abs(node["threshold"]), _NEAR_ZERO, _LARGEST), node["threshold"]
    )
    high = np.float32(threshold)  # it is rounded down, so that no float32 input changes sides
    return -_LARGEST, float(high if high <= threshold else np.nextafter(high, np.float32(-np.inf)))
