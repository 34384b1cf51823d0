"""What a blend's schedules say about any step: how many items it has, the weights, and the pools."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Sequence

from gpusampler.blend.members import NEVER, Members
from gpusampler.checks import Number
from gpusampler.schedules import Change
from gpusampler.streams.base import MAX_POSITION
from gpusampler.streams.temperature import shares

MAX_WEIGHTS = 10_000_000
_STEP = operator.itemgetter(0)


class StepSizes:
    """The items in each step, from a list of (step, items) at which that changes."""

    def __init__(self, changes: Sequence[tuple[int, int]]) -> None:
        self._changes = changes
        spans = ((stop - step) * items for (step, items), (stop, _) in itertools.pairwise(changes))
        self._before = list(itertools.accumulate(spans, initial=0))

    def at(self, step: int) -> tuple[int, int]:
        """Return a step's items, and the next step at which that changes."""
        i = bisect.bisect_right(self._changes, step, key=_STEP)
        return self._changes[i - 1][1], self._changes[i][0] if i < len(self._changes) else NEVER

    def before(self, step: int) -> int:
        """Return the items of all earlier steps."""
        i = bisect.bisect_right(self._changes, step, key=_STEP) - 1
        return self._before[i] + (step - self._changes[i][0]) * self._changes[i][1]

    def room_at(self, step: int) -> int:
        """Return the items that a step has room for."""
        return self.at(step)[0]

    def counted_from(self, step: int) -> StepSizes:
        """Return the sizes for a run that starts, or is taken over, at a step."""
        return self

    def epoch_of(self, step: int) -> range | None:
        """Return the steps of the exact epoch that holds a step, if epochs are exact."""
        return None

    def is_short(self, step: int) -> bool:
        """Return whether a step is one of those that share what is left of an exact epoch."""
        return False


class EpochSizes(StepSizes):
    """Epochs of exactly so many items. At 5 a step, epochs of 23 have the steps 5, 5, 5, 4, 4."""

    def __init__(self, a_step: int, an_epoch: int, origin: int = 0) -> None:
        self._a_step, self._an_epoch, self._origin = a_step, an_epoch, origin
        self._steps = -(-an_epoch // a_step)
        self._whole = max(self._steps - 2, 0) if an_epoch % a_step else self._steps
        rest = an_epoch - self._whole * a_step
        short = [rest - rest // 2, rest // 2] if self._steps > 1 else [rest]
        super().__init__([(0, a_step), *enumerate(short if rest else [], self._whole)])

    def at(self, step: int) -> tuple[int, int]:
        epoch = self.epoch_of(step)
        items, stop = super().at(step - epoch.start)
        return items, NEVER if self._whole == self._steps else min(epoch.start + stop, epoch.stop)

    def before(self, step: int) -> int:
        epochs, within = divmod(step - self._origin, self._steps)
        return epochs * self._an_epoch + super().before(within)

    def room_at(self, step: int) -> int:
        return self._a_step

    def counted_from(self, step: int) -> EpochSizes:
        return EpochSizes(self._a_step, self._an_epoch, step)

    def is_short(self, step: int) -> bool:
        return (step - self._origin) % self._steps >= self._whole

    def epoch_of(self, step: int) -> range:
        first = step - (step - self._origin) % self._steps
        return range(first, first + self._steps)


class BlendSchedule:
    """With no `changes` of weights, they follow the sources' sizes.

    `by_tokens` makes them shares of tokens.
    """

    def __init__(
        self,
        names: Sequence[str],
        members: Sequence[Members],
        changes: Sequence[Change],
        temperature: Number,
        sizes: StepSizes,
        *,
        by_tokens: bool,
    ) -> None:
        self.members, self.sizes = members, sizes
        self._temperature, self._by_tokens = temperature, by_tokens
        whole = [each.everything.tokens if by_tokens else each.everything.lap_items for each in members]
        self.changes = changes or [(0, tuple(whole))]
        self._latest: tuple[int, list[int]] | None = None
        self.growing: dict[int, list[int]] = {}
        """The sources whose pools change at each step after the first."""
        for source, each in enumerate(members):
            if each.steps[-1]:
                for step in each.steps:
                    if 0 < step < NEVER:
                        self.growing.setdefault(step, []).append(source)
        self.reweighted = {step for step, _ in self.changes} | (self.growing.keys() if by_tokens else set())
        """The steps at which the weights of items may change."""
        self.events = sorted(self.reweighted | self.growing.keys())
        self._check(names, whole)

    def _check(self, names: Sequence[str], whole: list[int]) -> None:
        if len(self.reweighted) * len(names) > MAX_WEIGHTS:
            cause = " (under a token budget, each change of a pool is one)" if self._by_tokens else ""
            raise ValueError(
                f"the changes of weights{cause} times the sources must be at most {MAX_WEIGHTS:,}; "
                f"found {len(self.reweighted):,} times {len(names):,}"
            )
        if sum(whole) > MAX_POSITION:
            raise ValueError("sources must have at most 2^62 tokens in all")
        for source, members in enumerate(self.members):
            filled = members.steps[0] if whole[source] else NEVER
            if not filled:
                continue
            for step, weights in itertools.takewhile(lambda change: change[0] < filled, self.changes):  # noqa: B023
                if weights[source]:
                    cause = "its metrics admit no sample" if whole[source] else "it keeps no sample"
                    until = f" until step {filled}" if filled < NEVER else ""
                    raise ValueError(
                        f"source {names[source]!r} must have weight 0 while its pool is empty; found "
                        f"{weights[source]} at step {step}, but {cause}{until}"
                    )

    def weights(self, step: int) -> tuple[int, ...]:
        """Return the smallest ints that are in proportion to the sources' shares of a step's items."""
        change = bisect.bisect_right(self.changes, step, key=_STEP) - 1
        if self._latest is None or self._latest[0] != change:
            self._latest = change, _lowest(shares(self.changes[change][1], self._temperature))
        weights = self._latest[1]
        if self._by_tokens:
            # A row's mean tokens are those of the current pool, or the past would depend on the future.
            pools = [each.pool_at(step) for each in self.members]
            each = zip(weights, pools, strict=True)
            weights = _lowest(
                [weight and (weight * pool.lap_items << 64) // pool.tokens for weight, pool in each]
            )
        return tuple(weights)


def _lowest(ints: list[int]) -> list[int]:
    divisor = math.gcd(*ints)
    return ints if divisor == 1 else [each // divisor for each in ints]
