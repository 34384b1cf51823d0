"""Draws blocks of indices ahead of their use, and cuts them into what an iterator hands out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from gpusampler.backends import forks
from gpusampler.streams.base import Share, Stream

FIRST_BLOCK = 256
_GROWTH = 4
_INTS_AT_ONCE = 4096  # Python ints made in a row stay in the cache until they are used
_TENSORS_AT_ONCE = 128

Items = list[Any] | tuple[Any, ...]


class Draw(NamedTuple):
    """`count` indices of a rank, as ints or in batches of `batch`, of which the last may be short."""

    seed: int
    epoch: int
    share: Share
    count: int  # type: ignore[assignment]
    batch: int | None = None
    on_device: bool = False


def start_block(stream: Stream, draw: Draw, first: int, count: int) -> Callable[[], Any]:
    """Queue a block beside the caller's work. The function returned gives it, as a tensor or an array."""
    backend = stream.backend
    with backend.aside():
        block = backend.empty(count)
        if count:
            stream.fill(block, draw.seed, draw.epoch, draw.share._replace(skip=draw.share.skip + first))
        return backend.hand_over(block) if draw.on_device else backend.send_to_host(block)


def read_ahead(stream: Callable[[], Stream], draw: Draw) -> Iterator[Items]:
    """Yield all items of a draw, a few at a time. While one block is used, the next is under way.

    Blocks start small, so that the first index comes at once, and grow, so that launches are few.
    """
    if not draw.count:
        return
    unit, first, size = draw.batch or 1, 0, FIRST_BLOCK
    count = min(max(size // unit, 1) * unit, draw.count)
    coming, generation = start_block(stream(), draw, first, count), forks.generation
    while count:
        if generation != forks.generation:  # the parent's device will never deliver to this child
            coming = start_block(stream(), draw, first, count)
        block, first, source = coming(), first + count, stream()
        size = min(max(size, count) * _GROWTH, source.backend.largest_block)
        if count := min(max(size // unit, 1) * unit, draw.count - first):
            coming, generation = start_block(source, draw, first, count), forks.generation
        yield from cut(block, draw.batch)


def cut(block: Any, batch: int | None) -> Iterator[Items]:
    """Yield a block's ints, lists of ints or tensors, a few at a time."""
    if batch is None:
        ints = memoryview(block)  # its `tolist` is faster than NumPy's
        for first in range(0, len(ints), _INTS_AT_ONCE):
            yield ints[first : first + _INTS_AT_ONCE].tolist()
        return
    tensors, whole = isinstance(block, Tensor), len(block) // batch * batch
    rows = block[:whole].reshape(-1, batch)
    at_once = _TENSORS_AT_ONCE if tensors else max(1, _INTS_AT_ONCE // batch)
    for first in range(0, len(rows), at_once):
        some = rows[first : first + at_once]
        yield some.unbind() if tensors else memoryview(some).tolist()
    if whole < len(block):
        yield [block[whole:] if tensors else block[whole:].tolist()]
