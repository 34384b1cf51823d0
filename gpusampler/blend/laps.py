"""Where one source is in its laps, and what remains of the lap under way.

A lap begins as one shuffle of the whole pool. Samples that are admitted later are a shuffle of their own,
which is interleaved with what remains. Shuffles are merged as a binary counter adds, so that each one costs
only a few new nodes, and no item lies deep.
"""

from __future__ import annotations

import base64
import functools
import hashlib
from typing import NamedTuple

from gpusampler.blend.interleave import fraction, from_left


class Pool(NamedTuple):
    """The first `samples` of a source's members, which are its first `items`.

    Those items show `shown` samples, the filler of groups included. A new lap goes through the `lap_items`
    from `lap_first` on: the same ones, unless a rule has planned the whole source anew. `digest` recognises
    the members, and is filled in only for a ledger that leaves its sampler.
    """

    samples: int = 0
    items: int = 0
    shown: int = 0
    tokens: int = 0
    lap_first: int = 0
    lap_items: int = 0
    digest: str = ""

    @classmethod
    def of_samples(cls, count: int) -> Pool:
        """Return a pool whose items are its samples."""
        return cls(samples=count, items=count, shown=count, lap_items=count)


class Run(NamedTuple):
    """The `size` items from `first` on, in the source's shuffle number `shuffle`."""

    first: int
    size: int
    shuffle: int

    @property
    def runs(self) -> int:
        return 1


class Merge(NamedTuple):
    """Two remainders interleaved: `size` items, from `runs` runs."""

    left: Remainder
    right: Remainder
    size: int
    runs: int

    @classmethod
    def of(cls, left: Remainder, right: Remainder) -> Remainder:
        if not left.size or not right.size:
            return left if left.size else right
        return Remainder(cls(left, right, left.size + right.size, left.whole.runs + right.whole.runs))

    @property
    def fraction(self) -> int:
        return fraction(self.left.size, self.size)


class Remainder(NamedTuple):
    """What is left of a sequence after its first `done` items."""

    whole: Run | Merge
    done: int = 0

    @property
    def size(self) -> int:
        return self.whole.size - self.done

    def after(self, items: int) -> Remainder:
        return Remainder(self.whole, self.done + items)

    def joined(self, run: Run) -> Remainder:
        whole = self.whole
        if isinstance(whole, Merge) and whole.right.whole.runs < whole.left.whole.runs:
            lefts = from_left(self.done, whole.fraction)
            return Merge.of(whole.left.after(lefts), whole.right.after(self.done - lefts).joined(run))
        return Merge.of(self, Remainder(run))


NOTHING = Remainder(Run(0, 0, 0))


class Marks:
    """A bit for each sample of a source, which is set if its lap has seen it. The first is the lowest."""

    def __init__(self, bits: bytes = b"") -> None:
        self.bits = bits

    @functools.cached_property
    def text(self) -> str:
        """The bits in base 64. For a billion samples that takes a second, so it waits for a state."""
        return base64.b64encode(self.bits).decode()

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:16] if self.bits else ""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Marks) and self.bits == other.bits


class Carried(NamedTuple):
    """How the members of a lap that was taken over differ from the source's own, until it ends.

    They leave out what `marks` has set. Each of the `growths` is a step and a size: the samples from that id
    on joined after that step's own change of pool, if any.
    """

    marks: Marks = Marks()
    growths: tuple[tuple[int, int], ...] = ()


class LapPlace(NamedTuple):
    """A source has `finished` laps and used so many `shuffles`. Between two laps, `remainder` is None.

    The lap under way covers the pool `admitted`, and the source had shown `shown` samples outside of that.
    """

    finished: int = 0
    shuffles: int = 0
    shown: int = 0
    remainder: Remainder | None = None
    admitted: Pool = Pool()
    carried: Carried | None = None

    def after(self, items: int, pool: Pool) -> LapPlace:
        """Give some items. A new lap goes through `pool`."""
        if not items:
            return self
        laps = self
        if self.remainder is not None:
            if items < self.remainder.size:
                return self._replace(remainder=self.remainder.after(items))
            laps, items = self.closed(), items - self.remainder.size
        whole, part = divmod(items, pool.lap_items)
        finished, shuffles, shown = (
            laps.finished + whole,
            laps.shuffles + whole,
            laps.shown + whole * pool.shown,
        )
        if not part:
            return LapPlace(finished, shuffles, shown)
        return LapPlace(
            finished,
            shuffles + 1,
            shown,
            Remainder(Run(pool.lap_first, pool.lap_items, shuffles), part),
            pool,
        )

    def admitting(self, pool: Pool, *, in_order: bool, idle: bool) -> LapPlace:
        """Let the lap under way cover `pool`.

        It ends if nothing is left, unless the source is `idle`: empty.
        """
        remainder, laps = self.remainder, self
        if remainder is None:
            return self
        if new := pool.items - self.admitted.items:
            run = Run(self.admitted.items, new, self.shuffles)
            remainder = (
                Remainder(Run(0, pool.items, 0), remainder.done) if in_order else remainder.joined(run)
            )
            laps = self._replace(shuffles=self.shuffles + 1, remainder=remainder, admitted=pool)
        return laps if remainder.size or idle else laps.closed()

    def closed(self) -> LapPlace:
        """End the lap under way, and count all that it admitted as shown."""
        return LapPlace(self.finished + 1, self.shuffles, self.shown + self.admitted.shown)
