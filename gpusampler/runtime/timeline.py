"""What the schedules say, as a list of changes: all of it at once, or step by step for feedback."""

from __future__ import annotations

import bisect
import heapq
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gpusampler import checks
from gpusampler.checks import Number
from gpusampler.runtime import state as states
from gpusampler.schedules import MAX_STEP, Change, Schedule, is_fixed

Reading = tuple[Number, ...]


class Timeline:
    """`check(step, results)` turns what the schedules return into a row of numbers, or raises.

    A state keeps the first `width` of them, from which `check` must be able to make the row again.
    It and the schedules must pickle if the sampler is to.
    """

    def __init__(
        self,
        schedules: Sequence[Callable[[int], Any]],
        width: int,
        check: Callable[[int, list[Any]], Reading],
    ) -> None:
        self._width = width
        self._check = check
        fixed = [each for each in schedules if is_fixed(each)]
        self.feedback = len(fixed) < len(schedules)
        self._schedules = schedules if self.feedback else ()
        self.known = 0 if self.feedback else MAX_STEP
        """The first step that is not yet known."""
        self.changes: list[Change] = [] if self.feedback else self._merge(fixed)

    def _merge(self, schedules: list[Schedule]) -> list[Change]:
        def tagged(i: int) -> Iterable[tuple[int, int, Any]]:
            return ((step, i, value) for step, value in schedules[i]._changes())

        results: list[Any] = [None] * len(schedules)
        changes: list[Change] = [] if schedules else [(0, ())]
        for step, group in itertools.groupby(
            heapq.merge(*map(tagged, range(len(schedules)))), operator.itemgetter(0)
        ):
            for _, i, value in group:
                results[i] = value
            changes.append((step, self._check(step, results)))
        return changes

    def ask(self, step: int) -> Reading:
        """Return what the schedules say about a step."""
        return self._check(step, [schedule(step) for schedule in self._schedules])

    def change_to(self, row: Reading) -> list[Change]:
        """Return the change, if any, that this answer for the first unknown step would be."""
        return [] if self.changes and row == self.changes[-1][1] else [(self.known, row)]

    def record(self, changes: list[Change]) -> None:
        """Make the first unknown step known, with what `change_to` gave for it."""
        self.changes += changes
        self.known += 1

    def at(self, step: int) -> Reading:
        step = checks.integer("step", step, 0)
        if self.feedback and step >= self.known:
            raise ValueError(
                f"step must be below {self.known}, as a feedback schedule is known only for steps "
                f"already drawn; found {step}"
            )
        return self.changes[bisect.bisect_right(self.changes, step, key=operator.itemgetter(0)) - 1][1]

    def history(self) -> dict[str, Any]:
        """Return what a state must hold: nothing, unless there is feedback."""
        changes = self.changes if self.feedback else []
        return {
            "feedback_known": self.known if self.feedback else 0,
            "feedback_steps": [step for step, _ in changes],
            "feedback_values": [value for _, row in changes for value in row[: self._width]],
        }

    def read_history(self, state: Mapping[str, Any]) -> tuple[list[Change], int]:
        """Check what `history` wrote, and return the changes and the number of steps known."""
        known = checks.integer("state['feedback_known']", states.field(state, "feedback_known"), 0, MAX_STEP)
        steps, values = states.field(state, "feedback_steps"), states.field(state, "feedback_values")
        if (
            not isinstance(steps, list)
            or not isinstance(values, list)
            or len(values) != len(steps) * self._width
        ):
            raise ValueError(f"state must list {self._width} feedback_values for each of its feedback_steps")
        steps = [checks.integer("state['feedback_steps']", step, 0) for step in steps]
        if [*steps, known][0] != 0 or any(a >= b for a, b in itertools.pairwise([*steps, known])):
            raise ValueError(f"state['feedback_steps'] must rise from 0 and stay below {known}")
        changes = []
        for i, step in enumerate(steps):
            row = values[i * self._width : (i + 1) * self._width]
            changes.append((step, self._check(step, row if len(self._schedules) == self._width else [row])))
        return changes, known
