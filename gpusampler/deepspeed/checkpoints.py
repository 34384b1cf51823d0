"""Loading a state: our own, or one that DeepSpeed's sampler saved."""

from __future__ import annotations

import reprlib
import warnings
from collections.abc import Mapping
from typing import Any

from gpusampler import checks
from gpusampler.deepspeed.curriculum import ConfiguredCurriculum
from gpusampler.deepspeed.run import TrainingRun
from gpusampler.runtime import state as states
from gpusampler.streams.base import MAX_POSITION

MAX_RUN = MAX_POSITION // 2
"""The most samples in a run."""


def load(run: TrainingRun, state: Mapping[str, Any]) -> tuple[int, int]:
    """Make a run go on from a state, and return its position and step. If it is refused, nothing changes."""
    curriculum = run.curriculum
    if isinstance(state, Mapping) and "version" not in state and "batch" in state:
        state = _converted(curriculum, state)
    size, position = curriculum.batch.size, curriculum.position_in(state)
    # The step is one further if get_next_global_batch has begun it.
    step = _integer(state, "curriculum_step", -(-position // size), position // size + 1)
    pending = _ids(state, "pending", curriculum.n, step * size - position)
    if curriculum.custom:
        _integer(state, "feedback_known", step, None)
    curriculum.restore(state)
    run.pending, run.pending_start = pending, position
    return position, step


def _converted(curriculum: ConfiguredCurriculum, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return our state for the step, difficulties and pending batch of one of DeepSpeed's.

    Its `consumed_samples` lags by a micro-batch, so the position comes from the step.
    """
    size = curriculum.batch.size
    step = _integer(state, "curriculum_step", 0, MAX_RUN // size)
    pending = _ids(state, "batch", curriculum.n, size if step else 0)
    # DeepSpeed's batch is short if the pool is small; ours then fills up the last micro-batch.
    position = (step * size - len(pending)) // curriculum.batch.micro_batch * curriculum.batch.micro_batch
    own = {**curriculum.state_at(position), "curriculum_step": step, "pending": pending}
    history: dict[str, Any] = {"feedback_known": 0, "feedback_steps": [], "feedback_values": []}
    if not step:
        return {**own, **history}
    saved = _difficulties(state, curriculum.names)
    note = ""
    if curriculum.custom:
        history = {"feedback_known": step, "feedback_steps": [0], "feedback_values": list(saved.values())}
    elif saved != (expected := curriculum.difficulties(step - 1)):
        note = f". Its difficulties are {saved}, but this config gives {expected} there, and the config holds"
    warnings.warn(
        f"this state is from DeepSpeed's own sampler: the curriculum carries on at step {step}, but in "
        f"gpusampler's order, so samples that were already seen may come again{note}",
        stacklevel=4,
    )
    return {**own, **history}


def _difficulties(state: Mapping[str, Any], names: list[str]) -> dict[str, checks.Number]:
    saved = states.field(state, "current_difficulties")
    if not isinstance(saved, Mapping) or set(saved) != set(names):
        raise ValueError(
            f"state['current_difficulties'] must be a dict of the config's metrics, {names}; "
            f"found {reprlib.repr(saved)}"
        )
    return {name: checks.number(f"state['current_difficulties'][{name!r}]", saved[name]) for name in names}


def _integer(state: Mapping[str, Any], key: str, low: int, high: int | None) -> int:
    return checks.integer(f"state[{key!r}]", states.field(state, key), low, high)


def _ids(state: Mapping[str, Any], key: str, n: int, most: int) -> list[int]:
    ids = states.field(state, key)
    if not isinstance(ids, list | tuple):
        raise TypeError(f"state[{key!r}] must be a list of sample ids; found {type(ids).__name__}")
    if len(ids) > most:
        raise ValueError(f"state[{key!r}] must hold at most {most} ids, the rest of a step; found {len(ids)}")
    return [checks.integer(f"state[{key!r}][{i}]", each, 0, n - 1) for i, each in enumerate(ids)]
