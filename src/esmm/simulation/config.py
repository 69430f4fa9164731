"""The simulator's settings. The command line imports them without loading NumPy or Arrow."""

import math
from dataclasses import dataclass

from esmm.errors import SettingsError

REALISTIC = {"item_life": 2.0, "session_rows": 8.0, "fatigue": 0.7, "tastes": 0.5}


@dataclass(frozen=True)
class SimulatorConfig:
    """What to simulate. Logs of one shop share its users, items and true rates."""

    users: int = 20_000
    """How many users there are."""
    items: int = 4_000
    """How many items there are."""
    ctr: float = 0.1
    """The share of impressions clicked, before fatigue and steps."""
    cvr: float = 0.15
    """The share of clicks that convert, before steps."""
    days: float = 14
    """How many days the log covers."""
    carts: bool = False
    """Add `cart`, a stage between click and conversion."""
    goals: bool = False
    """Add `save` after a click, `review` after a conversion, and `hide`, which needs neither."""
    values: bool = False
    """Add `revenue`, the amount of a conversion. Some are zero, refunded or huge."""
    histories: bool = False
    """Add `history`, a list of items that the user has liked."""
    titles: bool = False
    """Add `title`, whose words decide most of an item's appeal and quality."""
    vectors: int = 0
    """Add `embedding`, a vector of this length that does the same."""
    delay: float = 0
    """Mean days to a conversion. Adds `converted_at`; those after the log's end are not seen."""
    drift: float = 0
    """How far items' logits and the overall rates move from the first day to the last."""
    shop_seed: int = 0
    """The seed of the users and items."""
    realistic: bool = False
    """Set the next four options, unless given, to realistic strengths: 2, 8, 0.7 and 0.5."""
    item_life: float | None = None
    """Items are born throughout the log, and fade: their mean age when shown is this many days."""
    session_rows: float | None = None
    """A user's rows come in sessions of this mean length, each with one device and one mood."""
    fatigue: float | None = None
    """An item seen n times in a user's last 50 rows loses this times ln(1 + n) of click logit."""
    tastes: float | None = None
    """The standard deviation of each user's taste for each category, in the click logit."""
    steps: tuple[tuple[float, float, float], ...] = ()
    """A day (the first is 0), and lasting changes in the click and conversion logits. Repeats."""

    def __post_init__(self) -> None:
        if not (0 < self.ctr < 1 and 0 < self.cvr < 1):
            raise SettingsError("ctr and cvr must lie between 0 and 1.")
        if not all(map(math.isfinite, (self.days, self.delay, self.drift))):
            raise SettingsError("days, delay and drift must be finite numbers.")
        if (
            min(self.users, self.items, self.days) <= 0
            or min(self.delay, self.shop_seed, self.vectors) < 0
        ):
            raise SettingsError("users, items and days must be positive, and the rest at least 0.")
        for name in REALISTIC:
            if not 0 <= self.strength(name) < math.inf:
                raise SettingsError(f"{name} must be a positive number, or 0 to turn it off.")
        if 0 < self.strength("session_rows") < 1:
            raise SettingsError("session_rows must be at least 1, or 0 to turn it off.")
        if not all(map(_is_step, self.steps)):
            raise SettingsError(
                "Each of steps needs three numbers: a day, and the changes in the click and "
                "conversion logits, as in steps=[(7, -0.5, 0)]."
            )

    def strength(self, name: str) -> float:
        """Return the value in force of an option that `realistic` covers. 0 means off."""
        given: float | None = getattr(self, name)
        return REALISTIC[name] * self.realistic if given is None else given


def _is_step(step: tuple[float, ...]) -> bool:
    try:
        return len(step) == 3 and all(map(math.isfinite, step))
    except TypeError:
        return False
