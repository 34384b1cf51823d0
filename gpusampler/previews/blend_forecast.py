"""A blend's course over many steps, from its closed forms and a few drawn rows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpusampler.backends.base import Array
from gpusampler.blend.laps import Run
from gpusampler.blend.stream import BlendStream
from gpusampler.deals.balanced import Balanced
from gpusampler.deals.rotated import Deal, Seats
from gpusampler.items import budget
from gpusampler.samplers.data import DataSampler
from gpusampler.samplers.data_questions import has_lengths, lengths_of

_FIGURES = 20_000  # the more sources there are, the fewer steps are looked at
_MOST_CHANGES = 20
_SAMPLES_MEASURED = _ITEMS_MEASURED = 300_000
OFFERED = (1, 10)
"""The values of `balance` whose waits are shown beside the sampler's own."""


class Forecast(NamedTuple):
    """A run as it stands before each of some `steps`. They include the `changes` of weights, if few.

    `laps`, `pools` and `given` have a row for each step and a column for each source. `given` counts from the
    first step, in tokens under a token budget and otherwise in items. `tokens` has a row for each stretch
    between two steps, or is None with no budget: its real tokens, those with padding, and their budget.
    `work` has such rows, of the slowest ranks' work and the mean, for the sampler as it is and then for each
    `OFFERED`; or is None where `balance` is of no use, or a stretch is too large to measure.
    """

    names: Sequence[str]
    samples: list[int]
    steps: list[int]
    changes: list[int]
    views: float
    laps: Array
    pools: Array
    given: Array
    tokens: Array | None
    work: Array | None


def forecast(sampler: DataSampler, stop: int | None) -> Forecast:
    """Return the run from its earliest step up to `stop`, or to the end of its last change's epoch."""
    first, seed, deal = sampler._start.ledger.step, sampler.seed, sampler._deal
    with sampler._using(first_use=False) as stream:
        if stop is None:
            last = sampler._place_of(
                seed, max(first, stream.schedule.events[-1], sampler._options.step_items[-1][0]), 0
            )
            stop = sampler._step_at(last._replace(epoch=min(last.epoch, sampler._last_epoch) + 1, position=0))
        if (stop := sampler._reachable("steps", stop, 0, beyond=1)) <= first:
            raise ValueError(
                f"steps must be above {first}, where this sampler starts, since it counts from the start "
                f"of the whole run; found {stop}"
            )
        parts = min(max(_FIGURES // len(stream.names), 5), 100)
        changes = [step for step, _ in stream.schedule.changes if first < step < stop]
        changes = changes if len(changes) <= min(parts, _MOST_CHANGES) else []
        steps = sorted({first + (stop - first) * part // parts for part in range(parts + 1)}.union(changes))
        figures = [[_figures(stream, source, step) for source in range(len(stream.names))] for step in steps]
        items, drawn, laps, pools, row_tokens = np.array(figures, np.float64).transpose(2, 0, 1)
        given, tokens, work = np.diff(items, axis=0, prepend=items[:1]), None, None
        spans = [range(*each) for each in itertools.pairwise(steps)]
        items_measured = _SAMPLES_MEASURED // sampler._samples_an_item
        if stream.items.budget:
            given[1:] *= row_tokens[:-1]
            tokens = np.array(
                [_tokens(stream, deal, seed, span, items_measured // len(spans)) for span in spans]
            )
        if deal.world_size > 1 and has_lengths(stream) and not sampler._options.objection("balance"):
            work = _work(stream, deal, seed, spans)
        samples = [members.everything.samples for members in stream.schedule.members]
    views = drawn[-1].sum() / sum(samples)
    return Forecast(stream.names, samples, steps, changes, views, laps, pools, given.cumsum(0), tokens, work)


def _figures(stream: BlendStream, source: int, step: int) -> tuple[float, ...]:
    """Return a source's items, samples and laps before a step, its pool, and the mean tokens of its rows.

    Nothing is drawn, so the rows that remain of a lap are taken to hold as many samples as the others.
    """
    laps, pool = stream.history.laps_at(source, step), stream.schedule.members[source].pool_at(step)
    rest = laps.remainder
    # A lap that began with all samples admitted has a plan of its own.
    planned_whole = rest is None or (isinstance(rest.whole, Run) and rest.whole.first == pool.lap_first)
    rows = (pool.lap_items if planned_whole else pool.items) or 1
    unseen = rest.size / rows if rest else 0
    return (
        stream.history.given(source, step),
        laps.shown + laps.admitted.shown - unseen * pool.shown,
        laps.finished + (max(1 - unseen, 0) if rest and pool.shown else 0),
        pool.samples,
        pool.tokens / rows,
    )


def _tokens(stream: BlendStream, deal: Deal, seed: int, steps: range, rows: int) -> Any:
    """Estimate some steps' real tokens, padded tokens and budget from about `rows` rows in their middle."""
    batches = min(max(rows // deal.slots_a_batch(stream, steps.start), 1), len(steps) * deal.batches)
    step = steps.start + (len(steps) - -(-batches // deal.batches)) // 2
    stride = max(deal.batches // batches, 1)  # Under balance, a step's first batches are its cheapest.
    block = deal.draw(stream, seed, step, Seats(stride // 2, stride), batches)
    lengths = lengths_of(stream, block.indices)
    padded = _as_padded(stream, lengths, np.broadcast_to(block.sizes or 1, block.batches))
    room = block.batches * stream.history.sizes.room_at(step) / deal.batches * stream.items.budget
    return np.array([lengths.sum(), padded.sum(), room]) * len(steps) * deal.batches / block.batches


def _work(stream: BlendStream, deal: Deal, seed: int, spans: list[range]) -> Any:
    """Measure a stretch of steps in some of the spans, and let the others repeat the one before."""
    sizes, start = stream.history.sizes, spans[0].start
    length = max(*OFFERED, len(deal.stretch(stream, start)))
    if sizes.is_short(start) or (items := length * sizes.at(start)[0]) > 4 * _ITEMS_MEASURED:
        return None
    every, work = -(-len(spans) * items // _ITEMS_MEASURED), []
    for span in spans[::every]:
        start = start if sizes.is_short(span.start) else deal.stretch(stream, span.start).start
        steps = range(start, min(start + length, sizes.at(start)[1]))
        deals = [deal, *(Balanced(deal.world_size, deal.accumulation, each, start) for each in OFFERED)]
        work.append([_slowest_and_mean(stream, each, seed, steps) for each in deals])
    return np.repeat(work, every, axis=0)[: len(spans)] * np.array(list(map(len, spans)))[:, None, None]


def _slowest_and_mean(stream: BlendStream, deal: Deal, seed: int, steps: range) -> tuple[float, float]:
    """Return the work of a step, on average, from its items' costs. No row is expanded."""
    parts, step, each = [], steps.start, deal.slots_a_batch(stream, steps.start)
    while step < steps.stop:
        drawn = deal.pick(stream, seed, step, Seats(), (steps.stop - step) * deal.batches)
        parts.append(stream.backend.send_to_host(stream.costs(drawn))())
        step += len(drawn.items) // (each * deal.batches)
    costs = np.concatenate(parts).astype(np.float64)
    work = costs if stream.items.budget else budget.work(costs, stream.unit)  # A sample's cost is its length.
    ranks = work.reshape(-1, deal.accumulation, deal.world_size, each).sum(axis=(1, 3))
    return ranks.max(1).mean(), ranks.mean()


def _as_padded(stream: BlendStream, lengths: Array, sizes: Array) -> Array:
    """Return the length that the model sees of each sample, in batches of these sizes."""
    longest = stream.items.padded(np.maximum.reduceat(lengths, sizes.cumsum() - sizes))
    return lengths if longest is None else np.repeat(longest, sizes)
