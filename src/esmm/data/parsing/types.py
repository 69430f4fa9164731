"""Arrow's many types, narrowed to the few that the parsers know."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_PLAIN = {pa.StringArray, pa.Int64Array, pa.DoubleArray, pa.TimestampArray}  # the commonest


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """The one type that stands for Arrow's many kinds of text, or of list."""
    types = pa.types
    if types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if types.is_map(kind):
        pair = [("key", _plain_type(kind.key_type)), ("value", _plain_type(kind.item_type))]
        return pa.large_list(pa.struct(pair))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pa.large_list(_plain_type(kind.value_type))
    binaries = pa.binary(), pa.large_binary(), pa.binary_view()
    texts = pa.null(), pa.large_string(), pa.string_view(), *binaries
    return pa.string() if kind in texts or types.is_time(kind) else kind


def plain(array: pa.Array) -> pa.Array:
    if type(array) in _PLAIN:
        return array
    array = decoded(array)
    if pa.types.is_duration(array.type):
        return array.cast(pa.duration("us"), safe=False).cast(pa.int64())
    if pa.types.is_fixed_size_binary(array.type):
        return pa.array([value and value.hex() for value in array.to_pylist()], pa.string())
    kind = _plain_type(array.type)
    return array if kind == array.type else array.cast(kind)


def decoded(array: pa.Array) -> pa.Array:
    """The same values, without an encoding or an extension type around them."""
    if isinstance(array, pa.ExtensionArray):
        if array.type.extension_name == "pandas.interval":  # what pandas.cut gives
            return pa.array(
                [r and "{left} to {right}".format(**r) for r in array.storage.to_pylist()]
            )
        if array.type.extension_name == "arrow.uuid":
            return pa.array([value and str(value) for value in array.to_pylist()], pa.string())
        return decoded(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return _taken(array.dictionary, array.indices)
    if isinstance(array, pa.RunEndEncodedArray):
        rows = array.offset + np.arange(len(array))
        return _taken(array.values, array.run_ends.to_numpy().searchsorted(rows, "right"))
    if isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
        # Views may overlap or lie in any order, which a cast to lists overlooks.
        offsets = np.append(0, pc.list_value_length(array).fill_null(0).to_numpy().cumsum())
        return pa.LargeListArray.from_arrays(offsets, array.flatten(), mask=array.is_null())
    is_view = isinstance(array, pa.StringViewArray | pa.BinaryViewArray)  # Arrow can't take these
    return array.cast(pa.string()) if is_view else array


def _taken(values: pa.Array, indices: pa.Array) -> pa.Array:
    return decoded(values).take(indices)


def as_weighted_lists(records: pa.StructArray) -> pa.Array:
    """Records read whole, as a JSON object is. Polars makes them of dicts with varying keys."""
    rows = [
        [f"{key}:{value}" for key, value in (record or {}).items() if value is not None]
        for record in records.to_pylist()
    ]
    return pa.array(rows, pa.large_list(pa.string()))


def is_duration(array: pa.Array) -> bool:
    if isinstance(array, pa.DictionaryArray | pa.RunEndEncodedArray):
        return bool(pa.types.is_duration(array.type.value_type))
    return isinstance(array, pa.DurationArray)


def duration_seconds(array: pa.Array) -> pa.Array:
    return pc.divide(plain(array).cast(pa.float64(), safe=False), 1e6)
