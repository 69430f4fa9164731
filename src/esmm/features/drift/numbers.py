"""Compares a numeric input's values with the quantiles that its scale keeps from training."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.drift.profile import Profile
from esmm.features.encoder import Scale
from esmm.kinds import kind_of

TAIL = 0.002  # training's share on each side of the usual range
FAR = 5  # ranges beyond the lowest or highest value of training
MOST_GROWTH = 30  # for a number that rose in training; a change to cents is a factor of 100
MOST_GROWTH_UNKNOWN = 8  # for a number whose trend in training is unknown
MOST_DISTANCE = 0.5  # Kolmogorov-Smirnov, between the two distributions
MOST_KUIPER = 0.8  # its two-sided form, for values that have shrunk to the middle
LEAST_DRAWS = 40  # independent rows, for a change within the usual range
TEN_YEARS = 3650  # days

Floats = NDArray[np.float64]


class Change(NamedTuple):
    kind: str  # such as "above" or "stuck"
    message: str
    is_severe: bool = True  # whether it stops an update


class NumberCheck:
    def __init__(
        self, scale: Scale, label: str, profile: Profile, latest: float | None, *, may_be_id: bool
    ) -> None:
        """`label` names the input, and `latest` is its median in the last update, if any."""
        self.role, self.profile, self.may_be_id = scale.role, profile, may_be_id
        self.label, self.kind = label, kind_of(scale.role)
        # With no known trend, a whole number may be an hour, and one of few values a daily rate.
        may_be_periodic = self.kind.numbers_may_be_ids or len(scale.knots) < 32
        is_unknown = profile.trend is None and may_be_periodic
        self.may_follow_time = profile.follows_time or self.kind.is_age or is_unknown
        in_range = np.isfinite(scale.scores)  # a counter's scale has knots past its range
        self.knots = scale.knots[in_range]
        # This is training's share below each knot, with half of the values that equal it.
        self.ranks = np.array([NormalDist().cdf(score) for score in scale.scores[in_range]])
        self.lowest, self.highest = self.knots[[0, -1]]
        inner = self.ranks.searchsorted([TAIL, 1 - TAIL]) - [1, 0]
        self.low, self.high = self.knots[inner.clip(0, len(self.knots) - 1)]
        # Zero is the same in any unit, so where it is common the other values are compared.
        self.zeros = 2 * self.ranks[0] if self.lowest == 0 and len(self.knots) > 10 else 0
        skipped = slice(int(self.zeros > 0), None)
        self.other_knots = self.knots[skipped]
        self.other_ranks = (self.ranks[skipped] - self.zeros) / (1 - self.zeros)
        first, self.median, last = self.quantiles(0.1, 0.5, 0.9)
        self.latest = self.median if latest is None else latest
        self.spread = last - first
        self.clearly_above = 2 * self.high - self.low
        self.clearly_below = self.low / 2 if self.low > 0 else 2 * self.low - self.high
        # A single value beyond these bounds is enough to show a change.
        margin = TEN_YEARS if self.kind.is_age else FAR * (self.highest - self.lowest)
        self.far_below, self.far_above = self.lowest - margin, self.highest + margin
        if self.lowest > 0 and not self.kind.is_age and profile.trend != -1:
            self.far_below = max(self.far_below, self.lowest / 1000)

    def quantiles(self, *levels: float) -> Floats:
        return np.asarray(np.interp(levels, self.other_ranks, self.other_knots))

    def share_of(self, value: float) -> float:
        """Return an upper bound on the share of the training rows that had this value."""
        above, below = self.knots.searchsorted(value, "right"), self.knots.searchsorted(value)
        if above == below:
            return 0.05  # a more common value would be one of the quantiles
        bounds = np.array([0, *self.ranks, 1])
        return float(2 * np.diff(bounds[below : below + 3]).min())

    def change(self, values: Floats, draws: float) -> Change | None:
        """Look for a change in sorted, present values that count as `draws` independent rows."""
        if self.role.numbered:  # the size of an id means nothing
            return None
        if len(outliers := self._outliers(values, draws)):
            if self.has_moved_on(values, outliers):
                return None
            text = (
                f"{len(outliers) / len(values):.0%} of its values are outside training's usual "
                f"range of {self.low:.6g} to {self.high:.6g}, typically {_middle(outliers):.6g}"
            )
            # Whole numbers that are only shifted may be a new run of ids.
            is_shifted = self.kind.numbers_may_be_ids and self._keeps_spread(values)
            return self._change(
                "above" if _middle(outliers) > self.high else "below",
                text,
                is_severe=not is_shifted,
            )
        if draws < LEAST_DRAWS or self.may_follow_time:
            return None
        others = values[values != 0] if self.zeros else values
        comparisons = [(values, self.knots, self.ranks, "values")]
        if len(values) > len(others) >= LEAST_DRAWS * len(values) / draws:
            comparisons.append((others, self.other_knots, self.other_ranks, "non-zero values"))
        for part, knots, ranks, noun in comparisons:
            now = (part.searchsorted(knots) + part.searchsorted(knots, "right")) / (2 * len(part))
            worst = np.abs(now - ranks).argmax()
            is_far = (
                abs(now[worst] - ranks[worst]) > MOST_DISTANCE or np.ptp(now - ranks) > MOST_KUIPER
            )
            if is_far and not self.has_moved_on(values, part):
                return self._change(
                    "above" if now[worst] < ranks[worst] else "below",
                    f"{now[worst]:.0%} of its {noun} are below {knots[worst]:.6g}, against "
                    f"{ranks[worst]:.0%} in training",
                )
        return None

    def has_moved_on(self, values: Floats, unusual: Floats) -> bool:
        """Whether time explains the `unusual` ones of `values`, as for an age or a counter."""
        if self.kind.is_age:
            return False
        profile, latest, typical = self.profile, self.latest, _middle(unusual)
        rises, width = typical > self.median, self.high - self.low
        distance = min(abs(typical - self.median), abs(typical - latest))
        follows_trend = profile.trend == (1 if rises else -1)
        if profile.follows_time and distance <= (MOST_GROWTH if follows_trend else FAR) * width:
            return True
        if rises and (follows_trend or profile.trend is None):
            most = MOST_GROWTH if follows_trend else MOST_GROWTH_UNKNOWN
            if typical <= most * max(abs(self.median), latest):
                return True
        # A change of unit stretches the values, and the passing of time only shifts them.
        may_shift = follows_trend or (rises and (self.may_be_id or distance <= 2 * width))
        return may_shift and self._keeps_spread(values)

    def _outliers(self, values: Floats, draws: float) -> Floats:
        """Return the values outside the usual range, if they are too many or too far out."""
        rows, far = len(values), _outside(values, self.far_below, self.far_above)
        if self.kind.is_age:  # an age may be anything but decades off
            return far if len(far) >= max(3, rows / 2) else far[:0]
        clearly = _outside(values, self.clearly_below, self.clearly_above)
        outside = _outside(values, self.low, self.high)
        if draws >= 10 and len(outside) >= rows * (0.25 if draws >= LEAST_DRAWS else 0.9):
            return outside
        if draws >= LEAST_DRAWS or len(np.unique(clearly)) >= LEAST_DRAWS / 2:
            return clearly if len(clearly) >= rows / 10 else far[:0]
        # One request may well lie at the edge: a cheap city's hotels, or the oldest user.
        if len(clearly) >= rows / 2 and len(np.unique(clearly)) >= 3:
            return clearly
        if draws < 3 and self.profile.variety < LEAST_DRAWS / 2:  # one user's age may be 0
            far = far[far > self.far_above]
        if draws < 3 and self.may_be_id:  # and one user's id anything
            far = far[far <= 0]
        return far if len(far) >= max(3, 0.9 * rows) else far[:0]

    def _keeps_spread(self, values: Floats) -> bool:
        spread = values[len(values) * 9 // 10] - values[len(values) // 10]
        return bool(self.spread / 2 <= spread <= 2 * self.spread)

    def _change(self, kind: str, text: str, *, is_severe: bool = True) -> Change:
        where = "" if self.label == self.role.name else f" in {self.label}"
        message = (
            f"Column {self.role.name!r} has changed{where}: {text}. Check its unit and its source."
        )
        return Change(kind, message, is_severe)


def _outside(values: Floats, low: float, high: float) -> Floats:
    return values[(values < low) | (values > high)]


def _middle(values: Floats) -> float:
    """Return the median of sorted values."""
    return float(values[len(values) // 2])
