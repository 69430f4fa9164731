"""What a column is taken as, decided from its tally. The model records it, and scoring obeys."""

import re
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from esmm.data.parsing import times
from esmm.data.parsing.lists import BRACKETED, WEIGHT
from esmm.data.profiling.numbering import (
    check_digits,
    has_id_name,
    holds_ids,
    holds_versions,
    name_words,
)
from esmm.data.profiling.profile import FEW_NUMBERS, ColumnProfile
from esmm.data.profiling.separators import LIST_SHARE, MOSTLY, named_separator, shows_lists
from esmm.data.profiling.stamps import YEAR_1995, YEAR_2050, follows_calendar, format_of
from esmm.settings import DateOrder

# "whole" is a whole number that may be an id or an amount, and is encoded as both. "time" is when
# the impression happened, and "date" any other time, which is encoded as its age.
Kind = Literal["category", "number", "whole", "list", "time", "date"]

FEW_WORDS = 3
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "day", "at", "epoch"}


class Role(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str  # unique among the model's columns
    source: str  # its name in its own table
    kind: Kind
    side: int | None = None  # which side table holds it
    commas: bool = False  # lists: a comma parts ids
    separator: str = ""  # lists: another mark that parts ids, such as a space
    weighted: bool = False  # lists: ids end in ":weight"
    decimal_comma: bool = False
    numbered: bool = False  # whole numbers: they are ids, so a word among them is an id too
    date_order: times.TimeFormat | None = None
    relative: bool = False  # times: seconds from some start, and no dates
    vector_length: int | None = None  # an entry of a vector, such as embedding[3]: how many it has
    durations_in_seconds: bool = False  # models before format 4 took them as microseconds

    @model_validator(mode="before")
    @classmethod
    def _count_seconds(cls, fields: Any) -> Any:
        """Models before format 4 say only `relative`, and their 45000 is no Excel date."""
        is_relative = isinstance(fields, dict) and fields.get("relative")
        return fields | {"date_order": "seconds"} if is_relative else fields


def role_of(
    name: str, profile: ColumnProfile, kind: Kind | None, date_order: DateOrder | None
) -> Role:
    """`kind` is what the user said that the column is, if anything."""
    is_named, kind = kind is not None, kind or _kind_of(name, profile)
    if kind in ("category", "list", "whole") or (kind == "number" and not is_named):
        check_digits(name, profile, are_ids=kind in ("category", "list"))
    role = Role(name=name, source=name, kind=kind, durations_in_seconds=True)
    if kind == "list":
        return role.model_copy(update=_list_spelling(profile))
    if kind in ("time", "date"):
        of_numbers = None if profile.words else format_of(profile.sample)
        written = of_numbers or date_order or _date_order(profile)
        return role.model_copy(update={"date_order": written, "relative": written == "seconds"})
    decimal_comma = profile.decimal_comma and kind != "category"
    numbered = kind == "whole" and holds_ids(name, profile)
    return role.model_copy(update={"decimal_comma": decimal_comma, "numbered": numbered})


def looks_like_time(name: str, profile: ColumnProfile) -> bool:
    if profile.words:
        return max(profile.times.values(), default=0) >= profile.filled / 2
    if not profile.numbers or profile.low < times.SERIALS[0]:
        return False
    sample, words = profile.sample, name_words(name)
    if (written := format_of(sample)) == "seconds":
        return False
    dates = times.from_numbers(sample, written)
    dates = dates[~np.isnan(dates)] if written else dates  # a bad stamp is refused by its line
    if not (YEAR_1995 < dates[0] <= dates[-1] < YEAR_2050):
        return False
    # Ten digits may as well be an id, so a number needs a time's name, or a calendar's pattern.
    if not _TIME_WORDS.isdisjoint(words) or (written and "hour" in words):
        return written is not None or profile.high < 2 * profile.low
    return not has_id_name(name) and follows_calendar(sample, written, in_order=profile.increasing)


def is_serial(profile: ColumnProfile) -> bool:
    """Whether whole numbers that never repeat are a count of rows or ids, and no amount."""
    span = profile.high - profile.low
    return (
        profile.increasing or span < 2 * profile.numbers or max(-profile.low, profile.high) >= 1e9
    )


def _kind_of(name: str, profile: ColumnProfile) -> Kind:
    if profile.typed_list:
        return "list"
    if looks_like_time(name, profile):
        return "date"
    if _has_decimal_commas(profile):
        return "number"
    if _is_list(profile) or shows_lists(profile):
        return "list"
    if profile.first_word is not None:
        amounts = len(profile.some_numbers) > FEW_NUMBERS
        mostly_numbers = profile.numbers >= (MOSTLY if amounts else 0.99) * profile.filled
        are_labels = profile.code_like or holds_ids(name, profile) or holds_versions(name, profile)
        if not are_labels and (mostly_numbers or (amounts and len(profile.examples) <= FEW_WORDS)):
            profile.first_word.fail(
                f"is not a number, though {profile.numbers:,} of the column's {profile.filled:,} "
                "values are. Correct it or empty the cell; if these are ids, name the column "
                "with --categorical."
            )
        return "category"
    if profile.fractional:
        return "number"
    return "category" if profile.code_like else "whole"


def _has_decimal_commas(profile: ColumnProfile) -> bool:
    """Whether values such as "1,5" are numbers, in a file that gives no sign of them."""
    words = [word.strip() for word in profile.examples]
    if profile.first_word is None or profile.fractional or profile.with_comma < profile.words:
        return False
    amount = r"-?([$€£¥]\s?)?\d[\d.]*([\s']\d{3})*,\d+(\s?[$€£¥%])?"
    if not all(re.fullmatch(amount, word) for word in words):
        return False
    if any(re.search(r"[^\d,]|,0\d", word) for word in words):
        return True
    # A program that writes 4 for 4,00 doesn't write 3,50.
    if not (profile.numbers and any(re.search(r",\d+0$", word) for word in words)):
        profile.first_word.fail(
            "could be one number or a list of two ids. Name the column with --numeric or --list."
        )
    return False


def _is_list(profile: ColumnProfile) -> bool:
    if profile.examples and all(re.match(BRACKETED, word.strip()) for word in profile.examples):
        return True
    if (
        profile.with_bar > max(1, LIST_SHARE * profile.filled)
        or profile.with_bar == profile.filled > 0
    ):
        return True
    if profile.with_comma <= max(1, LIST_SHARE * profile.filled):
        return False
    if any(re.match(r"\s*[\[(].*[\])]\s*$", word) for word in profile.examples):
        return False  # ranges, such as (250,500]
    with_comma = [word.strip() for word in profile.examples if "," in word]
    if all(re.fullmatch(r"-?\d+,\d+", word) for word in with_comma) and profile.fractional:
        return False
    # "Portland, OR" is one value. A list has no spaces, or makes many values from few ids.
    items = {item.strip() for word in with_comma for item in word.split(",")}
    parts = [item.strip() for word in profile.examples for item in word.split(",")]
    if (
        not profile.numbers
        and profile.with_comma < profile.filled / 2
        and len(set(parts)) == len(parts)
    ):
        return False  # a few names with a comma, whose parts never come again
    return not any(" " in word for word in with_comma) or len(items) < len(with_comma)


def _list_spelling(profile: ColumnProfile) -> dict[str, bool | str]:
    marked = profile.with_bar or any("," in word for word in profile.examples if profile.typed_list)
    separator = named_separator(profile)
    words = (re.split(f"[|,{separator}]", word.strip("[]{}")) for word in profile.examples)
    lists = [[item.strip("'\" ") for item in items] for items in words]
    items = [item for own in lists for item in own]
    weighted = sum(bool(re.search(WEIGHT, item)) for item in items) > len(items) / 2
    # In sku:3|sku:7 the numbers are the ids: a weighted list has several ids, and names each once.
    ids = [{re.sub(WEIGHT, "", item) for item in own} for own in lists]
    repeating = sum(len(names) < len(set(own)) for names, own in zip(ids, lists, strict=True))
    weighted &= len(set[str]().union(*ids) - {""}) > 1 and repeating <= len(lists) / 2
    return {
        "commas": not (marked or separator),
        "separator": separator,
        "weighted": weighted or profile.typed_weights,
    }


def _date_order(profile: ColumnProfile) -> DateOrder | None:
    """None where the column's spelling has no order to settle."""
    if not profile.times:
        return None
    best = max(profile.times, key=profile.times.__getitem__)
    if profile.times[best] < profile.filled and best in profile.first_non_time:
        profile.first_non_time[best].fail(
            f"is not a time, though {profile.times[best]:,} of the column's {profile.filled:,} "
            "values are. Correct it or empty the cell; if these are labels, name the column "
            "with --categorical."
        )
    if min(profile.times.values()) < profile.times[best]:
        return best
    if profile.ambiguous_date is not None:
        profile.ambiguous_date.fail(times.AMBIGUOUS)
    return None
