"""Epochs that end with their last item."""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from torch import Tensor

from gpusampler.backends.base import Array
from gpusampler.blend.state import Dealt
from gpusampler.blend.stream import EVERY_SLOT, BlendStream
from gpusampler.deals.rotated import Deal, Seats, parts_of
from gpusampler.items.base import Drawn
from gpusampler.runtime.readahead import Block


@dataclass(frozen=True)
class Spread(Deal):
    """Spreads each short step at the end of an exact epoch over all its batches. `usual` deals the others.

    Rows of 6, 2 and 3 samples become four batches of 3, 3, 2 and 3.
    """

    usual: Deal

    def identity(self, stream: BlendStream) -> str:
        return ", ".join(filter(None, ["exact_epochs", self.usual.identity(stream)]))

    def dealt(self, stream: BlendStream, step: int) -> Dealt:
        epoch = stream.history.sizes.epoch_of(step)
        assert epoch
        order = (
            f"spread over {self.batches}"
            if stream.history.sizes.is_short(step)
            else self.usual.dealt(stream, step).order
        )
        return Dealt(order, "epoch", epoch.start, epoch.stop)

    def stretch(self, stream: BlendStream, step: int) -> range:
        return (
            range(step, step + 1) if stream.history.sizes.is_short(step) else self.usual.stretch(stream, step)
        )

    def draw(self, stream: BlendStream, seed: int, step: int, seats: Seats, count: int) -> Block:
        if not stream.history.sizes.is_short(step):
            return self.usual.draw(stream, seed, step, seats, count)
        indices, ends = _whole_step(stream, seed, step)
        starts, stops = (each[seats.first :: seats.stride][:count] for each in spread(ends, self.batches))
        return parts_of(stream, indices, starts, stops)

    def pick(self, stream: BlendStream, seed: int, step: int, seats: Seats, count: int) -> Drawn:
        return self.usual.pick(stream, seed, step, seats, count)

    def filler(self, stream: BlendStream, seed: int, step: int) -> range:
        samples = (
            int(_whole_step(stream, seed, step)[1][-1])
            if stream.history.sizes.is_short(step)
            else self.batches
        )
        return range(samples, self.batches)


def spread(ends: Array, batches: int) -> tuple[Array, Array]:
    """Return where each batch starts and stops among the samples of some items, given where those end."""
    items, bounds = len(ends), np.concatenate([[0], ends])
    if ends[-1] < batches:
        return (starts := np.arange(batches) % ends[-1]), starts + 1
    if items >= batches:
        cuts = bounds[np.arange(batches + 1) * items // batches]
    else:
        sizes, parts = np.diff(bounds).tolist(), [1] * items
        largest = sorted((Fraction(-size), item) for item, size in enumerate(sizes))
        for _ in range(batches - items):
            item = largest[0][1]
            parts[item] += 1
            heapq.heapreplace(largest, (Fraction(-sizes[item], parts[item]), item))
        pieces = zip(bounds.tolist(), sizes, parts, strict=False)
        cuts = np.array([*(first + size * i // n for first, size, n in pieces for i in range(n)), ends[-1]])
    return cuts[:-1], cuts[1:]


def _whole_step(stream: BlendStream, seed: int, step: int) -> tuple[Tensor, Array]:
    items = stream.history.sizes.at(step)[0]
    indices, ends = stream.expand(seed, stream.draw(seed, step, EVERY_SLOT, items))
    return indices, np.arange(1, items + 1) if ends is None else ends
