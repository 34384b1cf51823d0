"""What the curriculum's and the mixture's streams share: stages that follow a list of changes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.streams.base import Share
from gpusampler.streams.pools import Change, Era, Stage, stage_index
from gpusampler.streams.windows import Pace, Windows


class StagedStream(ABC):
    """Positions count on from epoch to epoch."""

    stages: list[Stage]
    windows: Windows

    def __init__(self, backend: Backend, pace: Pace) -> None:
        self.backend = backend
        self.pace = pace
        self._followed: list[Change] | None = None

    @abstractmethod
    def _clear(self) -> list[Stage]:
        """Forget all stages, and return the list to which new ones will be added."""

    @abstractmethod
    def _extend(self, changes: Sequence[Change]) -> None: ...

    @abstractmethod
    def order(self, era: Era) -> Tensor | None:
        """Return an era's ids, cluster by cluster; None stands for 0 .. n - 1."""

    def follow(self, changes: Sequence[Change]) -> None:
        """Make the stages those of `changes`, building only what is new. May wait for the device."""
        followed = self._followed
        if followed and len(followed) == len(changes) and followed[-1] is changes[-1]:
            return
        self._followed = None  # so that after an error, the next call starts afresh
        if followed is None or followed != list(changes[: len(followed)]):
            followed, self.stages = [], self._clear()
            self.windows = Windows(self.stages, self.pace)
        if new := changes[len(followed) :]:
            self.windows.forget_from(new[0][0])  # after a rollback, feedback may answer otherwise
            self._extend(new)
        self._followed = list(changes)

    def stage_at(self, step: int) -> Stage:
        return self.stages[stage_index(self.stages, step)]

    def fill(self, out: Tensor, seed: int, epoch: int, share: Share) -> None:
        for window in self.windows.cover(seed, share.position(0), share.position(out.numel() - 1) + 1):
            part, own = share.split(out, window.start, window.stop)
            if part.numel():
                window.fill(self.backend, part, seed, own, self.order(window.stage.era))
