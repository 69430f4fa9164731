"""Watches a stream of calls for drift. An odd call is checked alone, and small ones are pooled."""

import numpy as np
from numpy.typing import NDArray

from esmm.features.drift.checks import LEAST_ROWS, STUCK, DriftCheck, Origin
from esmm.features.drift.numbers import LEAST_DRAWS, Change, NumberCheck
from esmm.features.drift.sample import Sample, spread_over
from esmm.features.encoder import UNKNOWN
from esmm.jit import kernel

LEAST_CALL_ROWS = 3
LOG_ROWS = 500  # a call with fewer may be one request
POOLED_ROWS, POOLED_PER_CALL, POOLED_CALLS = 1000, 10, 10


class DriftWatch:
    """Threads may share one without a lock: at worst a check is late, or made twice."""

    def __init__(self, check: DriftCheck) -> None:
        self.check, self.calls = check, 0
        self.alarms: dict[str, str] = {}  # by column, from this pool of calls and the one before
        self._pool_alarms: dict[str, str] = {}
        self._reported: set[tuple[str, str]] = set()
        self._pool: list[Sample] = []
        self._last_pool: list[Sample] = []
        self._pooled_rows, self._next_check = 0, POOLED_PER_CALL
        self._may_be_constant = check.is_timed | [kind.has_lists for kind in check.kinds]
        self._bounds = np.array(
            [_bounds(check.numbers.get(column)) for column in range(len(check.names))]
        )

    def add(self, sample: Sample, *, is_request: bool = False) -> list[str]:
        """Return a message for each new change. `is_request` says the rows are one request."""
        rows, changes = len(sample), {}
        if rows >= LEAST_CALL_ROWS:
            changes = self.changes(sample, Origin(is_log=rows >= LOG_ROWS and not is_request))
        if rows > POOLED_PER_CALL:
            sample = sample[spread_over(rows, POOLED_PER_CALL, self.calls)]
        self._pool.append(sample)
        self.calls, self._pooled_rows = self.calls + 1, self._pooled_rows + len(sample)
        if self._pooled_rows >= self._next_check:
            changes = self._pool_changes() | changes
        news = []
        for name, change in changes.items():
            self.alarms[name] = self._pool_alarms[name] = change.message
            if (name, change.kind) not in self._reported:
                self._reported.add((name, change.kind))
                news.append(change.message)
        return news

    def shares(self) -> dict[str, tuple[float, float]]:
        """Return each column's unseen or missing share and its usual one, in its worst block."""
        check, recent = self.check, self._last_pool + self._pool
        now = check.unusable_shares(np.concatenate(recent))[1] if recent else 0 * check.usual
        order = np.argsort(now - check.usual)
        return {
            check.names[column]: (float(now[column]), float(check.usual[column]))
            for column in order
        }

    def changes(self, sample: Sample, origin: Origin) -> dict[str, Change]:
        """Return the changes in one call's rows alone."""
        check, encoder = self.check, self.check.encoder
        limits = self._bounds, check.most_missing, check.most_unusable
        flags = self._may_be_constant, check.has_many_ids
        odd = _odd_columns(
            sample, len(encoder.singles), len(encoder.fields), *limits, *flags, origin.is_log
        )
        return check.changes(sample, origin, odd) if len(odd) else {}

    def _pool_changes(self) -> dict[str, Change]:
        pool, rows = list(self._pool), self._pooled_rows
        # Checks are frequent at first, so that a short loop is warned, and then rare and cheap.
        self._next_check = min(2 * rows, POOLED_ROWS)
        if rows >= POOLED_ROWS:
            self._last_pool, self._pool, self._pooled_rows = pool, [], 0
            self.alarms, self._pool_alarms = self._pool_alarms, {}
        origin = Origin(len(pool) >= POOLED_CALLS, len(pool))
        return self.check.changes(np.concatenate(pool), origin) if len(pool) > 1 else {}


def _bounds(number: NumberCheck | None) -> list[float]:
    """Return the usual minimum, four knots by the quartiles, the maximum and the zeros' share."""
    bounds = [*[-np.inf] * 3, *[np.inf] * 3, 1]
    if number is None or number.role.numbered:
        return bounds
    is_age = number.kind.is_age
    bounds[0], bounds[5] = (
        (number.far_below, number.far_above) if is_age else (number.low, number.high)
    )
    if not number.may_follow_time:
        positions = number.other_ranks.searchsorted([0.25, 0.5, 0.5, 0.75]) - [1, 1, 0, 0]
        bounds[1:5], bounds[6] = number.other_knots.take(positions, mode="clip"), number.zeros
    return bounds


@kernel
def _odd_columns(
    sample: Sample,
    singles: int,
    fields: int,
    bounds: NDArray[np.float64],  # [columns, 7]
    most_missing: NDArray[np.float64],
    most_unusable: NDArray[np.float64],
    may_be_constant: NDArray[np.bool_],
    has_many_ids: NDArray[np.bool_],
    is_log: bool,
) -> NDArray[np.int64]:
    """Screen the columns quickly, so that an ordinary call is spared the full checks."""
    rows = len(sample)
    is_odd = np.zeros(len(bounds), np.bool_)
    has_one_id = False  # as in one user's request, where a missing value is only that user's
    for column in range(len(bounds)):
        low, first, below_median, above_median, third, high, usual_zeros = bounds[column]
        missing = outside = zeros = lowest = lower = higher = highest = middle = same = 0
        unseen, before = 0.0, sample[0, column]
        for row in range(rows):
            value = sample[row, column]
            if np.isnan(value):
                missing += 1
                continue
            same, before = same + (value == before), value
            if column < singles:
                unseen += value == UNKNOWN or (is_log and value < UNKNOWN)
            elif column < fields:
                unseen += value
            else:
                outside += value < low or value > high
                if value == 0 and usual_zeros > 0:
                    zeros += 1
                    continue
                lowest, lower = lowest + (value < first), lower + (value < below_median)
                higher, highest = higher + (value > above_median), highest + (value > third)
                middle += first < value < third
        filled = rows - missing
        is_constant = same >= (2 * STUCK - 1) * filled
        has_one_id |= has_many_ids[column] and same == rows and before != UNKNOWN
        is_odd[column] = outside > 0 and outside >= 0.1 * filled
        if rows >= LEAST_ROWS and (is_log or not has_one_id):
            is_odd[column] |= missing > most_missing[column] * rows
            is_odd[column] |= missing + unseen > most_unusable[column] * rows
        if filled >= LEAST_DRAWS and not is_constant:
            # The distances that `NumberCheck` reports take one of these.
            others = filled - zeros
            is_odd[column] |= (
                max(lowest, highest) > others / 2 or max(lower, higher) > 0.75 * others
            )
            is_odd[column] |= middle > 0.9 * others and np.isfinite(first)
            is_odd[column] |= abs(zeros / filled - usual_zeros) > 0.4 and usual_zeros < 1
        is_odd[column] |= is_log and is_constant and not may_be_constant[column]
    return np.flatnonzero(is_odd)
