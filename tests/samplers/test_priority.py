import math
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from gpusampler import PrioritySampler
from tests import model
from tests.samplers.support import take

WEIGHT = st.floats(0, allow_infinity=False) | st.sampled_from([0.0, 1.0, 5e-324, 1.7e308])
pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("error")]


def weights_of(sampler):
    return sampler.state_dict()["weights"].tolist()


def nodes_of(sampler):
    return sampler._placement.stream._tree.nodes.tolist()


@settings(max_examples=40)
@given(n=st.sampled_from([1, 2, 16, 17, 256, 300]), data=st.data())
def test_any_history_leaves_the_tree_of_a_fresh_sampler(n, data):
    weights = [data.draw(WEIGHT.filter(bool))] * n
    sampler = PrioritySampler(weights, batch_size=6, rank=0, world_size=1, seed=3)
    for entries in data.draw(
        st.lists(st.lists(st.tuples(st.integers(0, n - 1), WEIGHT), max_size=30), max_size=5)
    ):
        sampler.update([i for i, _ in entries], [weight for _, weight in entries])
        for i, weight in entries:
            weights[i] = weight
    assert weights_of(sampler) == weights
    if any(weights):
        assert nodes_of(sampler) == nodes_of(PrioritySampler(weights, batch_size=6))
        ids = sampler.sample().tolist() + sampler.sample().tolist()
        assert ids == model.priority(weights, 3, range(12))
        assert all(weights[i] > 0 for i in ids)
        total = sum(map(Fraction, weights))
        chances = [float(Fraction(weight) / total) for weight in weights]
        assert sampler.probabilities(range(n)).tolist() == pytest.approx(chances, rel=1e-14, abs=1e-320)


@pytest.mark.parametrize("scale", [5e-324, 1, 4e307])
def test_draws_follow_the_weights_at_any_magnitude(scale):
    ids = [0, 17, 4095, 4999]
    sampler = PrioritySampler(np.full(5000, 1e300), batch_size=40_000)
    sampler.update(np.arange(5000), np.zeros(5000))
    sampler.update(ids, [scale, 2 * scale, 3 * scale, 4 * scale])
    counts = np.bincount(sampler.sample().cpu().numpy(), minlength=5000)
    assert counts[ids].sum() == 40_000
    assert stats.chisquare(counts[ids], [4000, 8000, 12_000, 16_000]).pvalue > 1e-4


def test_the_last_of_many_duplicates_wins():
    sampler = PrioritySampler([1, 1, 1], batch_size=2)
    sampler.update(np.arange(200_000) % 2, np.arange(200_000))
    assert weights_of(sampler) == [199_998, 199_999, 1]


def test_bad_entries_alone_are_skipped_and_reported_once():
    sampler = PrioritySampler([1, 1, 1, 1], batch_size=2)
    sampler.update([0, 0, 1, 2, 3, 4, -1, 2**40], [5, math.nan, math.inf, -1, -0.0, 7, 7, 7])
    sampler.sample()
    with pytest.warns(UserWarning, match="skipped 6 entries"):
        next(iter(sampler))
    assert weights_of(sampler) == [5, 1, 1, 0]
    assert sampler.probabilities([0, 3, 4, -1]).tolist() == [5 / 7, 0, 0, 0]


def test_all_zero_weights_draw_uniformly_with_a_warning():
    sampler = PrioritySampler([1] * 20, batch_size=10_000)
    sampler.update(range(20), [0] * 20)
    assert stats.chisquare(np.bincount(sampler.sample().cpu().numpy(), minlength=20)).pvalue > 1e-4
    assert sampler.probabilities([3, 20]).tolist() == [1 / 20, 0]
    with pytest.warns(UserWarning, match="1 batches were drawn uniformly"):
        state = sampler.state_dict()
    sampler.load_state_dict(state)
    sampler.update([7], [1e-9])
    assert set(sampler.sample().tolist()) == {7}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_losses_may_be_half_precision_and_carry_gradients(dtype):
    sampler = PrioritySampler([1, 1, 1], batch_size=2)
    source = torch.tensor([[0.1, 9], [6e-8, 9]], dtype=dtype, device=sampler.device, requires_grad=True)
    losses = (source * 1)[:, 0]
    sampler.update(torch.tensor([2, 0], dtype=torch.int32, device=sampler.device), losses)
    losses.sum().backward()
    assert weights_of(sampler) == [losses[1].item(), 1, losses[0].item()]


def test_iteration_shares_one_counter_that_never_rewinds_or_reads_ahead():
    sampler, other = (PrioritySampler(np.arange(50), batch_size=5) for _ in range(2))
    mixed = [
        sampler.sample().tolist(),
        *take(sampler, 2),
        *take(sampler, 1),
        next(sampler.tensors()).tolist(),
    ]
    assert mixed == [other.sample().tolist() for _ in range(5)]
    running = iter(sampler)
    next(running)
    sampler.update(range(50), [0] * 49 + [1])
    assert list(running) == [[49] * 5] * 9
    assert not hasattr(sampler, "seek")


def test_the_input_and_the_state_are_copies():
    weights = torch.ones(4, dtype=torch.float64)
    sampler = PrioritySampler(weights, batch_size=2)
    state = sampler.state_dict()
    sampler.update([0], [9])
    assert weights.tolist() == state["weights"].tolist() == [1] * 4


def test_errors():
    sampler = PrioritySampler([1, 2], batch_size=2)
    with pytest.raises(ValueError, match="each of the 2 indices; found 1"):
        sampler.update([0, 1], [1.0])
    with pytest.raises(ValueError, match=r"weights must have shape \[n\] or \[n, 1\]; found \[\]"):
        sampler.update([0, 1], torch.tensor(1.0))
    with pytest.raises(TypeError, match="indices must be ints"):
        sampler.update([0.5], [1.0])
    with pytest.raises(ValueError, match="only zeros"):
        PrioritySampler([0, 0], batch_size=2)
    with pytest.raises(RuntimeError, match=r"update\(\) on 2 ranks needs torch.distributed"):
        PrioritySampler([1, 2], batch_size=2, rank=0, world_size=2).update([0], [1.0])


def test_another_thread_never_sees_half_an_update():
    sampler = PrioritySampler([1e-300] + [0] * 4096, batch_size=64)
    with ThreadPoolExecutor(1) as pool:
        drawn = pool.submit(lambda: {index for _ in range(200) for index in sampler.sample().tolist()})
        while not drawn.done():
            sampler.update([4096], [1])
            sampler.update([4096], [0])
    assert drawn.result() <= {0, 4096}


@pytest.mark.parametrize("launches", range(4))
def test_an_interrupted_update_is_finished_by_the_next_use(backend, monkeypatch, launches):
    monkeypatch.setattr(type(backend), "items_at_once", 1)  # so that each level has a launch
    sampler, launch, left = (
        PrioritySampler([1] * 40, batch_size=4),
        type(backend).launch,
        iter(range(launches)),
    )

    def interrupted(*arguments, **options):
        if next(left, None) is None:
            raise KeyboardInterrupt
        launch(*arguments, **options)

    assert sampler.backend == backend.name  # beside a GPU, this first use is what builds the tree
    with monkeypatch.context() as patch:
        patch.setattr(type(backend), "launch", interrupted)
        with pytest.raises(KeyboardInterrupt):
            sampler.update([39, 39], [7, 5])
    assert weights_of(sampler) == [1] * 39 + [5]
    assert nodes_of(sampler) == nodes_of(PrioritySampler([1] * 39 + [5], batch_size=4))


def test_a_state_from_within_a_step_needs_the_same_micro_batch():
    sampler = PrioritySampler([1, 2], batch_size=2, grad_accum_steps=2)
    sampler.sample()
    with pytest.raises(ValueError, match="2 samples into a step"):
        PrioritySampler([1, 2], batch_size=4).load_state_dict(sampler.state_dict())
