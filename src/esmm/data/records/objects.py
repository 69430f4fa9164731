"""Converts Python and JSON values to Arrow arrays. Mixed types become text, as in a CSV file.

An object may be a record or a weighted list. Only the whole log, or the model, can tell which, so
an array of objects holds both readings: its text as a list, and its keys and values.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from esmm.data.parsing.columns import encodable
from esmm.data.parsing.lists import ESCAPES

DEEPEST = 8  # levels of records within records
AS_LIST, PAIRS = "esmm.as_list", "esmm.pairs"  # the two fields of an array of objects
_ESCAPED = re.compile(f"[{re.escape(''.join(map(chr, ESCAPES)))}]")


def as_text(value: Any) -> str | None:
    """An array becomes a list's text, and an object a weighted list's."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, dict):
        items = [f"{name}:{weight}" for name, weight in value.items()]
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        items = ["" if item is None else str(item) for item in value]
    else:
        return str(value.total_seconds() if isinstance(value, timedelta) else value)
    if _ESCAPED.search("".join(items)):
        items = [item.translate(ESCAPES) for item in items]
    return f"[{'|'.join(items)}]"


def text_array(values: Iterable[Any]) -> pa.Array:
    texts = list(map(as_text, values))
    try:
        return pa.array(texts, pa.string())
    except UnicodeEncodeError:
        return pa.array([text and encodable(text) for text in texts], pa.string())


def as_object(value: Any) -> dict[Any, Any] | None:
    """Return a dict as it is, or the dict that a list of dicts stands for.

    [{"key": "page", "value": "home"}] is {"page": "home"}, and [{"id": 1}, {"id": 2}] is
    {"id": [1, 2]}.
    """
    if isinstance(value, dict):
        return value
    if not (isinstance(value, list | np.ndarray) and len(value) and isinstance(value[0], dict)):
        return None
    records = [record for record in value if isinstance(record, dict)]
    keys = dict.fromkeys(chain.from_iterable(records))
    if keys.keys() == {"key", "value"}:
        return {str(pair.get("key")): pair.get("value") for pair in records}
    return {key: [record.get(key) for record in records] for key in keys}


def cell_array(values: Sequence[Any], depth: int = 0) -> pa.Array:
    """Return an array of text or, if there are objects among `values`, an array of objects."""
    try:
        return pa.array(values, pa.string())
    except (pa.ArrowException, UnicodeEncodeError):
        text = text_array(values)
    if depth > DEEPEST or {dict, list, np.ndarray}.isdisjoint(
        map(_container, {*map(type, values)})
    ):
        return text
    objects = list(map(as_object, values))
    if objects.count(None) == len(objects):
        return text
    filled = list(filter(None, objects))
    keys = cell_array(list(chain.from_iterable(filled)), DEEPEST + 1)
    inner = cell_array(list(chain.from_iterable(map(dict.values, filled))), depth + 1)
    pairs = pa.LargeListArray.from_arrays(
        np.cumsum([0, *(len(record or ()) for record in objects)]),
        pa.StructArray.from_arrays([keys, inner], ["key", "value"]),
        mask=pa.array([record is None for record in objects], pa.bool_()),
    )
    return pa.StructArray.from_arrays([text, pairs], [AS_LIST, PAIRS])


def holds_objects(array: pa.Array) -> bool:
    return isinstance(array, pa.StructArray) and array.type.names == [AS_LIST, PAIRS]


def is_list_of_objects(array: pa.Array) -> bool:
    """Whether any cell of an array of objects was written as a list of them."""
    return bool(pc.starts_with(undivided(array), "[{").true_count)


def undivided(array: pa.Array) -> pa.Array:
    """Return the array with each object as one value, which is a list's text."""
    return array.flatten()[0] if holds_objects(array) else array


def _container(kind: type) -> type:
    return dict if issubclass(kind, dict) else kind
