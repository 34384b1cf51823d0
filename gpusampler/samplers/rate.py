"""Sampling in laps, in each of which a sample comes as often as a rate says that training may change."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusampler import checks
from gpusampler.arrays import as_column, is_sized
from gpusampler.backends import signatures as sig
from gpusampler.misuse import DatasetLengths, length_of
from gpusampler.runtime.cursor import Place
from gpusampler.runtime.global_batch import GlobalBatch
from gpusampler.runtime.placement import Device, Placement
from gpusampler.runtime.ranks import Ranks
from gpusampler.runtime.readahead import EvenDraw, Handful, read_ahead
from gpusampler.runtime.sampler import check_seed
from gpusampler.runtime.stepped import FixedBatchSampler
from gpusampler.samplers import rate_state, updates
from gpusampler.schedules import is_series
from gpusampler.streams.columns import UserArray
from gpusampler.streams.drawn_rates import DrawnRates
from gpusampler.streams.rate_laps import Shape
from gpusampler.streams.rate_updates import RATE_RULE, raise_fault, record
from gpusampler.streams.rates import RatedOrder, RateStream

_MAX_SAMPLES = 2**40
_SUMMED_AT_ONCE = 1 << 20


class RateSampler(FixedBatchSampler):
    """Shows a sample of rate r floor(r) or ceil(r) times in each shuffled lap, and r times on average.

    So a rate of 1/8 brings a sample back every eighth lap, and 0 never. A pass always goes on from the last
    batch, whatever its epoch, and there is no `seek`.

    Args:
        data: The dataset, or its length.
        rates: The first rate of each sample, or one for all, from 0 to 2^20. They are kept as float32.
        repeats: Give each drawn sample this many times in a row in the global batch.
        lag: A lap is planned from the updates made at least this many steps before it begins. It must
            exceed the steps that a `Loader` fetches ahead, and then workers change no index.
        steps_per_epoch: By default, as many as the sum of the first rates fills.

    The other arguments are `CurriculumSampler`'s.
    """

    _kind = "rate"
    _placement: Placement[RateStream]

    def __init__(
        self,
        data: Any,
        *,
        rates: Any = 1.0,
        batch_size: int,
        repeats: int = 1,
        lag: int = 10,
        grad_accum_steps: int = 1,
        steps_per_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        seed: int = 0,
        device: Device = None,
    ) -> None:
        n = checks.integer("data", length_of("data", data) if is_sized(data) else data, 1, _MAX_SAMPLES)
        _warn_of_rates_as(data)
        self._dataset_lengths = DatasetLengths([(data, n)] if is_sized(data) else [])
        self._repeats, self._lag = checks.integer("repeats", repeats, 1), checks.integer("lag", lag, 1)
        first, ranks = _first_rates(rates, n), Ranks.find(rank, world_size, group)
        batch = GlobalBatch.of(batch_size, grad_accum_steps, ranks)
        self._shape = Shape(n=n, slots=batch.drawn(self._repeats), repeats=self._repeats)
        self._placement = Placement(device, RatedOrder(first, self._shape, self._lag, check_seed(seed)))
        if steps_per_epoch is None:
            steps_per_epoch = max(-(-_rounded_sum(first, n) // self._shape.slots), 1)
        super().__init__(n, batch_size, grad_accum_steps, steps_per_epoch, ranks, seed)
        self._drawn = 0  # all ranks' positions that have been handed out, to training or to a loader
        self._reader: object = None  # stands for the one block of batches that goes on from there

    def update(self, indices: Any, rates: Any) -> None:
        """Give some samples new rates, without waiting for the device. NaN leaves a rate as it is.

        The update belongs to the step of the last batch that training received. Of a step's rates for one
        sample, the largest wins. With several ranks this is a collective: each passes up to `batch_size`
        entries, or else all pass equally many.

        An update with a rate or an index out of range changes nothing, and raises `ValueError`: at once on
        the CPU, and on a GPU when the first lap that it was due for is planned.
        """
        backend = self._placement.stream.backend
        if is_series(rates):  # whose NaN would count as a missing value
            rates = rates.to_numpy(np.float64, na_value=np.nan)
        ids, values = updates.joined(backend, self._ranks, self.batch_size, indices, "rates", rates)
        update = record(backend, self._n, ids, values)
        with self._placement.using() as stream:
            stream.add(self._last_step(self._received()), update)

    def rates(self, indices: Any) -> Tensor:
        """Return the rates with which the current batch's samples were drawn, as float32 on the device.

        It takes any other samples too. If a step has a sample from two laps, each place of a whole batch gets
        its own lap's rate, and other indices get the earlier. On a GPU, an index out of range gets NaN.
        """
        backend, received = self._placement.stream.backend, self._received()
        ids = updates.as_ids(backend, indices)
        if not backend.queues_work and len(outside := ids[(ids < 0) | (ids >= self._n)]):
            raise_fault(self._n, int(outside[0]), 0)
        step = self._last_step(received)
        own = self._batch.rank_slice(step * self._batch.size)
        with self._placement.using() as stream:
            drawn_rates = DrawnRates(stream, step, own, (received - step * self._batch.size) // self._stride)
        return drawn_rates.of(ids)

    def stats(self) -> dict[str, float]:
        """Return figures of the current batch's lap for a logger, without any collective.

        `"lap"` is its number, `"lap_size"` the samples that it draws, and `"resting"` the share of all
        samples that it leaves out.
        """
        with self._placement.using() as stream:
            lap = stream.lap_at((self._received() - 1) // self._repeats)
        return {"lap": float(lap.number), "lap_size": float(lap.size), "resting": lap.resting / self._n}

    def _received(self) -> int:
        """Return the position after the last batch that training received."""
        return self._drawn - self._cursor.ahead * self._stride

    def _last_step(self, position: int) -> int:
        return (position - 1) // self._batch.size

    def _check_fetch_ahead(self, batches: int) -> None:
        if (needed := -(-batches // self._accumulation) + 1) > self._lag:
            raise ValueError(
                f"lag must be at least {needed}, since the loader fetches {batches} batches ahead, and a lap "
                f"would be planned before its updates are made; found {self._lag}. Pass lag={needed}, or use "
                "fewer workers or a smaller prefetch_factor"
            )

    def _batches(self, start: Place, count: int, on_device: bool) -> Iterator[Handful]:
        # If a pass was left inside a step, that step begins again, so that steps stay the optimizer's.
        self._move_to(self._drawn - (self._drawn - start.position) % self._batch.size)
        while count:
            reader = self._reader = object()
            for batch in self._within_the_lap(count, on_device):
                self._drawn, count = self._drawn + self._stride, count - 1
                yield (batch,)
                if self._reader is not reader:
                    break

    def _within_the_lap(self, most: int, on_device: bool) -> Iterator[Any]:
        """Yield the next batches that need no new lap, or else the one batch that does."""
        self._check_fetch_ahead(self._cursor.ahead)
        with self._placement.using() as stream:
            stream.advance(self._last_step(self._received()))
            count = min(max((stream.planned - self._drawn) // self._stride, 1), most)
        draw = EvenDraw(0, 0, self._batch.rank_slice(self._drawn), count * self.batch_size, self.batch_size)
        for batches in read_ahead(self._placement.using, draw, count, on_device=on_device):
            yield from batches

    def _move_to(self, position: int) -> None:
        self._drawn, self._reader = position, None

    def _take_back(self, batches: int) -> None:
        self._move_to(self._drawn - batches * self._stride)

    def _config(self) -> dict[str, Any]:
        return {**super()._config(), "repeats": self._repeats}

    def _state_at(self, place: Place, steered: bool) -> dict[str, Any]:
        """The state holds copies of the rates and credits on the CPU, so this waits for the device."""
        drawn = self._drawn - self._cursor.drawn_beyond(place, self._stride) * self._stride
        with self._placement.using() as stream:
            saved = stream.save(self._last_step(drawn))
        return {**super()._state_at(place, steered), "drawn": drawn, **rate_state.write(saved)}

    def _restore(self, state: Mapping[str, Any]) -> tuple[Place, bool]:
        place, steered = super()._restore(state)
        drawn, saved = rate_state.read(state, place.seed, self._shape)
        self._batch.check_boundary(drawn)
        with self._placement.using() as stream:
            stream.load(saved)
        self._move_to(drawn)
        return place, steered

    def _agreement(self) -> dict[str, Any]:
        state = self._state_at(*self._cursor.saved())
        own = {"lag": self._lag, "drawn": state["drawn"], "rates": rate_state.digest(state)}
        return {**super()._agreement(), **own}


def _warn_of_rates_as(data: Any) -> None:
    first: Any = data[0] if isinstance(data, list | tuple | np.ndarray | Tensor) and is_sized(data) else None
    if isinstance(first.item() if getattr(first, "ndim", None) == 0 else first, float):
        warnings.warn(
            "data holds floats, but only its length is used; if they are the rates, pass them as "
            "RateSampler(len(rates), rates=rates)",
            stacklevel=3,
        )


def _first_rates(rates: Any, n: int) -> UserArray | float:
    if isinstance(rates, int | float) or getattr(rates, "ndim", 1) == 0:
        if (rate := float(checks.positive("rates", rates))) > sig.LARGEST_RATE:
            raise ValueError(f"rates must {RATE_RULE}; found {rate}")
        return rate
    array = as_column("rates", rates)._replace(weights=True)
    if len(array.data) != n:
        raise ValueError(f"rates must have one entry for each of the {n} samples; found {len(array.data)}")
    return array


def _rounded_sum(rates: UserArray | float, n: int) -> int:
    """Return the sum of the rates in fixed point, to the nearest whole number."""

    def exact(part: Tensor) -> int:
        fixed = (part.float() * 2.0**32).long()
        return (int((fixed >> 32).sum()) << 32) + int((fixed & 0xFFFFFFFF).sum())

    if isinstance(rates, UserArray):
        total = sum(map(exact, rates.data.split(_SUMMED_AT_ONCE)))
    else:
        total = n * exact(torch.tensor(rates, device="cpu", dtype=torch.float32))
    return (total + 2**31) >> 32
