"""Blends of datasets, or of classes, by weight."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset

from gpusampler import checks
from gpusampler.arrays import as_labels, as_vector, is_sized
from gpusampler.checks import Number
from gpusampler.classic import mixture
from gpusampler.classic.scheduled import ScheduledSampler, ScheduledStream
from gpusampler.classic.stream import StagedStream
from gpusampler.misuse import DatasetLengths, length_of
from gpusampler.runtime.placement import Device, Placement
from gpusampler.runtime.ranks import Ranks
from gpusampler.runtime.timeline import Reading, Timeline
from gpusampler.samplers.weights import weights_row
from gpusampler.schedules import Change, Discrete, Root, abridged, by_name, is_series
from gpusampler.streams.base import MAX_SAMPLES
from gpusampler.streams.columns import UserArray


@dataclass
class _Classes:
    """Stands in for `sizes` when the sources are the classes of some labels."""

    labels: UserArray
    names: Sequence[Any]
    sizes: list[int]


class MixtureSampler(ScheduledSampler[StagedStream]):
    """Batches that blend sources in set shares, for `DataLoader(batch_sampler=...)`.

    Indices address the `ConcatDataset` of the sources. Each epoch meets the shares to within one
    sample a source, and over whole epochs no sample gets two views ahead of another in its source.

    Args:
        sizes: The number of samples in each source, or the datasets themselves: a list, a dict or a Series
            by name, or a `ConcatDataset`. Weights that have names are matched to these by name.
        weights: One for each source; by default their sizes. To change them as training goes, pass a
            `Discrete` of such rows, or any other callable of the step that all ranks agree on.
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
        names: Sequence[Any] | None
        if labelled:
            names, sizes = labelled.names, labelled.sizes
        else:
            named = by_name("sizes", sizes)
            names = list(named) if named else range(len(sizes)) if is_series(sizes) else None
            sizes, self._dataset_lengths = _sizes(sizes if named is None else list(named.values()))
        self._source_sizes = () if labelled else sizes
        n = checks.integer("the sum of sizes", sum(sizes), 1, MAX_SAMPLES)
        super().__init__(
            n, batch_size, grad_accum_steps, steps_per_epoch, Ranks.find(rank, world_size, group), seed
        )
        self._temperature = checks.positive("temperature", temperature)
        if isinstance(weights, Root):
            raise TypeError(f"weights must be a list, a Discrete of lists or a function; found {weights!r}")
        if weights is None:
            weights = [1] * len(sizes) if labelled else sizes
        schedule = weights if callable(weights) else Discrete._constant(weights)
        timeline = Timeline([schedule], len(sizes), functools.partial(_row, names, sizes))
        self._description = {
            "sizes": abridged(str(sizes)),
            "weights": "feedback" if timeline.feedback else _digest(timeline.changes),
            "temperature": float(self._temperature),
        }
        labels = labelled.labels if labelled else None
        order = mixture.MixtureOrder(
            sizes, self._layout(timeline), tuple(timeline.changes), self._temperature, labels
        )
        self._placement = Placement(device, order)
        self._scheduled = ScheduledStream(timeline, self._placement)

    @classmethod
    def from_labels(cls, labels: Any, weights: Any = None, **options: Any) -> MixtureSampler:
        """Return a mixture whose sources are the classes, in ascending order, by default in equal shares.

        `labels` has a number, a string or a tuple for each sample, and indices address it. `weights`
        may also be a dict or a pandas Series by class. The keywords are the constructor's.
        """
        array, names = as_labels(labels)
        array.refuse_missing()
        classes, sizes = mixture.count_classes(array.data)
        return cls(_Classes(array, names or classes, sizes), weights, **options)

    def _config(self) -> dict[str, Any]:
        return {**super()._config(), **self._description, "data": self._placement.digest}


def _sizes(sizes: Any) -> tuple[list[int], DatasetLengths]:
    """Return the size of each source, and a watch on those that were given as datasets."""
    datasets: dict[int, Any] = {}
    if isinstance(sizes, ConcatDataset):
        sizes = sizes.datasets
    elif isinstance(sizes, Dataset):
        raise TypeError(f"sizes must be a list of sizes or of datasets; found one {type(sizes).__name__}")
    if isinstance(sizes, list | tuple):
        datasets = {i: each for i, each in enumerate(sizes) if not isinstance(each, int) and is_sized(each)}
        found = [length_of(f"sizes[{i}]", each) if i in datasets else each for i, each in enumerate(sizes)]
    else:
        found = as_vector("sizes", sizes)[: mixture.MAX_SOURCES + 1].tolist()
    if not 1 <= len(found) <= mixture.MAX_SOURCES:
        raise ValueError(f"the number of sources must be from 1 to {mixture.MAX_SOURCES:,}")
    found = [checks.integer(f"sizes[{i}]", size, 0) for i, size in enumerate(found)]
    return found, DatasetLengths((each, found[i]) for i, each in datasets.items())


def _row(names: Sequence[Any] | None, sizes: list[int], step: int, results: list[Any]) -> Reading:
    return weights_row(step, results[0], names, sizes)


def _digest(changes: list[Change]) -> str:
    """Return short text for fixed weights: themselves if they are few, and else a hash."""
    if len(changes) * len(changes[0][1]) <= 8:
        return abridged("; ".join(f"from step {step}: {list(map(float, row))}" for step, row in changes), 200)
    digest = hashlib.sha256()
    for step, row in changes:
        digest.update(step.to_bytes(8, "little") + np.array(row, "<f8").tobytes())
    return f"#{digest.hexdigest()[:16]}"
