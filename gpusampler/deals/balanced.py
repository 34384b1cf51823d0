"""Ranks that finish together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gpusampler.backends import signatures as sig
from gpusampler.blend.members import NEVER
from gpusampler.blend.state import Dealt
from gpusampler.blend.stream import EVERY_SLOT, BlendStream
from gpusampler.deals.rotated import Deal, Seats
from gpusampler.items.base import Drawn
from gpusampler.streams.base import Purpose
from gpusampler.streams.sorting import gather


class _Sorted(NamedTuple):
    """The items of some whole stretches of `length` steps, and for each stretch their order by cost."""

    steps: range
    length: int
    drawn: Drawn
    order: Tensor


@dataclass(frozen=True)
class Balanced(Deal):
    """Sorts the items of each stretch of `steps` steps by cost, and deals neighbours across the ranks.

    The costs 9, 1, 8, 2 in two steps on two ranks become the steps 1, 2 and 8, 9, in either order. Stretches
    count from `origin`, or from the start of each exact epoch.
    """

    steps: int
    origin: int = 0

    def identity(self, stream: BlendStream) -> str:
        return self._text(stream) if self.steps > 1 else ""

    def dealt(self, stream: BlendStream, step: int) -> Dealt:
        stretch = self.stretch(stream, step)
        return Dealt(self._text(stream), "stretch" * (self.steps > 1), stretch.start, stretch.stop)

    def stretch(self, stream: BlendStream, step: int) -> range:
        alike = self._alike(stream, step)
        first = step - (step - alike.start) % self.steps
        return range(first, min(first + self.steps, alike.stop))

    def pick(self, stream: BlendStream, seed: int, step: int, seats: Seats, count: int) -> Drawn:
        backend, each = stream.backend, self.slots_a_batch(stream, step)
        last = step + (seats.first + (count - 1) * seats.stride) // self.batches
        known = stream.notes.get(_Sorted)
        if known is None or known[0] != (self, seed) or step not in known[1].steps:
            known = stream.notes[_Sorted] = (self, seed), self._sort(stream, seed, step, last)
        steps, length, drawn, order = known[1]
        seats = seats._replace(first=seats.first + (step - steps.start) * self.batches)
        places = backend.empty(min(count, seats.before(len(steps) * self.batches)) * each)
        kernel = sig.DealSorted(
            places,
            order,
            seats.slots(each).for_kernel(),
            batch=sig.Divisor.of(each),
            ranks=sig.Divisor.of(self.world_size),
            batches=sig.Divisor.of(self.accumulation),
            steps=sig.Divisor.of(length),
            position=stream.history.position(steps.start),
            seed=seed,
            domain=Purpose.STRETCH.domain(),
        )
        backend.launch(kernel, len(places))
        return Drawn(*[gather(backend, sig.Values.of(part), places) for part in drawn if part is not None])

    def _sort(self, stream: BlendStream, seed: int, step: int, last: int) -> _Sorted:
        """Sort a step's stretch, and as many as make one block of the later ones up to the step `last`."""
        first, length = (stretch := self.stretch(stream, step)).start, len(stretch)
        items, room = length * stream.history.sizes.at(step)[0], self._alike(stream, step).stop - first
        count = min(
            (last - first) // length + 1, room // length, max(stream.backend.largest_block // items, 1)
        )
        drawn = stream.draw(seed, first, EVERY_SLOT, count * items)
        order = stream.backend.order(stream.costs(drawn).view(count, items))
        return _Sorted(range(first, first + count * length), length, drawn, order)

    def _alike(self, stream: BlendStream, step: int) -> range:
        """Return the steps from which stretches count, up to where a step's size or its epoch ends."""
        epoch = stream.history.sizes.epoch_of(step) or range(self.origin, NEVER)
        return range(epoch.start, min(epoch.stop, stream.history.sizes.at(step)[1]))

    def _text(self, stream: BlendStream) -> str:
        return f"balance={self.steps} by the lengths {stream.lengths_digest}"
