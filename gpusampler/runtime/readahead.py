"""Draws blocks of indices ahead of their use, and cuts them into the batches that an iterator hands out.

Batches may all have one size, or each its own. Without batching, each int counts as a batch.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from gpusampler.backends import forks
from gpusampler.streams.base import RankSlice
from gpusampler.streams.order import IndexStream, Stream

FIRST_BLOCK = 256
_GROWTH = 4
_INTS_AT_ONCE = 4096  # Python ints made in a row stay in the cache until they are used
_TENSORS_AT_ONCE = 128

S = TypeVar("S", bound=Stream)
Handful = list[Any] | tuple[Any, ...]
"""A few batches in a row, ready to be handed out."""
Sizes = int | list[int] | None
"""The size of all batches but perhaps the last, or of each; None if the indices are not batched."""


class Block(NamedTuple):
    """The indices of `batches` batches in a row, on the device."""

    indices: Tensor
    sizes: Sizes
    batches: int


@dataclass
class EvenDraw:
    """`indices` of a rank's indices, as ints or in batches of `batch`, of which the last may be short."""

    seed: int
    epoch: int
    rank_slice: RankSlice
    indices: int
    batch: int | None = None

    @property
    def batches(self) -> int:
        return -(-self.indices // (self.batch or 1))

    def __call__(self, stream: IndexStream, first: int, wanted: int) -> Block:
        """Queue about `wanted` indices, from batch number `first` on."""
        unit = self.batch or 1
        count = min(max(wanted // unit, 1), self.batches - first)
        out = stream.backend.empty(min(count * unit, self.indices - first * unit))
        if count:
            origin, run, stride, skip = self.rank_slice
            stream.fill(out, self.seed, self.epoch, RankSlice(origin, run, stride, skip + first * unit))
        return Block(out, self.batch, count)


def read_ahead(
    using: Callable[[], AbstractContextManager[S]],
    draw: Callable[[S, int, int], Block],
    count: int,
    *,
    on_device: bool,
    first_block: int | None = None,
) -> Iterator[Handful]:
    """Yield `count` batches, a few at a time. While one block is used, a GPU draws the next.

    `using()` lends the stream, and `draw` is called as an `EvenDraw` is. Blocks start small, so that the
    first index comes at once, and grow, so that launches are few.
    """

    def start(first: int, wanted: int) -> tuple[Callable[[], Any], Sizes, int, int, bool]:
        with using() as stream:
            backend, block = stream.backend, draw(stream, first, wanted)
            arrival = backend.hand_over(block.indices) if on_device else backend.send_to_host(block.indices)
        following = min(max(wanted, block.indices.numel()) * _GROWTH, backend.largest_block)
        return arrival, block.sizes, first + block.batches, following, backend.queues_work

    first, wanted, coming, generation = 0, first_block or FIRST_BLOCK, None, forks.generation
    while first < count:
        if coming is None or generation != forks.generation:  # a parent's device never delivers to its child
            coming = start(first, wanted)
        arrival, sizes, first, wanted, early = coming
        indices = arrival()
        coming, generation = start(first, wanted) if early and first < count else None, forks.generation
        yield from _cut(indices, sizes)


def _cut(indices: Any, sizes: Sizes) -> Iterator[Handful]:
    """Yield the ints, lists of ints or tensors of an array or a tensor, a few at a time."""
    if sizes is None:
        ints = memoryview(indices)  # its `tolist` is faster than NumPy's
        for first in range(0, len(ints), _INTS_AT_ONCE):
            yield ints[first : first + _INTS_AT_ONCE].tolist()
    elif isinstance(sizes, int):
        yield from _cut_evenly(indices, sizes)
    elif isinstance(indices, Tensor):
        yield indices.split(sizes)
    else:
        ints, bounds = memoryview(indices), itertools.pairwise(itertools.accumulate(sizes, initial=0))
        at_once = max(1, _INTS_AT_ONCE * len(sizes) // len(ints))
        while some := [ints[a:b].tolist() for a, b in itertools.islice(bounds, at_once)]:
            yield some


def _cut_evenly(indices: Any, batch: int) -> Iterator[Handful]:
    tensors, whole = isinstance(indices, Tensor), len(indices) // batch * batch
    rows = indices[:whole].reshape(-1, batch)
    at_once = _TENSORS_AT_ONCE if tensors else max(1, _INTS_AT_ONCE // batch)
    for first in range(0, len(rows), at_once):
        some = rows[first : first + at_once]
        yield some.unbind() if tensors else memoryview(some).tolist()
    if whole < len(indices):
        yield [indices[whole:] if tensors else indices[whole:].tolist()]
