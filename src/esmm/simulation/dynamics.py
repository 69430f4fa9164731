"""What ties a simulated row to earlier rows: items' lifetimes, sessions and repeated exposure."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

SECONDS_BETWEEN_ROWS = 40  # the mean, within a session
REMEMBERED_IMPRESSIONS = 50  # for each user, so that memory doesn't grow with the rows


class Lifetimes:
    """Items are born at random times. An item's share of impressions then decays exponentially."""

    def __init__(
        self, rng: np.random.Generator, shares: Floats, life: float, start: float, end: float
    ) -> None:
        self.life = life
        # Births begin before the log does, so that its first day has items of every age.
        self.birth = rng.uniform(start - 3 * life, end, len(shares))
        self.birth[self.birth.argmin()] = start - 3 * life
        self.by_birth = self.birth.argsort()
        # All living items decay by the same factor, so their relative weights are constant.
        log_weights = np.log(shares) + (self.birth - start) / life
        self.cumulative_log_weight = np.logaddexp.accumulate(log_weights[self.by_birth])

    def draw(self, rng: np.random.Generator, time: Indices) -> Indices:
        """Draw an item for each time, among those born by then."""
        newest = self.birth[self.by_birth].searchsorted(time, "right") - 1
        log_quantile = self.cumulative_log_weight[newest] - rng.exponential(size=len(time))
        return self.by_birth[self.cumulative_log_weight.searchsorted(log_quantile)]

    def novelty(self, item: Indices, time: Indices) -> Floats:
        """Return 1 for an item at its birth, falling towards 0 with its age."""
        return np.exp((self.birth[item] - time) / self.life)


def draw_sessions(
    rng: np.random.Generator, time: Indices, mean_rows: float
) -> tuple[Indices, Indices]:
    """Regroup rows into sessions. Return their new times, sorted, and each row's session number.

    The new times stay within the range of the old, so that batches remain in time order. A session
    that would pass the end of the range wraps around to its start.
    """
    rows, earliest, span = len(time), time.min(), np.ptp(time) + 1
    opens_session = np.append(True, rng.random(rows - 1) < 1 / mean_rows)
    session = opens_session.cumsum() - 1
    clock = np.ceil(rng.exponential(SECONDS_BETWEEN_ROWS, rows)).astype(np.int64).cumsum()
    shift = rng.integers(0, span, session[-1] + 1)
    time = earliest + (clock + shift[session]) % span
    order = time.argsort(kind="stable")
    return time[order], session[order]


class Exposures:
    """The items of each user's latest impressions."""

    def __init__(self, users: int) -> None:
        self.recent = np.full((users, REMEMBERED_IMPRESSIONS), -1, np.int32)  # oldest first

    def add(self, user: Indices, item: Indices) -> Indices:
        """Record rows in time order, and return how often each one's user had seen its item."""
        size, order = REMEMBERED_IMPRESSIONS, user.argsort(kind="stable")
        users, counts = np.unique(user, return_counts=True)
        # One sequence holds, user after user, the remembered items and then the new ones.
        earlier_users = np.arange(len(users)) * size
        window_start = np.arange(len(user)) + earlier_users.repeat(counts)
        is_new = np.zeros(len(user) + size * len(users), bool)
        is_new[window_start + size] = True
        sequence = np.empty(len(is_new), np.int32)
        sequence[is_new], sequence[~is_new] = item[order], self.recent[users].ravel()

        windows = sliding_window_view(sequence, size)
        self.recent[users] = windows[counts.cumsum() + earlier_users]
        times_seen = np.empty(len(user), np.int64)
        times_seen[order] = (windows[window_start] == item[order, None]).sum(axis=1)
        return times_seen
