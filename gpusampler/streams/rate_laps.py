"""Laps laid end to end, in each of which a sample comes as often as its rate says.

With the rates [2, 0.5, 0], a lap is a shuffle of [0, 0] or, every other time, of [0, 0, 1]. A *slot* is one
place in this sequence, and takes `repeats` positions.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.streams.base import Purpose, RankSlice, random_bits

MOST_LAPS_A_STEP = 1000


class Shape(NamedTuple):
    n: int
    slots: int  # in a step
    repeats: int

    @property
    def stripes(self) -> int:
        return -(-self.n // sig.STRIPE)


class RatedLap(NamedTuple):
    number: int
    start: int  # its first slot
    size: int
    resting: int  # the samples that it does not show
    rates: Tensor  # never written to, so laps with no update between them share one

    @property
    def end(self) -> int:
        return self.start + self.size


class _Head(NamedTuple):
    """What it takes to draw from one lap."""

    number: int
    credits: Tensor  # as that lap begins
    ends: Tensor


class RatedLaps:
    """Some laps in a row. Only one's credits are kept, since the others' follow from them and the rates."""

    _head: _Head

    def __init__(
        self,
        backend: Backend,
        shape: Shape,
        seed: int,
        rates: Tensor,
        credits: Tensor | None = None,
        number: int = 0,
        start: int = 0,
    ) -> None:
        """Plan the first of them, by default the run's first."""
        self._backend, self._shape, self.seed = backend, shape, seed
        self.kept = [self._plan(number, start, rates, self._moved(rates, credits, 0), opens_step=True)]

    def following(self, rates: Tensor) -> RatedLap:
        """Return the lap that these rates would give after the last. Waits for its size."""
        last, slots = self.kept[-1], self._shape.slots
        credits = self._moved(last.rates, self.credits(last), 1)
        return self._plan(last.number + 1, last.end, rates, credits, last.start // slots < last.end // slots)

    def numbered(self, number: int) -> RatedLap:
        return self.kept[number - self.kept[0].number]

    def forget_first(self) -> None:
        if self._head.number == self.kept[0].number:
            self.credits(self.kept[1])
        del self.kept[0]

    def credits(self, lap: RatedLap) -> Tensor:
        """Move the head to a lap, and return the credits as that begins."""
        while (number := self._head.number) != lap.number:
            way = 1 if number < lap.number else -1
            credits = self._moved(self.numbered(min(number, number + way)).rates, self._head.credits, way)
            self._head = _Head(number + way, credits, self._ends(self.numbered(number + way).rates, credits))
        return self._head.credits

    def fill(self, lap: RatedLap, out: Tensor, rank_slice: RankSlice) -> None:
        """Write the indices at those of a rank's positions that lie in a lap."""
        repeats = self._shape.repeats
        out, rank_slice = rank_slice.split(out, lap.start * repeats, lap.end * repeats)
        if not out.numel():
            return
        accounts = sig.Accounts(lap.rates, self.credits(lap))
        order = sig.Permutation(lap.size, *random_bits(self.seed, Purpose.RATED_LAP.domain(), lap.number))
        places = rank_slice.for_kernel(lap.start * repeats), sig.Divisor.of(repeats)
        kernel = sig.DrawLap(out, *places, order, accounts, self._head.ends, self._shape.stripes)
        self._backend.launch(kernel, out.numel(), work=4 * out.numel())

    def _plan(self, number: int, start: int, rates: Tensor, credits: Tensor, opens_step: bool) -> RatedLap:
        ends, (n, slots, _) = self._ends(rates, credits), self._shape
        size, shown = self._totals(ends)
        left = slots - start % slots
        if opens_step and size < left:  # A step's laps all have the same rates, so this foresees them all.
            reach = self._totals(self._ends(rates, credits, MOST_LAPS_A_STEP))[0]
            if reach < left:
                raise ValueError(
                    f"rates must be large enough to fill a step in {MOST_LAPS_A_STEP:,} laps; found that so "
                    f"many give {reach:,} of the {left:,} samples that step {start // slots:,} needs. Keep "
                    "the rates above some floor"
                )
        self._head = _Head(number, credits, ends)
        return RatedLap(number, start, size, n - shown, rates)

    def _moved(self, rates: Tensor, credits: Tensor | None, laps: int) -> Tensor:
        out = self._backend.empty(rates.numel(), torch.int32)
        kernel = sig.MoveCredits(out, sig.Accounts(rates, credits), laps, self.seed, Purpose.CREDIT.domain())
        self._backend.launch(kernel, out.numel())
        return out

    def _ends(self, rates: Tensor, credits: Tensor, laps: int = 1) -> Tensor:
        """Return the running sums of the stripes' entries, and on from there, of their samples with any."""
        stripes = self._shape.stripes
        ends = self._backend.empty(2 * stripes)
        kernel = sig.CountStripes(ends, sig.Accounts(rates, credits), stripes, laps)
        self._backend.launch(kernel, stripes, work=self._shape.n)
        self._backend.accumulate(ends)
        return ends

    def _totals(self, ends: Tensor) -> tuple[int, int]:
        entries, both = self._backend.send_to_host(ends.view(2, -1)[:, -1].contiguous())().tolist()
        return entries, both - entries
