"""The mixture's stream: sources are clusters, whose quotas follow the user's weights."""

from __future__ import annotations

import decimal
import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.checks import Number
from gpusampler.streams.columns import Column
from gpusampler.streams.criteria import ByValue
from gpusampler.streams.pools import Change, Era, Pools, Stage
from gpusampler.streams.staged import StagedStream
from gpusampler.streams.windows import Pace

MAX_SOURCES = 10_000_000
_DIGITS = 30
_CHUNK = 1 << 22


class MixtureStream(StagedStream):
    """A change's difficulties are the sources' weights. `order` lists the ids source by source."""

    def __init__(
        self,
        backend: Backend,
        pace: Pace,
        changes: Sequence[Change],
        sizes: Sequence[int],
        temperature: Number,
        order: Tensor | None = None,
    ) -> None:
        super().__init__(backend, pace)
        self._era = Era(0, np.array([0, *itertools.accumulate(sizes)], np.int64))
        self._temperature = temperature
        self._order = order
        self.follow(changes)

    def _clear(self) -> list[Stage]:
        return []

    def _extend(self, changes: Sequence[Change]) -> None:
        for step, weights in changes:
            sums = list(itertools.accumulate(shares(weights, self._temperature)))
            self.stages.append(Stage(step, self._era, len(sums), np.array(sums, object)))

    def order(self, era: Era) -> Tensor | None:
        return self._order


def shares(weights: Sequence[Number], temperature: Number) -> list[int]:
    """Return ints in proportion to `weights ** (1 / temperature)`, the same on every platform."""
    if temperature == 1:
        ratios = [weight.as_integer_ratio() for weight in weights]
        scale = max(denominator for _, denominator in ratios)  # all are powers of two
        return [numerator * (scale // denominator) for numerator, denominator in ratios]
    # Unlike pow, decimal's ln and exp are correctly rounded.
    exact, number = (
        decimal.Context(_DIGITS, decimal.ROUND_HALF_EVEN, -999_999, 999_999, traps=[]),
        decimal.Decimal,
    )
    largest, heat = number.from_float(max(weights)), number.from_float(temperature)

    @functools.cache
    def share(weight: Number) -> int:
        logarithm = exact.ln(exact.divide(number.from_float(weight), largest))
        return max(1, int(exact.scaleb(exact.exp(exact.divide(logarithm, heat)), _DIGITS)))

    return [share(weight) if weight else 0 for weight in weights]


def count_classes(labels: Tensor) -> tuple[list[Number], list[int]]:
    """Return the distinct labels, ascending, and how many samples have each. Waits for the device."""
    sizes: dict[Number, int] = {}
    for chunk in labels.split(_CHUNK):
        if chunk.device.type == "cpu":
            found = np.unique(
                (chunk.float() if chunk.dtype == torch.bfloat16 else chunk).numpy(), return_counts=True
            )
        else:
            found = chunk.unique(return_counts=True)
        for label, count in zip(found[0].tolist(), found[1].tolist(), strict=True):
            if label != label:
                raise ValueError("labels must not hold NaN")
            sizes[label + 0] = sizes.get(label, 0) + count
        if len(sizes) > MAX_SOURCES:
            raise ValueError(f"labels must have at most {MAX_SOURCES:,} classes; found more")
    classes = sorted(sizes)
    return classes, [sizes[label] for label in classes]


def order_by_class(
    backend: Backend, labels: Column, classes: Sequence[Number], sizes: Sequence[int]
) -> Tensor | None:
    """Return the ids class by class: the order of a curriculum that admits one class a step."""
    pools = Pools(backend, labels.n, [ByValue(labels)])
    pools.extend([(step, (label,)) for step, label in enumerate(classes)])
    era = pools.stages[0].era
    if np.diff(era.bounds).tolist() != list(sizes):
        raise RuntimeError("labels changed after the sampler was built; build it again")
    return pools.order(era)
