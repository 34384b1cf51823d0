"""What the curriculum's and the mixture's streams have in common: they follow a list of changes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.classic.stages import Partition, Stage, stage_index
from gpusampler.classic.windows import StepLayout, WindowWalk, uploaded
from gpusampler.schedules import Change
from gpusampler.streams.base import RankSlice


class StagedStream(ABC):
    """A stream whose stages come from changes of its schedules. Positions count on from epoch to epoch."""

    stages: list[Stage]
    windows: WindowWalk

    def __init__(self, backend: Backend, layout: StepLayout) -> None:
        self.backend = backend
        self.layout = layout
        self._followed: list[Change] | None = None

    @abstractmethod
    def _clear(self) -> list[Stage]:
        """Forget all stages, and return the list to which new ones will be added."""

    @abstractmethod
    def _add_stages(self, changes: Sequence[Change]) -> None: ...

    @abstractmethod
    def ids(self, partition: Partition) -> Tensor | None:
        """Return a partition's ids, cluster by cluster; None stands for 0 .. n - 1."""

    def follow(self, changes: Sequence[Change]) -> None:
        """Make the stages those of `changes`, building only what is new. May wait for the device."""
        followed = self._followed
        if followed and len(followed) == len(changes) and followed[-1] is changes[-1]:
            return
        if followed is None or followed != list(changes[: len(followed)]):
            followed, self.stages = [], self._clear()
            self.windows = WindowWalk(self.stages, self.layout)
        self._followed = list(changes[: len(followed)])
        self.extend(changes[len(followed) :])

    def extend(self, changes: Sequence[Change]) -> None:
        """Add the stages of later changes. If they are refused, the next `follow` starts afresh."""
        followed, self._followed = self._followed, None
        assert followed is not None
        if changes:
            self.windows.forget_from(changes[0][0])  # after a rollback, feedback may answer otherwise
            self._add_stages(changes)
        followed += changes
        self._followed = followed

    def stage_at(self, step: int) -> Stage:
        return self.stages[stage_index(self.stages, step)]

    def fill(self, out: Tensor, seed: int, epoch: int, rank_slice: RankSlice) -> None:
        first, last = rank_slice.position(0), rank_slice.position(out.numel() - 1)
        for window in uploaded(self.backend, self.windows.cover(seed, first, last + 1)):
            part, own = rank_slice.split(out, window.start, window.stop)
            if part.numel():
                window.fill(self.backend, part, seed, own, self.ids(window.stage.partition))
