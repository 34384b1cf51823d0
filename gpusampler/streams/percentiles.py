"""Where the k easiest samples end, for many k at once, by radix select: no sort, and no copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.streams.base import Purpose, random_bits
from gpusampler.streams.columns import Column
from gpusampler.streams.guides import GuidedTable, upload_guided

_MAX_KEY = 2**63 - 1
_GUIDE_SIZE = 1 << 16
# The low bits that are zero in every key of a narrow float, and need no search.
_SPARE_BITS = {torch.float32: 29, torch.float16: 42, torch.bfloat16: 45}
# The seed plays no part, so pools depend on the data alone.
_TIE_KEY = random_bits(0, Purpose.TIE.domain(), 0)


class Cutoff(NamedTuple):
    """Admits the samples whose (key, tie) is at most this. Ties are below the number of samples."""

    key: int
    tie: int


class _Search(NamedTuple):
    """The cutoff for `size` samples is the `wanted`-th sample of an interval that begins at `low`."""

    size: int
    wanted: int
    low: int
    key: int = 0  # once it is known, and the interval is one of ties


def upload_cutoffs(backend: Backend, cutoffs: Sequence[Cutoff], n: int, *, ties: bool) -> sig.Cutoffs:
    keys, last_ties = np.array([*cutoffs, Cutoff(_MAX_KEY, n - 1)], np.int64).T
    higher = np.minimum(np.searchsorted(keys, keys, side="right"), len(cutoffs))
    size = min(_GUIDE_SIZE, n // 16)
    table = GuidedTable.of([keys, last_ties, higher], cutoffs[0].key, cutoffs[-1].key, size)
    (guide,) = upload_guided(backend, [table])
    return sig.Cutoffs(guide, len(cutoffs), ties, sig.Permutation(n, *_TIE_KEY))


def select(backend: Backend, column: Column, counts: Sequence[int]) -> dict[int, Cutoff]:
    """Return a cutoff that admits exactly that many samples, for each count from 1 to n.

    Each pass over the values narrows every search by several bits, and reads back three numbers
    for each. The ties are searched only where a cutoff falls among equal values.
    """
    found: dict[int, Cutoff] = {}
    searches = [_Search(count, count, column.least) for count in counts]
    spare = _SPARE_BITS.get(column.values.data.dtype, 0)
    for ties, span, finest in ((False, column.most - column.least, spare), (True, column.n - 1, 0)):
        width = span.bit_length()
        while searches and width > finest:
            searches, width = _narrow(backend, column, searches, width, ties, found)
        if not ties:
            searches = [search._replace(low=0, key=search.low) for search in searches]
    found.update({search.size: Cutoff(search.key, search.low) for search in searches})
    return found


def _narrow(
    backend: Backend,
    column: Column,
    searches: list[_Search],
    width: int,
    ties: bool,
    found: dict[int, Cutoff],
) -> tuple[list[_Search], int]:
    """Cut intervals of 2^width into buckets. Return the searches that go on, and their new width."""
    n = column.n

    def last(key: int, low: int, bits: int) -> Cutoff:
        high = low + (1 << bits) - 1
        return Cutoff(key, min(high, n - 1)) if ties else Cutoff(min(high, _MAX_KEY), n - 1)

    intervals = {each: i for i, each in enumerate(sorted({(search.key, search.low) for search in searches}))}
    budget = min(max(1 << 16, 64 * len(intervals)), max(n, 256))
    bits = min(width, max(2, (budget // len(intervals)).bit_length() - 1))
    shift, buckets, workers = width - bits, len(intervals) << bits, backend.workers(n)
    rows = backend.tally_rows(workers, buckets)

    highs = upload_cutoffs(backend, [last(key, low, width) for key, low in intervals], n, ties=ties)
    lows = backend.upload(np.array([low for _, low in intervals], np.int64))
    counts = backend.zeros(1 + rows * buckets)
    kernel = sig.Histogram(counts[1:], rows, column.values, n, workers, highs, lows, bits, shift)
    backend.launch(kernel, workers, work=n)

    # Add up the rows, then run along the last one. The entry before it, made 0, starts the sums.
    backend.accumulate(counts[1:].view(rows, buckets))
    before = counts[-buckets - 1 :]
    before[:1].zero_()
    backend.accumulate(before)
    firsts = [intervals[search.key, search.low] << bits for search in searches]
    table = backend.upload(np.array([firsts, [search.wanted - 1 for search in searches]], np.int64))
    target = before.index_select(0, table[0]) + table[1]
    after = backend.search(before, target)
    passed, left = target - before.index_select(0, after - 1), before.index_select(0, after) - target - 1
    answers = torch.stack([after - 1 - table[0], passed, left], dim=1).tolist()

    going_on = []
    for search, (bucket, easier, harder) in zip(searches, answers, strict=True):
        low = search.low + (bucket << shift)
        if harder:
            going_on.append(search._replace(wanted=easier + 1, low=low))
        else:
            found[search.size] = last(search.key, low, shift)
    return going_on, shift
