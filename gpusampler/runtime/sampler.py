"""What every sampler has: ranks, a device, epochs, state, and passes over an epoch."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from gpusampler import checks
from gpusampler.misuse import DatasetLengths, ReadOnce
from gpusampler.runtime import state as states
from gpusampler.runtime.cursor import Cursor, Pass, Place
from gpusampler.runtime.placement import Placement
from gpusampler.runtime.ranks import Ranks
from gpusampler.runtime.readahead import Handful
from gpusampler.runtime.sharding import refuse_second_sharding, warn_if_batched_again
from gpusampler.runtime.shutdown import guarded
from gpusampler.streams.base import MAX_EPOCH

OpenPass = Callable[[Place], tuple[Pass, Iterator[Handful]]]
"""Given where a pass starts, returns the pass and its indices or batches, in blocks."""


def check_seed(seed: int) -> int:
    return checks.integer("seed", seed, 0, 2**64 - 1)


class BaseSampler(ReadOnce, ABC):
    """A subclass names its `_kind` for states and its `_n` samples, places an order, and opens its passes."""

    _kind: str
    _n: int
    _source_sizes: Sequence[int] = ()
    _placement: Placement[Any]
    _dataset_lengths = DatasetLengths()
    _last_epoch = MAX_EPOCH - 1

    def __init__(self, ranks: Ranks, seed: int, epoch_length: int, *, advances: bool) -> None:
        """`advances` says whether a finished epoch leads to the next without `set_epoch`."""
        self._ranks, self._epoch_length = ranks, epoch_length
        self._cursor = Cursor(seed, epoch_length, advances=advances)

    @abstractmethod
    def _config(self) -> dict[str, Any]:
        """Return what must be equal for a state to load. Its keys and values are a stored format."""

    @property
    def device(self) -> torch.device:
        """Where indices are drawn. Asking counts as a first use, and so fixes it."""
        device: torch.device = self._placement.stream.backend.device
        return device

    @property
    def backend(self) -> str:
        """`"cuda"`, `"native"` or `"numpy"`. All give the same indices."""
        return str(self._placement.stream.backend.name)

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def world_size(self) -> int:
        return self._ranks.world_size

    @property
    def seed(self) -> int:
        return self._cursor.selected().seed

    @property
    def epoch(self) -> int:
        """The epoch that a new pass would go through. After a load or a seek, start the loop here."""
        return self._cursor.selected().epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. The epoch of a loaded state goes on where it stopped."""
        self._cursor.set_epoch(checks.integer("epoch", epoch, 0, self._last_epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last index handed out. It is plain data, and equal on all ranks."""
        return self._state_at(*self._cursor.saved())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, of any world size or device, and with its seed.

        A state from other data or another configuration is refused, and then nothing changes.
        """
        states.check_origin(state, self._kind)
        self._cursor.load(*self._restore(state))

    def _state_at(self, place: Place, steered: bool) -> dict[str, Any]:
        """Return the state at a place. `steered` says whether the run chooses its epochs itself."""
        return states.write(self._kind, self._config(), place, self._epoch_length, steered)

    def _restore(self, state: Mapping[str, Any]) -> tuple[Place, bool]:
        """Check a state, and take over all that it holds but its place and `steered`, which are returned."""
        states.check_config(state, self._config())
        return states.read_place(state, self._epoch_length, self._last_epoch)

    def _take_back(self, batches: int) -> None:
        """Undo the drawing of the latest batches. That takes nothing where the place decides a batch."""

    def _check_fetch_ahead(self, batches: int) -> None:
        """Refuse a loader that would fetch so many batches beyond the one that training asks for."""

    def check_ranks_agree(self) -> None:
        """Raise `ValueError` on all ranks if they differ in seed, place, data or configuration.

        This is a collective: every process of the sampler's group, or else of the job, must call it.
        """
        self._ranks.check_agree(self._agreement())

    def _agreement(self) -> dict[str, Any]:
        """Return what all ranks must have in common."""
        own = {"sampler": self._kind, "world_size": self.world_size, **self._cursor.selected()._asdict()}
        return {**own, **self._config()}

    def _iterate(self, open_pass: OpenPass) -> Iterator[Any]:
        """Return an iterator that binds to an epoch at its first `next`, and has no Python frame an index."""
        self._cursor.restart()
        return itertools.chain.from_iterable(self._run(open_pass))

    def _confirm(self) -> None:
        """Before drawing, make sure that what was assumed at construction still holds."""
        self._ranks.confirm()
        self._dataset_lengths.warn_if_changed()

    def _run(self, open_pass: OpenPass) -> Iterator[Iterator[Any]]:
        self._confirm()
        refuse_second_sharding(self.world_size)
        warn_if_batched_again()
        current, blocks = open_pass(self._cursor.selected())
        self._cursor.begin(current)
        for block in guarded(blocks):
            yield current.hand_out(block)
            current.warn_if_overtaken()
        current.exhausted = True
