"""A blend's course over many steps, from its closed forms and a few drawn rows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpusampler.backends.base import Array
from gpusampler.blend.laps import Run
from gpusampler.blend.reports import lengths_of
from gpusampler.blend.stream import BlendStream
from gpusampler.items.padded import Padded
from gpusampler.items.rule import TokenBudget
from gpusampler.streams.base import RankSlice

_FIGURES = 20_000  # the more sources there are, the fewer steps are looked at
_MOST_CHANGES = 20
_ROWS_MEASURED, _TOKENS_MEASURED = 3000, 1 << 27


class Forecast(NamedTuple):
    """A run as it stands before each of some `steps`. They include the `changes` of weights, if few.

    `laps`, `pools` and `given` have a row for each step and a column for each source. `given` counts from the
    first step, in tokens under a token budget and otherwise in items. `tokens` has a row for each stretch
    between two steps, or is None with no budget: its real tokens, those with padding, and their budget.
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


def forecast(stream: BlendStream, seed: int, first: int, stop: int, changes: Sequence[int]) -> Forecast:
    parts = min(max(_FIGURES // len(stream.names), 5), 100)
    changes = [step for step in changes if first < step < stop]
    changes = changes if len(changes) <= min(parts, _MOST_CHANGES) else []
    steps = sorted({first + (stop - first) * part // parts for part in range(parts + 1)}.union(changes))
    figures = [[_figures(stream, source, step) for source in range(len(stream.names))] for step in steps]
    items, drawn, laps, pools, row_tokens = np.array(figures, np.float64).transpose(2, 0, 1)
    given, tokens = np.diff(items, axis=0, prepend=items[:1]), None
    if isinstance(stream.rule, TokenBudget):
        given[1:] *= row_tokens[:-1]
        rows = min(_ROWS_MEASURED, _TOKENS_MEASURED // stream.rule.max_tokens) // (len(steps) - 1) or 1
        tokens = np.array(
            [_tokens(stream, stream.rule, seed, *each, rows) for each in itertools.pairwise(steps)]
        )
    samples = [members.everything.samples for members in stream.schedule.members]
    views = drawn[-1].sum() / sum(samples)
    return Forecast(stream.names, samples, steps, changes, views, laps, pools, given.cumsum(0), tokens)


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


def _tokens(stream: BlendStream, rule: TokenBudget, seed: int, first: int, stop: int, rows: int) -> Array:
    """Estimate some steps' real tokens, padded tokens and budget from about `rows` rows in their middle."""
    a_step = stream.schedule.sizes.at(first)[0]
    count = min(-(-rows // a_step), stop - first)
    drawn = stream.draw(seed, (first + stop - count) // 2, RankSlice(0, 1, 1), min(rows, count * a_step))
    indices, ends = stream.indices(seed, drawn)
    assert ends is not None
    lengths, sizes = lengths_of(stream, indices), np.diff(ends, prepend=0)
    padded = real = lengths.sum()
    if isinstance(rule, Padded):
        padded = -(-np.maximum.reduceat(lengths, ends - sizes) // rule.multiple_of) * rule.multiple_of @ sizes
    scale = (stop - first) * a_step / len(ends)
    return np.array([scale * each for each in (real, padded, len(ends) * rule.max_tokens)])
