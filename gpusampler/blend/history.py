"""A run from its start on, as the phases between the changes of its schedules. It is worked out as needed."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpusampler.blend.laps import LapPlace, Pool
from gpusampler.blend.ledger import Ledger, Setting
from gpusampler.blend.members import NEVER, Members
from gpusampler.blend.schedule import BlendSchedule
from gpusampler.blend.shares import SharePlace, ShareTree, tree_of
from gpusampler.streams.base import MAX_POSITION

_STEP = operator.itemgetter(0)


class SharePhase(NamedTuple):
    """From `step` on, one set of weights holds. A source has given its skip plus what the tree counts."""

    step: int
    shares: SharePlace
    skips: Sequence[int]


class LapPhase(NamedTuple):
    """From `step` on, a source has one `pool`.

    It had `given` items then, counted from the history's start.
    """

    step: int
    given: int
    laps: LapPlace
    pool: Pool


class History:
    """`carried` has the members of those laps under way at the `start` that have their own."""

    def __init__(
        self, start: Ledger, schedule: BlendSchedule, carried: Mapping[int, Members], in_order: Sequence[bool]
    ) -> None:
        self.start, self._schedule, self.carried, self._in_order = start, schedule, carried, in_order
        self.sizes = schedule.sizes.counted_from(start.step)
        setting = self._setting(start.step, start.laps)
        entered = start.entering(setting)
        counts = tree_of(entered.shares).counts(entered.shares.done)
        self._shares = [SharePhase(start.step, entered.shares, [-count for count in counts])]
        self._first_laps, self._first_pools = entered.laps, setting.pools
        self._later_phases: dict[int, list[LapPhase]] = {}  # of the sources that have more than one
        self._first_event = self._next_event = bisect.bisect_right(schedule.events, start.step)
        self._tree: tuple[SharePhase, ShareTree] | None = None

    def position(self, step: int) -> int:
        """Return the items of the whole run before a step, skipped ones included."""
        sizes = self.sizes
        position = self.start.position + sizes.before(step) - sizes.before(self.start.step)
        if position > MAX_POSITION:
            raise ValueError(f"a run must have at most 2^62 items; step {step} lies beyond that")
        return position

    def shares_at(self, step: int) -> tuple[SharePhase, int, int]:
        """Return a step's phase, its items before that step, and the step at which it may end."""
        self._reach(step)
        i = bisect.bisect_right(self._shares, step, key=_STEP)
        phase = self._shares[i - 1]
        stop = self._shares[i].step if i < len(self._shares) else self._event(self._next_event)
        return phase, self._done(phase, step), stop

    def phases_from(self, step: int) -> tuple[Iterator[list[LapPhase]], int]:
        """Return each source's phases from a step on, and the step before which these are all that there are.

        They reach further the more there is to list anyway, so that listing them costs a bounded share.
        """
        now = bisect.bisect_right(self._schedule.events, step)
        stop = self._event(now + 16 + len(self._in_order) + (now - self._first_event) // 4)
        self._reach(stop - 1)

        def phases(source: int) -> list[LapPhase]:
            first = [self._phase_at(source, step)]
            if later := self._later_phases.get(source):
                first += later[
                    bisect.bisect_right(later, step, key=_STEP) : bisect.bisect_left(later, stop, key=_STEP)
                ]
            return first

        return map(phases, range(len(self._in_order))), stop

    def given(self, source: int, step: int) -> int:
        """Return how many items a source gave from the start to before a step."""
        self._reach(step)
        return self._given(self._shares[bisect.bisect_right(self._shares, step, key=_STEP) - 1], source, step)

    def laps_at(self, source: int, step: int) -> LapPlace:
        """Return where a source is as a step begins, with the samples that this step admits."""
        return self._laps_after(source, step, self.given(source, step))

    def laps_before(self, source: int, step: int) -> LapPlace:
        """Return the same without that step's samples, as a ledger has it. The step is after the start."""
        return self._laps_after(source, step - 1, self.given(source, step))

    def ledger(self, step: int) -> Ledger:
        if step == self.start.step:
            return self.start
        phase, _, _ = self.shares_at(step - 1)
        done = self._done(phase, step)
        counts = enumerate(map(operator.add, phase.skips, self._tree_of(phase).counts(done)))
        laps = [self._laps_after(source, step - 1, given) for source, given in counts]
        return Ledger(step, self.position(step), phase.shares._replace(done=done), laps)

    def members_of(self, source: int, laps: LapPlace) -> Members:
        """Return the members that a source's lap goes through."""
        return self.carried[source] if laps.carried else self._schedule.members[source]

    def setting(self, ledger: Ledger) -> Setting:
        return self._setting(ledger.step, ledger.laps)

    def _setting(self, step: int, laps: Sequence[LapPlace]) -> Setting:
        schedule = self._schedule
        pools = [members.pool_at(step) for members in schedule.members]
        lap_pools = list(pools)
        for source, members in self.carried.items():
            if laps[source].carried:
                lap_pools[source] = members.pool_at(step)
        return Setting(self.sizes.at(step)[0], schedule.weights(step), pools, lap_pools, self._in_order)

    def _phase_at(self, source: int, step: int) -> LapPhase:
        later = self._later_phases.get(source)
        if later and later[0].step <= step:
            return later[bisect.bisect_right(later, step, key=_STEP) - 1]
        return LapPhase(self.start.step, 0, self._first_laps[source], self._first_pools[source])

    def _laps_after(self, source: int, step: int, given: int) -> LapPlace:
        phase = self._phase_at(source, step)
        return phase.laps.after(given - phase.given, phase.pool)

    def _event(self, number: int) -> int:
        events = self._schedule.events
        return events[number] if number < len(events) else NEVER

    def _done(self, phase: SharePhase, step: int) -> int:
        sizes = self.sizes
        return phase.shares.done + sizes.before(step) - sizes.before(phase.step)

    def _tree_of(self, phase: SharePhase) -> ShareTree:
        if self._tree is None or self._tree[0] is not phase:
            self._tree = phase, tree_of(phase.shares)
        return self._tree[1]

    def _given(self, phase: SharePhase, source: int, step: int) -> int:
        return phase.skips[source] + self._tree_of(phase).count(source, self._done(phase, step))

    def _reach(self, last: int) -> None:
        """Add the phases that begin up to a step. One that an interrupt left half done is done again."""
        schedule = self._schedule
        while (step := self._event(self._next_event)) <= last:
            phase = self._shares[-1]
            for source in schedule.growing.get(step, ()):
                given, pool = self._given(phase, source, step), schedule.members[source].pool_at(step)
                laps = self._laps_after(source, step, given)
                lap_pool = self.members_of(source, laps).pool_at(step)
                self._later_phases.setdefault(source, []).append(
                    LapPhase(step, given, laps.admitting(lap_pool, in_order=False, idle=False), pool)
                )
            if step in schedule.reweighted and (weights := schedule.weights(step)) != phase.shares.weights:
                done = self._done(phase, step)
                skips = list(map(operator.add, phase.skips, self._tree_of(phase).counts(done)))
                self._shares.append(
                    SharePhase(step, phase.shares._replace(done=done).with_weights(weights), skips)
                )
            self._next_event += 1
