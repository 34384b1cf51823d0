"""Batches made of groups, each of one label."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpusampler import checks
from gpusampler.backends.base import Array
from gpusampler.items.rule import RowPlan, Rule


@dataclass(frozen=True)
class Grouped(Rule):
    """A batch is `groups` runs of `size` samples, each run of one of a source's `labels`.

    A source without labels is one label. A label's last group is filled from its own other samples, and two
    groups of a batch may share a label by chance.
    """

    size: int
    groups: int = 1

    def __post_init__(self) -> None:
        size, groups = checks.integer("size", self.size, 1), checks.integer("groups", self.groups, 1)
        checks.integer("size * groups", size * groups, 1, 2**28)
        vars(self).update(size=size, groups=groups, _rows_a_batch=groups)

    def _plan(self, values: Array, counts: Array) -> RowPlan:
        ones = np.ones_like(counts)
        return RowPlan(
            -(-counts // self.size), ones, counts.cumsum() - counts, counts, 0 * ones, self.size * ones
        )

    def _identity(self) -> str:
        return f"Grouped({self.size})"
