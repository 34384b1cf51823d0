import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import DistributedSampler

from gpusampler import DistributedDeterministicSampler, DistributedRandomSampler, embed_shuffle
from tests import model
from tests.samplers.support import epochs, flat, interleave, take


def draws(weights, count, **options):
    sampler = DistributedRandomSampler(len(weights), weights=weights, num_draws=count, **options)
    return sampler.indices().cpu().numpy()


@settings(max_examples=60)
@given(
    weights=st.lists(
        st.floats(0, allow_infinity=False) | st.sampled_from([0.0, 1.0]), min_size=1, max_size=70
    ).filter(any),
    seed=st.integers(0, 2**64 - 1),
    start=st.integers(0, 2**62 - 50),
)
def test_weighted_draws_equal_the_model(backend, weights, seed, start):
    sampler = DistributedRandomSampler(len(weights), weights=weights, num_draws=2**62, seed=seed)
    sampler.set_epoch(3)
    expected = model.weighted(
        model.scaled(weights, model.power_for(weights)), seed, 3, range(start, start + 50)
    )
    assert sampler.indices(start, start + 50).tolist() == expected
    assert all(weights[i] > 0 for i in expected)


@pytest.mark.slow
def test_more_than_2_to_the_24_weights(backend):
    n = 2**24 + 3
    weights = np.zeros(n, np.float32)
    weights[-1] = 1e-30
    assert set(draws(weights, 1000)) == {n - 1}
    weights[:] = 1
    weights[0] = n - 1  # a float32 sum stops growing here
    ids = draws(weights, 40_000)
    assert (
        stats.chisquare(np.bincount(np.where(ids, 1 + ids * 4 // n, 0)), [20_000] + [5000] * 4).pvalue > 1e-4
    )


@pytest.mark.parametrize("scale", [5e-324, 1e-310, 1e-30, 1, 2**60, 4e307])
def test_weights_of_any_magnitude_keep_their_proportions(backend, scale):
    counts = np.bincount(draws([0, scale, 2 * scale, 0, 3 * scale, 4 * scale, 0], 50_000), minlength=7)
    assert counts[[0, 3, 6]].tolist() == [0, 0, 0]
    assert stats.chisquare(counts[[1, 2, 4, 5]], [5000, 10_000, 15_000, 20_000]).pvalue > 1e-4


def test_a_third_is_a_third(backend):
    assert stats.binomtest(int((draws([1, 2], 300_000) == 0).sum()), 300_000, 1 / 3).pvalue > 1e-4


def test_weighted_ranks_interleave_to_the_one_rank_stream(backend):
    by_rank = [draws([1, 2, 3, 4], 40_000, rank=rank, world_size=2).tolist() for rank in range(2)]
    assert interleave(by_rank) == draws([1, 2, 3, 4], 40_000).tolist()
    for ids in by_rank:
        assert stats.chisquare(np.bincount(ids), [2000, 4000, 6000, 8000]).pvalue > 1e-4


@pytest.mark.parametrize("kind", [DistributedRandomSampler, DistributedDeterministicSampler])
@pytest.mark.parametrize(("n", "counts"), [(21, [11, 10]), (2, [1, 1, 0, 0])])
def test_without_dropping_nothing_is_padded(backend, kind, n, counts):
    options = {"world_size": len(counts), "ddp_drop_last_distributed_round": False}
    samplers = [kind(n, rank=rank, **options) for rank in range(len(counts))]
    by_rank = [list(sampler) for sampler in samplers]
    assert [len(each) for each in by_rank] == [len(each) for each in samplers] == counts
    assert sorted(flat(by_rank)) == list(range(n))
    assert all(each.state_dict() == samplers[0].state_dict() for each in samplers)


def test_the_last_round_is_dropped_by_default(backend):
    by_rank = [list(DistributedRandomSampler(11, rank=rank, world_size=4)) for rank in range(4)]
    assert interleave(by_rank) == list(DistributedRandomSampler(11))[:8]
    with pytest.warns(UserWarning, match="last 3 of 11 samples are never visited"):
        assert list(DistributedDeterministicSampler(11, rank=1, world_size=4)) == [1, 5]


def test_fewer_draws_are_a_prefix_of_the_shuffle(backend):
    assert list(DistributedRandomSampler(50, num_draws=7)) == list(DistributedRandomSampler(50))[:7]


def test_n_may_be_anything_with_a_length(backend):
    for n in (range(9), [None] * 9, torch.zeros(9, 2), np.int32(9), torch.tensor(9)):
        sampler = DistributedRandomSampler(n)
        assert isinstance(sampler, DistributedSampler)
        assert sorted(sampler) == list(range(9))
        assert {type(index) for index in sampler} == {int}


def test_indices_slice_the_epoch_and_move_nothing(backend):
    sampler = DistributedRandomSampler(100, rank=1, world_size=3)
    everything, running = list(sampler), iter(sampler)
    take(running, 5)
    state = sampler.state_dict()
    for start, stop in [(0, None), (4, 9), (-3, None), (9, 4), (30, 1000), (0, -1)]:
        ids = sampler.indices(start, stop)
        assert (ids.dtype, ids.device) == (torch.int64, sampler.device)
        assert ids.tolist() == everything[start:stop]
    assert sampler.state_dict() == state
    assert list(running) == everything[5:]


@pytest.mark.parametrize("drop_last", [False, True])
def test_batched(backend, drop_last):
    sampler = DistributedRandomSampler(100, rank=1, world_size=2)
    batches = sampler.batched(8, drop_last=drop_last)
    expected = list(torch.utils.data.BatchSampler(list(sampler), 8, drop_last))
    assert list(batches) == [batch.tolist() for batch in batches.tensors()] == expected
    assert len(batches) == len(expected)
    assert batches.state_dict()["finished"]
    assert (batches.device, batches.backend) == (sampler.device, backend.name)
    batches.seek(2 * len(batches) + 3)
    assert batches.step == 2 * len(batches) + 3
    rest = list(batches)
    assert batches.step == 3 * len(batches)
    assert batches.epoch == 2
    assert rest == list(torch.utils.data.BatchSampler(sampler.indices().tolist(), 8, drop_last))[3:]


def test_shuffle_gives_a_new_samplers_order_whatever_came_before(backend):
    sampler = DistributedRandomSampler(50, seed=9)
    sampler.set_epoch(4)
    take(sampler, 7)
    sampler.shuffle(seed=3)
    assert list(sampler) == list(sampler) == list(DistributedRandomSampler(50, seed=3))


def test_resuming_on_another_world_size_repeats_nothing(backend):
    saved = DistributedRandomSampler(100, rank=0, world_size=2)
    take(saved, 19)
    resumed = [DistributedRandomSampler(100, rank=rank, world_size=3) for rank in range(3)]
    for sampler in resumed:
        sampler.load_state_dict(saved.state_dict())
    by_rank = [list(sampler) for sampler in resumed]
    assert [len(each) for each in by_rank] == [20, 20, 20]
    assert interleave(by_rank) == list(DistributedRandomSampler(100))[38:98]


def test_a_finished_epoch_leaves_no_tail_for_another_world_size(backend):
    saved, resumed = DistributedRandomSampler(11, rank=0, world_size=4), DistributedRandomSampler(11)
    take(saved, 2)
    resumed.load_state_dict(saved.state_dict())
    resumed.set_epoch(0)
    assert list(resumed) == []


@pytest.mark.parametrize("shuffle_last", [False, True])
def test_embed_shuffle(backend, shuffle_last):
    wrapper = embed_shuffle(DistributedRandomSampler(30), shuffle_last=shuffle_last, epoch=5)
    iter(wrapper)
    assert (len(wrapper), wrapper()) == (30, wrapper)
    assert [list(wrapper) for _ in range(2)] == [list(DistributedRandomSampler(30, seed=k)) for k in (5, 6)]
    assert list(pickle.loads(pickle.dumps(wrapper))) == list(DistributedRandomSampler(30, seed=7))


def test_drop_last_can_be_read_and_set():
    batches = DistributedRandomSampler(10).batched(4)
    assert (batches.drop_last, len(batches)) == (False, 3)
    batches.drop_last = True
    assert (batches.drop_last, len(list(batches))) == (True, 2)


def test_embed_shuffle_keeps_seeds_apart(backend):
    wrappers = [embed_shuffle(DistributedRandomSampler(30, seed=seed)) for seed in range(4)]
    assert len({tuple(wrapper) for wrapper in wrappers for _ in range(4)}) == 16


def test_embed_shuffle_needs_shuffle():
    with pytest.raises(TypeError, match="have shuffle"):
        embed_shuffle([1, 2])


@pytest.mark.parametrize(
    ("n", "options", "error", "message"),
    [
        (0, {}, ValueError, r"n must be from 1 to 2\^60; found 0"),
        ([], {}, ValueError, "found 0"),
        (2**60 + 1, {}, ValueError, "n must be from 1"),
        (5.0, {}, TypeError, "n must be an int"),
        (torch.tensor([100]), {}, ValueError, "could be either"),
        ("5", {}, TypeError, "n must be an int"),
        (5, {"rank": 2, "world_size": 2}, ValueError, "rank must be from 0 to 1; found 2"),
        (5, {"rank": 0, "world_size": 0}, ValueError, "world_size must be from 1"),
        (5, {"rank": 0}, ValueError, "given together"),
        (5, {"num_draws": 0}, ValueError, "num_draws must be from 1"),
        (5, {"num_draws": 6}, ValueError, r"at most n \(5\) unless there are weights; found 6"),
        (5, {"num_draws": 2, "rank": 0, "world_size": 3}, ValueError, r"at least world_size \(3\)"),
        (5, {"seed": 2**64}, ValueError, "seed must be"),
        (2, {"weights": [1]}, ValueError, "each of the 2 samples; found 1"),
        (2, {"weights": [1, -1]}, ValueError, "not negative; found -1 at index 1"),
        (2, {"weights": [1, -5e-324]}, ValueError, "not negative"),
        (2, {"weights": [np.inf, 1]}, ValueError, "finite .* found inf at index 0"),
        (2, {"weights": [1, np.nan]}, ValueError, "finite .* found nan at index 1"),
        (2, {"weights": [0, -0.0]}, ValueError, "only zeros"),
        (2, {"device": "tpu"}, ValueError, "device must be .* found 'tpu'"),
        (2, {"device": "cuda:99"}, ValueError, "device must be usable; found 'cuda:99', but"),
        (2, {"group": "world"}, TypeError, "group must be a torch.distributed process group"),
    ],
)
def test_errors_at_construction(backend, n, options, error, message):
    with pytest.raises(error, match=message):
        DistributedRandomSampler(n, **options)


@pytest.mark.parametrize("seed", [0, 7])
@pytest.mark.parametrize("stop", [0, 5, 30, 44])
def test_embed_shuffle_resumes(backend, seed, stop):
    def make():
        return embed_shuffle(DistributedRandomSampler(30, seed=seed))

    wrapper, resumed = make(), make()
    expected = epochs(make(), 4)
    take(itertools.chain(wrapper, wrapper), stop)
    resumed.load_state_dict(wrapper.state_dict())
    assert resumed.state_dict() == wrapper.state_dict()
    next(iter(resumed))
    assert epochs(resumed, 4 - stop // 30) == expected[stop:]
