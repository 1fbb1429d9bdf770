"""What the engine needs to know of Arrow's types and how they lie in memory."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

types = pa.types


def is_bytes(type: pa.DataType) -> bool:
    """Text or binary, with offsets."""
    return type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def is_list(type: pa.DataType) -> bool:
    return bool(types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type))


def fixed_dtype(type: pa.DataType) -> str | None:
    """The NumPy type that holds an item's bits, if all take the same whole number of bytes."""
    if types.is_integer(type) or types.is_floating(type):
        kind = "f" if types.is_floating(type) else "i" if types.is_signed_integer(type) else "u"
    elif types.is_temporal(type) and not types.is_interval(type):
        kind = "i"
    elif types.is_decimal(type):
        kind = "i" if type.byte_width <= 8 else "V"
    elif types.is_fixed_size_binary(type) and type.byte_width:
        kind = "V"
    else:
        return None
    return np.dtype(f"{kind}{type.byte_width}").str


def items_of(array: pa.Array) -> NDArray[Any]:
    """Of a fixed-width array, with whatever lies under its nulls. Bools become bytes."""
    if types.is_boolean(array.type):
        return items_of(array.cast(pa.uint8())).view(bool)
    dtype = np.dtype(fixed_dtype(array.type))
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def array_of(type: pa.DataType, items: NDArray[Any], nulls: NDArray[np.bool_] | None = None) -> pa.Array:
    """The reverse of `items_of`, over the same memory."""
    data = np.packbits(items, bitorder="little") if types.is_boolean(type) else items.view(np.uint8)
    validity = None if nulls is None else pa.py_buffer(~np.packbits(nulls, bitorder="little"))
    return pa.Array.from_buffers(type, items.size, [validity, pa.py_buffer(data)])


def nulls_of(array: pa.Array) -> NDArray[np.bool_]:
    return items_of(array.is_null())


def rebased(array: pa.Array) -> pa.Array:
    """pyarrow's casts of a slice of text allocate for all the rows before it too, so it is copied first."""
    return pa.concat_arrays([array]) if array.offset and not fixed_dtype(array.type) else array


def takeable(type: pa.DataType) -> pa.DataType:
    """The nearest type whose rows pyarrow can reorder."""
    if types.is_string_view(type):
        return pa.large_string()
    if types.is_binary_view(type):
        return pa.large_binary()
    if types.is_run_end_encoded(type):
        return takeable(type.value_type)
    if isinstance(type, pa.BaseExtensionType):
        return type if (storage := takeable(type.storage_type)) == type.storage_type else storage
    children = [type.field(at) for at in range(type.num_fields)]
    if (fields := [field.with_type(takeable(field.type)) for field in children]) == children:
        return type
    if types.is_struct(type):
        return pa.struct(fields)
    if types.is_map(type):
        return pa.map_(*fields[0].type, type.keys_sorted)
    if types.is_fixed_size_list(type):
        return pa.list_(fields[0], type.list_size)
    return pa.list_(fields[0]) if types.is_list(type) else pa.large_list(fields[0]) if is_list(type) else type


def converted(array: pa.Array, type: pa.DataType) -> pa.Array:
    """To or from a takeable type."""
    if array.type == type:
        return array
    if isinstance(array, pa.ExtensionArray):
        return converted(array.storage, type)
    if isinstance(type, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(type, converted(array, type.storage_type))
    if types.is_run_end_encoded(array.type):
        runs = np.searchsorted(items_of(array.run_ends), np.arange(array.offset, array.offset + len(array)), "right")
        return converted(array.values, type).take(runs)
    if types.is_run_end_encoded(type):
        # A run for each row is valid for any type of value, and a new order leaves few longer ones.
        ends = pa.array(np.arange(1, len(array) + 1), type.run_end_type)
        return pa.RunEndEncodedArray.from_arrays(ends, converted(array, type.value_type), type)
    return rebased(array).cast(type)


def most_rows(type: pa.DataType) -> int:
    """In one array of this type."""
    return 2 ** (type.run_end_type.bit_width - 1) - 1 if types.is_run_end_encoded(type) else 2**31 - 1


def row_bytes(array: pa.Array, decoded: bool = False) -> NDArray[np.int64] | int:
    """About how much each row takes once it is takeable, and `decoded` from any dictionary.

    It is one number if that is the same for all.
    """
    type = array.type
    if not len(array):
        return 0
    if isinstance(array, pa.ExtensionArray):
        return row_bytes(array.storage, decoded)
    if is_bytes(type):
        return 8 + items_of(pc.binary_length(array).fill_null(0)).astype(np.int64)
    if types.is_string_view(type) or types.is_binary_view(type):
        lengths = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)[::4]
        return 8 + np.where(nulls_of(array), 0, lengths).astype(np.int64)
    if types.is_run_end_encoded(type):
        runs = np.searchsorted(items_of(array.run_ends), np.arange(array.offset, array.offset + len(array)), "right")
        return np.broadcast_to(row_bytes(array.values, decoded), len(array.values))[runs]
    if types.is_struct(type):
        return sum((row_bytes(array.field(at), decoded) for at in range(type.num_fields)), start=1)
    if types.is_list(type) or types.is_large_list(type) or types.is_map(type):
        edges = items_of(array.offsets).astype(np.int64)
        sizes = row_bytes(array.values.slice(edges[0], edges[-1] - edges[0]), decoded)
        ends = edges * sizes if isinstance(sizes, int) else np.r_[0, np.cumsum(sizes)][edges - edges[0]]
        return 8 + np.diff(ends)
    if types.is_dictionary(type) and decoded and len(array.dictionary):
        sizes = np.broadcast_to(row_bytes(array.dictionary, decoded), len(array.dictionary))
        return np.take(sizes, items_of(array.indices.fill_null(0)).astype(np.int64))
    if types.is_dictionary(type):
        return int(type.index_type.byte_width)
    return 1 + int(array.nbytes) // len(array)
