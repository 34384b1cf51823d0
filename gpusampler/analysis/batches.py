"""Loading batches, finding their id field, moving them to a device, and copying them for a metric."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from gpusampler.analysis.job import Job

_PLAIN = {str, bytes, int, float, bool, type(None)}


def cut(span: range, size: int) -> Iterator[range]:
    """Cut a span of positions into pieces of `size`; the last may be shorter."""
    return (span[start : start + size] for start in range(0, len(span), size))


def load(job: Job, spans: Iterable[range], *, seed: int, workers: bool = True) -> Generator[Any, None, None]:
    """Yield one batch for each span of positions. Closing the generator ends its worker processes."""
    if job.collate_fn is None and _can_slice(job.dataset):
        yield from (_slice(job.dataset, span) for span in spans)
        return
    loader = DataLoader(
        job.dataset,
        batch_sampler=map(list, spans),
        num_workers=job.num_workers if workers else 0,
        collate_fn=job.collate_fn,
        generator=torch.Generator().manual_seed(seed),  # Without one, it draws from the global generator.
    )
    # The loader draws its seed on the default device, and forked workers, which cannot use a GPU, inherit it.
    with torch.device("cpu"):
        batches = iter(loader)
    try:
        yield from batches
    finally:  # An error's traceback keeps the iterator alive, and with it the workers.
        getattr(batches, "_shutdown_workers", lambda: None)()


def field(batch: Any, key: str | None) -> Any:
    """Return the field `key` of a dict, named tuple or dataclass, or `None` if there is none."""
    if key is None:
        return None
    if isinstance(batch, Mapping):
        return batch.get(key)
    return getattr(batch, key) if key in _field_names(batch) else None


def move(batch: Any, device: torch.device) -> Any:
    """Return `batch` with every tensor in it on `device`."""
    if isinstance(batch, Tensor):
        if device.type == "cuda" and batch.is_cpu and batch.layout == torch.strided and not batch.is_nested:
            return batch.contiguous().pin_memory().to(device, non_blocking=True)
    elif isinstance(batch, Mapping) or not callable(getattr(batch, "to", None)):
        return _map_members(batch, lambda member: move(member, device))
    return batch.to(device)


def copy_containers(batch: Any, shared: list[Tensor]) -> Any:
    """Return `batch` with containers and arrays of its own. Its tensors are the same, and join `shared`."""
    if isinstance(batch, np.ndarray):
        return batch.copy()
    if isinstance(batch, Tensor) and batch.is_inference():  # It keeps no count of writes.
        return batch.clone()
    if type(batch) in (list, tuple) or isinstance(batch, MutableMapping) or _field_names(batch):
        return _map_members(batch, lambda member: copy_containers(member, shared))
    # There is no safe way to copy an unknown object, but its tensors can be watched.
    members = batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})
    shared += [
        each for each in (batch, *members.values()) if isinstance(each, Tensor) and not each.is_inference()
    ]
    return batch


def _field_names(batch: Any) -> Collection[str]:
    """Return the fields of a named tuple or a dataclass. Anything else has none."""
    if dataclasses.is_dataclass(type(batch)):
        return [item.name for item in dataclasses.fields(batch)]
    return getattr(batch, "_fields", ()) if isinstance(batch, tuple) else ()


def _map_members(batch: Any, function: Callable[[Any], Any]) -> Any:
    """Return a copy of a container with `function` applied to each member. Anything else stays as it is."""
    if isinstance(batch, Mapping):
        mapping = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            mapping[key] = function(value)
        return mapping
    if isinstance(batch, list | tuple):
        if set(map(type, batch)) <= _PLAIN:
            return copy.copy(batch)
        return getattr(batch, "_make", type(batch))([function(item) for item in batch])
    record = copy.copy(batch) if _field_names(batch) else batch
    for name in _field_names(batch):
        object.__setattr__(record, name, function(getattr(batch, name, None)))
    return record


def _can_slice(dataset: Any) -> bool:
    """Tell whether a slice of `dataset` is what fetching and stacking its samples one by one would give."""
    if type(dataset) is TensorDataset:
        return all(map(_can_slice, dataset.tensors))
    if type(dataset) in (np.ndarray, np.memmap):
        return bool(dataset.dtype.kind in "biuf" and dataset.dtype.isnative)
    return type(dataset) is Tensor and dataset.layout == torch.strided and not dataset.is_nested


def _slice(dataset: Any, span: range) -> Any:
    """Return a copy, as a metric function may write to its batch."""
    if isinstance(dataset, TensorDataset):
        return [_slice(tensor, span) for tensor in dataset.tensors]
    part = dataset[span.start : span.stop]
    if isinstance(part, Tensor):
        return part.detach().clone(memory_format=torch.contiguous_format)
    return torch.from_numpy(np.array(part, order="C"))
