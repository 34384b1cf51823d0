"""A metric's index files: all ids, easiest first, and how many of them a difficulty admits."""

from __future__ import annotations

import bisect
import functools
import math
import zlib

import numpy as np

from gpusampler.arrays import as_vector
from gpusampler.backends.base import Array
from gpusampler.checks import Number
from gpusampler.deepspeed.config import Config, MetricConfig
from gpusampler.formats.indexed import IndexedFile
from gpusampler.schedules import exact
from gpusampler.streams.columns import UserArray

_SAMPLES, _VALUES = "index_to_sample_path", "index_to_metric_path"


class MetricIndex:
    """One metric's files. That of the values is opened at first use, since a percentile needs none."""

    def __init__(self, metric: MetricConfig, n: int) -> None:
        self.name, self.path = metric.name, metric.section.path
        self._metric = metric
        file = _open(metric, _SAMPLES)
        self.ids, self._sizes = file.values, file.sizes
        self._label = f"{metric.section.name(_SAMPLES)} ({file.bin_path})"
        if self.ids.dtype.kind == "f":
            raise ValueError(f"{self._label} must hold sample ids; found values of {self.ids.dtype}")
        if len(self.ids) != n:
            raise ValueError(
                f"{self._label} lists {len(self.ids):,} samples, but one_epoch_total_samples, the length of "
                f"the dataset, is {n:,}; the files must come from analysing this very dataset"
            )

    def array(self) -> UserArray:
        return UserArray(self._label, as_vector(self._label, self.ids))

    def count(self, difficulty: Number) -> int:
        """Return how many of the ids a difficulty admits."""
        return (
            self.count_by_value(difficulty) if self._metric.by == "value" else self.count_by_share(difficulty)
        )

    def count_by_value(self, value: Number) -> int:
        values, ends = self._rows
        rows = bisect.bisect_right(values, value, key=values.dtype.type.item)  # exact beyond 2^53 too
        return int(ends[rows - 1]) if rows else 0

    def count_by_share(self, share: Number) -> int:
        """`share` is a percentile if `max_difficulty` is 100, and in general so many parts of that."""
        n, whole = len(self.ids), self._metric.schedule["max_difficulty"]
        if share <= 0 or share >= whole:
            return 0 if share <= 0 else n
        if n < whole:
            return math.ceil(n * exact(share) / exact(whole))
        return math.floor(n // exact(whole) * exact(share))

    def between(self, start: int, stop: int) -> Array | None:
        return self.ids[start:stop].copy() if start < stop else None

    def describe(self, difficulty: Number) -> str:
        text = f"metric {self.name!r} has difficulty {difficulty}"
        if self._metric.by == "value":
            text += f", and its smallest value is {self._rows[0][0]}"
        else:
            text += f" of {self._metric.schedule['max_difficulty']}"
        return f"{text}, so it admits {self.count(difficulty):,} samples"

    def digest(self) -> str:
        """Return a checksum of the values and row lengths, for a metric whose pools depend on them."""
        if self._metric.by != "value":
            return ""
        values, ends = self._rows
        return f"{zlib.crc32(ends.astype('<i8', copy=False).data, zlib.crc32(values.astype('<f8').data)):08x}"

    @functools.cached_property
    def _rows(self) -> tuple[Array, Array]:
        """Each row's value, and the number of ids up to its end."""
        file = _open(self._metric, _VALUES)
        label, values = f"{self._metric.section.name(_VALUES)} ({file.bin_path})", np.array(file.values)
        if len(file) != len(self._sizes):
            raise ValueError(
                f"{label} has {len(file):,} rows, but {self._label} has {len(self._sizes):,}. They must "
                "match row for row, so difficulty_type 'value' cannot use a percentile_merged file"
            )
        if (file.sizes != 1).any():
            row = int(np.argmax(file.sizes != 1))
            raise ValueError(f"{label} must have one value in each row; found {file.sizes[row]} in row {row}")
        if not (rising := values >= np.concatenate([values[:1], values[:-1]])).all():
            row = int(np.argmin(rising))
            raise ValueError(
                f"{label} must list numbers in ascending order; found {values[row]} in row {row}"
            )
        return values, np.cumsum(self._sizes, dtype=np.int64)


def sample_count(config: Config) -> int | None:
    """Return how many samples the index files list, or None if no metric of the config has any."""
    metric = next((metric for metric in config.metrics if metric.by), None)
    return len(_open(metric, _SAMPLES).values) if metric else None


def _open(metric: MetricConfig, key: str) -> IndexedFile:
    path = metric.section.file(key)
    try:
        return IndexedFile(path)
    except (OSError, ValueError) as error:
        kind = type(error) if isinstance(error, OSError) else ValueError
        raise kind(f"{metric.section.name(key)}: {error}") from None
