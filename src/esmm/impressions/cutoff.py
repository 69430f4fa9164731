"""Until when a log's conversions were recorded, and how long a conversion may take."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.times import DAY, last_time, seconds
from esmm.errors import DataError, SettingsError
from esmm.impressions.funnel import Labels
from esmm.kinds import Role
from esmm.runtime import progress
from esmm.settings import Settings

SHORT_WINDOWS, LONG_WINDOWS = (1, 3), (7, 14, 30, 60, 90)  # days
COVERED = 0.95  # the share of conversions that a window should cover
# Events have stopped being recorded if none came for this long, and as long before had this many.
SHORTEST_SILENCE, LEAST_MISSED = DAY / 2, 20


def as_of(settings: Settings, time: Role | None = None) -> float:
    """The time of --as-of, or infinity."""
    if settings.as_of is None:
        return np.inf
    column = Column("--as-of", pa.array([settings.as_of]), date_order=settings.date_order)
    with suppress(DataError):
        if np.isfinite(given := float(seconds(column, time.date_order if time else None)[0])):
            return given
    raise SettingsError(f"--as-of can't be {settings.as_of!r}. Write it as 2024-02-13 08:30:00.")


def window_for(days: NDArray[np.float64]) -> int:
    """The shortest of the usual windows that loses few of these delays."""
    longest, covering = np.quantile(days, [1, COVERED]) if len(days) else (np.inf, 0)
    fitting = [window for window in SHORT_WINDOWS if window >= 2 * longest]
    fitting += [window for window in LONG_WINDOWS if window >= covering]
    return min(fitting, default=LONG_WINDOWS[-1])


def end_of_conversions(labels: Labels, as_of: float, log_name: str) -> float:
    """Until when conversions were recorded. `as_of` is infinite unless the user has given it."""
    last, is_positive = last_time(labels.time), labels.positive[:, 1]
    shown = labels.time[is_positive]
    times = (shown + labels.delay[is_positive, 1])[shown <= last].round()
    if not len(times := times[~np.isnan(times)]):
        return last if np.isinf(as_of) else as_of
    latest = float(times.max())
    if np.mean(times % DAY == DAY / 2) > 0.5:  # they are dates, so their last day is whole
        latest = (latest // DAY + 1) * DAY
    if np.isfinite(as_of):
        return max(as_of, latest) if latest % DAY == 0 else as_of
    silence = last - latest
    if silence < SHORTEST_SILENCE or np.count_nonzero(times > latest - silence) < LEAST_MISSED:
        return max(last, latest)
    progress.warn(
        f"{log_name}: the conversions end {silence / DAY:.1f} days before the impressions do, so "
        "later ones are taken as not recorded yet. If they were recorded and none came, give the "
        "time of the labels with --as-of."
    )
    return latest
