"""What the user has said about a log's columns."""

from collections.abc import Container, Sequence

from esmm.data.log import Log
from esmm.data.parsing.columns import Names, enclosing_names, normalize_name
from esmm.errors import SettingsError, suggest_names
from esmm.goals import FUNNEL, Goal
from esmm.kinds import KINDS
from esmm.kinds.category import Category
from esmm.kinds.impression_time import ImpressionTime
from esmm.settings import EVERY_COLUMN, Settings


class ColumnOverrides:
    """What the settings say about columns, in the tables' own spelling of the names."""

    def __init__(self, settings: Settings, log: Log, names: Names) -> None:
        labels = {
            log.require(name): f"the {what}"
            for what, name in label_columns(settings, settings.goals).items()
            if log.names.find(name)
        }

        def resolve(setting: str) -> list[str]:
            wanted = [name for name in getattr(settings, setting) if name != EVERY_COLUMN]
            return [c for name in wanted for c in _columns(name, setting, log, names, labels)]

        self.time = log.require(settings.time, "--time names it. ") if settings.time else None
        self.kinds: dict[str, str] = {self.time: ImpressionTime.name} if self.time else {}
        flag = "request" if settings.request == settings.group else "group"
        self.group = log.require(settings.group, f"--{flag} names it. ") if settings.group else None
        self.position = settings.position and log.require(
            settings.position, "--position names it. "
        )
        for kind, setting in _kind_settings():
            for name in resolve(setting):
                if self.kinds.setdefault(name, kind) != kind:
                    raise SettingsError(
                        f"{name!r} can't be both a {self.kinds[name]} and a {kind}."
                    )
        features = resolve("feature")
        self.named = {*features, *self.kinds, *resolve("trust"), *resolve("dim")}

        for name in self.named.intersection(labels):
            raise SettingsError(f"{name!r} is {labels[name]}, so it can't be a feature.")
        others = [name for name in names.exact if features and name not in features]
        self.not_features = dict.fromkeys(others, "not named by --feature")
        self.ignored = resolve("ignore")
        self.not_features |= dict.fromkeys(self.ignored, "named by --ignore") | labels
        self.unwanted = [name for name in others + self.ignored if name not in labels]
        if settings.id:
            self.not_features[log.require(settings.id, "--id names it. ")] = "the impression's id"
        if settings.request and settings.request != settings.group:
            self.not_features[log.require(settings.request, "--request names it. ")] = "the request"
        if self.position:
            self.not_features[self.position] = "the position, a term of its own on the click logit"
        if self.group:  # it is encoded as ids, by which the folds are drawn
            self.kinds[self.group] = Category.name
            self.not_features.pop(self.group, None)


def _kind_settings() -> list[tuple[str, str]]:
    """Return each kind that a user can request, with its setting, in the order of the settings."""
    kinds = {kind.setting: kind.name for kind in KINDS.values()}
    return [(kinds[setting], setting) for setting in Settings.model_fields if setting in kinds]


def _columns(name: str, setting: str, log: Log, names: Names, labels: Container[str]) -> list[str]:
    """Resolve a name in a setting. A record's name stands for its fields, except for labels."""
    if column := names.find(name):
        return [column]
    inner = [
        column
        for column in names.exact
        if normalize_name(name) in enclosing_names(normalize_name(column))
    ]
    if not inner:
        raise SettingsError(
            f"--{setting} names {name!r}, and {log.name} has no such column. "
            + suggest_names(name, names.exact)
        )
    return [column for column in inner if column not in labels]


def label_columns(settings: Settings, goals: Sequence[Goal]) -> dict[str, str]:
    """Return the columns that hold labels and weights, each under a description of it."""
    has_columns = settings.events is None
    wanted = {
        "click label": settings.click if has_columns and not settings.clicks else None,
        "conversion label": settings.conversion
        if has_columns and not settings.conversions
        else None,
        **{f"label of {goal.name}": goal.name for goal in goals[len(FUNNEL) :] if has_columns},
        "action label": settings.action,
        "time of the conversion": settings.converted_at,
        "conversion's value": settings.value,
        "row weight": settings.weight,
        "count of impressions": settings.counts,
        "kind of event": settings.events and settings.events.table,
    }
    return {what: name for what, name in wanted.items() if name is not None}
