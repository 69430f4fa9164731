"""Settings that a call would accept and then ignore, because of its other settings."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from esmm.errors import SettingsError
from esmm.settings import EVERY_COLUMN, NOT_FOR_TRAINING, Settings

# The settings whose values are names of feature columns.
_FEATURE_SETTINGS = "feature", "categorical", "numeric", "list", "text", "vector", "trust", "dim"
COLUMN_SETTINGS = (*_FEATURE_SETTINGS, "ignore")


def check_all_used(given: Collection[str], *runs: Settings) -> None:
    """Refuse a setting among `given` that none of `runs` acts on.

    Only `given` are checked, since a stored model holds every setting, used or not.
    """
    first, *others = (unused_settings(given, settings) for settings in runs)
    for name, message in first.items():
        if all(name in unused for unused in others):
            raise SettingsError(message)


def check_is_for_training(settings: Settings) -> None:
    for name, commands in NOT_FOR_TRAINING.items():
        value = getattr(settings, name)
        if value is not None and (name == "history" or value):
            raise SettingsError(f"{name} is for {commands}, and not for training.")


def check_used_without_history(
    given: Mapping[str, Any], *, is_live: bool, has_labels: bool
) -> None:
    """Refuse the settings of a call on a trained model that act only on --history."""
    names = () if is_live else ("lag", "conversion_lag")
    for name in (*names, *(() if has_labels else ("clicks", "conversions"))):
        if given.get(name) is not None:
            raise SettingsError(
                f"--{name.replace('_', '-')} applies to the rows of --history, and none are given."
            )


def unused_settings(given: Collection[str], settings: Settings) -> dict[str, str]:
    """Return the settings among `given` that have no effect, each with a message saying why."""
    fields = Settings.model_fields
    return {
        name: message
        for name, message in _without_effect(settings)
        if name in given and getattr(settings, name) != fields[name].default
    }


def _labels_without_effect(settings: Settings) -> Iterator[tuple[str, str]]:
    for label in ("click", "conversion"):
        if getattr(settings, f"{label}s"):
            yield (
                label,
                f"--{label} names a column and --{label}s a table of events. Give one of them.",
            )
    if not settings.events:
        yield "impression", "--impression names a value of the column that --events names. Give it."
    if settings.method != "esm2":
        yield (
            "action",
            (
                f"--action is for the method esm2, and {settings.method} would not use it. Add "
                f"--method esm2, or leave the column out with --ignore {settings.action}."
            ),
        )


def _without_effect(settings: Settings) -> Iterator[tuple[str, str]]:
    yield from _labels_without_effect(settings)
    if not settings.statistics:
        cause = "--preset paper" if settings.preset else "--statistics false"
        yield "crosses", f"--crosses is part of the statistics, which {cause} turns off."
    if settings.history_features is False:
        cause = "--preset paper" if settings.preset else "--history-features false"
        for name in ("history_key", "lag", "conversion_lag"):
            yield (
                name,
                f"--{name.replace('_', '-')} is part of the history, which {cause} turns off.",
            )
    if not settings.hidden:
        yield "dropout", "--dropout drops hidden units, and --hidden gives no hidden layer."
    if settings.objective:
        for name in ("loss_weights", "strength"):
            yield name, f"{name} weighs terms of a method's loss, which the objective replaces."
    yield from _naming_non_features(settings)


def _naming_non_features(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield the settings that name a column which another setting keeps from being a feature."""

    def includes(names: Sequence[str | None], column: str) -> bool:
        return column.casefold() in (name.casefold() for name in names if name)

    def is_chosen(column: str) -> bool:
        """--feature may name the column, the record or vector that it is in, or a field."""
        holders = [re.split(r"[.\[]", name)[0] for name in (column, *settings.feature)]
        return not settings.feature or includes([*holders[1:], settings.group], holders[0])

    for name in _FEATURE_SETTINGS:
        for column in getattr(settings, name):
            if includes(settings.ignore, column):
                message = f"Both --{name} and --ignore name {column!r}. Take it out of one of them."
                yield from ((name, message), ("ignore", message))
            elif name != "feature" and includes([settings.position], column):
                yield name, f"--{name} has no effect on {column!r}, which is the --position."
            elif name in ("numeric", "list", "text", "vector") and includes(
                [settings.group], column
            ):
                yield name, f"--{name} has no effect on {column!r}: a --group is read as ids."
            elif column != EVERY_COLUMN and not is_chosen(column):
                yield name, f"--{name} has no effect on {column!r}, which --feature leaves out."
