"""The kernels of the sum tree."""

from __future__ import annotations

import numpy as np

from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array, raw_array
from gpusampler.backends.numpy import common
from gpusampler.backends.numpy.common import u64

_GUARD_BITS = 6
_TOP_BIT = u64(2**63)


def _leaves(tree: sig.Tree) -> Array:
    return raw_array(tree.nodes)[tree.leaves_from :]


def _children(level: Array, node: Array) -> tuple[Array, Array]:
    """Return each node's children as ints on the scale of the largest, and that one's exponent."""
    significand, exponent = common.split_double(level.reshape(-1, sig.FAN)[node])
    top = exponent.max(axis=1)
    down = np.minimum(top[:, None] - exponent, 63).view(u64)
    return significand << u64(_GUARD_BITS) >> down, top


def claim_leaves(k: sig.ClaimLeaves, items: slice) -> None:
    assert k.entries.ids is not None
    ids, key = raw_array(k.entries.ids)[items], common.load_keys(k.entries.weights, items)
    valid = (ids < u64(k.tree.n)) & (key >= 0) & (key < sig.INFINITE_KEY)
    np.maximum.at(_leaves(k.tree), ids[valid].view(np.int64), common.numbers(items)[valid] | _TOP_BIT)
    k.counters.numpy()[sig.BAD_ENTRIES] += np.count_nonzero(~valid & (ids != _TOP_BIT))


def write_leaves(k: sig.WriteLeaves, items: slice) -> None:
    leaves, key = _leaves(k.tree), common.load_keys(k.entries.weights, items)
    if k.entries.ids is None:
        leaves[items] = key
        return
    ids = np.minimum(raw_array(k.entries.ids)[items], u64(k.tree.n - 1)).view(np.int64)
    won = leaves[ids] == common.numbers(items) | _TOP_BIT
    leaves[ids[won]] = key[won]


def sum_level(k: sig.SumLevel, items: slice) -> None:
    node = common.numbers(items)
    if k.ids is not None:
        node = np.minimum(raw_array(k.ids)[items], u64(k.tree.n - 1)) >> u64(sig.FAN_BITS * k.level)
    parents = raw_array(k.tree.nodes)[k.level_from :]
    parts, exponent = _children(parents[k.tree.padded_size(k.level) :], node.view(np.int64))
    total = parts.sum(axis=1)
    carry = np.maximum(0, common.bit_length(total) - 53 - _GUARD_BITS).astype(np.int64)
    sums = ((exponent - 1 + carry).view(u64) << u64(52)) + (total >> (_GUARD_BITS + carry).view(u64))
    parents[node.view(np.int64)] = sums
    if k.arrived is not None and k.level < k.tree.height and items.stop == k.tree.size(k.level):
        above = k._replace(level=k.level + 1, level_from=k.level_from - k.tree.padded_size(k.level + 1))
        sum_level(above, slice(0, k.tree.size(above.level)))


def draw_tree(k: sig.DrawTree, items: slice) -> None:
    counters, level = raw_array(k.counters), raw_array(k.tree.nodes)
    seed, position = int(counters[sig.SEED]), common.numbers(items) + counters[sig.POSITION] + u64(k.offset)
    if level[0] == 0:
        bits, _ = common.random_bits(seed, k.domain, position)
        raw_array(k.out)[items] = common.multiply_high(bits, u64(k.tree.n))
        counters[sig.UNIFORM_DRAWS] += u64(items.start == 0)
        return
    node = np.zeros(len(position), np.int64)
    for depth in range(k.tree.height):
        if depth % 2 == 0:
            words = common.random_bits(seed, k.domain + depth // 2, position)
        level = level[k.tree.padded_size(k.tree.height - depth) :]
        running = _children(level, node)[0].cumsum(axis=1)
        target = common.multiply_high(words[depth % 2], running[:, -1])
        node = sig.FAN * node + (running <= target[:, None]).sum(axis=1)
    k.out.numpy()[items] = node


def tree_chances(k: sig.TreeChances, items: slice) -> None:
    ids, root = raw_array(k.ids)[items], raw_array(k.tree.nodes)[:1]
    inside = ids < u64(k.tree.n)
    if root[0] == 0:
        k.out.numpy()[items] = inside / k.tree.n
        return
    leaf = np.where(inside, _leaves(k.tree)[np.where(inside, ids.view(np.int64), 0)], u64(0))
    (part, exponent), (whole, top) = common.split_double(leaf), common.split_double(root)
    down = np.minimum(top - exponent, 2044).astype(np.int32)
    with np.errstate(under="ignore"):
        k.out.numpy()[items] = np.ldexp(np.ldexp(part / whole, -(down // 2)), down // 2 - down)
