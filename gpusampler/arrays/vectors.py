"""A column of numbers as a one-dimensional tensor."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import dlpack

from gpusampler import formats
from gpusampler.arrays.cells import Cells, open_column
from gpusampler.formats.columns import shows_sorting
from gpusampler.formats.errors import ColumnNeeded
from gpusampler.formats.exact import DTYPES, Inexact, to_tensor, without_rounding
from gpusampler.streams.columns import UserArray

MAX_VALUES = 2**40


def as_column(name: str, value: Any) -> UserArray:
    """Return a number for each sample. One that is missing is refused only if its sample is drawn from."""
    return filled(name, open_column(value))


def as_vector(name: str, value: Any, *, allow_empty: bool = False) -> Tensor:
    """Return `value` as a contiguous tensor of shape [n] on the CPU or a GPU, in its own dtype.

    The result may share memory with `value`, so it must never be written to.
    """
    if type(value) is Tensor and _is_ready(value) and (allow_empty or value.numel()):
        return value.detach()  # the common case, which a training loop meets at every step
    array = filled(name, open_column(value)._replace(row_numbers=None), allow_empty=allow_empty)
    array.refuse_missing()
    return array.data


def filled(name: str, cells: Cells, *, allow_empty: bool = False) -> UserArray:
    """Return cells that are numbers as an array, with 0 in place of those that are missing."""
    data, missing = _tensor(name, cells.present), cells.missing
    if cells.row_numbers is not None and shows_sorting(cells.row_numbers, data):
        warnings.warn(
            f"the index of {name} shows that it was sorted by value, but it is read by position. Undo that "
            "with sort_index(), or use reset_index(drop=True) if the dataset is sorted too",
            stacklevel=4,
        )
    if missing is not None:
        whole = np.zeros(len(missing), data.numpy().dtype)
        whole[~missing] = data.numpy()
        data = torch.from_numpy(whole)
    if len(data) == 0 and not allow_empty:
        raise ValueError(f"{name} must not be empty")
    return UserArray(name, data, missing=None if missing is None else torch.from_numpy(missing))


def _tensor(name: str, value: Any) -> Tensor:
    # Now, since a broadcast array or a range can claim more than any memory holds.
    if isinstance(value, np.ndarray | Tensor | range) and is_sized(value) and len(value) > MAX_VALUES:
        raise ValueError(f"{name} must have at most 2^40 values; found {len(value)}")
    if isinstance(value, str | os.PathLike):
        tensor = _from_file(name, value)
    elif isinstance(value, Tensor):
        tensor = value.detach()
    elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "__dlpack__"):
        # torch takes no negative strides.
        plain = getattr(getattr(value, "flags", None), "c_contiguous", True)
        tensor = dlpack.from_dlpack(value if plain else value.copy())
    else:
        tensor = _from_host(name, value)

    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} must hold ints, or floats of 16 to 64 bits; found {tensor.dtype}")
    if tensor.dim() == 0 or tensor.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must have shape [n] or [n, 1]; found {list(tensor.shape)}")
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        tensor = tensor.cpu()
    tensor = tensor.resolve_neg().reshape(-1).contiguous()
    if tensor.data_ptr() % tensor.element_size():
        tensor = tensor.clone()
    return tensor.as_strided((len(tensor),), (1,))  # a lone element may have any stride


def _is_ready(tensor: Tensor) -> bool:
    plain = tensor.layout is torch.strided and tensor.dtype in DTYPES and not tensor.is_neg()
    reachable = plain and (tensor.is_cpu or tensor.is_cuda) and tensor.stride() == (1,)
    return reachable and tensor.numel() <= MAX_VALUES and tensor.data_ptr() % tensor.element_size() == 0


def is_sized(thing: Any) -> bool:
    """Return whether `thing` is a collection with a length, rather than a number or text."""
    return isinstance(thing, Sized) and not isinstance(thing, str | bytes) and getattr(thing, "ndim", 1) != 0


def _from_file(name: str, path: str | os.PathLike[str]) -> Tensor:
    try:
        return formats.load_metric(path)
    except ColumnNeeded as error:
        raise ValueError(f"{error}. To name a column, give {name} as load_metric(path, column=...)") from None


def _from_host(name: str, value: Any) -> Tensor:
    if hasattr(value, "column_names") and hasattr(value, "features"):
        raise TypeError(f"{name} must be one column; found a dataset with the columns {value.column_names}")
    try:
        array = np.asarray(value)
        if array.dtype == object and array.ndim:
            value = array.tolist()
            array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} must be an array with one number a sample: {error}") from None
    if array.ndim == 0:
        raise TypeError(f"{name} must be an array, a list or a path; found {type(value).__name__}")
    if isinstance(value, list | tuple):
        try:
            array = without_rounding(value, array)
        except Inexact as error:
            if error.only_ints:
                raise ValueError(
                    f"{name} must fit int64 or uint64; found {min(value)} to {max(value)}"
                ) from None
            raise ValueError(
                f"{name} mixes floats with {value[error.index]} at index {error.index}, which no float holds "
                "exactly; pass only ints, or only floats"
            ) from None
    if array.dtype.kind not in "buif" or array.dtype.itemsize > 8:
        raise TypeError(f"{name} must hold ints, or floats of 16 to 64 bits; found {_stranger(array)}")
    return to_tensor(array)


def _stranger(array: Any) -> str:
    if array.dtype == object:
        for index, each in enumerate(array.ravel()):
            if not isinstance(each, int | float):
                return f"{each!r} at index {index}"
    return "text" if array.dtype.kind in "SUT" else str(array.dtype)
