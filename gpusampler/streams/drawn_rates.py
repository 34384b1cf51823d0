"""The rates with which a step's samples were drawn."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gpusampler.streams.base import RankSlice
from gpusampler.streams.rates import RateStream


class DrawnRates:
    """Is made on the sampler's CUDA stream, and answers on the caller's without waiting.

    All laps that begin in one step have the same rates. So a step has at most two sets of them: the earlier,
    of a lap that began before it, and the later.
    """

    def __init__(self, stream: RateStream, step: int, own: RankSlice, batches: int) -> None:
        """`own` has this rank's positions from the step's start, and training has had so many batches."""
        backend, (self._n, slots, repeats) = stream.backend, stream.shape
        first, last = stream.lap_at(step * slots), stream.lap_at((step + 1) * slots - 1)
        self._backend, parts = backend, [first.rates]
        if last.rates is not first.rates:
            earlier, drawn = backend.empty(first.end - step * slots), backend.empty(batches * own.run)
            stream.fill(earlier, 0, 0, RankSlice(step * slots * repeats, 1, repeats))
            stream.fill(drawn, 0, 0, own)
            self._early_places = own.split(drawn, 0, first.end * repeats)[0].numel()
            parts += [last.rates, backend.sorted_ids(earlier), drawn.view(batches, -1)]
        self._arrivals = [backend.hand_over(part) for part in parts]

    def of(self, ids: Tensor) -> Tensor:
        rates, *turn = (arrival() for arrival in self._arrivals)
        inside = ids.clamp(0, self._n - 1)
        found = rates.index_select(0, inside)
        if turn:
            later_rates, earlier, drawn = turn
            found = torch.where(
                self._are_later(ids, earlier, drawn), later_rates.index_select(0, inside), found
            )
        return found.view(torch.float32).masked_fill_(inside != ids, math.nan)

    def _are_later(self, ids: Tensor, earlier: Tensor, drawn: Tensor) -> Tensor:
        """Go by place if the ids are one of the batches `drawn`, and otherwise by who is among `earlier`."""
        later = earlier.index_select(0, self._backend.search(earlier, ids).sub_(1).clamp_(0)) != ids
        if len(ids) == drawn.shape[1]:
            places = (drawn == ids).all(1, keepdim=True).repeat(1, len(ids))
            places.view(-1)[: self._early_places].zero_()
            later |= places.any(0)
        return later
