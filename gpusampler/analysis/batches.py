"""Loading batches, finding their id field, moving them to a device, and lending them to a metric."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Generator, Iterable, Iterator, Mapping, MutableMapping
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
    if key in getattr(batch, "_fields", ()) or key in getattr(batch, "__dataclass_fields__", ()):
        return getattr(batch, key)
    return None


def move(batch: Any, device: torch.device) -> Any:
    """Return `batch` with every tensor in it on `device`."""
    if isinstance(batch, Tensor):
        if device.type == "cuda" and batch.is_cpu and batch.layout == torch.strided and not batch.is_nested:
            return batch.contiguous().pin_memory().to(device, non_blocking=True)
        return batch.to(device)
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            moved[key] = move(value, device)
        return moved
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, list | tuple):
        if set(map(type, batch)) <= _PLAIN:
            return batch
        items = [move(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for item in dataclasses.fields(batch):
            object.__setattr__(record, item.name, move(getattr(batch, item.name), device))
        return record
    return batch


def lend(batch: Any, shared: list[Tensor]) -> Any:
    """Return `batch` with containers and arrays of its own. Its tensors are the same, and join `shared`."""
    if isinstance(batch, Tensor):
        if batch.is_inference():  # It keeps no count of writes.
            return batch.clone()
        shared.append(batch)
    elif isinstance(batch, np.ndarray):
        return batch.copy()
    elif isinstance(batch, MutableMapping):
        own = copy.copy(batch)
        for key, value in batch.items():
            own[key] = lend(value, shared)
        return own
    elif type(batch) in (list, tuple) or (isinstance(batch, tuple) and hasattr(batch, "_fields")):
        items = batch if set(map(type, batch)) <= _PLAIN else [lend(item, shared) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for item in dataclasses.fields(batch):
            object.__setattr__(record, item.name, lend(getattr(batch, item.name, None), shared))
        return record
    else:  # There is no safe way to copy an unknown object, but its tensors can be watched.
        members = batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})
        shared += [
            value for value in members.values() if isinstance(value, Tensor) and not value.is_inference()
        ]
    return batch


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
