"""Converts a model file of an earlier format to the current one. No other code knows of formats.

Each step works on the stored JSON description and arrays, and writes out the values that the
older format implied. Where an old model lacks something for good, such as a sketch of its training
rows, the field stays empty.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.io.arrays import Arrays, table_of
from esmm.stages.terms import Terms

Description = dict[str, Any]


def upgrade(version: int, description: Description, arrays: Arrays) -> None:
    """Change the file's description and arrays in place, one format at a time."""
    steps = _from_format_1, _from_format_2, _from_format_3, _from_format_4
    for step in steps[version - 1 :]:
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
    """Format 3 had two fixed goals, read durations and times differently, and had other names."""
    for role in _roles(description):
        role["durations_in_seconds"] = False  # they were read as microseconds
        if role.get("relative"):  # 45000 is then a count of seconds, and never an Excel date
            role["date_order"] = "seconds"
    description["goals"] = [
        {"name": "click", "parent": None, "rate": "ctr", "joint_rate": "ctr", "delayed": False},
        {"name": "conversion", "parent": 0, "rate": "cvr", "joint_rate": "ctcvr", "delayed": True},
    ]
    _guess_drift_baseline(description, arrays)
    if priors := description["record"].get("priors"):  # only the conversion's transfer was stored
        priors["transfer"] = [[0.0] * len(priors["transfer"]), priors["transfer"]]
    field_names = {
        "checks": "validation_losses",
        "kept_epoch": "best_epoch",
        "usual_gaps": "unseen_or_missing_shares",
        "own_objective": "has_custom_objective",
    }
    _rename(description["record"], field_names)
    names = {
        "evidence.intercepts": "statistics.intercepts",
        "evidence.effects": "statistics.coefficients",
        "evidence.rates": "statistics.target_encodings",
        "evidence.embedded": "statistics.embedding_index",
        "correction.slots": "position_terms",
        "correction.of_lists": "list_gains",
        "correction.blend": "calibration",
        "sums": "running_counts",
    }
    for index in range(len(description["fields"])):
        names[f"idle.{index}"] = f"updates_since_seen.{index}"
    _rename(arrays, names)


def _from_format_4(description: Description, arrays: Arrays) -> None:
    """Format 4 had no history, content terms or trees, and knew its rows by their time alone."""
    learned = description["record"].get("learned") or {}
    watermark, shares = learned.get("watermark"), learned.get("delay_shares")
    learned["delay_shares"] = {1: shares} if shares else {}  # only the conversion had times
    arrays["rows.floor"] = np.array([watermark[0] if watermark else -np.inf], float)
    arrays["rows.forgotten_hours"] = np.empty(0, np.int32)
    description.update(request=None, request_features=None, content=[])
    description["settings"]["trees"] = False


def _rename(entries: dict[str, Any], names: dict[str, str]) -> None:
    entries.update({new: entries.pop(old) for old, new in names.items() if old in entries})


def _roles(description: Description) -> Iterator[dict[str, Any]]:
    yield from (role for role, *_ in (*description["fields"], *description["scales"]))
    if description["time"]:
        yield description["time"]


def _guess_drift_baseline(description: Description, arrays: Arrays) -> None:
    """Guess each column's profile from the size of its vocabulary or its number of quantiles.

    The guessed numbers of distinct values are on the low side, which avoids false alarms.
    """
    sizes = [
        0 if role["kind"] == "list" else _vocabulary_size(arrays[f"vocabulary.{index}"])
        for index, (role, _, _) in enumerate(description["fields"])
    ]
    sizes += [len(arrays[f"scale.{index}"][0]) for index in range(len(description["scales"]))]
    record = description["record"]
    record["profiles"] = [
        {"variety": 20 if size > 40 else min(size, 3), "is_measured": False} for size in sizes
    ]
    # Format 1 did not measure the missing or unseen shares. No share can rise above 1.
    record["usual_gaps"] = record.get("usual_gaps") or [1.0] * len(sizes)


def _vocabulary_size(stored: NDArray[np.uint8]) -> int:
    values = table_of(stored)["value"]
    return int(len(values) - values.null_count)  # a null is an id that an update dropped
