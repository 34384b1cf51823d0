"""Weighted draws without replacement."""

import collections
import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats

from gpusampler import DistributedRandomSampler
from tests import model
from tests.samplers.support import interleave, take


def build(weights, **options):
    return DistributedRandomSampler(len(weights), weights=weights, replacement=False, **options)


def test_equals_the_model(backend):
    weights = np.ldexp(np.arange(300.0) % 11, np.arange(300) % 9 * 250 - 1070)
    sampler = build(weights, num_draws=272, seed=2**63 + 5)
    sampler.set_epoch(7)
    assert list(sampler) == model.weighted_shuffle(weights, 2**63 + 5, 7)[:272]


def test_every_order_has_the_chance_of_drawing_one_by_one():
    """Any four samples come in the order that they would have alone, so one epoch holds many trials."""
    weights = [1, 2, 3, 6]
    places = build(weights * 20_000).indices().argsort().view(-1, 4)
    counts = collections.Counter(map(tuple, places.argsort().tolist()))
    orders = list(itertools.permutations(range(4)))
    chances = [
        math.prod(weights[i] / sum(weights[j] for j in o[k:]) for k, i in enumerate(o)) for o in orders
    ]
    assert stats.chisquare([counts[o] for o in orders], np.multiply(chances, 20_000)).pvalue > 0.001


def test_draws_as_torch_does():
    weights = torch.arange(200_000) % 10 + 1.0
    generator = torch.Generator().manual_seed(0)
    theirs = torch.utils.data.WeightedRandomSampler(weights, 120_000, replacement=False, generator=generator)
    ours = list(build(weights, num_draws=120_000))
    assert len(set(ours)) == 120_000
    # How many of each weight come in each third of the epoch.
    table = [
        np.bincount(np.array(ids) % 10 + np.arange(120_000) // 40_000 * 10) for ids in (ours, list(theirs))
    ]
    assert stats.chi2_contingency(table).pvalue > 0.001


def test_resumes_on_other_ranks(backend):
    weights = np.arange(60) + 0.5
    whole, first = list(build(weights)), [build(weights, rank=rank, world_size=2) for rank in range(2)]
    seen = interleave([take(each, 9) for each in first])
    second = [build(weights, rank=rank, world_size=3) for rank in range(3)]
    for each in second:
        each.load_state_dict(first[0].state_dict())
    assert seen + interleave(list(map(list, second))) == whole
    with pytest.raises(
        ValueError, match="must come from a random sampler; found one from 'weighted shuffle'"
    ):
        DistributedRandomSampler(60, weights=weights).load_state_dict(first[0].state_dict())


def test_bad_input():
    for options in ({}, {"num_draws": 3}):
        with pytest.raises(
            ValueError, match=r"number of positive weights \(2\) without replacement; found 3"
        ):
            build([1, 0, 5e-324], **options)
    with pytest.raises(ValueError, match="replacement=True needs weights"):
        DistributedRandomSampler(3, replacement=True)
    assert sorted(DistributedRandomSampler(3, replacement=False)) == [0, 1, 2]
