"""A user's array on a device, with what one pass over it tells: its range, and a digest."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array, raw_array
from gpusampler.checks import Number


class UserArray(NamedTuple):
    """An array as the user gave it. `name` is for errors. Weights are read as doubles, and checked."""

    name: str
    data: Tensor
    weights: bool = False
    missing: Tensor | None = None
    """A mask, on the host, of the samples that have no value. `data` holds 0 for them."""

    def refuse_missing(self, ids: Tensor | None = None) -> None:
        """Raise an error if a sample, among some ids or all, has no value."""
        if self.missing is not None and len(found := _where(self.missing, ids)):
            raise ValueError(
                f"{self.name} must have a value for every sample that is used; found {len(found):,} missing "
                f"or NaN, the first at index {found[0]}"
            )


class Column(NamedTuple):
    """`least` and `most` are keys, as `kernels/values.h` defines them."""

    name: str
    values: sig.Values
    least: int
    most: int
    digest: int
    borrowed: bool = True
    """Whether `values` may be the user's own memory."""

    @classmethod
    def load(cls, backend: Backend, array: UserArray, ids: Tensor | None = None) -> Column:
        """Move an array to the device, and check the values of some ids, by default all.

        Waits for the device.
        """
        array.refuse_missing(ids)
        data = backend.take(array.data)
        values = sig.Values.of(data, real=array.weights, ids=ids)
        summary = summarize(backend, values, len(array.data if ids is None else ids))
        column = cls(array.name, values, *summary, borrowed=data is array.data)
        largest = max(-column.least, column.most)
        if array.weights and (column.least < 0 or largest >= sig.INFINITE_KEY):
            weights = array.data.double()
            refuse(array, "be finite and not negative", ~(weights.isfinite() & (weights >= 0)))
        if column.is_float and largest > sig.INFINITE_KEY:
            refuse(array, "not hold NaN", array.data.isnan(), ids)
        return column

    @property
    def n(self) -> int:
        ids = self.values.ids.data
        return (self.values.data if ids is None else ids).numel()

    @property
    def is_float(self) -> bool:
        return bool(self.values.real) or self.values.kind in (sig.FLOAT, sig.BFLOAT)

    def value_of(self, key: int) -> Number:
        return float_of_key(key) if self.is_float else key + self.values.bias

    def owned(self, backend: Backend) -> Column:
        """Return this column with data that the user cannot change under us."""
        data = backend.copy(self.values.data) if self.borrowed else self.values.data
        return self._replace(values=self.values._replace(data=data), borrowed=False)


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


def float_of_key(key: int) -> float:
    magnitude: float = struct.unpack("d", struct.pack("q", abs(key)))[0]
    return -magnitude if key < 0 else magnitude


def summarize(backend: Backend, values: sig.Values, n: int, start: int = 0) -> tuple[int, int, int]:
    """Return the least key, the most, and a digest of the values from `start` to n. Waits for the device."""
    workers = backend.workers(n - start)
    parts = backend.empty(3 * workers)
    backend.launch(sig.Summarize(parts, values, n, workers, start), workers, work=n - start)
    rows = parts.view(3, workers)
    least, most, digest = torch.stack([rows[0].min(), rows[1].max(), rows[2].sum()]).tolist()
    return least, most, digest & sig.MASK


def refuse(array: UserArray, rule: str, bad: Tensor, ids: Tensor | None = None, remedy: str = "") -> None:
    """Raise an error that names the first sample that is `bad`, among some ids or all, if there is one."""
    if len(found := _where(bad, ids)):
        where = f"found {array.data[int(found[0])].item()} at index {found[0]}"
        raise ValueError(f"{array.name} must {rule}; {where}{remedy and f'. To go on, {remedy}'}")


def _where(mask: Tensor, ids: Tensor | None) -> Array:
    found = mask.cpu().numpy().nonzero()[0]
    return found if ids is None else found[np.isin(found, raw_array(ids.cpu()))]
