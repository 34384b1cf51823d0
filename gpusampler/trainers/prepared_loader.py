"""`prepare_loader`: one of Accelerate's own loaders around a `DataLoader` that must not be sharded again."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import warnings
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
from gpusampler.trainers.first_batches import FirstBatches
from gpusampler.trainers.loader import Loader, check_fetch_ahead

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
        indices = _CountedIndices(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        check_accelerator(accelerator, indices.sampler)
        check_fetch_ahead(indices.sampler, loader, 1)
        loader = _loader_class()(accelerator, loader, indices)
    return accelerator.prepare_data_loader(loader)


class _CountedIndices(BatchSampler):
    """The loader's batches of indices, and how far training has got through them.

    Unlike a `Loader`, this follows its sampler: a pass starts where a pass over the sampler would.
    """

    even_batches = False  # `join_uneven_inputs` reads it.

    def __init__(self, source: Any) -> None:
        self.source, self.control = source, Control(_find_sampler(source))
        self.batch_size = getattr(source, "batch_size", 1)
        self.num_processes = self.control.sampler.world_size  # For `total_batch_size`.
        self.skipper: Any = None
        """The loader from `skip_first_batches` that began the latest pass, if one did."""
        # These hold only while the sampler's next pass would start at `_selected`.
        self._selected = self.control.next_start()
        self.deliveries, self._counted = Deliveries(self._selected), True

    @property
    def sampler(self) -> BaseSampler:  # type: ignore[override]
        self._find_skipper()  # A skipper asks for this just before it calls `set_epoch` on it.
        return self.control.sampler

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        if (skipper := self._find_skipper()) is None:
            yield from self.deliveries.fetch(self.source, iter(lambda: self.control.reached().position, None))
            return
        # `skip_first_batches` counts from the epoch's start, even if a loaded state has skipped too.
        self.begin(skipper.iteration, 0, counted=False)
        self.skipper = skipper
        yield from self.source
        self._select(self.deliveries.start.epoch + 1, 0)

    def set_epoch(self, epoch: int) -> None:
        self.control.sampler.set_epoch(epoch)

    def begin(self, epoch: int, position: int, *, counted: bool = True) -> Deliveries:
        self._select(epoch, position)
        self.set_epoch(epoch)  # Or else a fetch ahead could move the sampler to the next epoch.
        self.deliveries, self._counted, self.skipper = self.control.count_from(self._selected), counted, None
        return self.deliveries

    def finish(self) -> None:
        self.deliveries.position = self.control.epoch_length
        if self.control.next_start() == self._selected:
            self._select(self.deliveries.start.epoch + 1, 0)

    def progress(self) -> tuple[Place, bool]:
        """Return the place that training has reached, and whether its position is known."""
        if (selected := self.control.next_start()) != self._selected:
            return selected, True
        if self.skipper is not None and self.skipper.end_of_dataloader:
            return self.deliveries.start._replace(position=self.control.epoch_length), True
        return self.deliveries.start._replace(position=self.deliveries.position), self._counted

    def load(self, state: Mapping[str, Any]) -> None:
        self.control.check_origin(state)
        counted = checks.flag("state['counted']", state.get("counted", True))
        self.control.sampler.load_state_dict(state)
        self.begin(state["epoch"], state["position"], counted=counted)
        if state["finished"]:
            # Unlike a seek, this keeps the bookmark: a loop that asks for the saved epoch finds it done.
            self.set_epoch(state["epoch"] + 1)

    def _select(self, epoch: int, position: int) -> None:
        self.control.give_back(self.deliveries)
        self.control.go_to(epoch, position)
        self._selected = self.control.next_start()

    def _find_skipper(self) -> Any:
        """Return the loader from `skip_first_batches` that is being iterated, if any, with its epoch."""
        from accelerate.state import GradientState

        active = GradientState().active_dataloader
        if getattr(getattr(active, "_index_sampler", None), "batch_sampler", None) is not self:
            return None
        active.iteration = active.iteration or self.control.sampler.epoch  # Before 1.15 it starts at 0.
        return active


class _Prepared(_Shard):  # type: ignore[misc]
    """What `_loader_class` adds to Accelerate's `DataLoaderShard`."""

    _is_accelerate_prepared = True

    def __init__(self, accelerator: Any, loader: DataLoader[Any], indices: _CountedIndices) -> None:
        names = inspect.signature(DataLoader).parameters.keys() - _SAMPLING_OPTIONS
        options = {name: getattr(loader, name) for name in names}
        if loader.batch_sampler is None:
            options.update(sampler=indices, batch_size=None)
        else:
            options.update(batch_sampler=indices)
        # Holding the accelerator would be a cycle, which keeps persistent workers alive.
        self._indices, self._registered = indices, accelerator._custom_objects
        self._first_batches = FirstBatches(indices.sampler)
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
        return int(self._indices.control.sampler.epoch)

    @iteration.setter
    def iteration(self, _: int) -> None:
        pass

    def set_epoch(self, epoch: int) -> None:
        self._indices.set_epoch(epoch)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        indices = self._indices
        if any(each is indices.sampler or each is indices.source for each in self._registered):
            raise ValueError(
                "the sampler must not be registered for checkpointing: it runs ahead of training, so a "
                "resumed run would miss batches. save_state keeps the prepared loader's place by itself"
            )
        if indices.skipper is None and not indices.progress()[1]:
            raise ValueError(
                "the loaded state was saved during a pass of skip_first_batches, which does not say how far "
                "it has got; resume through skip_first_batches again"
            )
        deliveries = indices.begin(*indices.control.next_start()[1:])
        batches = super().__iter__()
        # Before 1.9, Accelerate yields a None for a pass that fetched nothing.
        loaded = itertools.takewhile(lambda _: deliveries.ahead, batches)
        exiting = sys.is_finalizing  # A pass that is alive at exit is closed after the modules are gone.
        try:
            while indices.deliveries is deliveries:
                batch = deliveries.receive(loaded)
                if self._first_batches.left:
                    with deliveries.undone_on_error():
                        self._first_batches.check(batch, deliveries.indices)
                if self.end_of_dataloader and not deliveries.ahead:
                    indices.finish()
                yield batch
            warnings.warn(
                "another pass or a load has overtaken this iterator, so the state no longer follows it and "
                "batches may come twice; leave the loop and iterate again, or use a Loader",
                stacklevel=2,
            )
            yield from batches
        except StopIteration:
            if not self.end_of_dataloader:  # The pass was empty.
                indices.finish()
            if self.gradient_state.active_dataloader is self:
                self.end()
        finally:
            if not exiting():
                indices.control.give_back(deliveries)

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler's state as it was at the last batch that training took."""
        place, counted = self._indices.progress()
        return {**self._indices.control.state_at(place), "counted": counted}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._indices.load(state)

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
