"""Checking that two models were trained on the same labels before they are compared."""

import os
from collections.abc import Container
from pathlib import Path

from esmm.data.parsing.columns import normalize_name
from esmm.errors import SettingsError
from esmm.goals import FUNNEL, Goal
from esmm.impressions.labels import event_table
from esmm.settings import Settings


def differing_labels(ours: Settings, theirs: Settings, given: Container[str]) -> list[str]:
    """A sentence for each label that two models were trained on differently.

    A difference is an error, unless the settings `given` name the label to evaluate both on.
    """
    sentences = []

    def differ(what: str, one: str, other: str, remedy: str | None) -> None:
        sentences.append(f"This model learned {what} {one}, and the other {what} {other}.")
        if remedy:
            raise SettingsError(
                f"{sentences[-1]} They predict different things. To evaluate both on one label "
                f"all the same, name it with {remedy}."
            )

    for goal in FUNNEL:  # the goals whose labels' sources are settings
        label = goal.name
        one, other = (_source(settings, goal) for settings in (ours, theirs))
        if normalize_name(one) != normalize_name(other):
            # Each day's events may well have a file of their own.
            both_tables = event_table(ours, goal) and event_table(theirs, goal)
            is_settled = both_tables or label in given or goal.plural in given
            remedy = None if is_settled else f"--{label} or --{goal.plural}"
            differ(f"{goal.plural} from", one, other, remedy)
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


def _source(settings: Settings, goal: Goal) -> str:
    if (events := event_table(settings, goal)) is None:
        return f"the column {getattr(settings, goal.name)!r}"
    is_file = isinstance(events.table, str | os.PathLike)
    table = f"the table {Path(events.table).name}" if is_file else "a frame"
    return f"{table} on {','.join(events.keys)}"
