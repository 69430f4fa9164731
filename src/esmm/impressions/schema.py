"""Decides which columns of a log and its side tables become features, and of which kind."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from esmm.data.log import Log
from esmm.data.parsing.columns import Names, normalize_name
from esmm.data.profiling.numbering import is_serial
from esmm.data.profiling.profile import ColumnProfile, profile_columns
from esmm.errors import DataError, SettingsError
from esmm.impressions.impression_time import impression_time, times_among
from esmm.impressions.joined import Impressions
from esmm.impressions.overrides import ColumnOverrides
from esmm.impressions.side_tables import CommonRecords, SideTable
from esmm.impressions.versions import VersionedSideTable, stored_side
from esmm.kinds import Role, kind_of, looks_like_time, role_of
from esmm.kinds.impression_time import ImpressionTime
from esmm.kinds.vector import LongVector
from esmm.runtime import progress
from esmm.settings import Settings


@dataclass(frozen=True)
class Schema:
    impressions: Impressions
    time: Role | None  # it is set even if it is no feature, since events are matched by it
    left_out: Mapping[str, str]  # the reason for each column that is no feature
    position: str | None
    group: str | None
    serial: set[str]  # whole numbers that are taken as ids if they turn out never to repeat
    group_is_feature: bool = True  # False where the user has left it out


def find_schema(log: Log, settings: Settings) -> Schema:
    sides = [SideTable.open(keyed, settings) for keyed in settings.join]
    sides += CommonRecords.beside(log)
    sources = _sources(log, sides)
    overrides = ColumnOverrides(settings, log, Names(sources))

    left_out = {"(no name)": "an index column"} if log.has_unnamed else {}
    left_out |= overrides.not_features
    for side in sides:
        if isinstance(side, CommonRecords):
            left_out[side.key[0]] = "the key of the common records"
    left_out |= _version_columns(sides, sources, overrides)
    # A time that is no feature still says when the impression happened.
    unused_times = {overrides.time} if overrides.time else times_among(log, overrides.unwanted)
    profiles = _profile_tables(log, sides, sources, set(left_out) - unused_times)

    roles = _roles(log, profiles, sources, overrides, left_out)
    if settings.statistics:  # only the additive model can read a long vector whole
        roles = {name: LongVector.in_place_of(role) for name, role in roles.items()}
    time = (
        roles.get(overrides.time)
        if overrides.time
        else impression_time(log, roles, profiles, overrides.ignored)
    )
    if time is not None:
        if time.relative:
            progress.notice(f"{time.name!r} holds no dates, so it is read as a count of seconds.")
        roles[time.name] = time = time.model_copy(update={"kind": ImpressionTime.name})
    else:
        dates = [name for name, role in roles.items() if kind_of(role).is_age]
        left_out |= dict.fromkeys(dates, "a time, and --time names none for the impression")
    # The roles are sorted by name, so that the order of a file's columns doesn't change the model.
    used = [roles[name] for name in sorted(roles, key=normalize_name) if name not in left_out]
    if time and time not in used and any(kind_of(role).is_age for role in used):
        used.append(time)
    for index, side in enumerate(sides):
        if not isinstance(side, CommonRecords):
            sides[index] = stored_side(side, [role for role in used if role.side == index], time)
    leaking = [r for r in used if r.name not in overrides.named and _tells_of_future(r, sides)]
    left_out |= {role.name: "it tells of a later version (--trust keeps it)" for role in leaking}
    used = [role for role in used if role not in leaking]
    may_be_ids = (role.name for role in used if kind_of(role).numbers_may_be_ids)
    serial = {name for name in may_be_ids if is_serial(profiles[name])}
    impressions = Impressions(log, sides, used)
    is_feature = overrides.group not in overrides.unwanted
    return Schema(
        impressions, time, left_out, overrides.position, overrides.group, serial, is_feature
    )


def _version_columns(
    sides: Sequence[SideTable],
    sources: dict[str, tuple[int | None, str]],
    overrides: ColumnOverrides,
) -> dict[str, str]:
    """Return the side tables' @TIME columns, each with the reason why it is no feature."""
    reason = "the time of a side table's versions"
    versions = {(index, side.version) for index, side in enumerate(sides)}
    names = [name for name, source in sources.items() if source in versions]
    for name in overrides.named.intersection(names):
        raise SettingsError(f"{name!r} is {reason}, so it can't be a feature.")
    return dict.fromkeys(names, reason)


def _tells_of_future(role: Role, sides: Sequence[SideTable]) -> bool:
    side = None if role.side is None else sides[role.side]
    return isinstance(side, VersionedSideTable) and side.tells_of_later_versions(role)


def _roles(
    log: Log,
    profiles: dict[str, ColumnProfile],
    sources: dict[str, tuple[int | None, str]],
    overrides: ColumnOverrides,
    left_out: dict[str, str],
) -> dict[str, Role]:
    """Give each column its role, and add those that get none to `left_out`."""
    roles = {}
    for name, profile in profiles.items():
        side, source = sources[name]
        if not profile.filled:
            left_out[name] = "always empty"
        elif name in log.from_folders and name not in overrides.named and _is_date(name, profile):
            left_out[name] = "a date folder"
        elif name in left_out and not overrides.time:
            with suppress(DataError):  # no fault in a column that was left out may stop the run
                roles[name] = role_of(name, profile, None, log.date_order)
        else:
            role = role_of(source, profile, overrides.kinds.get(name), log.date_order)
            if side is not None and name not in overrides.kinds:
                role = kind_of(role).in_side_table(role, profile)
            roles[name] = role.model_copy(update={"name": name, "side": side})
    return roles


def _is_date(name: str, profile: ColumnProfile) -> bool:
    parts = {"year", "month", "day", "hour", "date", "dt", "ds"}
    return normalize_name(name) in parts or looks_like_time("date", profile)


def _sources(log: Log, sides: list[SideTable]) -> dict[str, tuple[int | None, str]]:
    """Map each column to its side table and its name there. A taken name gets a key prefix."""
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


def _profile_tables(
    log: Log,
    sides: list[SideTable],
    sources: dict[str, tuple[int | None, str]],
    skipped: set[str],
) -> dict[str, ColumnProfile]:
    profiles: dict[str, ColumnProfile] = {}
    for index, table in [(None, log), *enumerate(side.table for side in sides)]:
        names = {
            source: name
            for name, (side, source) in sources.items()
            if side == index and name not in skipped
        }
        table_profiles = profile_columns(table, list(names))
        profiles |= {names[source]: profile for source, profile in table_profiles.items()}
    return profiles
