"""The clusters that DeepSpeed's methods, such as `get_sample_from_cluster`, use. Iteration does not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpusampler import checks
from gpusampler.backends.base import Array, raw_array
from gpusampler.deepspeed.curriculum import ConfiguredCurriculum
from gpusampler.runtime.global_batch import MAX_BATCH
from gpusampler.samplers.index import DistributedRandomSampler


@dataclass
class _Cluster:
    """`ids` are copied to the host at first use. `shuffle` is the epoch of its order, or 0 before one."""

    size: int
    ids: Array | None = None
    shuffle: int = 0
    cursor: int = 0


class ManualClusters:
    """The curriculum's clusters at one step, followed by any that `get_new_cluster` added."""

    def __init__(self, curriculum: ConfiguredCurriculum) -> None:
        self._curriculum = curriculum
        self._clusters: list[_Cluster] = []
        self._step = 0
        self._partition, self._streamed = 0, 0
        self._draws = 0

    def at(self, step: int) -> ManualClusters:
        """Move on to one of DeepSpeed's steps. Clusters that still exist keep their cursors."""
        if step:
            with self._curriculum.using() as stream:
                stage = stream.stage_at(step - 1)
            if (stage.partition.first_stage, stage.clusters) != (self._partition, self._streamed):
                kept = self._streamed if stage.partition.first_stage == self._partition else 0
                self._clusters[kept:] = map(_Cluster, np.diff(stage.bounds[kept:]).tolist())
                self._partition, self._streamed = stage.partition.first_stage, stage.clusters
        self._step = step
        return self

    @property
    def sizes(self) -> list[int]:
        return [cluster.size for cluster in self._clusters]

    def add(self, members: Array) -> None:
        """Make a cluster of the samples in a mask that are in none yet, if there are any."""
        new = members.copy()
        for index in range(len(self._clusters)):
            new[self._ids(index)] = False
        if len(ids := np.flatnonzero(new)):
            self._clusters.append(_Cluster(len(ids), ids))

    def quotas(self, count: int) -> Array:
        """Draw `count` clusters by size, with replacement, and return how often each came."""
        drawn = self._order(self._count(), self._next_draw(), weights=self.sizes, num_draws=count).indices()
        return np.bincount(drawn.numpy(), minlength=len(self._clusters))

    def reshuffle(self, index: int) -> None:
        self._clusters[self._checked(index)].shuffle = self._next_draw()

    def take(self, index: int, count: int) -> list[int]:
        """Return a cluster's next ids. It is reshuffled whenever it runs out."""
        index, count = self._checked(index), checks.integer("num_samples", count, 0, MAX_BATCH)
        cluster = self._clusters[index]
        taken: list[int] = []
        while len(taken) < count:
            if not cluster.shuffle or cluster.cursor == cluster.size:
                cluster.shuffle, cluster.cursor = self._next_draw(), 0
            stop = min(cluster.cursor + count - len(taken), cluster.size)
            slots = self._order(cluster.size, cluster.shuffle).indices(cluster.cursor, stop)
            taken += self._ids(index)[slots.numpy()].tolist()
            cluster.cursor = stop
        return taken

    def _count(self) -> int:
        if not self._clusters:
            raise RuntimeError(
                "there are no clusters before the first step; call get_next_global_batch first"
            )
        return len(self._clusters)

    def _checked(self, index: int) -> int:
        count = self._count()
        return checks.integer("cidx", index, -count, count - 1) % count

    def _next_draw(self) -> int:
        self._draws += 1
        return self._draws

    def _order(self, n: int, draw: int, **weighted: Any) -> DistributedRandomSampler:
        seed = self._curriculum.seed
        sampler = DistributedRandomSampler(n, rank=0, world_size=1, seed=seed, device="cpu", **weighted)
        sampler.set_epoch(draw)
        return sampler

    def _ids(self, index: int) -> Array:
        cluster = self._clusters[index]
        if cluster.ids is None:
            with self._curriculum.using() as stream:
                partition = stream.stage_at(self._step - 1).partition
                start, stop = partition.bounds[index : index + 2].tolist()
                ids = stream.ids(partition)
                cluster.ids = np.arange(start, stop) if ids is None else raw_array(ids[start:stop].cpu())
        return cluster.ids
