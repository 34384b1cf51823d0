"""What the steps of a `DataSampler` hold. Asking waits for the stream's own work, and moves nothing."""

from __future__ import annotations

import bisect
from typing import Any

import numpy as np
from torch import Tensor

from gpusampler.backends.base import Array
from gpusampler.blend import reports
from gpusampler.blend.stream import BlendStream
from gpusampler.deals.rotated import Deal

_BLOCKS_A_SEARCH = 8


def has_lengths(stream: BlendStream) -> bool:
    """Return whether every sample that can be drawn has a length."""
    return all(
        i in stream.lengths or not each.everything.samples for i, each in enumerate(stream.schedule.members)
    )


def lengths_of(stream: BlendStream, indices: Tensor) -> Array:
    return stream.backend.send_to_host(stream.lengths.of(indices))()


def figures(
    stream: BlendStream, deal: Deal, seed: int, step: int
) -> tuple[dict[str, float], list[dict[str, float]]]:
    """Return the figures of a step, and those of each source."""
    first, count = deal.stretch(stream, step).start, len(stream.names)
    more = np.zeros(count, np.int64)
    if step > first:  # The ledger knows nothing of what moves within a stretch.
        more = _by_source(stream, deal.whole_steps(stream, seed, first, step - first)[0])
    sources = [reports.source_figures(stream, seed, i, first, int(more[i])) for i in range(count)]
    if not (measured := has_lengths(stream)) and not stream.items.reads:
        return {"samples": stream.history.sizes.at(step)[0] * stream.repeats}, sources
    indices, _ = deal.whole_steps(stream, seed, step, 1)
    if not measured:
        return {"samples": len(indices)}, sources
    lengths = lengths_of(stream, indices)
    for own, tokens in zip(sources, _by_source(stream, indices, lengths).tolist(), strict=True):
        own["tokens"] = tokens / stream.unit
    return {"samples": len(indices), "tokens": int(lengths.sum()) / stream.unit}, sources


def search(
    stream: BlendStream, deal: Deal, seed: int, index: int, first: int, stop: int, samples_an_item: int
) -> tuple[int, list[int]]:
    """Draw some steps from `first` on. Return the step after them, and those of them that show an index."""
    backend, history, start = stream.backend, stream.history, deal.stretch(stream, first).start
    items, change = history.sizes.at(first)
    wanted = _BLOCKS_A_SEARCH * backend.largest_block // (items * stream.repeats * samples_an_item)
    count = min(max(wanted, 1), min(stop, change, max(stream.lap_table(start)[1], first + 1)) - first)
    # The sample's own source is cheaper to go through, and mostly shows that these steps lack it.
    source = bisect.bisect_right(stream.bases, index) - 1
    before, after = (
        history.given(source, step) for step in (start, deal.stretch(stream, first + count - 1).stop)
    )
    if before == after:
        return first + count, []
    if 2 * (after - before) < count * items:
        own = stream.draw_source(seed, source, start, before, after - before)
        if own and not len(backend.where_equal(stream.expand(seed, own)[0], index)):
            return first + count, []
    indices, sizes = deal.whole_steps(stream, seed, first, count)
    places = backend.send_to_host(backend.where_equal(indices, index))()
    return first + count, (
        first + np.unique(np.searchsorted(sizes.sum(1).cumsum(), places, side="right"))
    ).tolist()


def _by_source(stream: BlendStream, indices: Tensor, weights: Array | None = None) -> Any:
    sources = np.searchsorted(stream.bases, stream.backend.send_to_host(indices)(), side="right") - 1
    return np.bincount(sources, weights, len(stream.names))
