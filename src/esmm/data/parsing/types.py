"""Conversion of Arrow's many types to the few that the parsers handle."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# These common types skip the checks.
_ALREADY_NORMAL = {pa.StringArray, pa.Int64Array, pa.DoubleArray, pa.TimestampArray}


def _normal_type(dtype: pa.DataType) -> pa.DataType:
    """Map every text or binary type to string, and every list or map type to large_list."""
    types = pa.types
    if types.is_dictionary(dtype):
        return _normal_type(dtype.value_type)
    if types.is_map(dtype):
        pair = [("key", _normal_type(dtype.key_type)), ("value", _normal_type(dtype.item_type))]
        return pa.large_list(pa.struct(pair))
    if types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype):
        return pa.large_list(_normal_type(dtype.value_type))
    binaries = pa.binary(), pa.large_binary(), pa.binary_view()
    texts = pa.null(), pa.large_string(), pa.string_view(), *binaries
    return pa.string() if dtype in texts or types.is_time(dtype) else dtype


def normalize_type(array: pa.Array) -> pa.Array:
    """Convert an array to a type that the parsers handle. Durations become microseconds."""
    if type(array) in _ALREADY_NORMAL:
        return array
    array = decoded(array)
    if pa.types.is_duration(array.type):
        return array.cast(pa.duration("us"), safe=False).cast(pa.int64())
    if pa.types.is_fixed_size_binary(array.type):
        return pa.array([value and value.hex() for value in array.to_pylist()], pa.string())
    dtype = _normal_type(array.type)
    return array if dtype == array.type else array.cast(dtype)


def decoded(array: pa.Array) -> pa.Array:
    """Return the same values without any dictionary, run-length, view or extension wrapper."""
    if isinstance(array, pa.ExtensionArray):
        if array.type.extension_name == "pandas.interval":  # pandas.cut gives this type.
            return pa.array(
                [
                    interval and "{left} to {right}".format(**interval)
                    for interval in array.storage.to_pylist()
                ]
            )
        if array.type.extension_name == "arrow.uuid":
            return pa.array([value and str(value) for value in array.to_pylist()], pa.string())
        return decoded(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return _take_decoded(array.dictionary, array.indices)
    if isinstance(array, pa.RunEndEncodedArray):
        rows = array.offset + np.arange(len(array))
        return _take_decoded(array.values, array.run_ends.to_numpy().searchsorted(rows, "right"))
    if isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
        # Views may overlap or lie in any order, which a cast to lists overlooks.
        offsets = np.append(0, pc.list_value_length(array).fill_null(0).to_numpy().cumsum())
        return pa.LargeListArray.from_arrays(offsets, array.flatten(), mask=array.is_null())
    # Arrow's `take` does not support these types.
    is_view = isinstance(array, pa.StringViewArray | pa.BinaryViewArray)
    return array.cast(pa.string()) if is_view else array


def _take_decoded(values: pa.Array, indices: pa.Array) -> pa.Array:
    return decoded(values).take(indices)


def as_weighted_lists(records: pa.StructArray) -> pa.Array:
    """Convert each struct to a list of `key:value` strings, as a JSON object is read."""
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
    return pc.divide(normalize_type(array).cast(pa.float64(), safe=False), 1e6)
