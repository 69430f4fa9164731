"""Bringing a model file of an earlier format up to the current one. No other code knows of them."""

from typing import Any

import numpy as np

from esmm.io.arrays import Arrays, table_of
from esmm.stages.terms import Terms

Description = dict[str, Any]


def upgrade(version: int, description: Description, arrays: Arrays) -> None:
    """Change the file's description and arrays in place, one format at a time."""
    for step in (_from_format_1, _from_format_2, _from_format_3)[version - 1 :]:
        step(description, arrays)


def _from_format_1(description: Description, arrays: Arrays) -> None:
    """Format 1 had fixed bins, did not store the crosses' strides, and kept no training record."""
    singles = sum(role["kind"] != "list" for role, _, _ in description["fields"])
    sizes = [len(table_of(arrays[f"vocabulary.{index}"])) + 1 for index in range(singles)]
    terms = Terms(sizes, len(description["scales"]), bins=(4, 16))
    crosses = [[*cross, terms.sizes[cross[1]]] for cross in description["crosses"]]
    description.update(bins=terms.bins, crosses=crosses, record={})


def _from_format_2(description: Description, arrays: Arrays) -> None:
    """In format 2, lists had no linear term."""
    width = sum(dim for role, _, dim in description["fields"] if role["kind"] == "list")
    arrays["correction.of_lists"] = np.zeros((width, 2), np.float32)


def _from_format_3(description: Description, arrays: Arrays) -> None:
    """Format 3 had other names for some arrays."""
    names = {
        "evidence.intercepts": "statistics.intercepts",
        "evidence.effects": "statistics.coefficients",
        "evidence.rates": "statistics.rates",
        "evidence.embedded": "statistics.embedded",
    }
    arrays.update({new: arrays.pop(old) for old, new in names.items() if old in arrays})
