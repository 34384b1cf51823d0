"""The bases of the batch samplers that count in steps of one global batch."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import Sampler

from gpusampler import checks
from gpusampler.runtime import state as states
from gpusampler.runtime.cursor import Pass, Place
from gpusampler.runtime.global_batch import GlobalBatch
from gpusampler.runtime.ranks import Ranks
from gpusampler.runtime.readahead import Handful
from gpusampler.runtime.sampler import BaseSampler, check_seed
from gpusampler.runtime.sharding import DropLast
from gpusampler.streams.base import MAX_POSITION


class SteppedSampler(BaseSampler, Sampler[list[int]]):
    """Every step has `accumulation` batches on each rank, and a batch moves the position on by `stride`.

    With a stride of 1, positions count batches, which then may be of any size.
    """

    drop_last = DropLast()
    """Batches are always full, so there is never anything to drop."""
    _token_budget: int | None = None
    """The most tokens in one rank's batch, if a rule limits them."""
    _pads = False
    """Whether that counts padding."""

    def __init__(self, ranks: Ranks, seed: int, steps_per_epoch: int, accumulation: int, stride: int) -> None:
        self._steps_per_epoch, self._accumulation, self._stride = steps_per_epoch, accumulation, stride
        super().__init__(ranks, check_seed(seed), steps_per_epoch * accumulation * stride, advances=True)
        self._last_epoch = MAX_POSITION // self._epoch_length - 1

    @abstractmethod
    def _batches(self, start: Place, count: int, on_device: bool) -> Iterator[Handful]:
        """Yield this rank's next `count` batches, a few at a time."""

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_per_epoch

    @property
    def step(self) -> int:
        """The step of the next batch to be handed out. After a load, count on from here."""
        return self._step_at(self._cursor.saved()[0])

    @property
    def sampler(self) -> SteppedSampler:
        """This sampler: trainers look for `set_epoch` on `loader.batch_sampler.sampler`."""
        return self

    def __len__(self) -> int:
        """The number of batches in a whole epoch, `steps_per_epoch * grad_accum_steps`."""
        return self._steps_per_epoch * self._accumulation

    def __iter__(self) -> Iterator[list[int]]:
        return self._iterate(self._open_pass)

    def tensors(self) -> Iterator[Tensor]:
        """Iterate over the same batches as int64 tensors on the device, which training never waits for."""
        return self._iterate(functools.partial(self._open_pass, on_device=True))

    def _open_pass(self, start: Place, on_device: bool = False) -> tuple[Pass, Iterator[Handful]]:
        checks.integer("epoch", start.epoch, 0, self._last_epoch)
        count = (self._epoch_length - start.position) // self._stride
        return Pass(start, self._epoch_length, self._stride, count), self._batches(start, count, on_device)

    def _step_at(self, place: Place) -> int:
        return place.epoch * self._steps_per_epoch + place.position // (self._stride * self._accumulation)

    def _seek(self, step: int) -> None:
        step = checks.integer("step", step, 0, (self._last_epoch + 1) * self._steps_per_epoch - 1)
        epoch, within = divmod(step, self._steps_per_epoch)
        self._cursor.seek(epoch, within * self._accumulation * self._stride)


class FixedBatchSampler(SteppedSampler):
    """All its batches have one size, and its positions count samples."""

    def __init__(
        self,
        n: int,
        batch_size: int,
        grad_accum_steps: int,
        steps_per_epoch: int | None,
        ranks: Ranks,
        seed: int,
    ) -> None:
        self._n, self._batch = n, GlobalBatch.of(batch_size, grad_accum_steps, ranks)
        steps = self._batch.steps_per_epoch(steps_per_epoch, n)
        super().__init__(ranks, seed, steps, self._batch.accumulation, self._batch.micro_batch)

    @property
    def batch_size(self) -> int:
        return self._batch.batch_size

    def _config(self) -> dict[str, Any]:
        return {
            "samples": self._n,
            "global_batch": self._batch.size,
            "steps_per_epoch": self._steps_per_epoch,
        }

    def _agreement(self) -> dict[str, Any]:
        return {**super()._agreement(), "batch_size": self.batch_size}

    def _restore(self, state: Mapping[str, Any]) -> tuple[Place, bool]:
        states.check_config(state, self._config(), self._batch.advice(state.get("global_batch")))
        place, steered = states.read_place(state, self._epoch_length, self._last_epoch)
        self._batch.check_boundary(place.position)
        return place, steered
