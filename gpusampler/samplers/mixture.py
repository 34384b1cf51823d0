"""Blends of datasets, or of classes, by weight."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset

from gpusampler import checks
from gpusampler.arrays import as_vector, is_sized
from gpusampler.backends import Backend
from gpusampler.checks import Number
from gpusampler.samplers.placement import Device, Placement
from gpusampler.samplers.ranks import Ranks
from gpusampler.samplers.stepped import ScheduledSampler
from gpusampler.samplers.timeline import Row, Timeline
from gpusampler.schedules import Discrete, Root, abridged
from gpusampler.streams import mixture
from gpusampler.streams.base import MAX_SAMPLES
from gpusampler.streams.columns import Column, Source
from gpusampler.streams.pools import Change
from gpusampler.streams.windows import Pace


@dataclass
class _Classes:
    """Stands in for `sizes` when the sources are the classes of some labels."""

    labels: Source
    classes: list[Number]
    sizes: list[int]


@dataclass
class _Recipe:
    pace: Pace
    changes: list[Change]
    sizes: list[int]
    temperature: Number
    classes: list[Number]
    bytes_a_sample = 7

    def check(self, backend: Backend, columns: list[Column]) -> None:
        """The sampler has checked everything."""

    def build(self, backend: Backend, columns: list[Column]) -> mixture.MixtureStream:
        order = mixture.order_by_class(backend, columns[0], self.classes, self.sizes) if columns else None
        return mixture.MixtureStream(backend, self.pace, self.changes, self.sizes, self.temperature, order)


class MixtureSampler(ScheduledSampler):
    """Batches that blend sources in set shares, for `DataLoader(batch_sampler=...)`.

    Indices address the `ConcatDataset` of the sources. Each epoch meets the shares to within one
    sample a source, and over whole epochs no sample gets two views ahead of another in its source.

    Args:
        sizes: The number of samples in each source, or the datasets themselves: a list, a dict by name, or
            a `ConcatDataset`. With a dict, `weights` may be one too.
        weights: One for each source; by default their sizes. To change them as training goes, pass a
            `Discrete` of such lists, or any other callable of the step that all ranks agree on.
        temperature: Shares are `weights ** (1 / temperature)`, normalised. Above 1 evens them out.

    The other arguments are `CurriculumSampler`'s.
    """

    _kind = "mixture"

    def __init__(
        self,
        sizes: Any,
        weights: Any = None,
        *,
        temperature: Number = 1.0,
        batch_size: int,
        grad_accum_steps: int = 1,
        steps_per_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        seed: int = 0,
        device: Device = None,
    ) -> None:
        labelled = sizes if isinstance(sizes, _Classes) else None
        if isinstance(sizes, Mapping):
            weights = _by_name(weights, list(sizes))
            sizes = list(sizes.values())
        sizes = labelled.sizes if labelled else _sizes(sizes)
        n = checks.integer("the sum of sizes", sum(sizes), 1, MAX_SAMPLES)
        super().__init__(
            n, batch_size, grad_accum_steps, steps_per_epoch, Ranks.find(rank, world_size, group), seed
        )
        self._temperature = checks.positive("temperature", temperature)
        if isinstance(weights, Root):
            raise TypeError(f"weights must be a list, a Discrete of lists or a function; found {weights!r}")
        if weights is None:
            weights = [1] * len(sizes) if labelled else sizes
        if not callable(weights):
            weights = Discrete._constant(tuple(as_vector("weights", weights).tolist()))
        self._timeline = Timeline([weights], len(sizes), functools.partial(_weights, sizes))
        self._description = {
            "sizes": abridged(str(sizes)),
            "weights": "feedback" if self._timeline.feedback else _digest(self._timeline.changes),
            "temperature": float(self._temperature),
        }
        classes = labelled.classes if labelled else []
        recipe = _Recipe(self._pace(), self._timeline.changes, sizes, self._temperature, classes)
        self._placement = Placement(device, [labelled.labels] if labelled else [], recipe)

    @classmethod
    def from_labels(cls, labels: Any, weights: Any = None, **options: Any) -> MixtureSampler:
        """Return a mixture whose sources are the classes, in ascending order, by default in equal shares.

        `labels` has a number or a string for each sample, and indices address it. `weights` may also be
        a dict or a pandas Series by class. The keywords are the constructor's.
        """
        names, numbers = _numbered(labels)
        vector = as_vector("labels", numbers)
        classes, sizes = mixture.count_classes(vector)
        weights = _by_name(weights, names or classes)
        return cls(_Classes(Source("labels", vector), classes, sizes), weights, **options)

    def _config(self) -> dict[str, Any]:
        return {**super()._config(), **self._description, "data": self._placement.digest}


def _sizes(sizes: Any) -> list[int]:
    if isinstance(sizes, ConcatDataset):
        sizes = sizes.datasets
    elif isinstance(sizes, Dataset):
        raise TypeError(f"sizes must be a list of sizes or of datasets; found one {type(sizes).__name__}")
    if isinstance(sizes, list | tuple):
        found = [each if isinstance(each, int) or not is_sized(each) else len(each) for each in sizes]
    else:
        found = as_vector("sizes", sizes)[: mixture.MAX_SOURCES + 1].tolist()
    if not 1 <= len(found) <= mixture.MAX_SOURCES:
        raise ValueError(f"the number of sources must be from 1 to {mixture.MAX_SOURCES:,}")
    return [checks.integer(f"sizes[{i}]", size, 0) for i, size in enumerate(found)]


def _numbered(labels: Any) -> tuple[list[str], Any]:
    """Return the sorted names of labels that are strings, and their places among them; or else the labels."""
    if isinstance(labels, str | Mapping) or not is_sized(labels) or hasattr(labels, "is_cuda"):
        return [], labels
    plain = (each.as_py() if hasattr(each, "as_py") else each for each in labels)
    if not isinstance(next((each for each in plain if each is not None and each == each), None), str):
        return [], labels
    try:
        names, places = np.unique(np.asarray(labels, object), return_inverse=True)
    except TypeError:
        raise TypeError("labels must be all strings or all numbers, with none missing") from None
    return names.tolist(), places


def _by_name(weights: Any, sources: Sequence[Any]) -> Any:
    """Return a dict or a pandas Series of weights as a list in the sources' order, and others as they are."""
    if not isinstance(weights, Mapping) and not (hasattr(weights, "iloc") and hasattr(weights, "items")):
        return weights
    named = dict(weights.items())
    if strangers := named.keys() ^ set(sources):
        raise ValueError(
            f"weights must have exactly the sources as keys; they differ in {list(strangers)[:5]}"
        )
    return [named[each] for each in sources]


def _weights(sizes: list[int], step: int, results: list[Any]) -> Row:
    """Check the weights that hold from a step on. `results` is the one list of them."""
    name = f"weights at step {step}" if step else "weights"
    (given,) = results
    if len(sizes) == 1 and isinstance(given, int | float):
        given = [given]
    weights: list[Number] = as_vector(name, given).tolist()
    if len(weights) != len(sizes):
        raise ValueError(
            f"{name} must have one entry for each of the {len(sizes)} sources; found {len(weights)}"
        )
    for source, (weight, size) in enumerate(zip(weights, sizes, strict=True)):
        if not 0 <= weight < float("inf"):
            raise ValueError(f"{name} must be finite and not negative; found {weight} for source {source}")
        if weight and not size:
            raise ValueError(f"{name} must be 0 for source {source}, which is empty; found {weight}")
    if not any(weights):
        raise ValueError(f"{name} must have a positive entry; found only zeros")
    return tuple(weight + 0 for weight in weights)


def _digest(changes: list[Change]) -> str:
    """Return short text for fixed weights: themselves if they are few, and else a hash."""
    if len(changes) * len(changes[0][1]) <= 8:
        return abridged("; ".join(f"from step {step}: {list(map(float, row))}" for step, row in changes), 200)
    digest = hashlib.sha256()
    for step, row in changes:
        digest.update(step.to_bytes(8, "little") + np.array(row, "<f8").tobytes())
    return f"#{digest.hexdigest()[:16]}"
