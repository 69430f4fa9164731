"""Decides how a column of numbers writes its times, from a sorted sample of distinct values."""

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing import times
from esmm.data.parsing.times import DAY

YEAR_1995, YEAR_2050 = 7.9e8, 2.5e9
MOSTLY = 0.9  # the other values are then refused by their line
BEYOND_CHANCE = 20  # so many Unix times don't all read as a date and a time of day
LEAST_STEPS = 5  # hours or days
_YEAR_2012 = 1.325e9  # earlier stamps begin with 10 or 11, as the codes of a hierarchy do

Sample = NDArray[np.float64]


def format_of(sample: Sample) -> times.TimeFormat | None:
    """Return the column's time format, or None if each number is unambiguous by itself."""
    filled = sample[np.isfinite(sample) & (sample != 0)]  # 0 may stand for a missing time
    if not len(filled):
        return "seconds" if len(sample) else None
    long_share = _is_long_stamp(filled).mean()
    digits = np.log10(abs(filled[len(filled) // 2]))
    for stamp in (stamp for stamp in times.STAMPS if 0 < len(stamp) - digits < 2):
        dates = times.from_stamps(filled, stamp)
        share, steps = np.isfinite(dates).mean(), np.diff(dates[np.isfinite(dates)])
        may_be_unix = len(stamp) > 8 and len(filled) <= BEYOND_CHANCE
        # Months or years between neighbours mean that the day comes first, or that these are codes.
        is_sparse = len(steps) and np.median(steps) >= 28 * DAY
        if share >= MOSTLY and share > long_share and not (may_be_unix or is_sparse):
            return stamp
    dates = times.from_numbers(filled)
    is_recent = (dates > YEAR_1995) & (dates < YEAR_2050)
    if long_share >= MOSTLY or (filled[-1] < times.SERIALS[1] and is_recent.mean() >= MOSTLY):
        return None
    return "seconds" if times.from_numbers(sample[:1], "seconds")[0] < times.EARLIEST else None


def follows_calendar(
    sample: Sample, time_format: times.TimeFormat | None, *, in_order: bool
) -> bool:
    """Whether digits such as 24102123 and 24102200 step through hours or days, as no ids do."""
    dates = times.from_numbers(sample, time_format)
    is_stamp = np.isfinite(dates) if time_format in times.STAMPS else _is_long_stamp(sample)
    sample, dates = sample[is_stamp], dates[is_stamp]
    if is_stamp.mean() < MOSTLY or dates[0] < _YEAR_2012:
        return False
    steps = np.unique(dates // (3600 if (dates % DAY).any() else DAY))
    is_dense = len(steps) >= LEAST_STEPS and np.median(np.diff(steps)) == 1
    # At midnight, or at the end of a month, the digits jump and the time doesn't.
    jumps = (np.diff(sample) > 50) & (np.diff(dates) <= 3 * DAY)
    return bool(is_dense and (in_order or jumps.any()))


def _is_long_stamp(sample: Sample) -> NDArray[np.bool_]:
    """Mark the numbers that read as a timestamp with a four-digit year."""
    dates = times.from_numbers(sample)
    begins_with_year = np.any([times.has_year(sample, n) for n in times.LONG_STAMPS], axis=0)
    return np.asarray(begins_with_year & np.isfinite(dates) & (dates != sample))
