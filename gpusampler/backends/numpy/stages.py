"""The kernels that read metric values and sort samples into clusters."""

from __future__ import annotations

import numpy as np

from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array, raw_array
from gpusampler.backends.numpy import common
from gpusampler.backends.numpy.common import u64


def summarize(k: sig.Summarize, _worker: slice) -> None:
    least, most, digest = 2**63 - 1, -(2**63), 0
    for items in common.tiles(k.n, k.start):
        key = common.load_keys(k.values, items)
        least, most = min(least, int(key.min())), max(most, int(key.max()))
        x = (key.view(u64) ^ u64(k.values.bias)) + (common.numbers(items) + u64(1)) * u64(0x9E3779B97F4A7C15)
        x = (x ^ x >> u64(32)) * u64(0xBF58476D1CE4E5B9)
        digest += int((x ^ x >> u64(29)).sum())
    raw_array(k.out)[:] = np.array([each & sig.MASK for each in (least, most, digest)], u64)


def _rank(cutoffs: sig.Cutoffs, key: Array, items: slice) -> tuple[Array, Array]:
    """Return how many cutoffs exclude each sample, and its tie (0 where no cutoff has its key)."""
    below, tie = common.find(cutoffs.keys, key), np.zeros(len(key), np.int64)
    if cutoffs.by_ties:
        keys, ties, _ = common.rows_of(cutoffs.keys, 3, cutoffs.number + 1)
        tied = np.flatnonzero(keys[below] == key)
        n = cutoffs.tie_order.size
        tie[tied] = common.permuted((tied + items.start).astype(u64), *cutoffs.tie_order)
        # The place of the first cutoff with a key stands in for the key, so that both fit one int.
        pairs = np.searchsorted(keys, keys) * n + ties
        below[tied] = np.searchsorted(pairs, below[tied] * n + tie[tied])
    return below, tie


def histogram(k: sig.Histogram, _worker: slice) -> None:
    keys, lows, counts = common.rows_of(k.highs.keys, 1, k.highs.number)[0], k.lows.numpy(), k.counts.numpy()
    for items in common.tiles(k.n):
        key = common.load_keys(k.values, items)
        below, tie = _rank(k.highs, key, items)
        interval = np.minimum(below, len(keys) - 1)
        x = tie if k.highs.by_ties else key
        inside = (below < len(keys)) & (x >= lows[interval])
        if k.highs.by_ties:
            inside &= key == keys[interval]
        bucket = ((x - lows[interval]).view(u64) >> u64(k.shift)).view(np.int64)
        np.add.at(counts, ((interval << k.bits) + bucket)[inside], 1)


def unlock(k: sig.Unlock, items: slice) -> None:
    below, _ = _rank(k.cutoffs, common.load_keys(k.values, items), items)
    stage, ids = (
        raw_array(k.stage),
        items if k.values.ids.data is None else raw_array(k.values.ids.data)[items],
    )
    stage[ids] = np.maximum(stage[ids], k.stage_of.numpy()[below])


def count_stages(k: sig.CountStages, _worker: slice) -> None:
    stage, counters = raw_array(k.chunks.stage), k.chunks.counters.numpy()
    for items in common.tiles(k.chunks.n):
        counters[1] += np.bincount(stage[items], minlength=k.chunks.columns)


def place_ids(k: sig.PlaceIds, _worker: slice) -> None:
    assert k.order.data is not None
    order, starts, placed = raw_array(k.order.data), k.starts.numpy(), k.chunks.counters.numpy()[0]
    for items in common.tiles(k.chunks.n):
        stage = raw_array(k.chunks.stage)[items]
        by_stage = np.argsort(stage, kind="stable")
        stage, counts = stage[by_stage], np.bincount(stage, minlength=k.chunks.columns)
        slot = (starts + placed - (counts.cumsum() - counts))[stage] + np.arange(len(stage))
        wanted = (starts[stage] >= 0) & (slot < k.capacity)
        order[slot[wanted]] = common.look_up(k.ids, by_stage[wanted] + items.start)
        placed += counts * (starts >= 0)


def mark_ids(k: sig.MarkIds, items: slice) -> None:
    ids = common.load_keys(k.ids, items).view(u64) ^ u64(k.ids.bias)
    k.marks.numpy()[np.minimum(ids, u64(k.n)).view(np.int64)] = 1


def digits(k: sig.Digits, items: slice) -> None:
    above = np.minimum(common.load_keys(k.values, items).view(u64) - u64(k.least & sig.MASK), u64(k.ceiling))
    raw_array(k.out)[items] = above >> u64(k.shift) & u64(2**k.width - 1)


def flag_repeats(k: sig.FlagRepeats, items: slice) -> None:
    key = common.load_keys(k.values, slice(max(items.start - 1, 0), items.stop))
    raw_array(k.out)[items] = np.concatenate([[False][: items.start == 0], key[1:] == key[:-1]])


def gather_keys(k: sig.GatherKeys, items: slice) -> None:
    k.out.numpy()[items] = common.load_keys(k.values, items)
