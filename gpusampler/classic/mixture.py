"""The mixture's order: each source is a cluster, whose quota follows the user's weights."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends.base import Array
from gpusampler.checks import Number
from gpusampler.classic.stages import Partition, Stage
from gpusampler.classic.stream import StagedStream
from gpusampler.classic.windows import StepLayout
from gpusampler.schedules import Change
from gpusampler.streams.columns import Loading, UserArray
from gpusampler.streams.order import Order
from gpusampler.streams.sorting import sort_ids
from gpusampler.streams.temperature import shares

MAX_SOURCES = 10_000_000
_CHUNK = 1 << 22


@dataclass(frozen=True)
class MixtureOrder(Order[StagedStream]):
    """`changes` are those of the weights. With `labels`, the sources are their classes, ascending."""

    sizes: Sequence[int]
    layout: StepLayout
    changes: Sequence[Change]
    temperature: Number
    labels: UserArray | None = None
    bytes_a_sample = 11

    @property
    def arrays(self) -> Sequence[UserArray]:
        return [self.labels] if self.labels else []

    def bind(self, loading: Loading) -> StagedStream:
        backend, ids = loading.backend, None
        if self.labels:
            labels = loading.column(self.labels)
            ids = sort_ids(backend, labels.values, labels.least, labels.most)
        stream = _MixtureStream(backend, self.layout, self.sizes, self.temperature, ids)
        stream.follow(self.changes)
        return stream


class _MixtureStream(StagedStream):
    def __init__(
        self,
        backend: Backend,
        layout: StepLayout,
        sizes: Sequence[int],
        temperature: Number,
        ids: Tensor | None,
    ) -> None:
        super().__init__(backend, layout)
        self._sources = Partition(0, np.array([0, *itertools.accumulate(sizes)], np.int64))
        self._temperature = temperature
        self._ids = ids

    def _clear(self) -> list[Stage]:
        return []

    def _add_stages(self, changes: Sequence[Change]) -> None:
        table = _share_table([weights for _, weights in changes], self._temperature).cumsum(axis=1)
        for (step, _), sums in zip(changes, table, strict=True):
            self.stages.append(Stage(step, self._sources, len(sums), sums))

    def ids(self, partition: Partition) -> Tensor | None:
        return self._ids


def _share_table(rows: Sequence[Sequence[Number]], temperature: Number) -> Array:
    """Return Python ints in the proportions of `shares`, for many rows of weights at once."""
    weights = np.array(rows, np.float64)
    if temperature != 1 or weights.max() >= 2**53:  # from where a double may not hold an int
        return np.array([shares(row, temperature) for row in rows], object)
    fractions, exponents = np.frexp(weights)
    significands = (fractions * 2**53).astype(np.int64).astype(object)
    table: Array = significands << (exponents - exponents.min(axis=1, keepdims=True))
    return table


def count_classes(labels: Tensor) -> tuple[list[Number], list[int]]:
    """Return the distinct labels, ascending, and how many samples have each. Waits for the device."""
    sizes: dict[Number, int] = {}
    for chunk in labels.split(_CHUNK):
        wide = chunk.float() if chunk.dtype == torch.bfloat16 else chunk  # for NumPy, and CUDA in torch 2.5
        found = (
            np.unique(wide.numpy(), return_counts=True) if wide.is_cpu else wide.unique(return_counts=True)
        )
        for label, count in zip(found[0].tolist(), found[1].tolist(), strict=True):
            if label != label:
                raise ValueError("labels must not hold NaN")
            sizes[label + 0] = sizes.get(label, 0) + count
        if len(sizes) > MAX_SOURCES:
            raise ValueError(f"labels must have at most {MAX_SOURCES:,} classes; found more")
    classes = sorted(sizes)
    return classes, [sizes[label] for label in classes]
