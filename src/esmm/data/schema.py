"""Which columns of a log and its side tables become features, and as what."""

from dataclasses import dataclass

from esmm.data.columns import Names, folded
from esmm.data.impressions import Impressions
from esmm.data.log import Log
from esmm.data.roles import Kind, Role, is_serial, looks_like_time, role_of
from esmm.data.sides import CommonRecords, KeptSide, Side
from esmm.data.survey import Tally, survey
from esmm.errors import SettingsError, choices
from esmm.settings import EVERY_COLUMN, Settings

_KIND_SETTINGS: dict[str, Kind] = {"categorical": "category", "numeric": "number", "list": "list"}


@dataclass
class Schema:
    impressions: Impressions
    time: Role | None  # also where it is no feature, since events are matched by it
    left_out: dict[str, str]  # with the reason
    position: str | None
    group: str | None
    serial: set[str]  # whole numbers that are ids, should they turn out never to repeat


def find_schema(log: Log, settings: Settings) -> Schema:
    sides = [Side(Log.open(table, settings), key) for table, key in settings.join]
    sides += CommonRecords.beside(log)
    sources = _sources(log, sides)
    wishes = _Wishes(settings, log, Names(sources))

    left_out = {"(no name)": "an index column"} if log.has_unnamed else {}
    left_out |= wishes.not_features
    for side in sides:
        if isinstance(side, CommonRecords):
            left_out[side.key[0]] = "the key of the common records"
    tallies = _survey(log, sides, sources, set(left_out) - {wishes.time})

    roles = {}
    for name, tally in tallies.items():
        side_index, source = sources[name]
        if not tally.filled:
            left_out[name] = "always empty"
        elif name in log.from_folders and name not in wishes.named and _is_date(name, tally):
            left_out[name] = "a date folder"
        else:
            role = role_of(source, tally, wishes.kinds.get(name), settings.date_order)
            roles[name] = role.model_copy(update={"name": name, "side": side_index})

    time = roles.get(wishes.time) if wishes.time else first_time(roles, tallies)
    if time is not None:
        roles[time.name] = time = time.model_copy(update={"kind": "time"})
    else:
        dates = [name for name, role in roles.items() if role.kind == "date"]
        left_out |= dict.fromkeys(dates, "a time, with no time of the impression to give its age")
    # In order of name, so that the order of a file's columns doesn't change the model.
    used = [roles[name] for name in sorted(roles, key=folded) if name not in left_out]
    for index, side in enumerate(sides):
        if not isinstance(side, CommonRecords):
            sides[index] = KeptSide.of(side, [role for role in used if role.side == index])
    serial = {role.name for role in used if role.kind == "whole" and is_serial(tallies[role.name])}
    impressions = Impressions(log, sides, used)
    return Schema(impressions, time, left_out, wishes.position, wishes.group, serial)


def first_time(roles: dict[str, Role], tallies: dict[str, Tally]) -> Role | None:
    """The table's first time with no gaps. One with a time of day goes before a mere date."""
    whole = [
        role
        for name, role in roles.items()
        if role.kind == "date" and role.side is None and tallies[name].filled == tallies[name].rows
    ]
    return max(whole, key=lambda role: tallies[role.name].has_clock, default=None)


def _is_date(name: str, tally: Tally) -> bool:
    parts = {"year", "month", "day", "hour", "date", "dt", "ds"}
    return folded(name) in parts or looks_like_time("date", tally)


def _sources(log: Log, sides: list[Side]) -> dict[str, tuple[int | None, str]]:
    """Each column's side table and its name there. A name already taken gets its key in front."""
    sources: dict[str, tuple[int | None, str]] = {name: (None, name) for name in log.columns}
    for index, side in enumerate(sides):
        for name in side.key:
            log.require(name, f"It is the key of {side.table.name}. ")
        key, taken = Names(side.key), Names(sources)
        for source in side.table.columns:
            if not key.find(source):
                name = source
                while taken.find(name):
                    name = f"{side.key[0]}.{name}"
                sources[name] = index, source
    return sources


def _survey(
    log: Log,
    sides: list[Side],
    sources: dict[str, tuple[int | None, str]],
    skipped: set[str],
) -> dict[str, Tally]:
    tallies: dict[str, Tally] = {}
    for index, table in [(None, log), *enumerate(side.table for side in sides)]:
        own = {s: name for name, (at, s) in sources.items() if at == index and name not in skipped}
        found = survey(table, list(own))
        tallies |= {own[source]: tally for source, tally in found.items()}
    return tallies


class _Wishes:
    """What the settings say about columns, in the tables' own spelling of the names."""

    def __init__(self, settings: Settings, log: Log, names: Names) -> None:
        def resolve(setting: str) -> list[str]:
            wanted = [name for name in getattr(settings, setting) if name != EVERY_COLUMN]
            for name in wanted:
                if not names.find(name):
                    raise SettingsError(
                        f"--{setting} names {name!r}, and {log.name} has no such column. "
                        + choices(name, names.exact)
                    )
            return [names.find(name) or name for name in wanted]

        self.time = log.require(settings.time, "--time names it. ") if settings.time else None
        self.kinds: dict[str, Kind] = {self.time: "time"} if self.time else {}
        self.group = log.require(settings.group, "--group names it. ") if settings.group else None
        self.position = settings.position and log.require(
            settings.position, "--position names it. "
        )
        for setting, kind in _KIND_SETTINGS.items():
            for name in resolve(setting):
                if self.kinds.setdefault(name, kind) != kind:
                    raise SettingsError(
                        f"{name!r} can't be both a {self.kinds[name]} and a {kind}."
                    )
        features = resolve("feature")
        self.named = {*features, *self.kinds, *resolve("trust"), *resolve("dim")}

        labels = {
            log.require(name): f"the {what}"
            for what, name in label_columns(settings).items()
            if log.names.find(name)
        }
        for name in self.named.intersection(labels):
            raise SettingsError(f"{name!r} is {labels[name]}, so it can't be a feature.")
        others = [name for name in names.exact if features and name not in features]
        self.not_features = dict.fromkeys(others, "not named by --feature")
        self.not_features |= dict.fromkeys(resolve("ignore"), "named by --ignore") | labels
        if self.position:
            self.not_features[self.position] = "the position, a term of its own on the click logit"
        if self.group:  # encoded as ids, to draw the folds by
            self.kinds[self.group] = "category"
            self.not_features.pop(self.group, None)


def label_columns(settings: Settings) -> dict[str, str]:
    """The log's columns that hold labels and weights, by what they are."""
    wanted = {
        "click label": None if settings.clicks else settings.click,
        "conversion label": None if settings.conversions else settings.conversion,
        "time of the conversion": settings.converted_at,
        "row weight": settings.weight,
    }
    return {what: name for what, name in wanted.items() if name is not None}
