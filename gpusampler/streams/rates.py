"""Which updates each lap of rates is planned from, and the state that goes on from any recent step."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.streams.base import RankSlice
from gpusampler.streams.columns import Loading, UserArray, refuse
from gpusampler.streams.order import Order
from gpusampler.streams.rate_laps import RatedLap, RatedLaps, Shape
from gpusampler.streams.rate_updates import RATE_RULE, Arrival, UpdateLog, raise_fault


class SavedLap(NamedTuple):
    """All that a lap and the later ones depend on, on the host."""

    seed: int
    number: int
    start: int
    rates: Array
    credits: Array  # as the lap begins
    next_rates: Array  # with the updates so far that the next lap is planned from
    pending: Array  # of `rate_updates.ENTRY`


class RateStream:
    """Plans each lap when a draw first reaches it, and keeps the laps of training's last `lag` steps.

    It works on the sampler's own CUDA stream, which waits for training's only at updates `lag` steps old.
    """

    def __init__(self, backend: Backend, shape: Shape, lag: int) -> None:
        self.backend, self.shape, self._lag = backend, shape, lag

    def begin(self, seed: int, rates: Tensor | float) -> None:
        table = self.backend.zeros(sig.STRIPE * self.shape.stripes, torch.int32)
        own = table.view(torch.float32)[: self.shape.n]
        if isinstance(rates, Tensor):
            own.copy_(rates)
        else:
            own.fill_(rates)
        laps = RatedLaps(self.backend, self.shape, seed, table)
        self._restart(laps, self.backend.copy(table), UpdateLog(self.backend))

    def load(self, saved: SavedLap) -> None:
        rates, credits = self._table(saved.rates), self._table(saved.credits)
        laps = RatedLaps(self.backend, self.shape, saved.seed, rates, credits, saved.number, saved.start)
        log = UpdateLog.of(self.backend, self.shape.n, saved.pending)
        self._restart(laps, self._table(saved.next_rates), log)

    def _table(self, array: Array) -> Tensor:
        padded = np.pad(array.view(np.int32), (0, -len(array) % sig.STRIPE))
        return self.backend.take(torch.from_numpy(padded))

    def _restart(self, laps: RatedLaps, coming: Tensor, log: UpdateLog) -> None:
        self._laps, self._log = laps, log
        self._coming = coming  # the rates of the next lap to be planned, as far as they are known
        self._applied = -math.inf  # the last step whose updates are in them
        self._changed = True  # they may differ from the last lap's

    def save(self, step: int) -> SavedLap:
        """Return the state of a run whose last batch was of this step. Waits for the device."""
        lap = self.lap_at(step * self.shape.slots)
        due = lap.end // self.shape.slots - self._lag
        # The step's own entries stay pending in any case, since a larger rate may yet compete with them.
        return self._saved(lap, min(step, due), self._log.entries(min(step - 1, due), step))

    def _saved(self, lap: RatedLap, due: float, pending: Array) -> SavedLap:
        def on_host(table: Tensor, dtype: type = np.float32) -> Array:
            return table[: self.shape.n].cpu().numpy().view(dtype).copy()

        if lap is self._laps.kept[-1]:
            coming = self.backend.copy(self._coming)
            self._log.apply(coming, self._applied, due)
        else:
            coming = self._laps.numbered(lap.number + 1).rates
        tables = on_host(lap.rates), on_host(self._laps.credits(lap), np.int32), on_host(coming)
        return SavedLap(self._laps.seed, lap.number, lap.start, *tables, pending)

    def __getstate__(self) -> tuple[Backend, Shape, int, SavedLap]:
        with self.backend.aside():
            saved = self._saved(self._laps.kept[0], -math.inf, self._log.entries(-math.inf, math.inf))
        return self.backend, self.shape, self._lag, saved

    def __setstate__(self, state: tuple[Backend, Shape, int, SavedLap]) -> None:
        self.backend, self.shape, self._lag, saved = state
        with self.backend.aside():
            self.load(saved)

    def add(self, step: int, update: Arrival) -> None:
        """Take an update of a step. If that step is closed, as it may be after a peek, it counts as later."""
        self._log.add(int(max(step, self._applied + 1)), update)
        self.advance(step)

    def advance(self, step: int) -> None:
        """Note that training has reached a step, and let go of what it can no longer return to."""
        slots, kept = self.shape.slots, self._laps.kept
        self._apply(min(step, kept[-1].end // slots) - self._lag)
        while len(kept) > 1 and kept[0].end <= (step - self._lag) * slots:
            self._laps.forget_first()
        self._log.forget(min(step, kept[0].end // slots) - self._lag)

    def _apply(self, until: int) -> None:
        if until > self._applied:
            self._changed |= self._log.apply(self._coming, self._applied, until)
            self._applied = until

    @property
    def planned(self) -> int:
        """The first position that no lap has been planned for."""
        return self._laps.kept[-1].end * self.shape.repeats

    def fill(self, out: Tensor, seed: int, epoch: int, rank_slice: RankSlice) -> None:
        """Write the indices at a rank's positions. Waits for the size of each lap that it has to plan."""
        for lap in self._laps_until(rank_slice.position(out.numel() - 1) // self.shape.repeats):
            self._laps.fill(lap, out, rank_slice)

    def lap_at(self, slot: int) -> RatedLap:
        """Return the lap that has a slot, or the first lap for a slot before all."""
        return [*self._laps_until(slot)][-1]

    def _laps_until(self, slot: int) -> Iterator[RatedLap]:
        for place in itertools.count():
            if place == len(self._laps.kept):
                self._plan_next()
            yield (lap := self._laps.kept[place])
            if slot < lap.end:
                return

    def _plan_next(self) -> None:
        last = self._laps.kept[-1]
        self._apply(last.end // self.shape.slots - self._lag)
        faults = self.backend.send_to_host(self._log.faults)
        lap = self._laps.following(self._coming if self._changed else last.rates)
        if self._changed:
            self._coming = self.backend.copy(self._coming)
        self._laps.kept.append(lap)
        self._changed = False
        bad_id, bad_key = faults().tolist()
        if bad_id or bad_key:
            self._log.faults = self.backend.zeros(sig.FAULTS)
            raise_fault(self.shape.n, bad_id, bad_key, " in an earlier update(), which changed nothing")


@dataclass(frozen=True)
class RatedOrder(Order[RateStream]):
    """Laps by the rates as updates leave them. These are the first rates, of each sample or of all."""

    rates: UserArray | float
    shape: Shape
    lag: int
    seed: int
    in_place = True
    bytes_a_sample = 13

    @property
    def arrays(self) -> Sequence[UserArray]:
        return [self.rates] if isinstance(self.rates, UserArray) else []

    def check(self, loading: Loading) -> None:
        self._loaded(loading)

    def _loaded(self, loading: Loading) -> Tensor | float:
        if not isinstance(self.rates, UserArray):
            return self.rates
        column = loading.column(self.rates)
        if column.value_of(column.most) > sig.LARGEST_RATE:
            refuse(self.rates, RATE_RULE, self.rates.data.double() > sig.LARGEST_RATE)
        return column.values.data

    def bind(self, loading: Loading) -> RateStream:
        stream = RateStream(loading.backend, self.shape, self.lag)
        with loading.backend.aside(after_caller=True):
            stream.begin(self.seed, self._loaded(loading))
        return stream
