"""The simulator's settings. The command line imports them without loading NumPy or Arrow."""

from dataclasses import dataclass

from esmm.errors import SettingsError


@dataclass(frozen=True)
class SimulatorConfig:
    """What to simulate. Logs of one shop share its users, items and true rates."""

    users: int = 20_000
    """How many users there are."""
    items: int = 4_000
    """How many items there are."""
    ctr: float = 0.1
    """The share of impressions clicked."""
    cvr: float = 0.15
    """The share of clicks that convert."""
    days: float = 14
    """How many days the log covers."""
    carts: bool = False
    """Add `cart`, a stage between click and conversion."""
    histories: bool = False
    """Add `history`, a list of items that the user has liked."""
    delay: float = 0
    """Mean days to a conversion. Adds `converted_at`; those after the log's end are not seen."""
    drift: float = 0
    """How far items' logits and the overall rates move from the first day to the last."""
    shop_seed: int = 0
    """The seed of the users and items."""

    def __post_init__(self) -> None:
        if not (0 < self.ctr < 1 and 0 < self.cvr < 1):
            raise SettingsError("ctr and cvr must lie between 0 and 1.")
        if min(self.users, self.items, self.days) <= 0 or min(self.delay, self.shop_seed) < 0:
            raise SettingsError("users, items and days must be positive, and the rest at least 0.")
