import itertools
import math
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from gpusampler import DistributedRandomSampler, backends
from gpusampler.backends import signatures as sig
from gpusampler.streams.base import Purpose, RankSlice
from tests import model

UNLIKELY = 1e-4


def order(n, start=0, stop=None, **options):
    return DistributedRandomSampler(n, **options).indices(start, stop).cpu().numpy()


def many_orders(backend, n, count):
    """Return `count` permutations of n, each with its own key, as rows."""
    out = backend.empty(n * count)
    share, length = RankSlice(0, 1, 1).for_kernel(), sig.Divisor.of(n)
    kernel = sig.DrawWindows(out, share, 1, Purpose.WINDOW.domain(), 0, length, sig.Clusters(), sig.Ids())
    backend.launch(kernel, n * count)
    return out.cpu().numpy().reshape(count, n)


def assert_uniform(cells, number):
    counts = np.bincount(np.ravel(cells), minlength=number)
    assert len(counts) == number
    assert stats.chisquare(counts).pvalue > UNLIKELY


@pytest.mark.slow
def test_a_bijection_for_every_size_up_to_2000(backend):
    for n in range(1, 2001):
        assert np.array_equal(np.sort(order(n, seed=n)), np.arange(n)), n


@pytest.mark.parametrize("power", range(11, 21))
def test_a_bijection_around_powers_of_two(backend, power):
    for n in (2**power - 1, 2**power, 2**power + 1):
        assert np.array_equal(np.sort(order(n, seed=power)), np.arange(n))


@pytest.mark.parametrize("n", [1, 2, 5, 97, 2**16 + 1, 2**31, 2**32 - 1, 2**32 + 1, 10**12, 2**59 + 1, 2**60])
def test_equals_the_model(backend, n):
    for start in {0, n // 2, max(0, n - 40)}:
        positions = range(start, min(n, start + 40))
        assert order(n, start, start + 40, seed=2**64 - 1).tolist() == model.shuffled(
            n, 2**64 - 1, 0, positions
        )


@pytest.mark.parametrize("n", [2**33 + 7, 10**12, 2**60])
def test_no_duplicates_from_32_bit_arithmetic(backend, n):
    runs = [order(n, start, start + 50_000) for start in (0, 2**31, 2**32, 2**32 + 2**31, n - 50_000)]
    ids = np.concatenate(runs)
    assert len(np.unique(ids)) == len(ids)
    assert_uniform(ids // -(-n // 64), 64)
    assert_uniform(ids % 256, 256)


@pytest.mark.parametrize("n", range(2, 8))
def test_uniform_over_all_orders(backend, n):
    counts = Counter(
        map(bytes, many_orders(backend, n, max(20_000, 12 * math.factorial(n))).astype(np.uint8))
    )
    assert (
        stats.chisquare([counts[bytes(each)] for each in itertools.permutations(range(n))]).pvalue > UNLIKELY
    )


@pytest.mark.parametrize("n", [9, 15, 16, 25, 49, 100])
def test_odd_and_even_permutations_are_equally_likely(backend, n):
    orders = many_orders(backend, n, 2000)
    inversions = sum((orders[:, i, None] > orders[:, i + 1 :]).sum(axis=1) for i in range(n))
    assert_uniform(inversions % 2, 2)


@pytest.mark.parametrize("n", [12, 33])
def test_any_position_and_any_pair_can_hold_anything(backend, n):
    orders = many_orders(backend, n, 15_000)
    for position in (0, 1, n // 2, n - 1):
        assert_uniform(orders[:, position], n)
    for other in (1, 2, 4, n - 1):
        assert_uniform(orders[:, 0] * (n - 1) + (orders[:, other] - orders[:, 0]) % n - 1, n * (n - 1))


@pytest.mark.parametrize("n", [5000, 2**17 + 1, 2**18, 1_000_003])
def test_no_pattern_in_neighbours_position_or_parity(backend, n):
    ids, positions = order(n, seed=n), np.arange(n)
    columns = 2 ** ((n - 1).bit_length() // 2)
    for lag in (1, 2, 8, columns):  # neighbours in a row, on a rank, and in a column of the cipher's grid
        assert_uniform(ids[lag:] * 16 // n * 16 + ids[:-lag] * 16 // n, 256)
        assert_uniform((ids[lag:] - ids[:-lag]) % n * 64 // n, 64)
        assert_uniform(ids[lag:] % 8 * 8 + ids[:-lag] % 8, 64)
    assert_uniform(ids * 16 // n * 16 + positions * 16 // n, 256)
    assert_uniform(ids % 8 * 8 + positions % 8, 64)
    assert abs(np.count_nonzero(np.diff(ids) > 0) - (n - 1) / 2) < 4 * math.sqrt((n + 1) / 12)


@pytest.mark.parametrize("n", [2**17 + 1, 2**18])
def test_near_positions_collide_no_more_than_by_chance(n):
    """A Feistel network with too few rounds keeps pairs in one row or column together too often."""
    orders = many_orders(backends.cpu_backend(), n, 40)
    for lag in (1, 512):
        a, b = orders[:, lag:], orders[:, :-lag]
        for part in (lambda x: x % 512, lambda x: x // 512):
            sizes = np.bincount(part(np.arange(n)))
            chance = (sizes * (sizes - 1)).sum() / (n * (n - 1))
            assert stats.binomtest(np.count_nonzero(part(a) == part(b)), a.size, chance).pvalue > UNLIKELY


def test_seeds_and_epochs_are_unrelated(backend):
    n, orders = 20_000, []
    for seed, epoch in [(0, 0), (0, 1), (1, 0), (1, 1), (2**32, 0), (0, 2**32)]:
        sampler = DistributedRandomSampler(n, seed=seed)
        sampler.set_epoch(epoch)
        orders.append(sampler.indices().cpu().numpy())
    for a, b in itertools.combinations(orders, 2):
        assert_uniform(a * 16 // n * 16 + b * 16 // n, 256)
