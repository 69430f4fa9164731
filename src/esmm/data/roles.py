"""What a column is taken as, decided from its tally. The model records it, and scoring obeys."""

import re
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from esmm.data import times
from esmm.data.lists import BRACKETED, WEIGHT
from esmm.data.numbering import check_digits, has_id_name, holds_ids, holds_versions, name_words
from esmm.data.separators import LIST_SHARE, MOSTLY, named_separator, shows_lists
from esmm.data.stamps import YEAR_1995, YEAR_2050, follows_calendar, format_of
from esmm.data.survey import FEW_NUMBERS, Tally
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


def role_of(name: str, tally: Tally, kind: Kind | None, date_order: DateOrder | None) -> Role:
    """`kind` is what the user said that the column is, if anything."""
    is_named, kind = kind is not None, kind or _kind_of(name, tally)
    if kind in ("category", "list", "whole") or (kind == "number" and not is_named):
        check_digits(name, tally, are_ids=kind in ("category", "list"))
    role = Role(name=name, source=name, kind=kind, durations_in_seconds=True)
    if kind == "list":
        return role.model_copy(update=_list_spelling(tally))
    if kind in ("time", "date"):
        of_numbers = None if tally.words else format_of(tally.sample)
        written = of_numbers or date_order or _date_order(tally)
        return role.model_copy(update={"date_order": written, "relative": written == "seconds"})
    decimal_comma = tally.decimal_comma and kind != "category"
    numbered = kind == "whole" and holds_ids(name, tally)
    return role.model_copy(update={"decimal_comma": decimal_comma, "numbered": numbered})


def looks_like_time(name: str, tally: Tally) -> bool:
    if tally.words:
        return max(tally.times.values(), default=0) >= tally.filled / 2
    if not tally.numbers or tally.low < times.SERIALS[0]:
        return False
    sample, words = tally.sample, name_words(name)
    if (written := format_of(sample)) == "seconds":
        return False
    dates = times.from_numbers(sample, written)
    dates = dates[~np.isnan(dates)] if written else dates  # a bad stamp is refused by its line
    if not (YEAR_1995 < dates[0] <= dates[-1] < YEAR_2050):
        return False
    # Ten digits may as well be an id, so a number needs a time's name, or a calendar's pattern.
    if not _TIME_WORDS.isdisjoint(words) or (written and "hour" in words):
        return written is not None or tally.high < 2 * tally.low
    return not has_id_name(name) and follows_calendar(sample, written, in_order=tally.increasing)


def is_serial(tally: Tally) -> bool:
    """Whether whole numbers that never repeat are a count of rows or ids, and no amount."""
    span = tally.high - tally.low
    return tally.increasing or span < 2 * tally.numbers or max(-tally.low, tally.high) >= 1e9


def _kind_of(name: str, tally: Tally) -> Kind:
    if tally.typed_list:
        return "list"
    if looks_like_time(name, tally):
        return "date"
    if _has_decimal_commas(tally):
        return "number"
    if _is_list(tally) or shows_lists(tally):
        return "list"
    if tally.first_word is not None:
        amounts = len(tally.some_numbers) > FEW_NUMBERS
        mostly_numbers = tally.numbers >= (MOSTLY if amounts else 0.99) * tally.filled
        are_labels = tally.code_like or holds_ids(name, tally) or holds_versions(name, tally)
        if not are_labels and (mostly_numbers or (amounts and len(tally.examples) <= FEW_WORDS)):
            tally.first_word.fail(
                f"is not a number, though {tally.numbers:,} of the column's {tally.filled:,} "
                "values are. Correct it or empty the cell; if these are ids, name the column "
                "with --categorical."
            )
        return "category"
    if tally.fractional:
        return "number"
    return "category" if tally.code_like else "whole"


def _has_decimal_commas(tally: Tally) -> bool:
    """Whether values such as "1,5" are numbers, in a file that gives no sign of them."""
    words = [word.strip() for word in tally.examples]
    if tally.first_word is None or tally.fractional or tally.with_comma < tally.words:
        return False
    amount = r"-?([$€£¥]\s?)?\d[\d.]*([\s']\d{3})*,\d+(\s?[$€£¥%])?"
    if not all(re.fullmatch(amount, word) for word in words):
        return False
    if any(re.search(r"[^\d,]|,0\d", word) for word in words):
        return True
    # A program that writes 4 for 4,00 doesn't write 3,50.
    if not (tally.numbers and any(re.search(r",\d+0$", word) for word in words)):
        tally.first_word.fail(
            "could be one number or a list of two ids. Name the column with --numeric or --list."
        )
    return False


def _is_list(tally: Tally) -> bool:
    if tally.examples and all(re.match(BRACKETED, word.strip()) for word in tally.examples):
        return True
    if tally.with_bar > max(1, LIST_SHARE * tally.filled) or tally.with_bar == tally.filled > 0:
        return True
    if tally.with_comma <= max(1, LIST_SHARE * tally.filled):
        return False
    if any(re.match(r"\s*[\[(].*[\])]\s*$", word) for word in tally.examples):
        return False  # ranges, such as (250,500]
    with_comma = [word.strip() for word in tally.examples if "," in word]
    if all(re.fullmatch(r"-?\d+,\d+", word) for word in with_comma) and tally.fractional:
        return False
    # "Portland, OR" is one value. A list has no spaces, or makes many values from few ids.
    items = {item.strip() for word in with_comma for item in word.split(",")}
    parts = [item.strip() for word in tally.examples for item in word.split(",")]
    if not tally.numbers and tally.with_comma < tally.filled / 2 and len(set(parts)) == len(parts):
        return False  # a few names with a comma, whose parts never come again
    return not any(" " in word for word in with_comma) or len(items) < len(with_comma)


def _list_spelling(tally: Tally) -> dict[str, bool | str]:
    marked = tally.with_bar or any("," in word for word in tally.examples if tally.typed_list)
    separator = named_separator(tally)
    words = (re.split(f"[|,{separator}]", word.strip("[]{}")) for word in tally.examples)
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
        "weighted": weighted or tally.typed_weights,
    }


def _date_order(tally: Tally) -> DateOrder | None:
    """None where the column's spelling has no order to settle."""
    if not tally.times:
        return None
    best = max(tally.times, key=tally.times.__getitem__)
    if tally.times[best] < tally.filled and best in tally.first_non_time:
        tally.first_non_time[best].fail(
            f"is not a time, though {tally.times[best]:,} of the column's {tally.filled:,} values "
            "are. Correct it or empty the cell; if these are labels, name the column with "
            "--categorical."
        )
    if min(tally.times.values()) < tally.times[best]:
        return best
    if tally.ambiguous_date is not None:
        tally.ambiguous_date.fail(times.AMBIGUOUS)
    return None
