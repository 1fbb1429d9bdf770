"""Dictionary columns, whose indices are moved while their values stay put."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from service.tables import layouts


def indices_of(array: pa.Array) -> pa.Array:
    """Any other array is returned as it is."""
    return array.indices if pa.types.is_dictionary(array.type) else array


def with_dictionary(indices: pa.Array, model: pa.Array) -> pa.Array:
    """The reverse of `indices_of`, for rows of `model`."""
    if not pa.types.is_dictionary(model.type):
        return indices
    return pa.DictionaryArray.from_arrays(indices, model.dictionary, ordered=model.type.ordered, safe=False)


def share_a_dictionary(first: pa.Array, second: pa.Array) -> bool:
    if not pa.types.is_dictionary(first.type):
        return True
    places = [(len(d), d.offset, [b and b.address for b in d.buffers()]) for d in (first.dictionary, second.dictionary)]
    return places[0] == places[1] or bool(first.dictionary.equals(second.dictionary))


def unified(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Values keep the order in which they were first declared. The indices widen only if they must."""
    type, plain = column.type, layouts.takeable(column.type.value_type)
    declared = pa.concat_arrays([layouts.converted(chunk.dictionary, plain) for chunk in column.chunks])
    try:
        encoded = declared.dictionary_encode(null_encoding="encode")
        values, codes = encoded.dictionary, encoded.indices
    except pa.ArrowNotImplementedError:  # nested values are kept with their repeats
        values, codes = declared, pa.array(np.arange(len(declared)))
    fits = len(values) <= np.iinfo(type.index_type.to_pandas_dtype()).max + 1
    codes, values = codes.cast(type.index_type if fits else pa.int64()), layouts.converted(values, type.value_type)
    starts = np.cumsum([0, *(len(chunk.dictionary) for chunk in column.chunks)]).tolist()
    indices = (pc.take(codes.slice(start), chunk.indices) for start, chunk in zip(starts, column.chunks, strict=False))
    return pa.chunked_array(
        [pa.DictionaryArray.from_arrays(some, values, ordered=type.ordered, safe=False) for some in indices]
    )
