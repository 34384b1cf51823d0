"""Stages: the stretches of a run in which the same clusters of samples contribute in the same shares."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpusampler.backends.base import Array


@dataclass(eq=False)
class Partition:
    """A list of ids that is cut into clusters: cluster c has the slots from bounds[c] to bounds[c + 1].

    It serves the stages from number `first_stage` on, until another partition takes over.
    """

    first_stage: int
    bounds: Array


class Stage(NamedTuple):
    """From `step` on, the first `clusters` clusters of a partition contribute.

    They do so by their sizes or, if given, by `shares`, which are running sums.
    """

    step: int
    partition: Partition
    clusters: int
    shares: Array | None = None

    @property
    def bounds(self) -> Array:
        return self.partition.bounds[: self.clusters + 1]

    @property
    def size(self) -> int:
        return int(self.partition.bounds[self.clusters])

    @property
    def running_shares(self) -> Array:
        return self.partition.bounds[1 : self.clusters + 1] if self.shares is None else self.shares

    def short(self, length: int) -> int:
        """Return how much of `length` whole windows leave over. Given shares allow no whole windows."""
        return length % self.size if self.shares is None else length


def stage_index(stages: Sequence[Stage], step: int) -> int:
    return bisect.bisect_right(stages, step, key=operator.itemgetter(0)) - 1
