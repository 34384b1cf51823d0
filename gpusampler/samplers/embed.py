"""A wrapper that reshuffles on every pass, for pipelines that never call `set_epoch`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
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


class ReshuffledSampler(Reshuffled):
    """Around one of ours, it keeps the sampler's seed in play, and has a state."""

    def __init__(self, src: DistributedRandomSampler, shuffle_last: bool, epoch: int) -> None:
        super().__init__(src, shuffle_last, epoch)
        self._shuffle_last = False  # Shuffling takes no time, and doing it last gives the first order twice.
        if src._first_seed:
            self._seed += random_bits(src._first_seed, Purpose.SHUFFLE.domain(), 1)[0] >> 1
        self._in_pass = False
        self._resumed: int | None = None  # the seed of a loaded pass, until that is finished

    def __iter__(self) -> Iterator[int]:
        self._in_pass = False
        return super().__iter__()

    def _next_seed(self) -> int:
        """A loaded pass is begun again until it is finished, since loaders peek and discard."""
        place, _ = self.src._cursor.saved()
        if place.seed == self._resumed and place.position == self.src._cursor.length:
            self._resumed = None
        return self._seed % 2**64 if self._resumed is None else self._resumed

    def _shuffle(self) -> None:
        self._seed, self._in_pass = self._next_seed(), True
        super()._shuffle()

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler's state, which here is always that of the pass to go on with."""
        state: dict[str, Any] = self.src.state_dict()
        seed = self._next_seed()
        if state["finished"] or not self._in_pass:
            mark = self.src._cursor.selected()
            resumes = seed == self._resumed == mark.seed
            state.update(seed=seed, epoch=0, position=mark.position if resumes else 0, finished=False)
        return {**state, "epochs_set": True}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.src.load_state_dict(state)
        self.src.shuffle(state["seed"])
        self.src._cursor.seek(0, state["position"])
        self._seed, self._resumed, self._in_pass = state["seed"] + 1, state["seed"], False


def embed_shuffle(src: Any, /, *, shuffle_last: bool = False, epoch: int = 0) -> Reshuffled:
    """Return an iterable over `src` whose pass e has the order of `src.shuffle(seed=epoch + e)`.

    A `DistributedRandomSampler` built with a seed other than 0 gets other orders, which depend on it.
    `shuffle_last` shuffles after each pass instead of before, for sources that take long to shuffle;
    it changes nothing for a `DistributedRandomSampler`, whose wrapper also has `state_dict` and
    `load_state_dict`.
    """
    kind = ReshuffledSampler if isinstance(src, DistributedRandomSampler) else Reshuffled
    return kind(src, shuffle_last, epoch)
