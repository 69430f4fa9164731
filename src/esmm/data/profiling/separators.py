"""Detects lists whose separator also occurs in ordinary text, such as a space."""

import re

from esmm.data.parsing.lists import BRACKETED, WEIGHT
from esmm.data.profiling.profile import ColumnProfile

MOSTLY = 0.9
LIST_SHARE = 0.005  # at least this share of the rows must hold several ids
SHARED = 0.2  # at least this share of the ids that begin a list must come later in another
LONG_LIST, MANY_LENGTHS = 5, 3
_MARKS = ";^ "


def named_separator(profile: ColumnProfile) -> str:
    """Return the separator of a column that holds lists, or "" if it is a bar or a comma."""
    words = [word.strip() for word in (*profile.examples, *profile.formatted)]
    if profile.typed_list or any(re.match(BRACKETED, word) or "|" in word for word in words):
        return ""
    counts = {mark: sum(mark in word for word in words) for mark in "," + _MARKS}
    # "New York, Boston" has spaces too, so they separate ids only where nothing else does.
    mark = max(",;^", key=counts.__getitem__)
    return mark.strip(",") if counts[mark] else " " * bool(counts[" "])


def shows_lists(profile: ColumnProfile) -> bool:
    """Whether the values are lists, and not names, titles, postcodes or grouped digits."""
    mark = named_separator(profile)
    if _has_three_digit_ids(profile, mark or ","):
        return True
    if not mark or profile.words <= max(1, LIST_SHARE * profile.filled):
        return False
    words = (word.split(mark) for word in profile.examples)
    lists = [[re.sub(WEIGHT, "", id_).strip() for id_ in ids if id_.strip()] for ids in words]
    several = [ids for ids in lists if len(ids) > 1]
    items = [id_ for ids in several for id_ in ids]
    if len(several) <= max(1, LIST_SHARE * len(lists)):
        return False
    firsts = {ids[0] for ids in several}
    moved = len(firsts & {id_ for ids in several for id_ in ids[1:]}) >= SHARED * len(firsts)
    lengths = set(map(len, lists))
    if _share(items, r"-?[\w-]*\d[\w-]*") >= MOSTLY:
        return moved or len(lengths) >= MANY_LENGTHS or max(lengths) >= LONG_LIST
    return mark != " " and moved and _share(items, r"[\w.:=/&' -]+") >= MOSTLY


def _has_three_digit_ids(profile: ColumnProfile, mark: str) -> bool:
    """Detect "101 205 333", which reads as a number. Real ones may begin with a shorter group."""
    pattern = rf"\d{{3}}({re.escape(mark)}\d{{3}})+"
    values = [value.strip() for value in profile.formatted]
    has_long = any(value.count(mark) > 1 for value in values)
    is_fixed = len(set(map(len, values))) == 1 and not any(v.count(mark) > 2 for v in values)
    return has_long and not is_fixed and _share(values, pattern) == 1


def _share(texts: list[str], pattern: str) -> float:
    return sum(bool(re.fullmatch(pattern, text)) for text in texts) / len(texts)
