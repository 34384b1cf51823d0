"""A training loader that alone keeps the time, whatever its workers and the framework around it believe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, IterableDataset

from gpusampler.runtime.control import Control
from gpusampler.runtime.sampler import BaseSampler
from gpusampler.runtime.stepped import SteppedSampler
from gpusampler.samplers.index import Batched, IndexSampler
from gpusampler.trainers.accelerate import Accelerated, ShardedLoader, check_accelerator
from gpusampler.trainers.callers import batches_held_back
from gpusampler.trainers.iterator import LoaderIterator
from gpusampler.trainers.progress import Progress


class Loader(ShardedLoader):
    """A `DataLoader` that knows which batches training has received, so that its state resumes exactly.

    A pass goes on from the last batch handed out, and ends with the epoch; the next pass is the next epoch.
    A pass that is abandoned after one batch is a peek, and the next pass gives that batch again.

    Args:
        dataset: A map-style dataset, as long as the sampler expects.
        sampler: Any of our samplers. The loader starts where it is, and follows its `seek` and its loads.
        options: `DataLoader`'s keywords. An index sampler also takes `batch_size` and `drop_last`.
    """

    use_stateful_dataloader = True  # Accelerate's `save_state` and `load_state` look for this.
    _measured = False  # Its length has been read.

    def __init__(self, dataset: Any, sampler: Any, **options: Any) -> None:
        batches = _batch_sampler(sampler, options)
        self._progress = Progress(batches)
        _check_dataset(dataset, self._progress.control)
        self._indices = _PassIndices(batches, _AlreadySharded(sampler, self._progress))
        super().__init__(dataset, batch_sampler=self._indices, **options)
        check_fetch_ahead(batches.sampler, self)
        size = getattr(batches, "batch_size", None)
        vars(self).update(sampler=self._indices.sampler, batch_size=size if isinstance(size, int) else None)
        # Fabric's wrapper copies a loader's attributes, but not its methods. Methods of the loader itself
        # would make a cycle here, which keeps persistent workers alive.
        for name in ("state_dict", "load_state_dict", "set_epoch"):
            if getattr(type(self), name) is getattr(Loader, name):
                vars(self)[name] = getattr(self._progress, name)
        self._sampler_and_place = self._progress.sampler_and_place
        self._first_seed = batches.seed  # before any state brings its own

    @property
    def step(self) -> int:
        """The step of the next batch that training will receive."""
        return self._progress.batches._step_at(self._progress.report())

    @property
    def epoch(self) -> int:
        """The epoch of the next batch that training will receive. After a load, start the loop here."""
        return self._progress.place.epoch

    def set_epoch(self, epoch: int) -> None:
        """Move nothing: a pass always goes on from the last batch. To go elsewhere, `seek` the sampler."""
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler's state at the last batch that training received. A sampler loads it too."""
        return self._progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the state of a loader or of a sampler, on any number of ranks."""
        self._progress.load_state_dict(state)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        progress = self._progress
        batches = LoaderIterator(progress, self._load, batches_held_back())
        if self._accelerated is None:
            return batches
        return self._accelerated.serve(
            batches, progress.batches_left, lambda: progress.control.follow().undone_on_error()
        )

    def __len__(self) -> int:
        self._measured = True
        return super().__len__()

    def _load(self, indices: Iterator[list[int]]) -> Iterator[Any]:
        _check_dataset(self.dataset, self._progress.control)
        self._indices.current = indices
        try:
            return super().__iter__()
        finally:
            self._indices.current = None

    def _accelerate(self, accelerator: Any, device_placement: bool | None) -> Accelerated:
        check_accelerator(accelerator, self._progress.control.sampler)
        return Accelerated(accelerator, device_placement, measured=self._measured and not self._accelerated)


class _AlreadySharded(DistributedSampler[Any]):
    """What frameworks find as the loader's `sampler`: the user's, except that `set_epoch` moves nothing.

    Lightning and Fabric leave a loader alone only if its sampler is a `DistributedSampler`.
    """

    def __init__(self, sampler: Any, progress: Progress) -> None:
        self._sampler, self._progress = sampler, progress

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._sampler, "world_size" if name == "num_replicas" else name)

    def __iter__(self) -> Iterator[Any]:
        yield from self._sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def set_epoch(self, epoch: int) -> None:
        self._progress.set_epoch(epoch)


class _PassIndices:
    """The loader's batch sampler. While a pass starts, it gives that pass's batches to whoever asks."""

    even_batches = False  # Accelerate's `join_uneven_inputs` reads it.

    def __init__(self, source: SteppedSampler | Batched, sampler: _AlreadySharded) -> None:
        self._source, self.sampler = source, sampler
        # Lightning's DeepSpeedStrategy needs a number, though only for its reports of throughput.
        self.batch_size = getattr(source, "batch_size", None) or 1
        self.current: Iterator[list[int]] | None = None

    def __iter__(self) -> Iterator[list[int]]:
        if self.current is None:
            raise ValueError(
                "a Loader's batch_sampler serves only that Loader, which resumes from its own state: leave "
                "out skip_first_batches, and give a Trainer its loader with prepare_trainer"
            )
        return self.current

    def __len__(self) -> int:
        return len(self._source)


def _batch_sampler(sampler: Any, options: dict[str, Any]) -> SteppedSampler | Batched:
    """Return the batches to load, and take the keywords that say how to form them out of `options`."""
    if sampler is None and "batch_sampler" in options:
        raise TypeError(
            "a Loader takes its sampler as sampler=, and cannot be rebuilt around a batch_sampler, as "
            "Lightning's predict does; for prediction and evaluation, use a DataLoader or an EvalLoader"
        )
    if isinstance(sampler, _AlreadySharded):
        sampler = sampler._sampler
    if isinstance(sampler, IndexSampler | SteppedSampler) and not type(
        sampler
    ).__iter__.__module__.startswith("gpusampler."):
        raise TypeError(
            f"sampler must not have an __iter__ of its own, as {type(sampler).__name__} does, since a Loader "
            "draws without calling it; use a DataLoader, or move that logic into the dataset"
        )
    if isinstance(sampler, IndexSampler):
        sampler = sampler.batched(options.pop("batch_size", 1), drop_last=options.pop("drop_last", False))
    if not isinstance(sampler, SteppedSampler | Batched):
        raise TypeError(f"sampler must be one of gpusampler's samplers; found {type(sampler).__name__}")
    refuse_sampling(options, "the sampler decides it")
    return sampler


def refuse_sampling(options: dict[str, Any], reason: str) -> None:
    """Refuse the keywords with which a `DataLoader` would choose its batches or their order."""
    for name in ("batch_size", "drop_last", "shuffle", "sampler", "batch_sampler"):
        if found := options.pop(name, None):
            raise ValueError(f"{name} must be left out, since {reason}; found {found!r}")
    if not options.get("in_order", True):
        raise ValueError("in_order must be True, or the loader could not tell which batch is which")


def check_fetch_ahead(sampler: BaseSampler, loader: DataLoader[Any], more: int = 0) -> None:
    """Let a sampler refuse a loader whose workers, and so many `more` batches, run too far ahead."""
    sampler._check_fetch_ahead(loader.num_workers * (loader.prefetch_factor or 0) + more)


def check_map_style(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"dataset must be map-style, so that indices address it; found {type(dataset).__name__}"
        )


def _check_dataset(dataset: Any, control: Control) -> None:
    check_map_style(dataset)
    sizes = control.source_sizes
    if hasattr(dataset, "__len__") and len(dataset) != control.samples:
        remedy = (
            "Build the sampler, and its metrics, from the dataset as it is after any filtering or packing"
        )
        if len(sizes) > 1:
            remedy = (
                f"The sampler has {len(sizes):,} sources, so pass their ConcatDataset. If one dataset that "
                "is a list was taken for them, give it to the sampler as Source(dataset)"
            )
        elif isinstance(dataset, Mapping):
            remedy = "If this dict holds datasets, pass ConcatDataset(datasets.values())"
        raise ValueError(
            f"dataset must have the {control.samples:,} samples that the sampler was built for; found "
            f"{len(dataset):,}. {remedy}"
        )
    parts = list(map(len, dataset.datasets)) if isinstance(dataset, ConcatDataset) else sizes  # type: ignore[arg-type]
    if parts != sizes and sorted(parts) == sorted(sizes):
        raise ValueError(
            f"dataset must join the sources in the sampler's order, whose sizes are {sizes[:10]}; found "
            f"{parts[:10]}"
        )
