"""One metric as a preview shows it: its histogram, and the exposure from its easy end to its hard one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends.base import Array
from gpusampler.checks import Number
from gpusampler.previews.exposure import Exposure
from gpusampler.schedules import Discrete, Schedule

BANDS = 100
_BINS = 60
_CHUNK = 1 << 20
_PLOTTABLE = 1e150


class Band(NamedTuple):
    """Samples `start` to `stop` in order of value, their total views, and how many of them go unseen."""

    start: int
    stop: int
    least: Number
    most: Number
    views: float
    never: float

    @property
    def size(self) -> int:
        return self.stop - self.start


class Profile(NamedTuple):
    """`counts` are the samples between `edges`, with values from `least` to `most`.

    They leave out infinities and far outliers, which `bands` include.
    """

    least: Number
    most: Number
    edges: Array
    counts: Array
    bands: list[Band]
    only_order: bool = False
    """The values are just places in an order, so their histogram says nothing."""

    @classmethod
    def of(cls, values: Tensor, exposure: Exposure) -> Profile:
        array = on_host(values)
        ascending = np.sort(array)
        return cls(*_histogram(ascending), _bands(array, ascending, exposure))

    def coarse(self, count: int) -> list[Band]:
        """Return the bands merged into about `count`."""
        n = self.bands[-1].stop
        if len(self.bands) <= count:
            return self.bands
        # A band that is wider than its share, as it is all one value, stays on its own.
        groups = itertools.groupby(
            self.bands, lambda band: (band.start * count // n, band.size * count > n and band.start)
        )
        return [_merged(list(group)) for _, group in groups]


class Curve(NamedTuple):
    """A metric has `difficulties[i]` from `steps[i]` on. One that filters no samples has no `profile`."""

    name: str
    by: str
    schedule: str
    steps: list[int]
    difficulties: list[Number]
    profile: Profile | None


def changes_in(schedule: Schedule, steps: int) -> tuple[list[int], list[Number]]:
    """Return the steps of a run at which the difficulty changes, and what to."""
    changes = list(itertools.takewhile(lambda change: change[0] < steps, schedule._changes()))
    return [step for step, _ in changes], [difficulty for _, difficulty in changes]


def steps_needed(schedules: Iterable[Schedule], steps_per_epoch: int) -> int:
    """Return the steps in the fewest whole epochs that take every schedule to its last difficulty."""
    ends = (step + isinstance(each, Discrete) for each in schedules for step, _ in each._changes())
    return max(1, -(-max(ends) // steps_per_epoch)) * steps_per_epoch


def on_host(values: Tensor) -> Array:
    """Return values as a NumPy array of a type that is quick to sort, with none rounded."""
    values = values.cpu()
    if values.dtype in (torch.float16, torch.bfloat16):
        values = values.float()
    return (values.to(torch.uint8) if values.dtype == torch.bool else values).numpy()


def plottable(values: Array) -> Array:
    """Return values as doubles, with NaN for those too large for an axis."""
    values = values.astype(np.float64)
    return np.where(np.abs(values) <= _PLOTTABLE, values, np.nan)


def _merged(bands: list[Band]) -> Band:
    first, last = bands[0], bands[-1]
    views, never = sum(band.views for band in bands), sum(band.never for band in bands)
    return Band(first.start, last.stop, first.least, last.most, views, never)


def _bands(values: Array, ascending: Array, exposure: Exposure) -> list[Band]:
    """Cut at each percentile, but never between equal values."""
    n = len(values)
    marks = ascending[-(-n * np.arange(1, BANDS + 1) // BANDS) - 1]
    first, after = (np.searchsorted(ascending, marks, side) for side in ("left", "right"))
    stops = np.union1d(after, first[((after - first) * BANDS > n) & (first > 0)])
    tops = ascending[stops - 1]
    views, never = np.zeros(len(tops)), np.zeros(len(tops))
    for start in range(0, n, _CHUNK):
        part = slice(start, start + _CHUNK)
        band = np.searchsorted(tops, values[part])
        views += np.bincount(band, exposure.views[part], len(tops))
        never += np.bincount(band, exposure.never[part], len(tops))
    starts = np.append(0, stops[:-1])
    return list(
        map(Band, *(each.tolist() for each in (starts, stops, ascending[starts], tops, views, never)))
    )


def _histogram(ascending: Array) -> tuple[Number, Number, Array, Array]:
    whole = ascending.dtype.kind != "f"
    if not whole:
        limit = ascending.dtype.type(min(_PLOTTABLE, float(np.finfo(ascending.dtype).max)))
        ascending = ascending[np.searchsorted(ascending, -limit) : np.searchsorted(ascending, limit, "right")]
    if not len(ascending):
        return 0, 1, np.array([0.0, 1.0]), np.zeros(1, np.int64)
    tail = len(ascending) // 200
    least, low, high, most = (ascending[i].item() for i in (0, tail, -1 - tail, -1))
    # Outliers that would squeeze the rest into a corner are cut off.
    least = low if low - least > high - low > 0 else least
    most = high if most - high > high - low > 0 else most
    if whole:
        width = (most - least) // _BINS + 1
        starts = np.array(range(least, most + 1, width), ascending.dtype)
        edges = np.append(starts.astype(np.float64), float(starts[-1]) + width) - 0.5
    else:
        starts = np.unique(np.linspace(least, most, _BINS, endpoint=False).astype(ascending.dtype))
        edges = np.append(starts, most) if most > least else least + np.array([-0.5, 0.5]) * (abs(least) or 1)
    stop = np.searchsorted(ascending, ascending.dtype.type(most), "right")
    return least, most, edges, np.diff(np.searchsorted(ascending, starts), append=stop)
