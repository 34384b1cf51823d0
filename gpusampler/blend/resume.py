"""Saving a blend's place, loading it exactly, and taking it over under other arguments.

Loading and taking over return a stream that starts anew, and leave the one that they are given as it is.
"""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Mapping
from typing import Any

from gpusampler import checks
from gpusampler.blend import cuts, takeover
from gpusampler.blend.ledger import Ledger
from gpusampler.blend.state import Dealt, Saved, ledger_text, text
from gpusampler.blend.stream import BlendStream
from gpusampler.runtime import state as states
from gpusampler.streams.base import MAX_POSITION


def fingerprint(saved: Saved) -> str:
    """Return what recognises a place in a run, on any layout of ranks."""
    parts = saved.seed, list(map(tuple, saved.sources)), saved.done, ledger_text(saved.ledger)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def earliest_ledger(stream: BlendStream, stretch: range) -> Ledger:
    """Return where a state within a stretch starts: after any marked laps that have ended, without marks.

    A run can start only where one of its stretches, which are as long as this, begins.
    """
    history = stream.history
    marked = [i for i, laps in enumerate(history.start.laps) if laps.carried and laps.carried.marks.bits]
    steps = range(stretch.start, history.start.step, -len(stretch))[::-1]
    ended = [i for i in marked if steps and not history.laps_before(i, steps[-1]).carried]
    if not ended:
        return history.start
    first = bisect.bisect_left(
        steps, True, key=lambda at: not any(history.laps_before(i, at).carried for i in ended)
    )
    return takeover.signed_ledger(stream, steps[first])


def check_step(saved: Saved, step: int | None, skip: int) -> None:
    """Refuse a takeover from a state at another step, or at a step that belongs with the one before."""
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
    check_span("old", saved.dealt, saved.ledger.step)
    if saved.dealt.span and skip % max(length := saved.dealt.stop - saved.dealt.first, 1):
        raise ValueError(
            f"skip must be a multiple of the old sampler's {saved.dealt.span}, {length} steps; found {skip}"
        )
    if saved.dealt.span == "epoch" and skip:
        raise ValueError(
            f"skip must be 0 after exact_epochs, since no epoch leaves a sample out; found {skip}"
        )


def check_span(whose: str, dealt: Dealt, step: int) -> None:
    if dealt.span and step != dealt.first:
        cause = "exact_epochs" if dealt.span == "epoch" else "balance"
        raise ValueError(
            f"under {cause}, a takeover must come where the {whose} sampler's {dealt.span} ends; found step "
            f"{step}, inside the one from step {dealt.first} to step {dealt.stop}. Take over at one of those"
        )


def take_over(stream: BlendStream, saved: Saved, skip: int, old: BlendStream | None) -> BlendStream:
    ledger = saved.ledger
    if skip:
        checks.integer("skip", skip, 0, (MAX_POSITION - ledger.position) // max(1, saved.setting.items) // 2)
        ledger = ledger.skipping(skip, saved.setting)
    notes, before = [], takeover.Old(old, saved.seed) if old else None
    if stream.history.sizes.epoch_of(ledger.step):
        if any(laps.remainder for laps in ledger.laps):
            notes.append(
                "exact_epochs begins a whole epoch at the takeover, so what the laps under way had shown "
                "comes again in it. To avoid that, take over as an epoch of an exact run ends"
            )
        ended = [takeover.ended(laps, before, place) for place, laps in enumerate(ledger.laps)]
        ledger = ledger._replace(shares=Ledger.fresh(len(ended)).shares, laps=ended)
    try:
        started = takeover.going_on(stream, ledger, saved.sources, before)
    except takeover.MembersDiffer as error:
        raise ValueError(
            f"the samples of source {error.args[0]!r}, or their grouping, differ from those in the state, "
            "and only the old sampler can tell which were seen. Build it with the old arguments, load the "
            "state into it, and pass that to continue_from"
        ) from None
    started.warnings += notes
    return started


def load(
    stream: BlendStream, state: Mapping[str, Any], saved: Saved, config: Mapping[str, Any], advice: str
) -> BlendStream:
    """The state is this run's if the schedules lead from its start to its ledger, whatever they do later.

    `advice` says how to get the state's global batch.
    """
    # The rule comes first, since it decides which of a source's arrays count.
    if different := states.differences(state, {key: config[key] for key in ("rule", "repeats")}):
        raise _refusal(saved, "; ".join(different))
    if saved.sources != stream.described():
        raise _refusal(saved, _other_sources(saved, stream))
    try:
        started, step = takeover.going_on(stream, saved.start, saved.sources), saved.ledger.step
    except takeover.MembersDiffer as error:
        raise _refusal(saved, f"source {error.args[0]!r} had other samples or another schedule") from None
    ledger = takeover.signed_ledger(started, step)
    setting = takeover.signed_setting(started, ledger)
    begun = saved.done or (saved.dealt.span == "stretch" and step > saved.dealt.first)
    if ledger.position != saved.ledger.position or (begun and setting.items != saved.setting.items):
        raise _refusal(saved, f"the global batch differs before step {step}{advice}")
    for name, own, theirs in zip(stream.names, ledger.laps, saved.ledger.laps, strict=True):
        if own != theirs and ledger.shares == saved.ledger.shares:
            raise _refusal(saved, f"source {name!r} had other samples or another schedule before step {step}")
    if ledger.shares != saved.ledger.shares:
        raise _refusal(saved, f"the weights differ before step {step}")
    if saved.done and text(setting) != text(saved.setting):
        raise _refusal(saved, f"the schedules differ at step {step}, which has begun")
    return started


def batches_done(saved: Saved, dealt: Dealt, accumulation: int) -> int:
    """Return how many of a rank's batches in the state's step are done, under this deal and layout."""
    done, rest = divmod(saved.done * accumulation, saved.accumulation)
    if rest:
        raise ValueError(
            f"state was saved after {saved.done} of a step's {saved.accumulation} batches, which is not a "
            f"whole number of {accumulation}; save between steps to change grad_accum_steps"
        )
    if done and dealt.order != saved.dealt.order:
        raise ValueError(
            f"state was saved within a step whose batches were dealt as {saved.dealt.order or 'usual'!r}, "
            f"and here it is {dealt.order or 'usual'!r}; save between steps to change that"
        )
    if dealt.span and saved.ledger.step > saved.dealt.first and dealt[1:] != saved.dealt[1:]:
        raise _refusal(saved, f"the global batch differs in the {dealt.span} that has begun")
    return done


def _other_sources(saved: Saved, stream: BlendStream) -> str:
    if (names := [name for name, _, _ in saved.sources]) != stream.names:
        return f"the sources are {names[:10]} in the state and {stream.names[:10]} here"
    source = next(i for i, each in enumerate(stream.described()) if each != saved.sources[i])
    (name, size, digest), own, bound = saved.sources[source], stream.sizes[source], stream.sources[source]
    cuts.is_recut(name, digest, bound.cut)  # which refuses what no takeover could mend
    if (cut := cuts.cut_in(digest)) != (own_cut := cuts.cut_in(bound.digest)):
        return f"source {name!r} is{cut or ' not cut'} in the state and{own_cut or ' not cut'} here"
    if size != own:
        return f"source {name!r} has {size:,} samples in the state and {own:,} here"
    return f"source {name!r} has other ids, exclusions, metric values, lengths or labels"


def _refusal(saved: Saved, why: str) -> ValueError:
    dealt = saved.dealt
    later = dealt.span and saved.ledger.step > dealt.first
    return ValueError(
        f"state is from other data or another configuration: {why}. To go on under these arguments, "
        + f"train to step {dealt.stop} under the old ones, where its {dealt.span} ends, and then "
        * bool(later)
        + "use continue_from"
    )
