"""A copy in host memory of anything that holds tensors, from which it can be set up on any backend."""

from __future__ import annotations

import io
import pickle
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends.base import Array, raw_array

T = TypeVar("T")


class HostSnapshot(Generic[T]):
    """Holds NumPy arrays, since multiprocessing would share tensors between processes, not copy them.

    The pickle inside is only ever one that this class wrote.
    """

    def __init__(self, thing: T) -> None:
        self._arrays: list[tuple[Array, torch.dtype]] = []
        buffer = io.BytesIO()
        arrays = self._arrays

        class Writer(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if isinstance(part, Tensor):
                    arrays.append((raw_array(part.cpu()).view(f"i{part.element_size()}"), part.dtype))
                    return len(arrays) - 1
                return -1 if isinstance(part, Backend) else None

        Writer(buffer).dump(thing)
        self._outline = buffer.getvalue()

    def restore(self, backend: Backend) -> T:
        arrays = self._arrays

        class Reader(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                if index < 0:
                    return backend
                array, dtype = arrays[index]
                return backend.copy(torch.from_numpy(array).view(dtype))

        return cast(T, Reader(io.BytesIO(self._outline)).load())
