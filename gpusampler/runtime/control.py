"""All that code around a sampler may do with its place. Loaders and wrappers use this, never the cursor."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from gpusampler.runtime import state as states
from gpusampler.runtime.cursor import Place
from gpusampler.runtime.deliveries import Deliveries
from gpusampler.runtime.ranks import Ranks
from gpusampler.runtime.sampler import BaseSampler, OpenPass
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
    def ranks(self) -> Ranks:
        return self.sampler._ranks

    @property
    def epoch_set(self) -> int:
        """The epoch that the sampler has been sent to, or 0 if it chooses its epochs itself."""
        place, steered = self._cursor.saved()
        return place.epoch if steered else 0

    def next_start(self) -> Place:
        """Return where a new pass over the sampler would start."""
        return self._cursor.selected()

    def reached(self) -> Place:
        """Return the place after the last index or batch that the sampler handed out."""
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

    def fetch(self, open_pass: OpenPass, deliveries: Deliveries) -> Iterator[Any]:
        """Return the batches of indices from the deliveries' start to the end of its epoch."""
        self.sampler._confirm()
        current, blocks = open_pass(deliveries.start)
        return deliveries.fetch(itertools.chain.from_iterable(guarded(blocks)), current.positions())

    def count_from(self, start: Place) -> Deliveries:
        """Return the deliveries of a loader's new pass."""
        self.give_back(self._cursor.deliveries)
        self._cursor.deliveries = Deliveries(start)
        return self._cursor.deliveries

    def give_back(self, deliveries: Deliveries) -> None:
        """Undo the drawing of what a pass has fetched and not delivered, unless a load has done so."""
        if deliveries is self._cursor.deliveries and (ahead := deliveries.drop_ahead()):
            self.sampler._take_back(ahead)

    def lead(self, start: Place) -> Deliveries:
        """Count from this place, and let the sampler follow."""
        self.count_from(start.moved_to(start.position, self.epoch_length))
        return self.follow()

    def take_the_lead(self) -> None:
        """Lead from where the sampler is, less a batch that was only peeked at."""
        peeked = self._cursor.peeked_at()
        self.lead(peeked or self.reached())
        if peeked:
            self.sampler._take_back(1)

    def follow(self) -> Deliveries:
        """Return the latest deliveries, which a seek or a load replaces, and bring the sampler to them."""
        self._cursor.led = True  # A loader asks at every batch, and one store and one load need no lock.
        return self._cursor.deliveries
