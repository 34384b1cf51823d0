"""Rung 6: streams defer their work until it is waited on, so a missing wait gives wrong indices."""

import itertools

import pytest
import torch

from tests.ladder import samplers


@pytest.fixture(params=[False, True], ids=["all streams lag", "the side stream overtakes"])
def machine(request, stand_in):
    return stand_in(prompt_side=request.param)


@pytest.mark.parametrize("name", samplers.NAMES)
def test_lists(machine, name):
    assert list(samplers.build(name, device="cuda")) == samplers.expected(name)


@pytest.mark.parametrize("name", samplers.NAMES)
def test_tensors_that_are_dropped_while_their_use_is_still_queued(machine, name):
    sampler = samplers.build(name, device="cuda")
    copies = [batch.clone() for batch in sampler.tensors()]
    del sampler
    assert samplers.lists(copies) == samplers.expected(name)


@pytest.mark.parametrize("name", ["weighted", "falling_weighted", "labels", "feedback", "priority"])
def test_inputs_that_are_still_being_written_and_are_overwritten_afterwards(machine, name):
    inputs = []

    def given(array):
        inputs.append(torch.from_numpy(array).cuda().clone())
        return inputs[-1]

    sampler = samplers.build(name, given)
    for each in inputs:
        each.zero_()
    torch.cuda.current_stream().synchronize()
    assert samplers.lists(sampler.tensors()) == samplers.expected(name)


@pytest.mark.parametrize("name", [name for name in samplers.NAMES if name != "priority"])
def test_the_training_stream_is_never_waited_for(machine, name):
    sampler, training = samplers.build(name, device="cuda:0"), torch.cuda.current_stream()
    done = training.done
    torch.cuda._sleep(1)
    assert len(list(sampler.tensors())) == len(list(sampler)) == len(sampler)
    assert training.done == done


def test_the_next_block_is_under_way_while_one_is_used(machine):
    batches = iter(samplers.build("shuffle", device="cuda:0"))
    machine.host_waits = 0
    next(batches)
    assert (machine.launched.total(), machine.host_waits) == (2, 1)


def test_samplers_that_take_turns_and_iterators_that_are_abandoned(machine):
    names = ["falling", "faint_weights", "shuffle"]
    built = [samplers.build(name, device="cuda") for name in names]
    for sampler in built:
        next(iter(sampler))
        next(sampler.tensors())
    rounds = list(itertools.zip_longest(*(sampler.tensors() for sampler in built)))
    for name, tensors in zip(names, zip(*rounds, strict=True), strict=True):
        assert samplers.lists(tensors) == samplers.expected(name)


def test_indices_and_pools_are_ready_for_the_stream_that_asks(machine):
    def results(device):
        yield samplers.build("weighted", device=device).sampler.indices().clone()
        yield from map(torch.clone, map(samplers.build("falling", device=device).pool, (0, 25, 90)))

    with torch.cuda.stream(torch.cuda.Stream()):
        assert samplers.lists(results("cuda")) == samplers.lists(results("cpu"))
