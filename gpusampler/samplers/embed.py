"""A wrapper that reshuffles on every pass, for pipelines that never call `set_epoch`."""

from __future__ import annotations

import inspect
import itertools
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, cast

from gpusampler import checks
from gpusampler.runtime.control import Control
from gpusampler.runtime.cursor import Place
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
    """Around one of ours, it keeps the sampler's seed in play, and has a state.

    It always shuffles first: that takes no time, and doing it last would give the first order twice.
    """

    def __init__(self, src: DistributedRandomSampler, shuffle_last: bool, epoch: int) -> None:
        super().__init__(src, shuffle_last, epoch)
        if src._first_seed:
            self._seed += random_bits(src._first_seed, Purpose.SHUFFLE.domain(), 1)[0] >> 1
        self._control = Control(src)
        self._in_pass = False
        self._resumed: Place | None = None  # where a loaded pass starts, until it has been gone through

    def __iter__(self) -> Iterator[int]:
        self._in_pass = False
        return _ResumablePass.over(self)

    def _run(self) -> Generator[Any, None, None]:
        start, loaded = self._next_start(), self._control.next_start()
        if start is self._resumed:
            self._go_to(start)
        else:
            if loaded.epoch and 0 < loaded.position < self._control.epoch_length and self._resumed is None:
                warnings.warn(
                    f"the sampler stood inside epoch {loaded.epoch}, which embed_shuffle leaves for a new "
                    "order; to go on from a state, load it into the wrapper",
                    stacklevel=2,
                )
            self.src.shuffle(start.seed)
        self._seed, self._in_pass = start.seed + 1, True
        self._resumed = start if start is self._resumed else None
        yield self.src

    def _go_to(self, start: Place) -> None:
        self.src.shuffle(start.seed)
        self._control.go_to(start.epoch, start.position)

    def _finished(self) -> bool:
        return self._control.reached().position == self._control.epoch_length

    def _next_start(self) -> Place:
        """A loaded pass is begun again until it is finished, since loaders peek and discard."""
        return self._resumed if self._resumed and not self._finished() else Place(self._seed % 2**64, 0, 0)

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler's state, which here is always that of the pass to go on with."""
        going_on = self._in_pass and not self._finished()
        return self._control.state_at(self._control.reached() if going_on else self._next_start())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state of this wrapper, or of a bare sampler in any epoch."""
        self.src.load_state_dict(state)
        self._resumed = Place(state["seed"], state["epoch"], state["position"])
        self._go_to(self._resumed)
        self._seed, self._in_pass = state["seed"] + 1, False


class _ResumablePass(itertools.chain):  # type: ignore[type-arg]
    """One pass, with a state for `StatefulDataLoader`.

    After a pass's last index the wrapper's own state is that of the next pass. A loader that is restored
    there must first end the old pass, or its loop over epochs gets one too many.
    """

    _wrapper: ReshuffledSampler
    _parts: Generator[Any, None, None]

    @classmethod
    def over(cls, wrapper: ReshuffledSampler) -> _ResumablePass:
        parts = wrapper._run()
        new = cast(_ResumablePass, cls.from_iterable(parts))
        new._wrapper, new._parts = wrapper, parts
        return new

    def state_dict(self) -> dict[str, bool]:
        phase = inspect.getgeneratorstate(self._parts)
        return {"finished": phase == "GEN_CLOSED" or (phase != "GEN_CREATED" and self._wrapper._finished())}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        if state["finished"]:
            self._parts.close()


def embed_shuffle(src: Any, /, *, shuffle_last: bool = False, epoch: int = 0) -> Reshuffled:
    """Return an iterable over `src` whose pass e has the order of `src.shuffle(seed=epoch + e)`.

    A `DistributedRandomSampler` built with a seed other than 0 gets other orders, which depend on it.
    `shuffle_last` shuffles after each pass instead of before, for sources that take long to shuffle;
    it changes nothing for a `DistributedRandomSampler`, whose wrapper also has `state_dict` and
    `load_state_dict`.
    """
    kind = ReshuffledSampler if isinstance(src, DistributedRandomSampler) else Reshuffled
    return kind(src, shuffle_last, epoch)
