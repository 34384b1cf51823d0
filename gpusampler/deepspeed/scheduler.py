"""DeepSpeed's schedules, in its own float arithmetic, and their translation into ours."""

from __future__ import annotations

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpusampler import checks
from gpusampler.checks import Number
from gpusampler.deepspeed.config import MetricConfig, Section, read_schedule
from gpusampler.schedules import MAX_STEP, Discrete

_MAX_CHANGES = 250_000  # which take a few seconds to find


class CurriculumScheduler:
    """One metric's difficulty by step, as in DeepSpeed: steps start at 1.

    Args:
        config: `min_difficulty`, `max_difficulty`, `schedule_type` (`"fixed_linear"`, `"fixed_root"`,
            `"fixed_discrete"` or `"custom"`) and, unless that is `"custom"`, `schedule_config`.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._path = "config"
        self.state = read_schedule(Section(self._path, config))
        self.state["current_difficulty"] = self.state["min_difficulty"]
        self.custom_get_difficulty: Callable[[int], Number] | None = None
        self._in_sampler = False

    @classmethod
    def _of(cls, metric: MetricConfig) -> CurriculumScheduler:
        scheduler = cls(metric.schedule)
        scheduler._path = metric.section.path
        scheduler._in_sampler = True
        return scheduler

    def get_difficulty(self, global_steps: int) -> Number:
        """Return what the schedule gives at a step. Nothing changes."""
        if checks.number("global_steps", global_steps) < 0:
            raise ValueError(f"global_steps must be at least 0; found {global_steps}")
        if self.state["schedule_type"] != "custom":
            difficulty: Number = _fixed(self.state, global_steps)
            return difficulty
        if self.custom_get_difficulty is None:
            raise RuntimeError(
                f"{self._path}.schedule_type is 'custom', but no function was set; first call "
                "set_custom_curriculum_learning_schedule, or set_custom_get_difficulty on the scheduler"
            )
        name = f"the custom difficulty of {self._path} at step {global_steps}"
        return checks.number(name, self.custom_get_difficulty(global_steps))

    def update_difficulty(self, global_steps: int) -> Number:
        """Move the current difficulty to a step's and return it. Once it reaches the maximum, it stays."""
        if self.state["current_difficulty"] < self.state["max_difficulty"]:
            self.state["current_difficulty"] = self.get_difficulty(global_steps)
        return self.get_current_difficulty()

    def set_custom_get_difficulty(self, schedule_function: Callable[[int], Number]) -> None:
        """Set the function of the step that a `"custom"` schedule follows."""
        if not callable(schedule_function):
            found = type(schedule_function).__name__
            raise TypeError(f"the custom schedule of {self._path} must be callable; found {found}")
        self.custom_get_difficulty = schedule_function

    def get_current_difficulty(self) -> Number:
        difficulty: Number = self.state["current_difficulty"]
        return difficulty

    def set_current_difficulty(self, difficulty: Number) -> None:
        self.state["current_difficulty"] = checks.number("difficulty", difficulty)

    def get_state(self) -> dict[str, Any]:
        """Return the schedule's keys and `current_difficulty`."""
        return self.state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Take over a copy of what `get_state` returned. A sampler's scheduler refuses another schedule."""
        section = Section("state", state)
        schedule = read_schedule(section)
        if self._in_sampler and schedule != (own := read_schedule(Section(self._path, self.state))):
            raise ValueError(
                f"state must have the schedule that the sampler draws by, {own}; found {schedule}. "
                f"To change it, edit {self._path} and build a new sampler, or use a 'custom' schedule"
            )
        self.state = {**schedule, "current_difficulty": section.number("current_difficulty")}


def _feedback(scheduler: CurriculumScheduler, step: int) -> Number:
    return scheduler.update_difficulty(step + 1)


def as_schedule(scheduler: CurriculumScheduler) -> Callable[[int], Number]:
    """Return what `update_difficulty` gives step after step, as a schedule whose steps start at 0."""
    state = scheduler.state
    if state["min_difficulty"] == state["max_difficulty"]:
        return Discrete([state["min_difficulty"]], [])
    if state["schedule_type"] == "custom":
        return functools.partial(_feedback, scheduler)
    if state["schedule_type"] == "fixed_discrete":
        ends = (math.floor(last) + 1 for last in state["schedule_config"]["max_step"])
        steps: Iterator[int] = iter(sorted({1, *(step for step in ends if 1 < step <= MAX_STEP)}))
    else:
        steps = _rises(state, scheduler._path)
    difficulties, starts = [], []
    for step in steps:
        difficulties.append(_fixed(state, step))
        starts.append(step - 1)
        if difficulties[-1] >= state["max_difficulty"]:
            break
    return Discrete(difficulties, starts[1:])


def _fixed(state: Mapping[str, Any], step: Number) -> Any:
    least, most, config = state["min_difficulty"], state["max_difficulty"], state["schedule_config"]
    if state["schedule_type"] == "fixed_discrete":
        return config["difficulty"][bisect.bisect_left(config["max_step"], step)]
    unit = config["difficulty_step"]
    try:
        # The order of these operations decides how they round, so it must stay DeepSpeed's.
        progress = (float(step) / config["total_curriculum_step"]) ** (1.0 / config.get("root_degree", 1))
        whole = math.floor(progress * (most - least) + least)
        return min(max(whole - whole % unit, -(-least // unit) * unit), most)
    except OverflowError:  # far past the end of the ramp
        return most


def _rises(state: Mapping[str, Any], path: str) -> Iterator[int]:
    """Yield step 1 and each step at which a ramp rises, by inverting its formula and checking the result.

    A maximum that is no multiple of `difficulty_step` is reached only after `total_curriculum_step`.
    """
    least, config = state["min_difficulty"], state["schedule_config"]
    span, total = state["max_difficulty"] - least, config["total_curriculum_step"]
    unit = max(config["difficulty_step"], 1)
    if (changes := min(span / unit, total)) > _MAX_CHANGES:
        raise ValueError(
            f"{path}.schedule_config.difficulty_step must leave at most {_MAX_CHANGES:,} changes of "
            f"difficulty; found {config['difficulty_step']}, which gives {math.ceil(changes):,}"
        )
    step = 1
    while step < MAX_STEP:
        yield step
        difficulty, low, high = _fixed(state, step), step, MAX_STEP
        with contextlib.suppress(OverflowError):
            share = max(difficulty + unit - least, 0) / span
            guess = max(math.ceil(total * share ** config.get("root_degree", 1)), step + 1)
            margin = 1 + (guess >> 48)
            low, high = _narrowed(state, difficulty, low, high, (guess - margin, guess, guess + margin))
        while high - low > 1:
            low, high = _narrowed(state, difficulty, low, high, ((low + high) // 2,))
        step = high


def _narrowed(
    state: Mapping[str, Any], difficulty: Number, low: int, high: int, probes: tuple[int, ...]
) -> tuple[int, int]:
    """Tighten the bounds on a rise above `difficulty`: it comes after step `low`, and by step `high`."""
    for probe in probes:
        if low < probe < high:
            low, high = (low, probe) if _fixed(state, probe) > difficulty else (probe, high)
    return low, high
