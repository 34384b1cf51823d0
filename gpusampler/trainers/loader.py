"""A training loader that alone keeps the time, whatever its workers and the framework around it believe."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from gpusampler.runtime.control import Control
from gpusampler.runtime.cursor import Place
from gpusampler.runtime.deliveries import Deliveries
from gpusampler.runtime.stepped import SteppedSampler
from gpusampler.samplers.index import Batched, IndexSampler

_PEEKS_BEFORE_A_WARNING = 3


@dataclass
class _Pass:
    """One run through an epoch, or through what remained of it."""

    start: Place
    deliveries: Deliveries
    delivered: int = 0
    trained: bool = False
    """A framework has said that its first batch was trained on."""
    taken_for_a_peek: bool = False


class Loader(DataLoader[Any]):
    """A `DataLoader` that knows which batches training has received, so that its state resumes exactly.

    A pass goes on from the last batch handed out, and ends with the epoch; the next pass is the next epoch.
    A pass that is abandoned after one batch is a peek, and the next pass gives that batch again.

    Args:
        dataset: A map-style dataset, as long as the sampler expects.
        sampler: Any of our samplers. The loader starts where it is, and follows its `seek` and its loads.
        options: `DataLoader`'s keywords. An index sampler also takes `batch_size` and `drop_last`.
    """

    def __init__(self, dataset: Any, sampler: Any, **options: Any) -> None:
        self._batches = _batch_sampler(sampler, options)
        self._control = Control(self._batches.sampler)
        _check_dataset(dataset, self._control.samples)
        self._feed = _Feed(self._batches, _AlreadySharded(sampler))
        self._pass: _Pass | None = None
        self._peeks = 0
        super().__init__(dataset, batch_sampler=self._feed, **options)
        vars(self)["sampler"] = self._feed.sampler
        self._control.lead(self._control.reached())

    @property
    def step(self) -> int:
        """The step of the next batch that training will receive."""
        return self._batches._step_at(self._place())

    @property
    def epoch(self) -> int:
        """The epoch of the next batch that training will receive. After a load, start the loop here."""
        return self._place().epoch

    def set_epoch(self, epoch: int) -> None:
        """Do nothing: a pass always goes on from the last batch. To go elsewhere, `seek` the sampler."""

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler's state at the last batch that training received. A sampler loads it too."""
        return self._control.state_at(self._place())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the state of a loader or of a sampler, on any number of ranks."""
        self._control.sampler.load_state_dict(state)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Nothing is fetched before the first `next`, since frameworks make iterators before they restore.
        control, length = self._control, self._control.epoch_length
        while True:
            current = self._begin()
            deliveries = current.deliveries
            try:
                for batch in super().__iter__():
                    deliveries.deliver()
                    current.delivered += 1
                    yield batch
                    if control.leader()[1] is not deliveries:
                        break
                else:
                    deliveries.position = length
                current.trained = True
            finally:
                self._end(current)
            # The pass may have been overtaken: by a seek or a load, or by another pass inside its loop.
            if current.taken_for_a_peek and self._place() == current.start:
                control.take_back(-1)
                control.lead(current.start._replace(position=deliveries.position))
            if deliveries.position == length:
                return

    def _place(self) -> Place:
        start, deliveries = self._control.leader()
        return start.moved_to(deliveries.position, self._control.epoch_length)

    def _sampler_and_place(self) -> tuple[Any, Place]:
        """Return what `continue_from` takes over."""
        return self._control.sampler, self._place()

    def _note_trained(self) -> None:
        """Tell the loader that a batch of this pass was trained on, so that the pass is no peek."""
        if self._pass:
            self._pass.trained = True

    def _begin(self) -> _Pass:
        if self._pass:
            self._end(self._pass)
        _check_dataset(self.dataset, self._control.samples)
        if self._peeks == _PEEKS_BEFORE_A_WARNING:
            warnings.warn(
                f"the last {self._peeks} passes each ended after one batch, so each gave the same batch; "
                "to take batches one at a time, keep one iterator",
                stacklevel=3,
            )
        start = self._place()
        self._pass = _Pass(start, self._control.lead(start))
        self._feed.batches = self._control.fetch(self._batches._plan, start, self._pass.deliveries)
        return self._pass

    def _end(self, ended: _Pass) -> None:
        """Give back what a pass has fetched and not delivered, and after a peek its one batch too."""
        if self._pass is not ended:
            return
        self._pass, self._feed.batches = None, iter(())
        if self._control.leader()[1] is ended.deliveries:
            peek = ended.taken_for_a_peek = ended.delivered == 1 and not ended.trained
            self._peeks = self._peeks + 1 if peek else 0
            self._control.take_back(ended.deliveries.ahead + peek)
            self._control.lead(ended.start if peek else self._place())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pass": None, "_iterator": None}


class _AlreadySharded(DistributedSampler[Any]):
    """What frameworks find as the loader's `sampler`: the user's, except that `set_epoch` does nothing.

    Lightning and Fabric leave a loader alone only if its sampler is a `DistributedSampler`.
    """

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._sampler, "world_size" if name == "num_replicas" else name)

    def __iter__(self) -> Iterator[Any]:
        yield from self._sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def set_epoch(self, epoch: int) -> None:
        pass


class _Feed:
    """The loader's batch sampler: the batches of the pass under way, however often it is asked for them."""

    def __init__(self, source: SteppedSampler | Batched, sampler: _AlreadySharded) -> None:
        self._source, self.sampler = source, sampler
        self.batches: Iterator[list[int]] = iter(())

    def __iter__(self) -> Iterator[list[int]]:
        return self.batches

    def __len__(self) -> int:
        return len(self._source)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Feed, (self._source, self.sampler)


def _batch_sampler(sampler: Any, options: dict[str, Any]) -> SteppedSampler | Batched:
    """Return the batches to load, and take the keywords that say how to form them out of `options`."""
    if isinstance(sampler, IndexSampler):
        sampler = sampler.batched(options.pop("batch_size", 1), drop_last=options.pop("drop_last", False))
    if not isinstance(sampler, SteppedSampler | Batched):
        raise TypeError(f"sampler must be one of gpusampler's samplers; found {type(sampler).__name__}")
    for name in ("batch_size", "drop_last", "shuffle", "batch_sampler"):
        if found := options.pop(name, None):
            raise ValueError(f"{name} must be left out, since the sampler decides it; found {found!r}")
    if not options.get("in_order", True):
        raise ValueError("in_order must be True, or the loader could not tell which batches training has had")
    return sampler


def _check_dataset(dataset: Any, samples: int) -> None:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"dataset must be map-style, so that indices address it; found {type(dataset).__name__}"
        )
    if hasattr(dataset, "__len__") and len(dataset) != samples:
        raise ValueError(
            f"dataset must have the {samples:,} samples that the sampler was built for; found "
            f"{len(dataset):,}. Build the sampler, and its metrics, from the dataset as it is after any "
            "filtering or packing"
        )
