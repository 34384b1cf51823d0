"""How one metric admits samples. A difficulty becomes a level: an int, higher for a larger pool."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import raw_array
from gpusampler.checks import Number
from gpusampler.schedules import exact
from gpusampler.streams import percentiles
from gpusampler.streams.base import id_dtype
from gpusampler.streams.columns import Column, key_of_float
from gpusampler.streams.percentiles import Cutoff

K = TypeVar("K")
MAX_STAGES = 65_000  # stages are stored in 16 bits

Levels = tuple[int, ...]
"""One level for each metric."""


class Criterion(ABC):
    """`bottom` is the lowest level that admits a sample, and `top` admits them all."""

    bottom: int
    top: int

    def __init__(self, column: Column) -> None:
        self.name = column.name
        self.smallest = column.value_of(column.least)
        self.column = column

    @abstractmethod
    def _level(self, difficulty: Number) -> int: ...

    def cutoffs(self, backend: Backend, levels: Sequence[int]) -> list[Cutoff]:
        """Return the cutoff of each level. Waits for the device only at a level's first use."""
        return [Cutoff(level, self.column.n - 1) for level in levels]

    def level_if_any(self, difficulty: Number) -> int | None:
        """Return a difficulty's level, or None if it admits no sample."""
        level = self._level(difficulty)
        return None if level < self.bottom else min(level, self.top)

    def level(self, difficulty: Number, step: int) -> int:
        if (level := self.level_if_any(difficulty)) is None:
            raise ValueError(f"the pool is empty at step {step}: {self.describe(difficulty)}")
        return level

    def describe(self, difficulty: Number) -> str:
        return f"{self.name} has difficulty {difficulty}, and its smallest value is {self.smallest}"

    def unlock(self, backend: Backend, stage: Tensor, levels: Sequence[int]) -> None:
        """Raise each sample's stage to the first of some never-falling levels that admits it."""
        if levels[0] == self.top:
            return
        n = self.column.n
        distinct, first_stage = np.unique(np.array(levels, np.int64), return_index=True)
        cutoffs = self.cutoffs(backend, distinct.tolist())
        table = percentiles.upload_cutoffs(backend, cutoffs, n, ties=any(c.tie < n - 1 for c in cutoffs))
        stage_of = backend.upload(np.append(first_stage, len(levels)).astype(np.int64))
        backend.launch(sig.Unlock(stage, self.column.values, table, stage_of), n)


class ByValue(Criterion):
    """Admits value <= difficulty. A level is the largest key admitted."""

    def __init__(self, column: Column) -> None:
        super().__init__(column)
        self.bottom, self.top = column.least, column.most
        self._dtype, self._bias = column.values.data.dtype, column.values.bias

    def _level(self, difficulty: Number) -> int:
        if self._dtype.is_floating_point:
            return key_of_float(_rounded(difficulty, self._dtype))
        return math.floor(min(max(difficulty, -(2**65)), 2**65)) - self._bias


class ByPercentile(Criterion):
    """Admits the easiest ceil(n * difficulty / 100) samples. A level is that count."""

    def __init__(self, column: Column) -> None:
        super().__init__(column)
        self.bottom, self.top = 1, column.n
        self._known = {column.n: Cutoff(column.most, column.n - 1)}

    def _level(self, difficulty: Number) -> int:
        if not 0 <= difficulty <= 100:
            raise ValueError(f"the percentile of {self.name} must be from 0 to 100; found {difficulty}")
        return math.ceil(self.top * exact(difficulty) / 100)

    def describe(self, difficulty: Number) -> str:
        return f"{self.name} has difficulty {difficulty}%, and its smallest value is {self.smallest}"

    def cutoffs(self, backend: Backend, levels: Sequence[int]) -> list[Cutoff]:
        if new := [level for level in levels if level not in self._known]:
            self._known.update(percentiles.select(backend, self.column, new))
        return [self._known[level] for level in levels]


CRITERIA: dict[str, type[ByValue | ByPercentile]] = {"value": ByValue, "percentile": ByPercentile}


def stages_of(
    levels: Iterable[tuple[K, Levels]], limit: int | None, latest: Levels | None = None, of: str = ""
) -> tuple[list[K], list[Levels]]:
    """Return those of some keyed levels that differ from the ones before, each of which begins a stage."""
    keys: list[K] = []
    moved: list[Levels] = []
    for key, these in levels:
        if these != (moved[-1] if moved else latest):
            keys.append(key)
            moved.append(these)
    if limit is not None and len(moved) > limit:
        raise ValueError(
            f"the schedules{of} must change {'its' if of else 'the'} pool at most {limit:,} times; found "
            f"{len(moved):,} changes, so use a larger increment or round the difficulties"
        )
    return keys, moved


class ByPlace(Criterion):
    """For a metric that arrives as a list of all ids, easiest first: level k admits the first k of them."""

    def __init__(self, backend: Backend, ids: Column) -> None:
        """Refuse a list that is no permutation. Waits for the device."""
        n, given = ids.n, ids.values.data
        marks = backend.zeros(n + 1, torch.uint8)
        backend.launch(sig.MarkIds(marks, ids.values, n), n)
        if backend.has_zero(marks[:n]):
            missing = int(np.argmin(raw_array(marks.cpu())))
            raise ValueError(f"{ids.name} must list each id from 0 to {n - 1} once; {missing} is missing")
        listed = (
            given.view(id_dtype(n)) if given.element_size() == id_dtype(n).itemsize else given.to(id_dtype(n))
        )
        super().__init__(
            Column(ids.name, sig.Values.of(listed), least=1, most=n, digest=0, borrowed=ids.borrowed)
        )
        self.bottom, self.top = 1, n

    def _level(self, difficulty: Number) -> int:
        return int(difficulty)

    def unlock(self, backend: Backend, stage: Tensor, levels: Sequence[int]) -> None:
        ids = sig.Ids.of(self.column.values.data)
        for number, (start, stop) in enumerate(itertools.pairwise([*levels, self.top]), 1):
            if start < stop:
                backend.launch(sig.SetFlags(stage, ids, start, value=number, only_raise=True), stop - start)


def _rounded(value: Number, dtype: torch.dtype) -> float:
    """Round to the nearest value of a float dtype, ties to even, in one step."""
    if value in (0, math.inf, -math.inf) or (dtype == torch.float64 and isinstance(value, float)):
        return float(value)
    info = torch.finfo(dtype)
    exponent = abs(value).bit_length() if isinstance(value, int) else math.frexp(value)[1]
    spacing = max(Fraction(2) ** (exponent - 1), Fraction(info.smallest_normal)) * Fraction(info.eps)
    result = round(Fraction(value) / spacing) * spacing
    if abs(result) > info.max:
        return math.inf if value > 0 else -math.inf
    return float(result)
