"""How far training has got through a sampler's batches: the time that a `Loader` keeps."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpusampler.runtime.control import Control
from gpusampler.runtime.cursor import Place
from gpusampler.runtime.deliveries import Deliveries
from gpusampler.runtime.sampler import BaseSampler
from gpusampler.runtime.stepped import SteppedSampler
from gpusampler.samplers.index import Batched

_PEEKS_BEFORE_A_WARNING = 3


@dataclass
class _Pass:
    """One run through an epoch, or through what remained of it."""

    start: Place
    deliveries: Deliveries
    trained: bool
    """Training has asked for a second batch, or a framework has said that the first was trained on."""
    previous: int | None = None
    """The position before the batch that was delivered last."""
    taken_for_a_peek: bool = False
    reported: bool = False
    """The user has asked for the step or the state during it, as training does and a peek seldom would."""


class Progress:
    """Counts batches as training receives them. The sampler follows it, and a seek or a load moves both."""

    def __init__(self, batches: SteppedSampler | Batched) -> None:
        self.batches, self.control = batches, Control(batches.sampler)
        self._pass: _Pass | None = None
        self._peeks = self._epochs_finished = 0
        self._doubtful_peek = False
        self._epoch_asked: int | None = 0  # by `set_epoch`, before the first pass
        self.control.take_the_lead()

    @property
    def place(self) -> Place:
        """The place of the next batch that training will receive."""
        start, deliveries = self.control.leader()
        return start.moved_to(deliveries.position, self.control.epoch_length)

    @property
    def previous_place(self) -> Place:
        """The place of the batch that training received last, unless the loader has been moved since."""
        current = self._pass
        if current and current.previous is not None and self.control.leader()[1] is current.deliveries:
            return current.start._replace(position=current.previous)
        return self.place

    def report(self) -> Place:
        """Return `place` to the user."""
        if current := self._pass:
            current.reported = True
        return self.place

    def sampler_and_place(self) -> tuple[BaseSampler, Place]:
        """Return what `continue_from` takes over."""
        self._warn_of_a_peek(self._peeks > 0)
        return self.control.sampler, self.place

    def batches_left(self) -> int:
        """Return how many batches this rank has yet to receive in the epoch of the latest pass or move."""
        position, batches = self.control.leader()[1].position, self.batches
        if isinstance(batches, Batched):
            return batches._left(position)
        return len(batches) - position * len(batches) // self.control.epoch_length

    def state_dict(self) -> dict[str, Any]:
        self._warn_of_a_peek(self._doubtful_peek)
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
        if self._pass:
            self._pass.trained = True

    def deliver(self, load: Callable[[Iterator[list[int]]], Iterable[Any]]) -> Generator[Any, None, None]:
        """Yield what `load` makes of the batches of indices, up to the end of the epoch."""
        control, length, trained = self.control, self.control.epoch_length, False
        exiting = sys.is_finalizing  # A pass that is alive at exit is closed after the modules are gone.
        while True:
            current = self._begin(trained)
            deliveries, finished = current.deliveries, self._epochs_finished
            try:
                for batch in load(control.fetch(self.batches._plan, current.start, deliveries)):
                    current.previous = deliveries.position
                    deliveries.deliver()
                    yield batch
                    current.trained = True
                    if control.leader()[1] is not deliveries:
                        break
                else:
                    deliveries.position, current.trained = length, True
            finally:
                if not exiting() and self._pass is current:
                    self._end(current)
                    self._doubtful_peek = current.taken_for_a_peek and current.reported
            # The pass may have been overtaken: by a seek or a load, or by another pass inside its loop.
            self._end(self._pass)
            if current.taken_for_a_peek and self.place == current.start:
                self._peeks = 0
                control.take_back(-1)
                control.lead(current.start._replace(position=deliveries.position))
            if deliveries.position == length or self._epochs_finished > finished:
                return
            trained = True

    def _begin(self, trained: bool) -> _Pass:
        asked = self._epoch_asked or (self._epoch_asked is not None and self.control.epoch_set)
        self._end(self._pass)
        start, self._epoch_asked = self.place, None
        if asked and start.epoch == start.position == 0:
            warnings.warn(
                f"set_epoch({asked}) does not move a Loader, which is starting at its very first batch. To "
                "resume, load its state: use LoaderCheckpoint in Lightning, and prepare_trainer with Trainer",
                stacklevel=3,
            )
        self._warn_of_a_peek(self._doubtful_peek)
        if self._peeks == _PEEKS_BEFORE_A_WARNING:
            warnings.warn(
                f"the last {self._peeks} passes each ended after one batch, so each gave the same batch; "
                "to take batches one at a time, keep one iterator",
                stacklevel=3,
            )
        self._pass = _Pass(start, self.control.lead(start), trained)
        return self._pass

    def _warn_of_a_peek(self, due: bool) -> None:
        self._doubtful_peek = False
        if due:
            warnings.warn(
                "a pass was left after one batch, which counts as a peek, so that batch comes again. If you "
                "trained on it, keep one iterator alive instead of breaking out of the loop",
                stacklevel=4,
            )

    def _end(self, ended: _Pass | None) -> None:
        """Give back what a pass has fetched and not delivered, and after a peek its one batch too."""
        if ended is None or self._pass is not ended:
            return
        self._pass = None
        if self.control.leader()[1] is not ended.deliveries:
            return
        if ended.previous is not None and not ended.trained:
            ended.taken_for_a_peek, self._peeks = True, self._peeks + 1
            self.control.take_back(1)
            self.control.lead(ended.start)
        else:
            self._peeks = 0
            self._epochs_finished += ended.deliveries.position == self.control.epoch_length
            self.control.lead(self.place)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pass": None}
