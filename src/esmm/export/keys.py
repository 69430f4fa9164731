"""A side table's keys, in the form that the graph's inputs have.

Python matches a key by its text, but a key column that is also a feature may enter the graph as a
number or a time. ONNX can't format those as Python does, so the table's keys are read as numbers.
Python also matches other spellings, such as "DE" with "de"; the graph knows those of the log.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.ids import ids
from esmm.data.parsing.index import UUID, Index
from esmm.data.parsing.text import as_numpy, matches
from esmm.errors import DataWarning, EsmmError
from esmm.features.encoder import Field
from esmm.impressions.side_tables import StoredSideTable
from esmm.impressions.versions import MICROSECONDS
from esmm.kinds import Role, kind_of
from esmm.kinds.base import NumericKeys
from esmm.runtime import progress


def key_texts(side: StoredSideTable, name: str) -> pa.Array:
    """Return each row's value in one of the key's columns."""
    return ids(Column(name, side.values[name].combine_chunks())).expand()


def numeric_keys(side: StoredSideTable, role: Role) -> NumericKeys:
    keys = kind_of(role).onnx_keys(pc.unique(key_texts(side, role.name)), role)
    _refuse_equal_keys(keys, role)
    return keys


def other_spellings(side: StoredSideTable, field: Field) -> tuple[pa.Array, pa.Array]:
    """Return the log's ids that match a key in another spelling, and the key of each."""
    texts, known = pc.unique(key_texts(side, field.role.name)), field.vocabulary.drop_null()
    known = known.cast(texts.type)
    others = known.filter(pc.invert(pc.is_in(known, texts)))
    with without_warnings():
        positions = Index(texts).codes(others) - 1
    others, keys = others.filter(positions >= 0), texts.take(positions[positions >= 0])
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
    """Silence warnings about ids that come from the model, and not from the user's rows."""
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        yield


def comparable(numbers: NDArray[Any], role: Role) -> NDArray[Any]:
    return np.round(numbers * MICROSECONDS) if kind_of(role).is_time else numbers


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
