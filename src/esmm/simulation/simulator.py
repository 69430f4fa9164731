"""A simulated shop whose true click and conversion rates are known.

The popularity of users and items is as skewed as in real logs. A user's intent and taste for an
item raise both the click and the conversion rate, so clicked rows are a biased sample of all rows.
This is the selection bias that ESMM addresses. By default the rates depend only on the row's own
columns. With sessions or fatigue, they also depend on the user's mood or earlier rows.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from esmm.data.parsing.times import DAY
from esmm.data.readers.part import BATCH_ROWS
from esmm.errors import SettingsError
from esmm.simulation import content, outcomes
from esmm.simulation.config import SimulatorConfig
from esmm.simulation.dynamics import Exposures, Floats, Indices, Lifetimes, draw_sessions

START = int(np.datetime64("2025-03-03", "s").astype(np.int64))
CATEGORIES, BRANDS, TASTE_DIMENSIONS, SLOTS, LONGEST_HISTORY = 24, 200, 4, 10, 30
COUNTRIES = ["US", "DE", "BR", "IN", "JP", "FR", "GB", "MX"]
DEVICES = ["phone", "desktop", "tablet"]
CONTENT_STRENGTH = 2  # the standard deviation of the appeal that titles and vectors give


def simulate(rows: int, seed: int = 0, **config: Any) -> tuple[pa.Table, pa.Table]:
    """Return a simulated log, and each row's true `pctr`, `pcvr` and `pctcvr`.

    The keyword arguments are the fields of `SimulatorConfig`. With `goals` or `values`, the true
    rates have a column for each further score.
    """
    logs, truths = zip(*simulated_batches(SimulatorConfig(**config), rows, seed), strict=True)
    return pa.Table.from_batches(logs), pa.Table.from_batches(truths)


def simulated_batches(
    config: SimulatorConfig, rows: int, seed: int
) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
    """Yield the log and its true rates one batch at a time, in time order."""
    if rows < 1 or seed < 0:
        raise SettingsError("rows must be at least 1, and seed at least 0.")
    world = _World(config)
    for start in range(0, rows, BATCH_ROWS):
        rng = np.random.default_rng([seed, start, 1])
        count = min(BATCH_ROWS, rows - start)
        elapsed = (start + np.arange(count) + rng.random(count)) / rows * config.days * DAY
        yield world.log(rng, START + elapsed.astype(np.int64))


class _World:
    """The shop's users and items, with the latent traits that determine the true rates."""

    def __init__(self, config: SimulatorConfig) -> None:
        self.config = config
        rng = np.random.default_rng(config.shop_seed)
        normal, users, items = rng.standard_normal, config.users, config.items

        self.user_share, self.item_share = _zipf_shares(users, 0.8), _zipf_shares(items, 1.0)
        self.user_id = pa.array([f"u{number}" for number in rng.permutation(users)])
        self.age = np.clip(rng.normal(38, 13, users), 16, 85).astype(np.int64)
        self.country = rng.choice(len(COUNTRIES), users, p=_zipf_shares(len(COUNTRIES), 1.0))
        standardized_age = (self.age - 38) / 13
        self.intent = (
            0.4 * standardized_age + 0.5 * normal(len(COUNTRIES))[self.country] + normal(users) / 2
        )
        self.curiosity, self.price_sensitivity = normal(users), 0.7 - 0.3 * standardized_age
        self.taste = (
            0.6 * normal((users, TASTE_DIMENSIONS))
            + np.outer(standardized_age, normal(TASTE_DIMENSIONS)) / 2
        )
        self.taste += 0.6 * normal((len(COUNTRIES), TASTE_DIMENSIONS))[self.country]

        self.item_id = 100_000 + rng.permutation(items)
        self.category = rng.choice(CATEGORIES, items, p=_zipf_shares(CATEGORIES, 0.5))
        self.brand = rng.choice(BRANDS, items, p=_zipf_shares(BRANDS, 0.8))
        self.log_price = 0.7 * (normal(CATEGORIES)[self.category] + normal(items))
        self.appeal = 0.7 * (normal(BRANDS)[self.brand] + normal(items))
        self.quality = 0.5 * (normal(BRANDS)[self.brand] + normal(items) + self.appeal)
        self.style = 0.45 * normal((CATEGORIES, TASTE_DIMENSIONS))[self.category]
        self.style += 0.2 * normal((items, TASTE_DIMENSIONS))
        self.device_fit = normal((len(DEVICES), CATEGORIES))
        self.trend = config.drift * (normal((2, items)) - 0.3)

        # These options have generators of their own, so that they leave the traits above alone.
        birth_rng, taste_rng, title_rng, vector_rng = rng.spawn(4)
        self.content = {"title": content.titles(title_rng, items)} if config.titles else {}
        if config.vectors:
            self.content["embedding"] = content.vectors(vector_rng, items, config.vectors)
        if self.content:
            effects = np.sum([each.effects for each in self.content.values()], axis=0)
            appeal, quality = CONTENT_STRENGTH * effects / len(self.content) ** 0.5
            self.appeal, self.quality = appeal + self.appeal / 2, quality + self.quality / 2
        self.lifetimes = self.category_taste = None
        if life := config.strength("item_life") * DAY:
            end = START + config.days * DAY
            self.lifetimes = Lifetimes(birth_rng, self.item_share, life, START, end)
        if tastes := config.strength("tastes"):
            self.category_taste = taste_rng.normal(0, tastes, (users, CATEGORIES))
        self.exposures = Exposures(users) if config.strength("fatigue") else None

        # The intercepts are solved on a sample, so that the mean rates are the configured ones.
        _, click, conversion = self._impressions(
            rng, START + rng.integers(0, int(config.days * DAY) + 1, 100_000)
        )
        self.click_intercept = _intercept(click, config.ctr, np.ones_like(click))
        self.conversion_intercept = _intercept(
            conversion, config.cvr, _sigmoid(click + self.click_intercept)
        )
        self.history = self._histories(rng) if config.histories else None

    def log(self, rng: np.random.Generator, time: Indices) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        """Draw the next impressions with their labels, and also return the true rates."""
        columns, click_logit, conversion_logit = self._impressions(rng, time)
        user, item, time = columns.pop("user"), columns.pop("item"), columns["time"]
        columns["time"] = pa.array(time, pa.timestamp("s"))
        if self.exposures is not None:
            times_seen = self.exposures.add(user, item)
            click_logit -= self.config.strength("fatigue") * np.log1p(times_seen)
        for day, click_step, conversion_step in self.config.steps:
            is_after = time >= START + day * DAY
            click_logit += click_step * is_after
            conversion_logit += conversion_step * is_after

        pctr = _sigmoid(click_logit + self.click_intercept)
        pcvr = _sigmoid(conversion_logit + self.conversion_intercept)
        click = rng.random(len(time)) < pctr
        conversion = click & (rng.random(len(time)) < pcvr)
        cart = click & (rng.random(len(time)) < np.where(conversion, 0.9, np.sqrt(pcvr) / 2))

        if self.history is not None:
            columns["history"] = self.history.take(user)
        columns |= {name: each.values.take(item) for name, each in self.content.items()}
        columns["click"] = click.astype(np.int8)
        if self.config.carts:
            columns["cart"] = cart.astype(np.int8)
        converted_at = time + rng.exponential(self.config.delay * DAY, len(time)).astype(np.int64)
        conversion &= converted_at <= START + self.config.days * DAY
        columns["conversion"] = conversion.astype(np.int8)
        if self.config.delay:
            columns["converted_at"] = pa.array(converted_at, pa.timestamp("s"), mask=~conversion)
        truth = {"pctr": pctr, "pcvr": pcvr, "pctcvr": pctr * pcvr}
        goal_rng, value_rng = rng.spawn(2)
        if self.config.goals:
            outcomes.further_goals(goal_rng, columns, truth, click_logit, conversion_logit)
        if self.config.values:
            usual = 30 * np.exp(self.log_price[item] + 0.3 * self.curiosity[user])
            outcomes.revenue(value_rng, columns, truth, usual)
        return pa.record_batch(columns), pa.record_batch(truth)

    def _impressions(
        self, rng: np.random.Generator, time: Indices
    ) -> tuple[dict[str, Any], Floats, Floats]:
        """Draw a row for each time, with its click and conversion logits before intercepts.

        Sessions move the times, so the rows' own are in the `time` column.
        """
        rows = len(time)
        session, mood = np.arange(rows), np.zeros(rows)
        if session_rows := self.config.strength("session_rows"):
            time, session = draw_sessions(rng, time, session_rows)
            mood = rng.standard_normal(rows)[session]
        user = rng.choice(self.config.users, rows, p=self.user_share)[session]
        if self.lifetimes is None:
            item, novelty = rng.choice(self.config.items, rows, p=self.item_share), np.zeros(rows)
        else:
            item = self.lifetimes.draw(rng, time)
            novelty = self.lifetimes.novelty(item, time)
        device = rng.choice(len(DEVICES), rows, p=[0.6, 0.3, 0.1])[session]
        position = 1 + rng.choice(SLOTS, rows, p=_zipf_shares(SLOTS, 0.3))
        log_price = self.log_price[item] + 0.15 * rng.standard_normal(rows)
        price_shown = rng.random(rows) > 0.02

        affinity = np.einsum("ij,ij->i", self.taste[user], self.style[item])
        evening = np.cos(2 * np.pi * (time // 3600 % 24 - 20) / 24)
        drift = self.trend[:, item] * ((time - START) / (self.config.days * DAY) - 0.5)
        click = drift[0] + (
            0.5 * (self.intent[user] + self.appeal[item] + affinity)
            + 0.3 * (self.curiosity[user] + self.device_fit[device, self.category[item]])
            + 0.2 * evening
            - 0.6 * np.log(position)
        )
        conversion = drift[1] + (
            0.8 * self.intent[user]
            + 0.5 * (self.quality[item] + affinity + (device == DEVICES.index("desktop")))
            - 0.7 * self.price_sensitivity[user] * np.where(price_shown, log_price, 0.5)
        )
        click += 0.6 * mood + 1.5 * novelty
        conversion += 0.4 * mood
        if self.category_taste is not None:
            category_taste = self.category_taste[user, self.category[item]]
            click += category_taste
            conversion += 0.5 * category_taste
        columns = {
            "user": user,
            "item": item,
            "time": time,
            "user_id": self.user_id.take(user),
            "age": self.age[user],
            "country": pa.array(COUNTRIES).take(self.country[user]),
            "device": pa.array(DEVICES).take(device),
            "item_id": self.item_id[item],
            "category": _names("category", CATEGORIES).take(self.category[item]),
            "brand": _names("brand", BRANDS).take(self.brand[item]),
            "price": pa.array(np.round(30 * np.exp(log_price), 2), mask=~price_shown),
            "position": position,
        }
        return columns, click, conversion

    def _histories(self, rng: np.random.Generator) -> pa.Array:
        """Draw each user's liked items. Each is the one of two that better suits their taste."""
        lengths = np.minimum(rng.geometric(1 / 8, self.config.users) - 1, LONGEST_HISTORY)
        taste = self.taste.repeat(lengths, axis=0)
        one, other = rng.choice(self.config.items, (2, len(taste)), p=self.item_share)
        first_wins = np.einsum("ij,ij->i", taste, self.style[one] - self.style[other]) > 0
        liked = self.item_id[np.where(first_wins, one, other)]
        return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), liked)


def _names(prefix: str, count: int) -> pa.Array:
    return pa.array([f"{prefix}-{number}" for number in range(count)])


def _zipf_shares(count: int, power: float) -> Floats:
    """Return shares that fall with rank, following Zipf's law with a flattened head."""
    shares = (np.arange(count) + 1 + count / 500) ** -power
    return np.asarray(shares / shares.sum())


def _sigmoid(logit: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-logit)))


def _intercept(logits: Floats, rate: float, weights: Floats) -> float:
    """Find by bisection the intercept at which the weighted mean probability is `rate`."""
    low, high = -40.0, 40.0
    while high - low > 1e-3:
        middle = (low + high) / 2
        too_low = np.average(_sigmoid(logits + middle), weights=weights) < rate
        low, high = (middle, high) if too_low else (low, middle)
    return low
