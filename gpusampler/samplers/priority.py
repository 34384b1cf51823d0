"""Sampling by weights that change as training goes, with no step that waits for the GPU."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from gpusampler import checks
from gpusampler.arrays import as_column
from gpusampler.backends import signatures as sig
from gpusampler.runtime import state as states
from gpusampler.runtime.cursor import Place
from gpusampler.runtime.placement import Device, Placement
from gpusampler.runtime.ranks import Ranks
from gpusampler.runtime.readahead import Handful
from gpusampler.runtime.stepped import FixedBatchSampler
from gpusampler.samplers import updates
from gpusampler.samplers.index import weights_array
from gpusampler.streams.base import MAX_POSITION
from gpusampler.streams.columns import Column, summarize
from gpusampler.streams.sum_tree import PriorityOrder, SumTree


class PrioritySampler(FixedBatchSampler):
    """Draws with replacement from weights that `update` changes: hard examples, or prioritised replay.

    `sample`, `update` and `probabilities` run on the current CUDA stream, never wait for it, and can be
    captured in a CUDA graph after one ordinary call. Iterating draws from the same counter as `sample`.

    Args:
        weights: The first weight of each sample. The sampler keeps a copy.

    The other arguments are `CurriculumSampler`'s.
    """

    _kind = "priority"
    _placement: Placement[SumTree]

    def __init__(
        self,
        weights: Any,
        *,
        batch_size: int,
        grad_accum_steps: int = 1,
        steps_per_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        seed: int = 0,
        device: Device = None,
    ) -> None:
        array = as_column("weights", weights)._replace(weights=True)
        ranks = Ranks.find(rank, world_size, group)
        super().__init__(len(array.data), batch_size, grad_accum_steps, steps_per_epoch, ranks, seed)
        self._placement = Placement(device, PriorityOrder(array, self.seed))

    def sample(self) -> Tensor:
        """Return this rank's next batch, as int64 on the device."""
        self._ranks.confirm()
        return self._placement.stream.draw(
            self.batch_size, self.rank * self.batch_size, self._batch.micro_batch
        )

    def update(self, indices: Any, weights: Any) -> None:
        """Set the weights of some samples, to their losses, say.

        With several ranks this is a collective, and all end up with the same weights. Each passes up to
        `batch_size` entries, or else all pass equally many. Of entries for one sample the last wins, in
        rank order. An entry that is NaN, infinite, negative or out of range is skipped, and a warning
        says so when something next crosses to the host.
        """
        self._ranks.confirm()
        tree = self._placement.stream
        tree.update(*updates.joined(tree.backend, self._ranks, self.batch_size, indices, "weights", weights))

    def probabilities(self, indices: Any) -> Tensor:
        """Return the chance that one draw now gives each index, as float64 on the device."""
        tree = self._placement.stream
        return tree.chances(updates.as_ids(tree.backend, indices))

    def _batches(self, start: Place, count: int, on_device: bool) -> Iterator[Handful]:
        for _ in range(count):
            batch: Any = self.sample()
            if not on_device:
                batch = batch.tolist()
                self._report()
            yield [batch]

    def _report(self) -> int:
        """Warn of what the device has counted since the last time, and return its position. Waits."""
        tree = self._placement.stream
        with tree.lock:
            found: list[int] = tree.counters.tolist()
            if found[sig.BAD_ENTRIES] or found[sig.UNIFORM_DRAWS]:
                tree.counters[sig.BAD_ENTRIES :].zero_()
        if bad := found[sig.BAD_ENTRIES]:
            warnings.warn(
                f"update() skipped {bad} entries whose weight was NaN, infinite or negative, or whose "
                "index was out of range",
                stacklevel=3,
            )
        if uniform := found[sig.UNIFORM_DRAWS]:
            warnings.warn(f"{uniform} batches were drawn uniformly, as all weights were zero", stacklevel=3)
        return found[sig.POSITION]

    def _state_at(self, place: Place, steered: bool) -> dict[str, Any]:
        """The state holds a float64 copy of the weights on the CPU, so this waits for the device."""
        tree = self._placement.stream
        with self._placement.lock, tree.lock:  # in the order in which a pickle takes them
            drawn = self._report() - self._cursor.drawn_beyond(place, self._stride) * self._stride
            weights = tree.weights()
        return {**super()._state_at(place, steered), "drawn": drawn, "weights": weights.cpu()}

    def _take_back(self, batches: int) -> None:
        self._placement.stream.move(-batches * self._batch.micro_batch)

    def _restore(self, state: Mapping[str, Any]) -> tuple[Place, bool]:
        place, steered = super()._restore(state)
        drawn = checks.integer("state['drawn']", states.field(state, "drawn"), 0, MAX_POSITION)
        self._batch.check_boundary(drawn)
        if not isinstance(weights := states.field(state, "weights"), Tensor):
            raise TypeError(f"state['weights'] must be a tensor; found {type(weights).__name__}")
        tree = self._placement.stream
        column = Column.load(tree.backend, weights_array(weights, self._n))
        self._report()
        tree.reset(column.values, place.seed, drawn)
        return place, steered

    def _agreement(self) -> dict[str, Any]:
        tree = self._placement.stream
        digest = summarize(tree.backend, sig.Values.of(tree.weights()), self._n)[2]
        return {**super()._agreement(), "drawn": self._report(), "weights": f"{digest:016x}"}
