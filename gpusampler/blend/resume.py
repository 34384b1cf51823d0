"""Saving a blend's place, loading it exactly, and taking it over under other arguments."""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpusampler import checks
from gpusampler.blend import state as data_state
from gpusampler.blend import takeover
from gpusampler.blend.ledger import Handover, Ledger
from gpusampler.blend.state import Saved
from gpusampler.blend.stream import BlendStream, Start
from gpusampler.runtime import state as states
from gpusampler.runtime.global_batch import GlobalBatch
from gpusampler.streams.base import MAX_POSITION


class TakenOver(NamedTuple):
    """The state that a sampler took over from, and the start that it made of it."""

    fingerprint: str
    start: Handover


def read(state: Any) -> Saved:
    states.check_origin(state, "data")
    return data_state.read(state)


def fingerprint(saved: Saved) -> str:
    """Return what recognises a place in a run, on any layout of ranks."""
    parts = saved.seed, list(map(tuple, saved.sources)), saved.done, data_state.ledger_text(saved.ledger)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def save(stream: BlendStream, seed: int, step: int, done: int, accumulation: int) -> Saved:
    """Once a marked lap has ended its marks are left out, and the state reaches back only to that step."""
    history, carried = stream.history, stream.carried
    start, ledger = stream.origin.ledger, takeover.with_digests(stream, history.ledger(step), carried)
    ended = [
        i
        for i, laps in enumerate(start.laps)
        if laps.carried and laps.carried.marks and not ledger.laps[i].carried
    ]
    if ended:
        steps = range(start.step + 1, step + 1)
        first = bisect.bisect_left(
            steps, True, key=lambda at: not any(history.laps_before(i, at).carried for i in ended)
        )
        start = takeover.with_digests(stream, history.ledger(steps[first]), carried)
    setting = takeover.setting_with_digests(stream, history, ledger, carried)
    return Saved(seed, stream.described(), start, ledger, setting, done, accumulation)


def check_step(saved: Saved, step: int | None) -> None:
    if step is not None and checks.integer("step", step, 0) != saved.ledger.step:
        raise ValueError(
            f"step must be the state's own, {saved.ledger.step}; found {step}. To take over at another step, "
            "load the state into a sampler with the old arguments, and pass that"
        )
    if saved.done and step is None:
        raise ValueError(
            f"old must be between two steps; found it after {saved.done} of the {saved.accumulation} batches "
            f"of step {saved.ledger.step}. To give that step's data again, pass step={saved.ledger.step}"
        )


def take_over(stream: BlendStream, saved: Saved, skip: int, old: BlendStream | None) -> Start:
    ledger = saved.ledger
    if skip:
        checks.integer("skip", skip, 0, (MAX_POSITION - ledger.position) // max(1, saved.setting.items) // 2)
        ledger = ledger.skipping(skip, saved.setting)
    try:
        return takeover.adopt(stream, _handover(saved, ledger), (old, saved.seed) if old else None)
    except takeover.MembersDiffer as error:
        raise ValueError(
            f"the samples of source {error.name!r}, or their grouping, differ from those in the state, and "
            "only "
            "the old sampler can tell which were seen. Build it with the old arguments, load the state into "
            "it, and pass that to continue_from"
        ) from None


def load(
    stream: BlendStream,
    state: Mapping[str, Any],
    saved: Saved,
    config: Mapping[str, Any],
    batch: GlobalBatch,
    repeats: int,
) -> tuple[Start, int]:
    """Return the start of a state's run, and the batches done of its step. The stream is not changed.

    The state is this run's if the schedules lead from its start to its ledger, whatever they do later.
    """
    # The rule comes first, since it decides which of a source's arrays count.
    if different := states.differences(state, {key: config[key] for key in ("rule", "repeats")}):
        raise _refusal("; ".join(different))
    if saved.sources != stream.described():
        raise _refusal(_other_sources(saved, stream))
    try:
        start = takeover.adopt(stream, _handover(saved, saved.start))
    except takeover.MembersDiffer as error:
        raise _refusal(f"source {error.name!r} had other samples or another schedule") from None
    history, step = start.history, saved.ledger.step
    ledger = takeover.with_digests(stream, history.ledger(step), start.carried)
    setting = takeover.setting_with_digests(stream, history, ledger, start.carried)
    if ledger.position != saved.ledger.position or (saved.done and setting.items != saved.setting.items):
        slices, rows = saved.setting.items * repeats, batch.batch_size
        advice = (
            f". It needs world_size * grad_accum_steps = {slices // rows}"
            if stream.rule
            else batch.advice(slices)
        )
        raise _refusal(f"the global batch differs before step {step}{advice if slices != batch.size else ''}")
    for name, own, theirs in zip(stream.names, ledger.laps, saved.ledger.laps, strict=True):
        if own != theirs and ledger.shares == saved.ledger.shares:
            raise _refusal(f"source {name!r} had other samples or another schedule before step {step}")
    if ledger.shares != saved.ledger.shares:
        raise _refusal(f"the weights differ before step {step}")
    if saved.done and data_state.text(setting) != data_state.text(saved.setting):
        raise _refusal(f"the schedules differ at step {step}, which has begun")
    done, rest = divmod(saved.done * batch.accumulation, saved.accumulation)
    if rest:
        raise ValueError(
            f"state was saved after {saved.done} of a step's {saved.accumulation} batches, which is not a "
            f"whole number of {batch.accumulation}; save between steps to change grad_accum_steps"
        )
    return start, done


def _handover(saved: Saved, ledger: Ledger) -> Handover:
    return Handover([name for name, _, _ in saved.sources], [size for _, size, _ in saved.sources], ledger)


def _other_sources(saved: Saved, stream: BlendStream) -> str:
    if (names := [name for name, _, _ in saved.sources]) != stream.names:
        return f"the sources are {names[:10]} in the state and {stream.names[:10]} here"
    (name, size, _), (_, own, _) = next(
        each for each in zip(saved.sources, stream.described(), strict=True) if each[0] != each[1]
    )
    if size != own:
        return f"source {name!r} has {size:,} samples in the state and {own:,} here"
    return f"source {name!r} has other ids, exclusions, metric values, lengths or labels"


def _refusal(why: str) -> ValueError:
    return ValueError(
        f"state is from other data or another configuration: {why}. To go on under these arguments, use "
        "continue_from"
    )
