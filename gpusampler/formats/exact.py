"""The dtypes that a metric may have, and lists of numbers as arrays that keep every value."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

DTYPES = {
    *(torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
}


class Inexact(ValueError):
    """No 64-bit type holds both the integer at `index` and the other values of its list."""

    def __init__(self, index: int, *, only_ints: bool) -> None:
        super().__init__(index)
        self.index, self.only_ints = index, only_ints


def without_rounding(values: Sequence[Any], array: NDArray[Any]) -> NDArray[Any]:
    """Correct `array`, which NumPy made of `values`, or raise `Inexact`.

    NumPy silently makes floats of a list whose ints share no signed type, or stand among floats.
    """
    if array.dtype.kind not in "fO" or array.ndim != 1 or not values:
        return array
    if all(isinstance(each, int) for each in values):
        if min(values) < 0 or max(values) >= 2**64:
            raise Inexact(values.index(max(values, key=abs)), only_ints=True)
        return np.array(values, np.uint64)
    if array.dtype == np.float64:
        may_be_rounded: Sequence[int] = np.flatnonzero(np.abs(array) >= 2**53).tolist()
    elif array.dtype == object and all(isinstance(each, int | float) for each in values):
        may_be_rounded = range(len(values))
    else:
        return array
    for index in may_be_rounded:
        if isinstance(values[index], int | np.integer):
            number = int(values[index])
            if number.bit_length() > 1023 or float(number) != number:
                raise Inexact(index, only_ints=False)
    return array.astype(np.float64, copy=False)


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """Share an array's memory, or copy it if torch cannot take it as it is."""
    # By size, since torch knows only one of NumPy's two names for a 64-bit int.
    plain = np.dtype(f"{array.dtype.kind}{array.dtype.itemsize}")
    array = np.require(array, plain, ["C", "A"]).view(plain)
    if min(array.strides) < 0:
        array = array.copy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)
