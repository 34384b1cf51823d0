"""What the code above asks of a backend: kernels, a few array operations, and delivery of results."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpusampler.backends.signatures import Kernel

Array = NDArray[Any]

_NUMPY_TYPES = {
    torch.uint8: np.uint8,
    torch.int16: np.int16,
    torch.int32: np.int32,
    torch.int64: np.int64,
    torch.float64: np.float64,
}
_AS_IS = contextlib.nullcontext()
_SIGNED_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def raw_array(tensor: Tensor) -> Array:
    """View a host tensor of any dtype, bfloat16 too, as unsigned ints."""
    width = tensor.element_size()
    return tensor.view(_SIGNED_TYPES[width]).numpy().view(f"u{width}")


class Backend(ABC):
    """Runs kernels on one device. Unless it says so, no method waits for the device."""

    name: str
    device: torch.device
    largest_block: int
    """How many indices to read ahead at most."""
    items_at_once = 1 << 8
    """A launch of up to this many items costs about as much as a launch of one."""
    largest_sort = 0
    """Up to this many keys, torch's sort is faster than our counting sort."""
    queues_work = False
    """Whether a launch returns before its work is done, so that it pays to launch early."""

    @abstractmethod
    def launch(self, kernel: Kernel, count: int, *, work: int | None = None) -> None:
        """Run a kernel on `count` items.

        `work` is how many values it touches, if not `count`. With 0, the host uses one thread.
        """

    @abstractmethod
    def workers(self, n: int) -> int:
        """Return how many workers should share a pass over n values."""

    @abstractmethod
    def tally_rows(self, workers: int, buckets: int) -> int:
        """Return how many copies of a histogram that many workers need."""

    @abstractmethod
    def empty(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor: ...

    @abstractmethod
    def zeros(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor: ...

    @abstractmethod
    def upload(self, table: Array) -> Tensor:
        """Return a small int64 or uint64 table, which the caller gives up, as int64 on the device."""

    @abstractmethod
    def copy(self, tensor: Tensor) -> Tensor:
        """Return a copy, on the device, of a tensor that is anywhere. May wait."""

    @abstractmethod
    def accumulate(self, tensor: Tensor) -> None:
        """Replace an int64 tensor by its running sums along dimension 0."""

    @abstractmethod
    def search(self, ascending: Tensor, targets: Tensor) -> Tensor:
        """Return how many entries are at most each target."""

    @abstractmethod
    def sorted_ids(self, ids: Tensor) -> Tensor:
        """Return 4- or 8-byte ids as int64, ascending."""

    @abstractmethod
    def aside(self, *, after_caller: bool = False) -> contextlib.AbstractContextManager[Any]:
        """Return a context whose work runs in order, beside the caller's own work on the device.

        With `after_caller`, it starts after what the caller has queued, and leaving it waits.
        """

    @abstractmethod
    def send_to_host(self, indices: Tensor) -> Callable[[], Array]:
        """Start a copy to the host. The function returned waits for it."""

    @abstractmethod
    def hand_over(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Prepare to pass on a tensor made `aside`. The function returned makes it safe for its caller."""

    def order(self, keys: Tensor) -> Tensor:
        """Return the stable order of each row of a table of ints from 0."""
        return keys.sort(stable=True).indices

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Return tensors of one dtype laid end to end."""
        return torch.cat(list(parts))

    def where_equal(self, tensor: Tensor, value: int) -> Tensor:
        """Return where a tensor holds a value. Waits for the device."""
        return (tensor == value).nonzero().view(-1)

    def has_zero(self, tensor: Tensor) -> bool:
        """Return whether any entry of a tensor of ints is 0. Waits for the device."""
        return not tensor.all().item()

    def take(self, tensor: Tensor) -> Tensor:
        """Return a tensor on the device, copied only if it is elsewhere."""
        return tensor if tensor.device == self.device else self.copy(tensor)


class HostBackend(Backend):
    """What the two CPU backends share.

    Large arrays go through NumPy: it asks for huge pages, which makes fresh memory several times
    faster to fill, and unlike torch's thread pool it cannot hang in a forked child.
    """

    device = torch.device("cpu")

    def tally_rows(self, workers: int, buckets: int) -> int:
        return workers

    def empty(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.from_numpy(np.empty(count, _NUMPY_TYPES[dtype]))

    def zeros(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.from_numpy(np.zeros(count, _NUMPY_TYPES[dtype]))

    def upload(self, table: Array) -> Tensor:
        return torch.from_numpy(table.view(np.int64))

    def copy(self, tensor: Tensor) -> Tensor:
        if tensor.device != self.device:
            return tensor.cpu()
        return torch.from_numpy(raw_array(tensor).view(f"i{tensor.element_size()}").copy()).view(tensor.dtype)

    def accumulate(self, tensor: Tensor) -> None:
        if tensor.dim() == 1:
            tensor.cumsum_(0)  # serial, and twice as fast as NumPy's
            return
        rows = tensor.numpy()
        for row in range(1, len(rows)):
            rows[row] += rows[row - 1]

    def search(self, ascending: Tensor, targets: Tensor) -> Tensor:
        return torch.from_numpy(np.searchsorted(ascending.numpy(), targets.numpy(), side="right"))

    def order(self, keys: Tensor) -> Tensor:
        table, bits = keys.numpy(), (keys.shape[1] - 1).bit_length()
        if int(table.max()) >> 63 - bits:
            return torch.from_numpy(table.argsort(kind="stable"))
        table = table << bits | np.arange(keys.shape[1])  # sorting values is several times faster
        table.sort()
        table &= (1 << bits) - 1
        return torch.from_numpy(table)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.from_numpy(np.concatenate([part.numpy() for part in parts]))

    def where_equal(self, tensor: Tensor, value: int) -> Tensor:
        return torch.from_numpy(np.flatnonzero(tensor.numpy() == value))

    def has_zero(self, tensor: Tensor) -> bool:
        return not raw_array(tensor).min()

    def sorted_ids(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(np.sort(raw_array(ids)).astype(np.int64))

    def aside(self, *, after_caller: bool = False) -> contextlib.AbstractContextManager[Any]:
        return _AS_IS

    def send_to_host(self, indices: Tensor) -> Callable[[], Array]:
        return indices.numpy

    def hand_over(self, tensor: Tensor) -> Callable[[], Tensor]:
        return lambda: tensor
