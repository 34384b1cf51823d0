"""All that code around a sampler may do with its place. Loaders and wrappers use this, never the cursor."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from gpusampler.runtime import state as states
from gpusampler.runtime.cursor import Place
from gpusampler.runtime.deliveries import Deliveries
from gpusampler.runtime.sampler import BaseSampler, Plan
from gpusampler.runtime.shutdown import guarded


class Control:
    """A handle on one sampler."""

    def __init__(self, sampler: BaseSampler) -> None:
        self.sampler = sampler
        self._cursor = sampler._cursor

    @property
    def epoch_length(self) -> int:
        """The position at which an epoch is finished."""
        return self._cursor.length

    @property
    def samples(self) -> int:
        """The length of the dataset that the indices address."""
        return self.sampler._n

    @property
    def source_sizes(self) -> list[int]:
        """The lengths of the datasets that are joined to make that one, if the sampler blends any."""
        return list(self.sampler._source_sizes)

    @property
    def has_group(self) -> bool:
        """Whether the user named the data-parallel group."""
        return self.sampler._ranks.group is not None

    @property
    def epoch_set(self) -> int:
        """The epoch that the sampler has been sent to, or 0 if it chooses its epochs itself."""
        place, steered = self._cursor.saved()
        return place.epoch if steered else 0

    def next_start(self) -> Place:
        """Return where a new pass over the sampler would start."""
        return self._cursor.selected()

    def reached(self) -> Place:
        """Return the place after the last item that the sampler handed out."""
        return self._cursor.saved()[0]

    def go_to(self, epoch: int, position: int) -> None:
        """Make the next pass start here."""
        self._cursor.seek(epoch, position)

    def state_at(self, place: Place) -> dict[str, Any]:
        """Return the state of a run that has got to this place, with the latest weights and feedback."""
        extended = type(self.sampler).state_dict is not BaseSampler.state_dict
        return {**(self.sampler.state_dict() if extended else {}), **self.sampler._state_at(place, True)}

    def check_origin(self, state: Any) -> None:
        """Refuse what is not the state of such a sampler."""
        states.check_origin(state, self.sampler._kind)

    def fetch(self, plan: Plan, start: Place, deliveries: Deliveries) -> Iterator[Any]:
        """Return the items from a place to the end of its epoch, for a loader that keeps the time itself."""
        self.sampler._confirm()
        current, blocks = plan(start)
        return deliveries.fetch(itertools.chain.from_iterable(guarded(blocks)), current.positions())

    def lead(self, start: Place) -> Deliveries:
        """Let a loader keep the time from this place: the sampler is then where the result says.

        What an earlier pass has fetched and not delivered is given back.
        """
        if ahead := self._cursor.ahead:
            self.take_back(ahead)
        return self._cursor.lead(start)

    def take_the_lead(self) -> None:
        """Let a new loader keep the time from where the sampler is, less a batch that was only peeked at."""
        peeked = self._cursor.peeked_at()
        self.lead(peeked or self.reached())
        if peeked:
            self.take_back(1)

    def leader(self) -> tuple[Place, Deliveries]:
        """Return the latest `lead`, which a seek or a load replaces, and bring the sampler back to it."""
        return self._cursor.leader()

    def take_back(self, batches: int) -> None:
        """Undo the drawing of batches that a loader fetched and will never deliver."""
        self.sampler._take_back(batches)
