"""Arrow's many types, narrowed to the few that the parsers know."""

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
    texts = pa.null(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()
    return pa.string() if kind in texts or types.is_time(kind) else kind


def plain(array: pa.Array) -> pa.Array:
    if type(array) in _PLAIN:
        return array
    if isinstance(array, pa.ExtensionArray):
        if array.type.extension_name == "pandas.interval":  # what pandas.cut gives
            return pa.array(
                [r and "{left} to {right}".format(**r) for r in array.storage.to_pylist()]
            )
        if array.type.extension_name == "arrow.uuid":
            return pa.array([value and str(value) for value in array.to_pylist()], pa.string())
        array = array.storage
    if pa.types.is_dictionary(array.type):
        return plain(array.dictionary).take(array.indices)
    if pa.types.is_duration(array.type):
        return array.cast(pa.duration("us"), safe=False).cast(pa.int64())
    if pa.types.is_fixed_size_binary(array.type):
        return pa.array([value and value.hex() for value in array.to_pylist()], pa.string())
    kind = _plain_type(array.type)
    return array if kind == array.type else array.cast(kind)


def is_duration(array: pa.Array) -> bool:
    if isinstance(array, pa.DictionaryArray | pa.RunEndEncodedArray):
        return bool(pa.types.is_duration(array.type.value_type))
    return isinstance(array, pa.DurationArray)


def duration_seconds(array: pa.Array) -> pa.Array:
    return pc.divide(plain(array).cast(pa.float64(), safe=False), 1e6)
