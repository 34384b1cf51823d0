"""`prepare_loader`: one of Accelerate's own loaders around a `DataLoader` that must not be sharded again."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import BatchSampler, DataLoader

from gpusampler import checks
from gpusampler.runtime.control import Control
from gpusampler.runtime.cursor import Place
from gpusampler.runtime.deliveries import Deliveries
from gpusampler.runtime.sampler import BaseSampler
from gpusampler.runtime.stepped import SteppedSampler
from gpusampler.samplers.index import Batched
from gpusampler.trainers.accelerate import check_accelerator
from gpusampler.trainers.loader import Loader

_SAMPLING_OPTIONS = {"dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}

if TYPE_CHECKING:
    _Shard = Any
else:
    _Shard = object


def prepare_loader(accelerator: Any, loader: DataLoader[Any]) -> Any:
    """Do what `accelerator.prepare(loader)` does, for a loader whose sampler has already been sharded.

    Args:
        accelerator: An `accelerate.Accelerator`; in a `Trainer`, `self.accelerator`.
        loader: A `DataLoader` whose `sampler` or `batch_sampler` is from gpusampler. A `Loader`, which
            needs no such help, is passed on to `accelerator.prepare`.

    Returns:
        An Accelerate loader. A pass starts where the sampler is, and its last batch moves the sampler
        to the next epoch. `accelerator.save_state` and `load_state` keep its place, with any number of
        workers, and passing it to `accelerator.prepare` changes nothing.
    """
    from accelerate import Accelerator
    from accelerate.data_loader import DataLoaderStateMixin

    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"accelerator must be an accelerate.Accelerator; found {type(accelerator).__name__}")
    if not isinstance(loader, DataLoader):
        raise TypeError(f"loader must be a DataLoader; found {type(loader).__name__}")
    if not isinstance(loader, _Prepared | Loader):
        if isinstance(loader, DataLoaderStateMixin):
            raise ValueError(
                "loader has been through accelerator.prepare, which shards it a second time; "
                "pass the DataLoader to prepare_loader instead"
            )
        feed = _Feed(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        check_accelerator(accelerator, feed.sampler)
        loader = _loader_class()(accelerator, loader, feed)
    return accelerator.prepare_data_loader(loader)


class _Feed(BatchSampler):
    """The loader's batches of indices, and how far training has got through them.

    Accelerate and the workers fetch ahead, so the sampler's own place overcounts.
    """

    sampler: Any
    even_batches = False  # `join_uneven_inputs` reads it.

    def __init__(self, source: Any) -> None:
        self.source, self.sampler = source, _find_sampler(source)
        self.batch_size = getattr(source, "batch_size", 1)
        self.num_processes = self.sampler.world_size  # For `total_batch_size`.
        self.control = Control(self.sampler)
        self._skipper: Any = None
        # These hold only while the sampler's next pass would start at `_selected`.
        self._selected = self._start = self.control.next_start()
        self._deliveries = Deliveries(self._start.position)
        self._counted = True

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        from accelerate.state import GradientState

        active = GradientState().active_dataloader
        outer = getattr(active, "_index_sampler", None)
        if getattr(outer, "batch_sampler", None) is self:
            # `skip_first_batches` counts from the epoch's start, even if a loaded state has skipped too.
            self.begin(active.iteration, 0, counted=False)
            self._skipper = active
            yield from self.source
            self._select(self._start.epoch + 1, 0)
        else:
            yield from self._deliveries.fetch(
                self.source, iter(lambda: self.control.reached().position, None)
            )

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def begin(self, epoch: int, position: int, *, counted: bool = True) -> None:
        self._select(epoch, position)
        self.sampler.set_epoch(epoch)  # Or else a fetch ahead could move the sampler to the next epoch.
        self._start, self._counted = self._selected, counted
        self._deliveries, self._skipper = Deliveries(position), None

    def hand_out(self) -> None:
        self._deliveries.deliver()

    def finish(self) -> None:
        self._deliveries.position = self.control.epoch_length
        if self.control.next_start() == self._selected:
            self._select(self._start.epoch + 1, 0)

    def progress(self) -> tuple[Place, bool]:
        """Return the place that training has reached, and whether its position is known."""
        if (selected := self.control.next_start()) != self._selected:
            return selected, True
        if self._skipper is not None and self._skipper.end_of_dataloader:
            return self._start._replace(position=self.control.epoch_length), True
        return self._start._replace(position=self._deliveries.position), self._counted

    def load(self, state: Mapping[str, Any]) -> None:
        counted = checks.flag("state['counted']", state.get("counted", True))
        self.sampler.load_state_dict(state)
        self.begin(state["epoch"], state["position"], counted=counted)
        if state["finished"]:
            # Unlike a seek, this keeps the bookmark: a loop that asks for the saved epoch finds it done.
            self.sampler.set_epoch(state["epoch"] + 1)

    def _select(self, epoch: int, position: int) -> None:
        self.control.go_to(epoch, position)
        self._selected = self.control.next_start()


class _Prepared(_Shard):  # type: ignore[misc]
    """What `_loader_class` adds to Accelerate's `DataLoaderShard`."""

    _is_accelerate_prepared = True

    def __init__(self, accelerator: Any, loader: DataLoader[Any], feed: _Feed) -> None:
        names = inspect.signature(DataLoader).parameters.keys() - _SAMPLING_OPTIONS
        options = {name: getattr(loader, name) for name in names}
        if loader.batch_sampler is None:
            options.update(sampler=feed, batch_size=None)
        else:
            options.update(batch_sampler=feed)
        # Holding the accelerator would be a cycle, which keeps persistent workers alive.
        self._feed, self._registered = feed, accelerator._custom_objects
        super().__init__(
            loader.dataset,
            device=accelerator.device if accelerator.device_placement else None,
            rng_types=[kind for kind in accelerator.rng_types if kind != "generator"],
            _non_blocking=accelerator.non_blocking,
            _drop_last=True,  # Nothing is padded, so `gather_for_metrics` must trim nothing.
            **options,
        )
        self.use_stateful_dataloader = True  # `save_state` and `load_state` look for this.

    @property
    def iteration(self) -> int:
        """Accelerate's count of epochs. The sampler keeps it, so that the two cannot disagree."""
        return int(self._feed.sampler.epoch)

    @iteration.setter
    def iteration(self, _: int) -> None:
        pass

    def set_epoch(self, epoch: int) -> None:
        self._feed.set_epoch(epoch)
        super().set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        feed = self._feed
        if any(each is feed.sampler or each is feed.source for each in self._registered):
            raise ValueError(
                "the sampler must not be registered for checkpointing: it runs ahead of training, so a "
                "resumed run would miss batches. save_state keeps the prepared loader's place by itself"
            )
        if feed._skipper is None and not feed.progress()[1]:
            raise ValueError(
                "the loaded state was saved during a pass of skip_first_batches, which does not say how far "
                "it has got; resume through skip_first_batches again"
            )
        feed.begin(*feed.control.next_start()[1:])
        for batch in super().__iter__():
            feed.hand_out()
            if self.end_of_dataloader:
                feed.finish()
            yield batch
        if not self.end_of_dataloader:  # The pass was empty.
            feed.finish()

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler's state as it was at the last batch that training took."""
        place, counted = self._feed.progress()
        return {**self._feed.control.state_at(place), "counted": counted}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._feed.control.check_origin(state)
        self._feed.load(state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank_loader, (), self.__dict__


@functools.cache
def _loader_class() -> Any:
    from accelerate.data_loader import DataLoaderShard

    return type("PreparedLoader", (_Prepared, DataLoaderShard), {})


def _blank_loader() -> Any:
    return object.__new__(_loader_class())


def _find_sampler(source: Any) -> BaseSampler:
    inner = getattr(source, "sampler", source)
    if isinstance(source, BatchSampler) and isinstance(inner, SteppedSampler | Batched):
        raise ValueError(f"a {type(inner).__name__} yields batches; give it to DataLoader as batch_sampler=")
    if not isinstance(inner, BaseSampler):
        raise TypeError(
            f"loader's sampler or batch_sampler must be one of gpusampler's; found {type(inner).__name__}. "
            "Give other loaders to accelerator.prepare"
        )
    return inner
