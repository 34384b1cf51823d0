"""The interface under all samplers: an order describes a sequence of indices, and a stream computes it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.streams.base import RankSlice
from gpusampler.streams.columns import Loading, UserArray


class Stream(Protocol):
    """An order that is bound to a backend. It holds whatever tables the kernels need, on that device."""

    backend: Backend


class IndexStream(Stream, Protocol):
    """A stream that has one index at each position."""

    def fill(self, out: Tensor, seed: int, epoch: int, rank_slice: RankSlice) -> None:
        """Write the indices at a rank's positions, without waiting for the device.

        Streams that go on from epoch to epoch count positions from the first, and ignore `epoch`.
        """


S_co = TypeVar("S_co", bound=Stream, covariant=True)


class Order(ABC, Generic[S_co]):
    """An immutable description of which item stands at which position. It knows no device, and it pickles."""

    in_place: ClassVar[bool] = False
    """Whether its stream changes as it is used, on the caller's CUDA stream, and so cannot be built again."""
    binds_early: ClassVar[bool] = False
    """Whether its sampler needs the stream at once. While the GPU is undecided, the host then builds it."""

    @property
    def arrays(self) -> Sequence[UserArray]:
        """The user's arrays that it reads."""
        return ()

    @property
    def bytes_a_sample(self) -> int:
        """What its stream takes at its peak, beside the arrays themselves."""
        return 0

    @property
    def keeps_arrays(self) -> bool:
        """Whether its stream keeps copies of the arrays."""
        return False

    def bytes_needed(self, device: torch.device) -> int:
        """Return the least free memory with which it can be bound and drawn from."""
        copied = [array.data for array in self.arrays if self.keeps_arrays or array.data.device != device]
        samples = max((len(array.data) for array in self.arrays), default=0)
        return sum(data.nbytes for data in copied) + samples * self.bytes_a_sample

    @abstractmethod
    def bind(self, loading: Loading) -> S_co:
        """Build the stream on `loading.backend`, or refuse the input. It may wait for the device."""

    def check(self, loading: Loading) -> None:
        """Refuse now, on the host, what `bind` would refuse later. Loading an array checks its values."""
        loading.columns(self.arrays)
