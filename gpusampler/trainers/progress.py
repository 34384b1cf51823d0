"""How a `Loader` moves: a pass goes on from the last batch that training received."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from gpusampler.runtime.control import Control
from gpusampler.runtime.cursor import Place
from gpusampler.runtime.deliveries import Deliveries
from gpusampler.runtime.sampler import BaseSampler
from gpusampler.runtime.stepped import SteppedSampler
from gpusampler.samplers.index import Batched
from gpusampler.trainers.callers import warn_if_saved_in_shards
from gpusampler.trainers.first_batches import FirstBatches

PEEKS_BEFORE_A_WARNING = 3


class Progress:
    """Begins and ends a loader's passes. The sampler follows it, and a seek or a load moves both."""

    def __init__(self, batches: SteppedSampler | Batched) -> None:
        self.batches, self.control = batches, Control(batches.sampler)
        self.peeks = 0
        """How many of the latest passes were peeks."""
        self.epochs_finished = 0
        self._open: Deliveries | None = None  # of the pass under way
        self._reported = False  # the user read the step or the state in the latest pass, as training does
        self._epoch_asked: int | None = 0  # by `set_epoch`, before the first pass
        self.control.take_the_lead()
        self.first_batches = FirstBatches(batches.sampler)

    @property
    def place(self) -> Place:
        """The place of the next batch that training will receive."""
        deliveries = self.control.follow()
        return deliveries.start.moved_to(deliveries.position, self.control.epoch_length)

    @property
    def previous_place(self) -> Place:
        """The place of the batch that training received last, unless the loader has been moved since."""
        latest = self.control.follow()
        return self.place if latest.previous is None else latest.start._replace(position=latest.previous)

    @property
    def indices(self) -> Any:
        """The indices of the batch that training received last in this pass."""
        return self.control.follow().indices

    def report(self) -> Place:
        """Return `place` to the user."""
        self._reported |= self._open is not None
        return self.place

    def sampler_and_place(self) -> tuple[BaseSampler, Place]:
        """Return what `continue_from` takes over."""
        self._warn_of_a_peek(True)
        return self.control.sampler, self.place

    def batches_left(self) -> int:
        """Return how many batches this rank has yet to receive in the epoch of the latest pass or move."""
        position, batches = self.control.follow().position, self.batches
        if isinstance(batches, Batched):
            return batches._left(position)
        return len(batches) - position * len(batches) // self.control.epoch_length

    def state_dict(self) -> dict[str, Any]:
        warn_if_saved_in_shards()
        self._warn_of_a_peek(self._reported)
        return self.control.state_at(self.report())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.control.check_origin(state)
        if not state.get("counted", True):
            raise ValueError(
                "state was saved during a pass of skip_first_batches, which does not say how far it has "
                "got; seek the sampler to the step of the checkpoint instead"
            )
        self.control.sampler.load_state_dict(state)

    def set_epoch(self, epoch: int) -> None:
        if self._epoch_asked is not None:
            self._epoch_asked = epoch

    def note_trained(self) -> None:
        """Note that a batch of this pass was trained on, so that the pass is no peek if it ends here."""
        if self._open:
            self._open.peek = False

    def begin(self) -> Deliveries:
        """Begin a pass where training is."""
        asked = self._epoch_asked or (self._epoch_asked is not None and self.control.epoch_set)
        self._warn_of_a_peek(self._reported)
        self.end()
        start, self._epoch_asked, self._reported = self.place, None, False
        if asked and start.epoch == start.position == 0:
            warnings.warn(
                f"set_epoch({asked}) does not move a Loader, which is starting at its very first batch. To "
                "resume, load its state: use LoaderCheckpoint in Lightning, and prepare_trainer with Trainer",
                stacklevel=4,
            )
        if self.peeks == PEEKS_BEFORE_A_WARNING:
            warnings.warn(
                f"the last {self.peeks} passes each ended after one batch, so each gave the same batch; "
                "to take batches one at a time, keep one iterator",
                stacklevel=4,
            )
        self._open = self.control.lead(start)
        return self._open

    def end(self, only: Deliveries | None = None) -> None:
        """End the pass under way. What it fetched ahead is given back, and after a peek its one batch too."""
        ended = self._open
        if ended is None or (only is not None and only is not ended):
            return
        self._open = None
        if ended is not self.control.follow():  # a seek or a load has moved the loader
            return
        ended.peek = ended.peek is None and ended.previous == ended.start.position
        self.peeks = self.peeks + 1 if ended.peek else 0
        if ended.peek:
            ended.undo()
        self.epochs_finished += ended.position == self.control.epoch_length
        self.control.lead(self.place)

    def _warn_of_a_peek(self, doubtful: bool) -> None:
        if doubtful and self.peeks and self._open is None:
            self._reported = False
            warnings.warn(
                "a pass was left after one batch, which counts as a peek, so that batch comes again. If you "
                "trained on it, keep one iterator alive instead of breaking out of the loop",
                stacklevel=4,
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}
