"""What a model was trained to predict, so that models of different labels are not compared."""

import os
from collections.abc import Container
from pathlib import Path

from esmm.data.parsing.columns import folded
from esmm.errors import SettingsError
from esmm.settings import Settings


def differing_labels(ours: Settings, theirs: Settings, given: Container[str]) -> list[str]:
    """A sentence for each label that two models were trained on differently.

    That is refused, unless the settings `given` say which label both are to be judged on.
    """
    sentences = []

    def differ(what: str, one: str, other: str, remedy: str | None) -> None:
        sentences.append(f"This model learned {what} {one}, and the other {what} {other}.")
        if remedy:
            raise SettingsError(
                f"{sentences[-1]} They predict different things. To judge both on one label all "
                f"the same, name it with {remedy}."
            )

    for label in ("click", "conversion"):
        one, other = (_source(settings, label) for settings in (ours, theirs))
        if folded(one) != folded(other):
            # Each day's events may well have a file of their own.
            both_tables = getattr(ours, f"{label}s") and getattr(theirs, f"{label}s")
            is_settled = both_tables or label in given or f"{label}s" in given
            remedy = None if is_settled else f"--{label} or --{label}s"
            differ(f"{label}s from", one, other, remedy)
    # A window cuts conversions off only where their times are known.
    windows = [s.window_seconds if s.converted_at else None for s in (ours, theirs)]
    if windows[0] != windows[1]:
        one, other = (
            f"within {s.window}" if s.converted_at else "at any time" for s in (ours, theirs)
        )
        differ(
            "conversions",
            one,
            other,
            "--window" if all(windows) and "window" not in given else None,
        )
    return sentences


def _source(settings: Settings, label: str) -> str:
    if (events := getattr(settings, f"{label}s")) is None:
        return f"the column {getattr(settings, label)!r}"
    is_file = isinstance(events.table, str | os.PathLike)
    table = f"the table {Path(events.table).name}" if is_file else "a frame"
    return f"{table} on {','.join(events.keys)}"
