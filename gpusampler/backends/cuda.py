"""The kernels on a GPU: compiled by CuPy, launched on torch's tensors and torch's current stream."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import forks, signatures, sources
from gpusampler.backends.base import Array, Backend

OPTIONS = ("--std=c++17", "--fmad=false")
BLOCK = 256
SMALL_BLOCK, SMALL_LAUNCH = 32, 1 << 15
"""A launch of fewer items gets blocks of one warp, which spread it over all multiprocessors."""
MAX_BLOCKS = 1 << 16
MAX_WORKERS = 1 << 17
MAX_SERIAL_ROWS = 1 << 9
MAX_PIECE = 1 << 28
"""The most elements that torch gets to sort or sum at once. On a GPU it refuses to sort 2^31, and beyond
2^30 a running sum in place overwrites elements that it has yet to read."""
_MAX_STAGED_BYTES = 1 << 22  # torch never gives pinned memory back, so larger inputs are copied directly


def pinned(count: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """Return page-locked memory. torch reuses it only once the copies queued on it have finished."""
    return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)


class RawStream(NamedTuple):
    """All that CuPy asks of a launch's stream. Naming it there leaves CuPy's own current stream alone."""

    ptr: int


class CudaBackend(Backend):
    """Building one compiles the kernels, or fetches them from CuPy's cache, and raises if it cannot."""

    name = "cuda"
    largest_block = 1 << 19
    items_at_once = SMALL_LAUNCH
    largest_sort = MAX_PIECE
    queues_work = True

    def __init__(self, device: torch.device) -> None:
        import cupy

        self.device = device
        self._cupy = cupy
        with torch.cuda.device(device), cupy.cuda.Device(device.index):
            self._module = cupy.RawModule(code=sources.inlined("cuda.cu"), options=OPTIONS)
            self._functions = {
                kernel: self._module.get_function(f"gpusampler_{name}")
                for kernel, name in signatures.NAMES.items()
            }
            # High priority, so that a small draw does not queue behind the blocks of a long kernel.
            self._side = torch.cuda.Stream(device, priority=-1)

    def launch(self, kernel: signatures.Kernel, count: int, *, work: int | None = None) -> None:
        if count == 0:
            return
        packed = signatures.pack(kernel, self.device)
        by_value = np.frombuffer(packed, dtype=f"V{len(packed)}")  # CuPy passes a size-1 array as a struct
        block = min(SMALL_BLOCK, BLOCK) if count < SMALL_LAUNCH else BLOCK
        grid = min(-(-count // block), MAX_BLOCKS)
        with torch.cuda.device(self.device), self._cupy.cuda.Device(self.device.index):
            stream = RawStream(torch.cuda.current_stream(self.device).cuda_stream)
            self._functions[type(kernel)]((grid,), (block,), (by_value, np.uint64(count)), stream=stream)

    def workers(self, n: int) -> int:
        return min(-(-n // 16), MAX_WORKERS)

    def tally_rows(self, workers: int, buckets: int) -> int:
        # Enough copies that equal values do not queue on one counter, yet all fit the L2 cache.
        return max(1, min(workers, 256, (1 << 22) // buckets))

    def empty(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.empty(count, dtype=dtype, device=self.device)

    def zeros(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.zeros(count, dtype=dtype, device=self.device)

    def upload(self, table: Array) -> Tensor:
        with torch.cuda.device(self.device):
            staged = pinned(table.size)
            staged.numpy()[:] = table.view(np.int64).ravel()
            return self.empty(table.size).copy_(staged, non_blocking=True).view(table.shape)

    def copy(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.nbytes > _MAX_STAGED_BYTES:
            return tensor.to(self.device, copy=True)
        # A copy from ordinary memory would wait for the stream, and a priority update must not.
        with torch.cuda.device(self.device):
            _refuse_capture("a copy from the host, so pass tensors that are on the GPU")
            staged = pinned(tensor.numel(), tensor.dtype).view(tensor.shape).copy_(tensor)
            return staged.to(self.device, non_blocking=True)

    def accumulate(self, tensor: Tensor) -> None:
        if tensor.dim() == 1:
            # Each piece starts with the last sum of the one before.
            for start in range(0, len(tensor) - 1, MAX_PIECE - 1):
                tensor[start : start + MAX_PIECE].cumsum_(0)
            return
        if len(tensor) <= MAX_SERIAL_ROWS:
            tensor.cumsum_(0)
            return
        # torch walks down each column with a single thread, so a tall table is summed in groups of rows.
        size = math.isqrt(len(tensor))
        whole = len(tensor) // size * size
        groups = tensor[:whole].view(-1, size, tensor.shape[1]).cumsum_(1)
        groups[1:].add_(groups[:-1, -1:].cumsum(0))
        tensor[whole - 1 :].cumsum_(0)

    def search(self, ascending: Tensor, targets: Tensor) -> Tensor:
        return torch.searchsorted(ascending, targets, right=True)

    def sorted_ids(self, ids: Tensor) -> Tensor:
        pieces = [_widened(piece).sort().values for piece in ids.split(MAX_PIECE)]
        if len(pieces) == 1:
            return pieces[0]
        # An id's place is the number of ids before it in all pieces. Of equal ids, earlier pieces go first.
        merged = self.empty(len(ids))
        for own, piece in enumerate(pieces):
            places = torch.arange(len(piece), device=self.device)
            for other in set(range(len(pieces))) - {own}:
                places.add_(torch.searchsorted(pieces[other], piece, right=other < own))
            merged.index_copy_(0, places, piece)
        return merged

    @contextlib.contextmanager
    def aside(self, *, after_caller: bool = False) -> Iterator[None]:
        # Everything that a sampler keeps is allocated and used on this one stream, so the caching
        # allocator, which cannot see our raw pointers, never hands it out again too early.
        with torch.cuda.device(self.device):
            _refuse_capture("this sampler's draws, so fetch each batch outside it and copy that in")
            if after_caller:
                self._side.wait_stream(torch.cuda.current_stream(self.device))
            try:
                with torch.cuda.stream(self._side):
                    yield
            finally:
                if after_caller:
                    self._side.synchronize()

    def send_to_host(self, indices: Tensor) -> Callable[[], Array]:
        staged = pinned(indices.numel())
        staged.copy_(indices, non_blocking=True)
        return _InFlight(staged, self.device).on_host

    def hand_over(self, tensor: Tensor) -> Callable[[], Tensor]:
        # Freeing memory that two streams have used is a CUDA call, and views of it outlive the tensor.
        forks.keep_in_children(tensor.untyped_storage())
        return _InFlight(tensor, self.device).on_device


def _widened(ids: Tensor) -> Tensor:
    """Return ids as int64. Those of 4 bytes are unsigned."""
    return ids if ids.dtype == torch.int64 else ids.to(torch.int64) & 0xFFFFFFFF


def _refuse_capture(what: str) -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"a CUDA graph cannot replay {what}")


class _InFlight:
    """A tensor that the current stream is still to fill."""

    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        self._tensor = tensor
        self._device = device
        self._filled = torch.cuda.current_stream(device).record_event()
        forks.keep_in_children(self)

    def on_host(self) -> Array:
        with torch.cuda.device(self._device):  # or a new thread could start a context on device 0
            self._filled.synchronize()
        return self._tensor.numpy().copy()  # so that the pinned buffer can serve the next block

    def on_device(self) -> Tensor:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._filled)
        self._tensor.record_stream(stream)
        return self._tensor
