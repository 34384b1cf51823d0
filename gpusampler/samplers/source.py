"""`Source`: one dataset of a `DataSampler`, with all that decides which of its samples come when."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Sampler

from gpusampler import checks
from gpusampler.arrays import MAX_VALUES, Labels, as_labels, as_lengths, as_vector, is_sized
from gpusampler.items.base import Items, SourceOrder
from gpusampler.items.blocks import InBlocks
from gpusampler.items.samples import IN_ORDER, SHUFFLED
from gpusampler.misuse import length_of
from gpusampler.runtime.timeline import Timeline
from gpusampler.samplers.metrics import Metric, difficulty_row, named_metrics
from gpusampler.schedules import is_fixed
from gpusampler.streams.base import MAX_SAMPLES
from gpusampler.streams.columns import UserArray
from gpusampler.tokens import Pieces, TokenFiles, Windows

STATS = ("drawn", "laps", "pool")
"""What `stats` reports for each source, beside its metrics."""
_BY_DOCUMENT = ". For Pieces, index values of whole documents by pieces.document_ids()"


@dataclass(frozen=True)
class Blocks:
    """A shuffle for slow storage: blocks of `size` neighbouring samples, mixed `window` at a time."""

    size: int
    window: int

    def __post_init__(self) -> None:
        size, window = checks.integer("size", self.size, 1), checks.integer("window", self.window, 1)
        checks.integer("size * window", size * window, 1, MAX_SAMPLES)
        vars(self).update(size=size, window=window)


class Source:
    """A dataset, and which of its samples to draw. Every array has one value for each sample of `data`.

    Args:
        data: The dataset, or its length.
        ids: Keep only these samples: a list of their ids within `data`, or a mask.
        exclude: Drop these samples, given likewise. Their other values are not looked at.
        metrics: A curriculum: a `Metric` or a dict of them, with fixed schedules that never fall.
            Percentiles are of the samples that remain.
        lengths: Each sample's tokens or seconds, for `Packed`, `Padded`, `balance` and `stats`; or a column
            of lists of tokens. `TokenFiles`, `Pieces` and `Windows` bring their own.
        labels: A number, a string or a tuple for each sample, for `Grouped`.
        shuffle: False keeps the order of `ids`, or else ascending order. `Blocks` is for slow storage.
    """

    __slots__ = (
        "_arrays",
        "_cut",
        "_dataset",
        "_labels",
        "_length",
        "_metrics",
        "_shuffle",
        "_size",
        "_timeline",
    )

    def __init__(
        self,
        data: Any,
        *,
        ids: Any = None,
        exclude: Any = None,
        metrics: Mapping[str, Metric] | Metric | None = None,
        lengths: Any = None,
        labels: Any = None,
        shuffle: bool | Blocks = True,
    ) -> None:
        self._size = size = _size(data)
        self._dataset = None if type(data) is int or not is_sized(data) else data
        self._shuffle: Items = SHUFFLED
        if isinstance(shuffle, Blocks):
            self._shuffle = InBlocks(shuffle.size, shuffle.window)
        elif shuffle is not True and not checks.flag("shuffle", shuffle):
            self._shuffle = IN_ORDER
        self._cut = data._cut if isinstance(data, Pieces | Windows) else None
        self._length = data._lengths if lengths is None and isinstance(data, Windows) else None
        if lengths is None and isinstance(data, TokenFiles | Pieces):
            lengths = data._lengths
        self._arrays: dict[str, UserArray] = {}
        self._labels: Labels | None = None
        if ids is not None:
            self._arrays["ids"] = UserArray("ids", _ids("ids", ids, size))
        if exclude is not None:
            self._arrays["exclude"] = UserArray("exclude", _ids("exclude", exclude, size))
        if lengths is not None:
            self._arrays["lengths"] = as_lengths(lengths)
            _one_each("lengths", self._arrays["lengths"].data, size)
        if labels is not None:
            self._labels = as_labels(labels)
            _one_each("labels", self._labels.array.data, size)
        self._metrics = {} if metrics is None else dict(sorted(named_metrics(metrics).items()))
        self._timeline = self._curriculum() if self._metrics else None

    def _curriculum(self) -> Timeline:
        if self._shuffle is not SHUFFLED:
            raise ValueError(
                "shuffle must be True for a source with metrics, whose samples come by difficulty"
            )
        for name, metric in self._metrics.items():
            _one_each(f"metric {name!r}", metric._values, self._size, _BY_DOCUMENT * bool(self._cut))
            if name in STATS:
                raise ValueError(
                    f"a metric must not be named {name!r}, which stats() uses for something else"
                )
            if not is_fixed(metric._schedule):
                raise ValueError(
                    f"metric {name!r} must have a Linear, Root or Discrete schedule; found a function. If it "
                    "depends on the step alone, use Discrete.from_function. To react to training, change the "
                    "schedule with continue_from, or use CurriculumSampler"
                )
        names, schedules = list(self._metrics), [metric._schedule for metric in self._metrics.values()]
        timeline = Timeline(schedules, len(names), functools.partial(difficulty_row, names))
        for (_, before), (step, after) in itertools.pairwise(timeline.changes):
            for name, high, low in zip(names, before, after, strict=True):
                if low < high:
                    raise ValueError(
                        f"the schedule of metric {name!r} must never fall; found {high} and then {low} at "
                        f"step {step}. To shrink a pool, use continue_from, or CurriculumSampler"
                    )
        return timeline

    def _is_plain(self) -> bool:
        """Return whether it is nothing but a size to shuffle."""
        return self._shuffle is SHUFFLED and not (
            self._arrays or self._metrics or self._labels or self._length
        )

    def _order(self, name: str) -> SourceOrder:
        of, metrics, labels = f"of source {name!r}", self._metrics, self._labels
        arrays = {key: array._replace(name=f"{key} {of}") for key, array in self._arrays.items()}
        return SourceOrder(
            name,
            self._size,
            self._shuffle,
            ids=arrays.get("ids"),
            exclude=arrays.get("exclude"),
            lengths=arrays.get("lengths", self._length),
            labels=labels and labels._replace(array=labels.array._replace(name=f"labels {of}")),
            metrics=[metric._array(f"metric {key!r} {of}") for key, metric in metrics.items()],
            by=[metric._by for metric in metrics.values()],
            changes=self._timeline.changes if self._timeline else (),
            cut=self._cut,
        )


def _size(data: Any) -> int:
    if type(data) is not int:
        if isinstance(data, Sampler | DataLoader | IterableDataset | Mapping | Source | str):
            raise TypeError(
                f"a source must be a map-style dataset or its length; found {type(data).__name__}. A list or "
                "a dict holds several sources, so pass a dataset that is a list as Source(dataset)"
            )
        data = length_of("data", data) if is_sized(data) else data
    return checks.integer("the size of a source", data, 0, MAX_SAMPLES)


def _ids(name: str, value: Any, size: int) -> Tensor:
    if size > MAX_VALUES:
        raise ValueError(f"a source with {name} must have at most 2^40 samples; found {size}")
    if isinstance(value, range) and len(value) <= size:
        value = np.arange(value.start, value.stop, value.step)
    ids = as_vector(name, sorted(value) if isinstance(value, Set) else value, allow_empty=True)
    if ids.dtype == torch.bool:
        return _one_each(f"{name}, as a mask,", ids, size)
    if ids.is_floating_point() and len(ids):
        raise TypeError(f"{name} must be ints, or a mask of bools; found {ids.dtype}")
    return ids


def _one_each(name: str, values: Tensor, size: int, hint: str = "") -> Tensor:
    if len(values) != size:
        raise ValueError(
            f"{name} must have one value for each of the {size:,} samples of data, kept or not; found "
            f"{len(values):,}{hint}"
        )
    return values
