"""`deepspeed.initialize` with our sampler inside, and a loader that allows for its workers' prefetching."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from gpusampler.deepspeed.run import Reader
from gpusampler.deepspeed.sampler import DeepSpeedDataSampler
from gpusampler.runtime.cursor import Place
from gpusampler.runtime.deliveries import Deliveries
from gpusampler.runtime.placement import Device


def initialize(*args: Any, device: Device = None, **kwargs: Any) -> Any:
    """Call `deepspeed.initialize`, whose arguments and results these are, with our curriculum sampler.

    The sampler's state, in checkpoints and for the post-process function, is that of the batch last
    delivered, however far loader workers have run ahead. Loaders from `engine.deepspeed_io` are the same.
    Other engines of the process are not affected. `device` is where the sampler draws.
    """
    try:
        deepspeed = importlib.import_module("deepspeed")
    except ModuleNotFoundError as error:
        if error.name != "deepspeed":
            raise
        raise ModuleNotFoundError(
            "initialize needs DeepSpeed: pip install deepspeed", name=error.name
        ) from None
    # The engine takes no sampler as an argument; it builds these two classes by name.
    module, loader = importlib.import_module("deepspeed.runtime.engine"), _loader_class(device)
    with _swapped(module, "DeepSpeedDataLoader", loader):
        results = deepspeed.initialize(*args, **kwargs)
    engine = results[0]
    original = engine.deepspeed_io

    @functools.wraps(original)
    def deepspeed_io(*args: Any, **kwargs: Any) -> Any:
        with _swapped(module, "DeepSpeedDataLoader", loader):
            return original(*args, **kwargs)

    engine.deepspeed_io = deepspeed_io
    return results


class _CountedBatches(Iterator[Any]):
    """One pass of a loader, which reads ahead by itself. The sampler moves only as training gets a batch."""

    def __init__(self, sampler: DeepSpeedDataSampler, load: Callable[[Any], Iterator[Any]]) -> None:
        self._sampler, self._loads = sampler, sampler._loads
        reader = Reader(sampler._run, sampler._reader.position)
        self._deliveries = Deliveries(Place(seed=0, epoch=0, position=reader.position))
        self._loaded = load(self._deliveries.fetch(reader, iter(lambda: reader.position, None)))

    @property
    def stale(self) -> bool:
        """Whether only a new pass can go on, as after `load_checkpoint`."""
        sampler, deliveries = self._sampler, self._deliveries
        moved = sampler._loads != self._loads or sampler._reader.position != deliveries.position
        return moved or deliveries.broken

    def __next__(self) -> Any:
        try:
            return self._deliveries.receive(self._loaded)
        finally:
            self._deliveries.count(0)  # As in DeepSpeed, a batch that failed to load is passed over.
            self._sampler._reader.seek(self._deliveries.position)


def _loader_class(device: Device) -> type:
    module: Any = importlib.import_module("deepspeed.runtime.dataloader")

    class DeepSpeedDataLoader(module.DeepSpeedDataLoader):  # type: ignore[misc]
        data_iterator: Any

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            ours = functools.partial(DeepSpeedDataSampler, device=device)
            with _swapped(module, "DeepSpeedDataSampler", ours):
                super().__init__(*args, **kwargs)
            self.data_iterator = None

        def _create_dataloader(self) -> Any:
            sampler = self.data_sampler
            if not (self.curriculum_learning_enabled and isinstance(sampler, DeepSpeedDataSampler)):
                return super()._create_dataloader()
            self.data_iterator = None  # which stops the old workers before new ones start
            self.data_iterator = _CountedBatches(sampler, self._load)
            return self.dataloader

        def _load(self, indices: Iterator[list[int]]) -> Any:
            with _swapped(self, "data_sampler", indices):
                super()._create_dataloader()
            return self.data_iterator

        def __next__(self) -> Any:
            if isinstance(self.data_iterator, _CountedBatches) and self.data_iterator.stale:
                self._create_dataloader()
            return super().__next__()

    return DeepSpeedDataLoader


@contextlib.contextmanager
def _swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
