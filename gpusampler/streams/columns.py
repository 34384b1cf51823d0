"""A user's array on a device, with what one pass over it tells: its range, and a digest."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.checks import Number


class UserArray(NamedTuple):
    """An array as the user gave it. `name` is for errors. Weights are read as doubles, and checked."""

    name: str
    data: Tensor
    weights: bool = False


class Column(NamedTuple):
    """`least` and `most` are keys, as `kernels/values.h` defines them."""

    name: str
    values: sig.Values
    least: int
    most: int
    digest: int

    @classmethod
    def load(cls, backend: Backend, array: UserArray) -> Column:
        """Move an array to the device, and check it. Waits for the device."""
        values = sig.Values.of(backend.take(array.data), real=array.weights)
        column = cls(array.name, values, *summarize(backend, values, len(array.data)))
        largest = max(-column.least, column.most)
        if array.weights and (column.least < 0 or largest >= sig.INFINITE_KEY):
            weights = array.data.double()
            _refuse(array, "be finite and not negative", ~(weights.isfinite() & (weights >= 0)))
        if column.is_float and largest > sig.INFINITE_KEY:
            _refuse(array, "not hold NaN", array.data.isnan())
        return column

    @property
    def n(self) -> int:
        return self.values.data.numel()

    @property
    def is_float(self) -> bool:
        return bool(self.values.real) or self.values.kind in (sig.FLOAT, sig.BFLOAT)

    def value_of(self, key: int) -> Number:
        if not self.is_float:
            return key + self.values.bias
        magnitude: float = struct.unpack("d", struct.pack("q", abs(key)))[0]
        return -magnitude if key < 0 else magnitude

    def owned(self, backend: Backend) -> Column:
        """Return this column with a copy of the data, which the user cannot change under us."""
        return self._replace(values=self.values._replace(data=backend.copy(self.values.data)))


class Loading:
    """Brings an order's arrays to a backend. `seen` keeps each one's digest and largest value, by name."""

    def __init__(self, backend: Backend, seen: dict[str, tuple[int, Number]]) -> None:
        self.backend = backend
        self._seen = seen

    def column(self, array: UserArray) -> Column:
        """Return an array's column. It is refused if it is not what an earlier loading saw."""
        column = Column.load(self.backend, array)
        if array.weights and column.most == 0:
            raise ValueError(f"{array.name} must have a positive entry; found only zeros")
        summary = column.digest, column.value_of(column.most)
        if self._seen.setdefault(array.name, summary) != summary:
            raise RuntimeError(f"{array.name} changed after the sampler was built; pass it a copy")
        return column

    def columns(self, arrays: Sequence[UserArray]) -> list[Column]:
        return [self.column(array) for array in arrays]


def key_of_float(value: float) -> int:
    magnitude: int = struct.unpack("q", struct.pack("d", abs(value)))[0]
    return -magnitude if value < 0 else magnitude


def summarize(backend: Backend, values: sig.Values, n: int) -> tuple[int, int, int]:
    """Return the least key, the most, and a digest of the first n values. Waits for the device."""
    workers = backend.workers(n)
    parts = backend.empty(3 * workers)
    backend.launch(sig.Summarize(parts, values, n, workers), workers, work=n)
    rows = parts.view(3, workers)
    least, most, digest = torch.stack([rows[0].min(), rows[1].max(), rows[2].sum()]).tolist()
    return least, most, digest & sig.MASK


def _refuse(array: UserArray, rule: str, bad: Tensor) -> None:
    index = int(bad.view(torch.uint8).argmax())
    raise ValueError(f"{array.name} must {rule}; found {array.data[index].item()} at index {index}")
