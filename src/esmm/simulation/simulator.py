"""A simulated shop whose true click and conversion rates are known.

Users and items are as skewed as in real logs. A user's intent and their taste for an item raise
both the click and the conversion, so clicked rows are no fair sample of all rows: the selection
bias that ESMM is for. Rates depend on nothing that the log doesn't hold.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.times import DAY
from esmm.data.readers.part import BATCH_ROWS
from esmm.errors import SettingsError
from esmm.simulation.config import SimulatorConfig

START = int(np.datetime64("2025-03-03", "s").astype(np.int64))
CATEGORIES, BRANDS, TASTES, SLOTS, LONGEST_HISTORY = 24, 200, 4, 10, 30
COUNTRIES = ["US", "DE", "BR", "IN", "JP", "FR", "GB", "MX"]
DEVICES = ["phone", "desktop", "tablet"]

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]


def simulate(rows: int, seed: int = 0, **shop: Any) -> tuple[pa.Table, pa.Table]:
    """A log, and each row's true `pctr`, `pcvr` and `pctcvr`. `shop` fills a `SimulatorConfig`."""
    logs, truths = zip(*simulated_batches(SimulatorConfig(**shop), rows, seed), strict=True)
    return pa.Table.from_batches(logs), pa.Table.from_batches(truths)


def simulated_batches(
    shop: SimulatorConfig, rows: int, seed: int
) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
    if rows < 1 or seed < 0:
        raise SettingsError("rows must be at least 1, and seed at least 0.")
    world = _World(shop)
    for start in range(0, rows, BATCH_ROWS):
        rng = np.random.default_rng([seed, start, 1])
        count = min(BATCH_ROWS, rows - start)
        elapsed = (start + np.arange(count) + rng.random(count)) / rows * shop.days * DAY
        yield world.log(rng, START + elapsed.astype(np.int64))


class _World:
    def __init__(self, shop: SimulatorConfig) -> None:
        self.shop = shop
        rng = np.random.default_rng(shop.shop_seed)
        normal, users, items = rng.standard_normal, shop.users, shop.items

        self.user_share, self.item_share = _skewed(users, 0.8), _skewed(items, 1.0)
        self.user_id = pa.array([f"u{number}" for number in rng.permutation(users)])
        self.age = np.clip(rng.normal(38, 13, users), 16, 85).astype(np.int64)
        self.country = rng.choice(len(COUNTRIES), users, p=_skewed(len(COUNTRIES), 1.0))
        maturity = (self.age - 38) / 13
        self.intent = (
            0.4 * maturity + 0.5 * normal(len(COUNTRIES))[self.country] + normal(users) / 2
        )
        self.curiosity, self.thrift = normal(users), 0.7 - 0.3 * maturity
        self.taste = 0.6 * normal((users, TASTES)) + np.outer(maturity, normal(TASTES)) / 2
        self.taste += 0.6 * normal((len(COUNTRIES), TASTES))[self.country]

        self.item_id = 100_000 + rng.permutation(items)
        self.category = rng.choice(CATEGORIES, items, p=_skewed(CATEGORIES, 0.5))
        self.brand = rng.choice(BRANDS, items, p=_skewed(BRANDS, 0.8))
        self.dearness = 0.7 * (normal(CATEGORIES)[self.category] + normal(items))
        self.appeal = 0.7 * (normal(BRANDS)[self.brand] + normal(items))
        self.quality = 0.5 * (normal(BRANDS)[self.brand] + normal(items) + self.appeal)
        self.style = 0.45 * normal((CATEGORIES, TASTES))[self.category]
        self.style += 0.2 * normal((items, TASTES))
        self.device_fit = normal((len(DEVICES), CATEGORIES))
        self.trend = shop.drift * (normal((2, items)) - 0.3)

        # Intercepts that give the shop its rates, found on a sample.
        _, click, conversion = self._impressions(
            rng, START + rng.integers(0, int(shop.days * DAY) + 1, 100_000)
        )
        self.click_base = _intercept(click, shop.ctr, np.ones_like(click))
        self.conversion_base = _intercept(conversion, shop.cvr, _sigmoid(click + self.click_base))
        self.history = self._histories(rng) if shop.histories else None

    def log(self, rng: np.random.Generator, time: Indices) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        columns, click_logit, conversion_logit = self._impressions(rng, time)
        pctr = _sigmoid(click_logit + self.click_base)
        pcvr = _sigmoid(conversion_logit + self.conversion_base)
        click = rng.random(len(time)) < pctr
        conversion = click & (rng.random(len(time)) < pcvr)
        cart = click & (rng.random(len(time)) < np.where(conversion, 0.9, np.sqrt(pcvr) / 2))

        user = columns.pop("user")
        if self.history is not None:
            columns["history"] = self.history.take(user)
        columns["click"] = click.astype(np.int8)
        if self.shop.carts:
            columns["cart"] = cart.astype(np.int8)
        converted_at = time + rng.exponential(self.shop.delay * DAY, len(time)).astype(np.int64)
        conversion &= converted_at <= START + self.shop.days * DAY
        columns["conversion"] = conversion.astype(np.int8)
        if self.shop.delay:
            columns["converted_at"] = pa.array(converted_at, pa.timestamp("s"), mask=~conversion)
        truth = {"pctr": pctr, "pcvr": pcvr, "pctcvr": pctr * pcvr}
        return pa.record_batch(columns), pa.record_batch(truth)

    def _impressions(
        self, rng: np.random.Generator, time: Indices
    ) -> tuple[dict[str, Any], Floats, Floats]:
        """Rows at these times, with their click and conversion logits less the intercepts."""
        rows = len(time)
        user = rng.choice(self.shop.users, rows, p=self.user_share)
        item = rng.choice(self.shop.items, rows, p=self.item_share)
        device = rng.choice(len(DEVICES), rows, p=[0.6, 0.3, 0.1])
        position = 1 + rng.choice(SLOTS, rows, p=_skewed(SLOTS, 0.3))
        dearness = self.dearness[item] + 0.15 * rng.standard_normal(rows)
        price_shown = rng.random(rows) > 0.02

        liking = np.einsum("ij,ij->i", self.taste[user], self.style[item])
        evening = np.cos(2 * np.pi * (time // 3600 % 24 - 20) / 24)
        drift = self.trend[:, item] * ((time - START) / (self.shop.days * DAY) - 0.5)
        click = drift[0] + (
            0.5 * (self.intent[user] + self.appeal[item] + liking)
            + 0.3 * (self.curiosity[user] + self.device_fit[device, self.category[item]])
            + 0.2 * evening
            - 0.6 * np.log(position)
        )
        conversion = drift[1] + (
            0.8 * self.intent[user]
            + 0.5 * (self.quality[item] + liking + (device == DEVICES.index("desktop")))
            - 0.7 * self.thrift[user] * np.where(price_shown, dearness, 0.5)
        )
        columns = {
            "user": user,
            "time": pa.array(time, pa.timestamp("s")),
            "user_id": self.user_id.take(user),
            "age": self.age[user],
            "country": pa.array(COUNTRIES).take(self.country[user]),
            "device": pa.array(DEVICES).take(device),
            "item_id": self.item_id[item],
            "category": _names("category", CATEGORIES).take(self.category[item]),
            "brand": _names("brand", BRANDS).take(self.brand[item]),
            "price": pa.array(np.round(30 * np.exp(dearness), 2), mask=~price_shown),
            "position": position,
        }
        return columns, click, conversion

    def _histories(self, rng: np.random.Generator) -> pa.Array:
        """For each user, items that won a draw of two by the user's taste."""
        lengths = np.minimum(rng.geometric(1 / 8, self.shop.users) - 1, LONGEST_HISTORY)
        taste = self.taste.repeat(lengths, axis=0)
        one, other = rng.choice(self.shop.items, (2, len(taste)), p=self.item_share)
        first_wins = np.einsum("ij,ij->i", taste, self.style[one] - self.style[other]) > 0
        liked = self.item_id[np.where(first_wins, one, other)]
        return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), liked)


def _names(prefix: str, count: int) -> pa.Array:
    return pa.array([f"{prefix}-{number}" for number in range(count)])


def _skewed(count: int, power: float) -> Floats:
    """Shares that fall with rank, by a Zipf law with a flattened head."""
    shares = (np.arange(count) + 1 + count / 500) ** -power
    return np.asarray(shares / shares.sum())


def _sigmoid(logit: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-logit)))


def _intercept(logits: Floats, rate: float, weights: Floats) -> float:
    low, high = -40.0, 40.0
    while high - low > 1e-3:
        middle = (low + high) / 2
        too_low = np.average(_sigmoid(logits + middle), weights=weights) < rate
        low, high = (middle, high) if too_low else (low, middle)
    return low
