"""Questions about a blend's steps. They wait for the stream's own work, and move nothing."""

from __future__ import annotations

import bisect

import numpy as np
from torch import Tensor

from gpusampler.backends.base import Array
from gpusampler.blend.laps import Laps
from gpusampler.blend.stream import BlendStream, Drawn
from gpusampler.streams.sorting import gather

_ROWS_AT_ONCE = 1 << 22
_BLOCKS_A_SEARCH = 8


def step_totals(stream: BlendStream, seed: int, step: int) -> dict[str, float]:
    """Return the samples of a step and, if every source has lengths, their tokens."""
    sources = zip(stream.sources, stream.schedule.members, strict=True)
    if not all(source.lengths or not members.everything.samples for source, members in sources):
        if not stream.rule:
            return {"samples": stream.schedule.sizes.at(step)[0] * stream.repeats}
        return {"samples": len(stream.steps(seed, step, 1)[0])}
    lengths = lengths_of(stream, stream.steps(seed, step, 1)[0])
    return {"samples": len(lengths), "tokens": int(lengths.sum())}


def lengths_of(stream: BlendStream, drawn: Tensor) -> Array:
    """Return the length of each of some drawn samples, whose sources must have lengths."""
    backend = stream.backend
    indices = backend.send_to_host(drawn)()
    order = np.argsort(indices)
    indices = indices[order]
    cuts, parts = np.searchsorted(indices, stream.bases), []
    for source in np.flatnonzero(np.diff(cuts)).tolist():
        lengths = stream.sources[source].lengths
        assert lengths
        ids = backend.upload(indices[cuts[source] : cuts[source + 1]] - stream.bases[source])
        parts.append(backend.send_to_host(gather(backend, lengths.values, ids)))
    found = np.empty_like(indices)
    found[order] = np.concatenate([part() for part in parts])
    return found


def source_figures(stream: BlendStream, seed: int, source: int, step: int) -> dict[str, float]:
    laps, pool = stream.history.laps_at(source, step), stream.schedule.members[source].pool_at(step)
    drawn = _shown_before(stream, seed, source, step, laps)
    unseen = laps.shown + laps.admitted.shown - drawn
    begun = 1 - unseen / pool.shown if laps.remainder and pool.shown else 0
    return {"drawn": drawn, "laps": laps.finished + max(begun, 0), "pool": pool.samples}


def search(
    stream: BlendStream, seed: int, index: int, first: int, stop: int, samples_an_item: int
) -> tuple[int, list[int]]:
    """Draw some steps from `first` on. Return the step after them, and those of them that show an index."""
    backend, (items, change) = stream.backend, stream.schedule.sizes.at(first)
    wanted = _BLOCKS_A_SEARCH * backend.largest_block // (items * stream.repeats * samples_an_item)
    count = min(max(wanted, 1), min(stop, change, stream.lap_table(first)[1]) - first)
    # The sample's own source is cheaper to go through, and mostly shows that these steps lack it.
    source = bisect.bisect_right(stream.bases, index) - 1
    before, after = (stream.history.given(source, step) for step in (first, first + count))
    if before == after:
        return first + count, []
    if 2 * (after - before) < count * items:
        own = stream.draw_source(seed, source, first, before, after - before)
        if own and not len(backend.where_equal(stream.indices(seed, own)[0], index)):
            return first + count, []
    indices, ends = stream.steps(seed, first, count)
    places = backend.send_to_host(backend.where_equal(indices, index))()
    return first + count, (first + np.unique(np.searchsorted(ends, places, side="right"))).tolist()


def _unseen_samples(stream: BlendStream, seed: int, source: int, laps: Laps) -> int:
    """Return how many samples the rest of a source's lap will show."""
    left = laps.remainder.size if laps.remainder else 0
    if not stream.rule:
        return left
    with stream.backend.aside():
        parts = range(0, left, _ROWS_AT_ONCE)
        return sum(
            _samples(stream, stream.draw_remainder(seed, source, laps, i, min(_ROWS_AT_ONCE, left - i)))
            for i in parts
        )


def shown_samples(stream: BlendStream, seed: int, source: int, laps: Laps) -> int:
    """Return how many samples a source has shown."""
    return laps.shown + laps.admitted.shown - _unseen_samples(stream, seed, source, laps)


def _shown_before(stream: BlendStream, seed: int, source: int, step: int, laps: Laps) -> int:
    """Return `shown_samples` for the `laps` at a step, counting on from the last answer if it is near."""
    if not stream.rule:
        return shown_samples(stream, seed, source, laps)
    given, shown = stream.history.given(source, step), None
    last_step, last_given, last_shown = stream.shown.get((seed, source), (step + 1, 0, 0))
    if last_step <= step and given == last_given:
        shown = last_shown
    elif last_step <= step and given - last_given < min(
        laps.remainder.size if laps.remainder else 0, _ROWS_AT_ONCE
    ):
        drawn = stream.draw_source(seed, source, last_step, last_given, given - last_given)
        shown = None if drawn is None else last_shown + _samples(stream, drawn)
    shown = shown_samples(stream, seed, source, laps) if shown is None else shown
    stream.shown[seed, source] = step, given, shown
    return shown


def _samples(stream: BlendStream, rows: Drawn) -> int:
    return int(stream.backend.send_to_host(stream.row_ends(rows)[0][-1:])()[0])
