"""A side table's keys as the graph's inputs hold them.

Python matches a key by its text, but a key column that is also a feature may enter the graph as a
number or a time. ONNX can't spell those as Python does, so the table's keys are read as numbers.
Python also matches other spellings, such as "DE" with "de", and the graph gets those of the log.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.ids import ids
from esmm.data.parsing.index import UUID, Index
from esmm.data.parsing.numbers import in_notation, try_numbers
from esmm.data.parsing.text import as_numpy, matches
from esmm.data.parsing.times import readings
from esmm.errors import DataWarning, EsmmError
from esmm.features.encoder import Field
from esmm.impressions.side_tables import StoredSideTable
from esmm.kinds.roles import Role
from esmm.runtime import progress

MICROSECONDS = 1e6  # times are compared to this precision, which a double's rounding doesn't reach


class NumericKeys(NamedTuple):
    """The values of one key column that a number can stand for."""

    texts: pa.Array
    numbers: NDArray[Any]  # int64 for whole numbers; else doubles, and times as Unix seconds


def key_texts(side: StoredSideTable, name: str) -> pa.Array:
    """Each row's value in one of the key's columns."""
    return ids(Column(name, side.values[name].combine_chunks())).expand()


def numeric_keys(side: StoredSideTable, role: Role) -> NumericKeys:
    texts = pc.unique(key_texts(side, role.name))
    if role.kind in ("time", "date"):
        options = readings(Column(role.name, texts), role.date_order).values()
        numbers = min(options, key=lambda reading: reading.bad.sum()).seconds
    else:
        numbers = try_numbers(in_notation(Column(role.name, texts), role.decimal_comma)).values
        if len(padded := np.flatnonzero(matches(texts, r"^-?0\d"))):  # 7 is "007" only sometimes
            numbers = numbers.copy()
            numbers[padded[_places(texts, pa.array(numbers[padded])) != padded]] = np.nan
    is_usable = np.isfinite(numbers)
    if role.kind == "whole":
        is_usable &= (numbers == np.floor(numbers)) & (np.abs(numbers) <= 2**53)
        numbers = np.where(is_usable, numbers, 0).astype(np.int64)
        exact, codes = Index(texts).numbers()  # a double would round long ids
        numbers[codes - 1], is_usable[codes - 1] = exact, True
    keys = NumericKeys(texts.filter(is_usable), numbers[is_usable])
    _refuse_equal_keys(keys, role)
    return _with_singles(keys) if role.kind == "number" else keys


def other_spellings(side: StoredSideTable, field: Field) -> tuple[pa.Array, pa.Array]:
    """The log's ids that match a key in another spelling, and each one's key."""
    texts, known = pc.unique(key_texts(side, field.role.name)), field.vocabulary.drop_null()
    known = known.cast(texts.type)
    others = known.filter(pc.invert(pc.is_in(known, texts)))
    places = _places(texts, others)
    others, keys = others.filter(places >= 0), texts.take(places[places >= 0])
    uncovered = pc.invert(pc.is_in(texts, pa.concat_arrays([known, keys]))).true_count
    if uncovered and not matches(others, UUID).all():
        progress.warn(
            f"The log and its side table spell {field.role.name!r} differently, as in "
            f"{others[0].as_py()!r} and {keys[0].as_py()!r}. In ONNX, {uncovered:,} of the table's "
            "keys are found only in the table's spelling. Spell them alike, and train again."
        )
    return others, keys


@contextmanager
def without_warnings() -> Iterator[None]:
    """For looking up ids that come from the model, and are in none of the user's rows."""
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        yield


@without_warnings()
def _places(texts: pa.Array, ids: pa.Array) -> NDArray[np.int32]:
    """Where Python finds each id among `texts`, or -1."""
    return Index(texts).codes(ids) - 1


def comparable(numbers: NDArray[Any], role: Role) -> NDArray[Any]:
    return np.round(numbers * MICROSECONDS) if role.kind in ("time", "date") else numbers


def _with_singles(keys: NumericKeys) -> NumericKeys:
    """A float32 column's 0.1 is the key "0.1" in Python, and enters the graph as 0.100000001."""
    singles = pa.array(keys.numbers).cast(pa.float32(), safe=False)
    widened = as_numpy(singles.cast(pa.float64()))
    is_alias = as_numpy(singles.cast(pa.string()).cast(pa.float64())) == keys.numbers
    is_alias &= ~np.isin(widened, keys.numbers) & (widened != np.floor(widened))
    texts = pa.concat_arrays([keys.texts, keys.texts.filter(is_alias)])
    return NumericKeys(texts, np.append(keys.numbers, widened[is_alias]))


def _refuse_equal_keys(keys: NumericKeys, role: Role) -> None:
    numbers = comparable(keys.numbers, role)
    order = numbers.argsort(kind="stable")
    if len(ties := np.flatnonzero(numbers[order[1:]] == numbers[order[:-1]])):
        one, other = as_numpy(keys.texts.take(order[ties[0] :][:2]))
        raise EsmmError(
            f"The side table on {role.name!r} has the keys {one!r} and {other!r}, which are the "
            "same number in ONNX. Write each key one way, or train with the column under "
            "--categorical."
        )
