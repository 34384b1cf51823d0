"""What is valid about a built `DataSampler`, but probably not what was meant, and the remedy."""

from __future__ import annotations

import collections
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gpusampler.backends.base import Array
from gpusampler.blend.stream import BlendStream
from gpusampler.deals.rotated import Deal
from gpusampler.samplers.data_arguments import Options, SourceList
from gpusampler.samplers.metrics import wrong_units

_LOW_FILL, _LONG_EPOCH, _OFTEN = 0.9, 1.05, 0.2
_STEPS_CHECKED, _FIGURES = 16, 5000


class _Moment(NamedTuple):
    """A step, and each source's share of its items."""

    step: int
    shares: Array


def about(
    stream: BlendStream, deal: Deal, sources: SourceList, options: Options, steps: int
) -> Iterator[str]:
    for number, source in sources.detailed.items():
        largest = stream.sources[number].largest
        for (key, metric), most in zip(source._metrics.items(), largest, strict=False):
            if why := wrong_units(metric, most):
                yield f"metric {key!r} of source {sources.names[number]!r} {why}"
    yield from merged(stream.warnings)
    first, others = stream.sources[0], len(stream.sources) > 1
    if first.items.reads == "labels" and first.items.joins_laps and not (first.labels or others):
        yield "the only source has no labels, so Grouped makes random batches. Pass Source(data, labels=...)"
    yield from _about_batches(stream, deal, split="split_batches" in options.used)
    if options.shared["balance"] == 1 and all(items == deal.world_size for _, items in options.step_items):
        yield (
            "balance=1 evens out the ranks within a step, but here each has only one item in a step, so it "
            "changes nothing. Use it with grad_accum_steps or rows above 1, or raise balance"
        )
    if not options.used & {"weights", "temperature", "metrics", "steps_per_epoch", "exact_epochs"}:
        yield from _about_the_epoch(stream, steps, can_be_exact=not options.objection("exact_epochs"))


def merged(warnings: Iterable[str]) -> Iterator[str]:
    """Yield one of the sources' warnings that differ only in their names and numbers."""
    alike = collections.defaultdict(list)
    for warning in warnings:
        alike[re.sub(r"source '.*?'|[\d.,]", "", warning)].append(warning)
    for first, *others in alike.values():
        yield f"{first}. So it is with {len(others):,} more of the sources" if others else first


def _about_the_epoch(stream: BlendStream, steps: int, *, can_be_exact: bool) -> Iterator[str]:
    """Judge a default epoch, of sources that come in proportion to their sizes."""
    shown, items = stream.history.sizes.before(steps), stream.all_items
    if shown > _LONG_EPOCH * items:
        remedy = (
            "Pass exact_epochs=True to show each sample once, or" if can_be_exact else "Use smaller steps, or"
        )
        yield (
            f"an epoch of {steps:,} whole steps shows {shown / items - 1:.0%} more than the data, so some "
            f"samples come more often than there are epochs. {remedy} choose steps_per_epoch yourself"
        )


def _about_batches(stream: BlendStream, deal: Deal, *, split: bool) -> Iterator[str]:
    """Judge some steps from the first to the last change of the schedules."""
    last, count = stream.schedule.events[-1], min(_STEPS_CHECKED, _FIGURES // len(stream.names) + 1)
    moments = [_moment(stream, step) for step in sorted({last * i // count for i in range(count + 1)})]
    if stream.items.budget:
        yield from _low_fill(stream, moments)
    sharing = Deal(1, deal.accumulation) if split else deal  # whose batches are the ones that a loss sees
    for check, own in (_same_label, sharing), (_same_sources, sharing), (_laps_within_a_stretch, deal):
        warnings = (warning for moment in moments for warning in check(stream, own, *moment))
        yield from itertools.islice(warnings, 1)


def _moment(stream: BlendStream, step: int) -> _Moment:
    weights = stream.schedule.weights(step)
    total = sum(weights)
    return _Moment(step, np.array([weight / total for weight in weights]))


def _low_fill(stream: BlendStream, moments: list[_Moment]) -> Iterator[str]:
    """Judge the rows of first laps, in which a curriculum packs each cluster alone."""
    budget, most_samples, sources = stream.items.budget, stream.items.most_samples, stream.schedule.members

    def room(step: int, shares: Array) -> Array:
        pools = (members.pool_at(step) for members in sources)
        return shares * [pool.items and 1 - pool.tokens / (pool.items * budget) for pool in pools]

    rooms, step = [room(*moment) for moment in moments], moments[-1].step
    early = np.mean(rooms[:-1] or rooms, axis=0)
    empty, when = (early, f" before step {step:,}") if early.sum() > rooms[-1].sum() else (rooms[-1], "")
    if 1 - empty.sum() >= _LOW_FILL:
        return
    members = sources[worst := int(empty.argmax())]
    pool, whole, clusters = members.pool_at(step), members.everything, len(members.steps)
    if pool.samples > _LOW_FILL * pool.items * most_samples:
        why = f"max_samples stops most batches at {most_samples} samples; raise it"
    elif clusters > 1 and whole.tokens >= _LOW_FILL * whole.lap_items * budget:
        why = f"its curriculum cuts it into {clusters} clusters, each planned alone; try a larger increment"
    elif pool.items < 50:
        why = f"it has tokens for only {pool.tokens / budget:.1f} batches; try a lower max_tokens"
    else:
        why = "too few of its longer samples fit a batch; try a higher max_tokens"
    yield (
        f"batches fill only {math.floor(100 - 100 * empty.sum())}% of max_tokens{when}, mostly from source "
        f"{stream.names[worst]!r}: {why}{stream.items.to_fill and f', or {stream.items.to_fill}'}"
    )


def _same_label(stream: BlendStream, deal: Deal, step: int, shares: Array) -> Iterator[str]:
    if stream.items.reads == "labels":
        clash = shares**2 @ [members.clash for members in stream.schedule.members]
        if (chance := -math.expm1(-math.comb(deal.slots_a_batch(stream, step), 2) * clash)) > _OFTEN:
            yield (
                f"about {chance:.0%} of the batches will have two groups of one label. For different "
                "labels, pass distinct=True to Grouped"
            )


def _same_sources(stream: BlendStream, deal: Deal, step: int, shares: Array) -> Iterator[str]:
    """Sources take turns in a fixed order. Groups meet in a batch, and other items in a step."""
    grouped, sources = stream.items.reads == "labels", 1 / (shares @ shares)
    together = deal.slots_a_batch(stream, step) if grouped else stream.history.sizes.at(step)[0]
    if together > 1 and round(sources) > 2 * together:
        yield (
            f"about {sources:,.0f} sources take turns in a fixed order, {together} to a "
            f"{'batch' if grouped else 'step'}, so each always meets the same few. For classes, give one "
            "source labels and use Grouped with distinct=True and equal_labels=True; otherwise join small "
            "sources, or use larger steps"
        )


def _laps_within_a_stretch(stream: BlendStream, deal: Deal, step: int, shares: Array) -> Iterator[str]:
    if (steps := len(deal.stretch(stream, step))) > 1:
        pools = [members.pool_at(step).lap_items or 1 for members in stream.schedule.members]
        if (laps := shares * steps * stream.history.sizes.at(step)[0] / pools).max() > 1 + 1e-9:
            yield (
                f"source {stream.names[laps.argmax()]!r} goes through its pool {laps.max():.1f} times in a "
                f"stretch of {steps} steps, and balance puts a sample's copies into one step. Lower "
                "balance, or that source's weight"
            )
