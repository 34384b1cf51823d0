"""Sorts and the buckets of weighted draws, each against NumPy, and the fused top of a sum tree."""

import numpy as np
import pytest
import torch

from gpusampler import backends
from gpusampler.backends import signatures as sig
from gpusampler.backends.numpy import common
from gpusampler.runtime.snapshot import HostSnapshot
from gpusampler.streams.base import Purpose, RankSlice
from gpusampler.streams.columns import Column, UserArray
from gpusampler.streams.sorting import keep_unflagged, sort_by_stage, sort_ids
from gpusampler.streams.sum_tree import SumTree
from gpusampler.streams.weighted import WeightTable, choose_scale

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "one": np.ones(1),
    "even": np.ones(4097),
    "skewed": RANDOM.lognormal(0, 3, 5000),
    "mostly zero": RANDOM.random(5000) * (RANDOM.random(5000) < 0.05),
    "a giant among dust": np.r_[np.ones(3000), 3e4, np.ones(3000)],
    "zeros at both ends": np.r_[np.zeros(900), 1, 2, np.zeros(900)],
    "several tiles": RANDOM.random(600_000),
}


@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
def test_buckets_find_what_a_plain_search_does(backend, weights):
    column = Column.load(backend, UserArray("w", torch.from_numpy(weights), weights=True))
    sums, out = backend.empty(column.n), backend.empty(20_000)
    _, total = choose_scale(backend, column.values, column.n, column.most, sums)
    WeightTable.bucketed(backend, sums, total).fill(backend, out, 7, 0, RankSlice(0, 1, 1), total, None)
    bits, _ = common.random_bits(7, Purpose.WEIGHTED.domain(0), np.arange(len(out), dtype=np.uint64))
    targets = [int(each) * total >> 64 for each in bits]
    assert out.tolist() == np.searchsorted(sums.cpu().numpy(), targets, side="right").tolist()


@pytest.fixture(params=["counting", "torch", "torch without memory"])
def sorter(request, backend, monkeypatch):
    """The backend, made to sort in each of its ways."""

    def fail(*args, **kwargs):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(backend, "largest_sort", 0 if request.param == "counting" else 2**28)
    if request.param == "torch without memory":
        monkeypatch.setattr(torch.Tensor, "sort", fail)
    return backend


@pytest.mark.parametrize("span", [2, 2**15, 2**15 + 1, 2**31, 2**31 + 1, 2**64])
def test_every_sort_of_values_is_stable(sorter, span):
    low = -(2**63) if span == 2**64 else -9
    values = np.random.default_rng(1).choice(
        [low, low + span - 1, *RANDOM.integers(low, low + span, 50)], 700
    )
    column = Column.load(sorter, UserArray("x", torch.from_numpy(values)))
    some = np.arange(699, 0, -3, dtype=np.int32)
    for ids, given in (np.arange(700), None), (some, sorter.copy(torch.from_numpy(some))):
        found = sort_ids(sorter, column.values, column.least, column.most, given)
        assert (found.dtype, found.tolist()) == (
            torch.int32,
            ids[values[ids].argsort(kind="stable")].tolist(),
        )


def test_so_is_every_sort_of_stages(sorter):
    stages = np.random.default_rng(2).choice([0, 1, 2**15 - 1, 2**15, 64_999], 700).astype(np.uint16)
    ids, sizes = sort_by_stage(sorter, sorter.copy(torch.from_numpy(stages.view(np.int16))), 65_000, None)
    assert ids.tolist() == stages.argsort(kind="stable").tolist()
    assert sizes == np.bincount(stages).tolist()
    flags, backwards = torch.from_numpy((stages > 1).astype(np.int16)), torch.arange(699, -1, -1)
    kept = keep_unflagged(sorter, sorter.copy(flags), sorter.copy(backwards))
    assert kept.tolist() == np.flatnonzero(stages <= 1)[::-1].tolist()


@pytest.mark.parametrize("n", [1, 16, 17, 257, 4097, 70_000])
def test_the_top_of_a_tree_is_what_one_launch_a_level_makes(backend, n):
    weights = Column.load(backend, UserArray("w", torch.from_numpy(RANDOM.lognormal(0, 3, n)), weights=True))
    tree, host = SumTree(backend, weights, 0), backends.NumpyBackend()
    for _ in range(2):
        ids, new = RANDOM.integers(0, n, 40), RANDOM.lognormal(0, 3, 40)
        tree.update(backend.copy(torch.from_numpy(ids)), backend.copy(torch.from_numpy(new)))
    plain = HostSnapshot(tree._tree).restore(host)
    plain.nodes[: plain.leaves_from] = 0
    for level in range(1, plain.height + 1):
        host.launch(sig.SumLevel(plain, None, level, tree._level_from[level]), plain.size(level))
    assert tree._tree.nodes.tolist() == plain.nodes.tolist()
