"""Whether a column's numbers are ids or amounts, which settles what a word among them means."""

import re

import numpy as np

from esmm.data.survey import FEW_NUMBERS, Tally

MANY_IDS = 100  # more than there are ages or percentages
MOST_UNEVEN = 0.15  # the Kolmogorov-Smirnov distance from a uniform distribution
LONG_ID = 100_000
VERSION_SHARE = 0.005
_VERSION = re.compile(r"v?\d+(\.\d+){2,}([-+ ]?\w+)?|\d+\.\d+[-+ ]?(a|b|rc|alpha|beta)\.?\d*")
_ID_NAME = re.compile(
    r"\b(u?ids?|key|code|sku|ean|zip|(zip|post)code|(user|item|customer|visitor|product)(id)?)$"
)
_AMOUNT_NAME = re.compile(
    r"\b(price|cost|amount|revenue|spend|bid|budget|income|salary|total|cents|value|count|quantity"
    r"|qty|age|score|size|length|weight|distance|duration|second|minute|day|view|visit)s?\b"
)


def name_words(name: str) -> list[str]:
    """`userId` and `user_id` both give "user" and "id"."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def has_id_name(name: str) -> bool:
    return bool(_ID_NAME.search(" ".join(name_words(name))))


def holds_ids(name: str, tally: Tally) -> bool:
    """Whether the numbers look like those that a counter or a hash hands out.

    Amounts thin out towards their extremes, while ids spread evenly or share one long width. Few
    ids and evenly spread amounts can't be told apart that way, so a telling name goes first.
    """
    if tally.fractional or tally.formatted or not tally.numbers:
        return False
    if has_id_name(name):
        return True
    if _AMOUNT_NAME.search(" ".join(name_words(name))):
        return False
    distinct = tally.sample
    if tally.low >= LONG_ID and tally.high < 10 * tally.low and (distinct % 10).any():
        return True
    if len(distinct) <= MANY_IDS or not np.isfinite(span := tally.high - tally.low):
        return False
    uneven = np.abs((distinct - tally.low) / span - np.linspace(0, 1, len(distinct))).max()
    return bool(uneven < MOST_UNEVEN)


def holds_versions(name: str, tally: Tally) -> bool:
    """Whether 17.4 stands beside 17.4.1 too often for that to be a mistyped amount."""
    versions = sum(bool(_VERSION.fullmatch(word.strip())) for word in tally.examples)
    if "version" in name_words(name):
        return True
    few_numbers = len(tally.some_numbers) <= FEW_NUMBERS
    recurring = tally.words > max(2, 0 if few_numbers else VERSION_SHARE * tally.filled)
    return recurring and 2 * versions >= len(tally.examples) > 0
