"""Arrays that are not NumPy's own: PyTorch's tensors, bfloat16, and lists of arrays as ragged rows."""

import sys
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

Request = tuple[Any, Mapping[str, Any], Callable[[Any], Any]]

_OFFSETS = "offsets"


def needs_converting(data: Any) -> bool:
    return is_tensor(data) or _is_ragged(data)


def request(data: Any, options: Mapping[str, Any]) -> Request:
    """What to send, with which options, and how its answer becomes the caller's kind again."""
    if is_tensor(data):
        return as_numpy(data), options, _as_tensors
    restore = _as_tensors if is_tensor(data[0]) else lambda answer: answer
    rows = list(map(as_numpy, data))
    if any(row.ndim != 1 or row.dtype != rows[0].dtype for row in rows):
        raise TypeError("a list of arrays is sent as ragged rows, so they must be flat and of one dtype")
    values, narrows = np.concatenate(rows), is_bfloat16(rows[0].dtype) and options.get("out_dtype") is None
    if is_bfloat16(values.dtype):  # which a .npz file cannot hold
        values = (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    whole = {"values": values, _OFFSETS: np.cumsum([0, *map(len, rows)])}
    return whole, {**options, "offsets": _OFFSETS}, lambda answer: restore(_as_rows(answer, narrows))


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "V" and dtype.itemsize == 2 and dtype.names is None


def dtype_named(name: str) -> np.dtype[Any]:
    """Without ml_dtypes, bfloat16 is two plain bytes, as it is when NumPy loads it from a file."""
    return np.dtype(getattr(sys.modules.get("ml_dtypes"), name, "V2") if name == "bfloat16" else name)


def name_of(dtype: Any) -> str:
    if isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())):
        return str(dtype).removeprefix("torch.")
    return "bfloat16" if is_bfloat16(np.dtype(dtype)) else str(np.dtype(dtype).name)


def is_tensor(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_ragged(data: Any) -> bool:
    is_list = isinstance(data, list | tuple) and bool(data)
    return is_list and all(isinstance(row, np.ndarray) or is_tensor(row) for row in data)


def as_numpy(array: Any) -> Any:
    if not is_tensor(array):
        return array
    if array.device.type != "cpu":
        raise TypeError(f"the tensor is on {array.device}: pass tensor.cpu()")
    torch = sys.modules["torch"]
    if array.dtype == torch.bfloat16:
        return array.detach().view(torch.int16).numpy().view("V2")
    return array.detach().numpy()


def _as_rows(answer: Any, narrows: bool) -> Any:
    """An answer that is not ragged, such as the quantiles of each row, stays one array."""
    if not isinstance(answer, dict) or "sorted" in answer:
        return answer
    edges = answer.pop(_OFFSETS, None)
    columns = [_narrowed(items) if narrows and items.dtype == np.float32 else items for items in answer.values()]
    found = [items if edges is None else [items[a:b] for a, b in pairwise(edges)] for items in columns]
    return found[0] if len(found) == 1 else tuple(found)


def _narrowed(floats: Any) -> Any:
    bits = floats.view(np.uint32)
    nearest = np.where(np.isnan(floats), bits, bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return nearest.astype(np.uint16).view(dtype_named("bfloat16"))


def _as_tensors(answer: Any) -> Any:
    if isinstance(answer, list | tuple):
        return type(answer)(map(_as_tensors, answer))
    if not isinstance(answer, np.ndarray):
        return answer
    torch = sys.modules["torch"]
    if is_bfloat16(answer.dtype):
        return torch.from_numpy(answer.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(answer)
