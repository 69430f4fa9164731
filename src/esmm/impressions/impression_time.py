"""Finds which of a log's times is the impression's, and asks the user if that is not evident."""

import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from esmm.data.log import Log
from esmm.data.parsing.ids import ids
from esmm.data.parsing.times import DAY, seconds
from esmm.data.profiling.profile import ColumnProfile
from esmm.errors import DataError
from esmm.kinds import Role, kind_of, looks_like_time

SAMPLE_ROWS = 50_000
LEAST_FILLED = 0.8
NEARLY_ALL = 0.98
LEAST_DISTINCT = 20
OFTEN = 0.2
SAME_EVENT = 1.5 * DAY  # closer times may be a date and its time, or one time in two zones
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "day", "hour", "at", "on"}
_TIME_WORDS |= {"epoch", "unix", "utc", "local", "s", "ms", "us", "ns", "stamp"}
_IMPRESSION_WORDS = {"event", "impression", "imp", "request", "shown", "served", "display", "log"}
_OTHER_EVENTS = re.compile(
    r"sign ?up|signed ?up|regist|\bjoin|birth|\bdob\b|\bborn|publish|upload|releas|launch|expir"
    r"|install|\bsince\b|\bfirst\b|\blast\b|(account|user|item|product) creat|check ?(in|out)\b"
)

Times = NDArray[np.float64]


def impression_time(
    log: Log,
    roles: Mapping[str, Role],
    profiles: Mapping[str, ColumnProfile],
    ignored: Collection[str],
) -> Role | None:
    """Return the column that says when the impression happened, or None if there is none."""
    log_roles = {name: role for name, role in roles.items() if role.side is None}
    candidates = [
        name
        for name, role in log_roles.items()
        if kind_of(role).is_time
        and profiles[name].filled >= LEAST_FILLED * profiles[name].rows
        and not _OTHER_EVENTS.search(" ".join(_words(name)))
    ]
    if len(candidates) <= 1:
        return roles[candidates[0]] if candidates else None

    sample = _Sample(log, log_roles, candidates)
    candidates.sort(key=lambda n: (not profiles[n].has_clock, n in ignored, sample.coarseness(n)))
    candidates = sample.first_of_each_event(candidates)
    tests: list[Callable[[str], bool]] = [
        lambda name: not sample.describes_an_id(name, candidates),
        lambda name: set(_words(name)) <= _TIME_WORDS | _IMPRESSION_WORDS,
        sample.is_sorted,
        lambda name: sample.follows_the_others(name, candidates),
        lambda name: name not in ignored,
    ]
    for test in tests:
        if len(candidates) > 1:
            candidates = list(filter(test, candidates)) or candidates
    if len(candidates) > 1:
        flags = " or ".join(f"--time {shlex.quote(name)}" for name in candidates)
        raise DataError(
            f"{log.name} has {len(candidates)} times that could each be when the impression "
            f"happened. Name the right one with {flags}."
        )
    return roles[candidates[0]]


def times_among(log: Log, names: Sequence[str]) -> set[str]:
    """Return those of `names` whose first rows look like times."""
    everywhere = set(names) & set(log.columns)
    for part in log.parts:
        everywhere = set(filter(part.names.find_enclosing, everywhere))
    times = set()
    for batch in islice(log.batches(sorted(everywhere)), 1) if everywhere else ():
        for name, column in batch.columns.items():
            with suppress(DataError):
                (profile := ColumnProfile()).add(replace(column, original=column.original[:1000]))
                times |= {name} if looks_like_time(name, profile) else set()
    return times


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


class _Sample:
    """The log's first rows."""

    def __init__(self, log: Log, roles: Mapping[str, Role], candidates: Sequence[str]) -> None:
        id_names = [name for name, role in roles.items() if kind_of(role).has_one_id]
        batch = next(log.batches([*candidates, *id_names]))
        columns = {
            name: replace(column, original=column.original[:SAMPLE_ROWS])
            for name, column in batch.columns.items()
        }
        self.times = {name: seconds(columns[name], roles[name].date_order) for name in candidates}
        self.ids = [columns[name] for name in id_names]

    def coarseness(self, name: str) -> tuple[int, float]:
        """Among equally fine times the earliest goes first, since the others may follow a click."""
        is_complete = ~np.isnan(list(self.times.values())).any(axis=0)
        times = self.times[name][is_complete]
        return -round(np.log2(len(np.unique(times)) + 1)), times.sum()

    def first_of_each_event(self, names: Sequence[str]) -> list[str]:
        """Drop the columns that record the same moment as an earlier one of `names`."""
        distinct: list[str] = []
        for name in names:
            distances = (np.abs(self.times[name] - self.times[other]) for other in distinct)
            if not any(
                _nearly_all(distance[~np.isnan(distance)] < SAME_EVENT) for distance in distances
            ):
                distinct.append(name)
        return distinct

    def describes_an_id(self, name: str, candidates: Sequence[str]) -> bool:
        """Whether a time is fixed for each id while another time varies, as a sign-up time is."""
        if len(np.unique(self.times[name])) < LEAST_DISTINCT:
            return False
        return any(
            not moves[name] and max(moves[other] for other in candidates) > OFTEN
            for moves in self._moves
        )

    @cached_property
    def _moves(self) -> list[dict[str, float]]:
        """For each id column, how often each time differs between two rows with the same id."""
        shares = []
        for column in self.ids:
            order = np.argsort(codes := ids(column).of_row, kind="stable")
            if (has_same_id := np.diff(codes[order]) == 0).sum() >= LEAST_DISTINCT:
                steps = {name: np.diff(times[order]) for name, times in self.times.items()}
                shares.append({n: (abs(s[has_same_id]) > 0).mean() for n, s in steps.items()})
        return shares

    def is_sorted(self, name: str) -> bool:
        steps = np.diff(self.times[name][~np.isnan(self.times[name])])
        steps = steps[steps != 0]
        return _nearly_all(steps > 0) or _nearly_all(steps < 0)

    def follows_the_others(self, name: str, candidates: Sequence[str]) -> bool:
        """Whether a time is the latest and spans the shortest period, as an impression's does."""
        others = [self.times[other] for other in candidates if other != name]
        return all(
            _nearly_all(~(self.times[name] < other - DAY))
            and 2 * _spread(self.times[name]) < _spread(other)
            for other in others
        )


def _nearly_all(holds: NDArray[np.bool_]) -> bool:
    return bool(len(holds) and holds.mean() >= NEARLY_ALL)


def _spread(times: Times) -> float:
    known = times[~np.isnan(times)]
    return float(np.ptp(np.quantile(known, [0.05, 0.95]))) if len(known) else 0
