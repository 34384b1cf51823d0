"""Warnings about input that is valid, but was probably meant as something else."""

from __future__ import annotations

import inspect
import itertools
import numbers
import warnings
from collections.abc import Iterable, Sized
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Sampler

_GLANCE = 1000


class ReadOnce:
    """A class that reads its arguments only when it is built, and says so to whoever assigns to one.

    A subclass of the user's may give these names any meaning.
    """

    _peer_attributes: ClassVar[frozenset[str]] = frozenset()
    """Attributes to which an assignment has an effect in the classes that this one replaces."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] == "_":
            return object.__setattr__(self, name, value)
        kind = type(self)
        ours = kind.__module__.startswith("gpusampler.")
        if ours and (name in self._peer_attributes or name in inspect.signature(kind).parameters):
            message = f"assigning to {name} changes nothing in a {kind.__name__}; build a new one"
            if name == "weights":
                raise AttributeError(f"{message}, or call update() on a PrioritySampler")
            if not isinstance(getattr(kind, name, None), property):  # which refuses it by itself
                warnings.warn(message, stacklevel=2)
        return super().__setattr__(name, value)


def length_of(name: str, dataset: Sized) -> int:
    """Return the length of what stands for a dataset, with a warning if its content was the point."""
    if isinstance(dataset, Sampler | DataLoader):
        found, remedy = f"a {type(dataset).__name__}", "pass the dataset"
    elif _looks_like_ids(dataset):
        found, remedy = (
            "what looks like sample ids",
            "use DataSampler with Source(dataset, ids=...), or a Subset",
        )
    else:
        return len(dataset)
    warnings.warn(
        f"{name} is {found}, but only its length is used, and indices run from 0 to {len(dataset) - 1}; "
        f"{remedy}. If the length is what you meant, pass len() of it",
        stacklevel=4,
    )
    return len(dataset)


def _looks_like_ids(dataset: Any) -> bool:
    """Return whether it begins with distinct ints, some of them too large to be its own indices."""
    if isinstance(dataset, np.ndarray | Tensor) or hasattr(dataset, "iloc"):
        if dataset.ndim != 1 or getattr(dataset, "is_meta", False):
            return False
        rows = getattr(dataset, "iloc", dataset)
        ends = rows[:_GLANCE].tolist(), rows[-1:].tolist()
    elif isinstance(dataset, list | tuple | range):
        ends = dataset[:2] if isinstance(dataset, range) else dataset[:_GLANCE], dataset[-1:]
    else:
        return False
    values = list(itertools.chain(*ends))
    if not values or not all(isinstance(each, numbers.Integral) and int(each) >= 0 for each in values):
        return False
    return len(set(ends[0])) == len(ends[0]) and bool(max(values) >= len(dataset))


class DatasetLengths:
    """Remembers how long some datasets were when a sampler was built. A pickled copy has no datasets."""

    def __init__(self, datasets: Iterable[tuple[Any, int]] = ()) -> None:
        self.datasets = list(datasets)

    def warn_if_changed(self) -> None:
        for dataset, length in self.datasets:
            try:
                now = len(dataset)
            except Exception:  # The sampler needs nothing of it, so its file may have been closed since.
                continue
            if now != length:
                warnings.warn(
                    f"a dataset had {length:,} samples when the sampler was built and now has "
                    f"{now:,}, but the sampler still draws for the old length; build a new one",
                    stacklevel=4,
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetLengths, ()
