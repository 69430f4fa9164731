"""Tells ids from quantities in a column of numbers, which decides what a word among them means."""

import re

import numpy as np

from esmm.data.profiling.profile import FEW_NUMBERS, ColumnProfile
from esmm.runtime import progress

MANY_IDS = 100  # more than there are ages or percentages
MOST_UNEVEN = 0.15  # the Kolmogorov-Smirnov distance from a uniform distribution
LONG_ID = 100_000
RECURRING = 0.005  # a word in a larger share of the rows is no typing error
FEW_ROUNDED, MOSTLY_ROUNDED = 0.1, 0.9  # shares of a column's values
_VERSION = re.compile(r"v?\d+(\.\d+){2,}([-+ ]?\w+)?|\d+\.\d+[-+ ]?(a|b|rc|alpha|beta)\.?\d*")
_ID_NAME = re.compile(
    r"\b(u?ids?|key|code|sku|ean|zip|zipcode|postcode|(user|item|customer|visitor|member|account"
    r"|product|article|page|site|shop|store|seller|campaign|ad|category)(id)?)$"
)
_QUANTITY_NAME = re.compile(
    r"\b(price|cost|amount|revenue|spend|bid|budget|income|salary|total|cents|value|count|quantity"
    r"|qty|age|score|size|length|weight|distance|duration|second|minute|day|view|visit)s?\b"
)


def name_words(name: str) -> list[str]:
    """`userId` and `user_id` both give "user" and "id"."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def has_id_name(name: str) -> bool:
    return bool(_ID_NAME.search(" ".join(name_words(name))))


def holds_ids(name: str, profile: ColumnProfile) -> bool:
    """Whether the numbers look like those that a counter or a hash hands out.

    Quantities thin out towards their extremes, while ids spread evenly or share one long width. Few
    ids and evenly spread quantities can't be told apart that way, so a clear name decides first.
    """
    if profile.fractional or profile.formatted or not profile.numbers:
        return False
    if has_id_name(name):
        return True
    if _QUANTITY_NAME.search(" ".join(name_words(name))):
        return False
    # The sample is of the first rows, which in a sorted log hold only the lowest numbers.
    distinct = profile.some_numbers if profile.increasing else profile.sample
    if profile.low >= LONG_ID and profile.high < 10 * profile.low and (distinct % 10).any():
        return True
    if not np.isfinite([profile.low, profile.high]).all():
        return False
    span = np.ptp(distinct)
    if _words_recur(profile) and profile.low in (0, 1) and 2 * len(distinct) > span:
        return True
    if len(distinct) <= MANY_IDS:
        return False
    uneven = np.abs((distinct - profile.low) / span - np.linspace(0, 1, len(distinct))).max()
    return bool(uneven < MOST_UNEVEN)


def is_serial(profile: ColumnProfile) -> bool:
    """Whether whole numbers that never repeat are row numbers or ids, rather than quantities."""
    is_dense = profile.high - profile.low < 2 * profile.numbers
    return profile.increasing or is_dense or max(-profile.low, profile.high) >= 1e9


def holds_versions(name: str, profile: ColumnProfile) -> bool:
    """Whether 17.4 stands beside 17.4.1 too often for that to be a mistyped number."""
    versions = sum(bool(_VERSION.fullmatch(word.strip())) for word in profile.examples)
    if "version" in name_words(name):
        return True
    few_numbers = len(profile.some_numbers) <= FEW_NUMBERS
    recurring = _words_recur(profile) or (few_numbers and profile.words > 2)
    return recurring and 2 * versions >= len(profile.examples)


def _words_recur(profile: ColumnProfile) -> bool:
    return profile.words > max(2, RECURRING * profile.filled)


def check_digits(name: str, profile: ColumnProfile, *, are_ids: bool) -> None:
    """Refuse or warn of ids that lost digits in a float or a spreadsheet, and so have merged."""
    if profile.first_rounded is None:
        return
    share = profile.rounded / profile.filled
    if not (are_ids or profile.code_like or has_id_name(name) or share >= MOSTLY_ROUNDED):
        return
    count, remedy = (
        f"{profile.rounded:,} of {profile.filled:,}",
        "Export the ids as text or integers",
    )
    if share > FEW_ROUNDED:
        profile.first_rounded.fail(
            f"looks like an id that has lost digits, as do {count} values. {remedy}. Or name the "
            "column with --numeric if it holds amounts, or with --ignore."
        )
    progress.warn(
        f"Column {name!r} has ids that have lost digits ({count}), such as "
        f"{profile.first_rounded.value!r}, so different ids may count as one. {remedy}."
    )
