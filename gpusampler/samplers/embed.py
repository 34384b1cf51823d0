"""A wrapper that reshuffles on every pass, for pipelines that never call `set_epoch`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from gpusampler import checks
from gpusampler.samplers.index import DistributedRandomSampler
from gpusampler.streams.base import Purpose, random_bits


class Reshuffled:
    def __init__(self, src: Any, shuffle_last: bool, epoch: int) -> None:
        if not isinstance(src, Iterable) or not callable(getattr(src, "shuffle", None)):
            raise TypeError(f"src must be iterable and have shuffle(seed); found {type(src).__name__}")
        self.src: Any = src
        self._shuffle_last = checks.flag("shuffle_last", shuffle_last)
        self._seed = checks.integer("epoch", epoch, 0, 2**64 - 1)
        if isinstance(src, DistributedRandomSampler):
            # Shuffling it takes no time, and shuffling last would give the first order twice.
            self._shuffle_last = False
            if src._first_seed:
                self._seed += random_bits(src._first_seed, Purpose.SHUFFLE.domain(), 1)[0] >> 1

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._run())

    def _run(self) -> Iterator[Any]:
        if not self._shuffle_last:
            self._shuffle()
        try:
            yield self.src
        finally:
            if self._shuffle_last:
                self._shuffle()

    def _shuffle(self) -> None:
        self.src.shuffle(seed=self._seed % 2**64)
        self._seed += 1

    def __len__(self) -> int:
        return len(self.src)

    def __call__(self) -> Reshuffled:
        """Return this wrapper, so that it can stand where a factory is expected."""
        return self


def embed_shuffle(src: Any, /, *, shuffle_last: bool = False, epoch: int = 0) -> Reshuffled:
    """Return an iterable over `src` whose pass e has the order of `src.shuffle(seed=epoch + e)`.

    A `DistributedRandomSampler` built with a seed other than 0 gets other orders, which depend on it.
    `shuffle_last` shuffles after each pass instead of before, for sources that take long to shuffle;
    it changes nothing for a `DistributedRandomSampler`.
    """
    return Reshuffled(src, shuffle_last, epoch)
