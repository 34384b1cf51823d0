"""`CurriculumScheduler`, and the table of its changes that the sampler follows."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusampler.deepspeed import CurriculumScheduler
from gpusampler.deepspeed import scheduler as module
from tests.deepspeed.sampler_examples import custom, discrete, ramp


def updates(config, steps, function=None):
    scheduler = CurriculumScheduler(config)
    if function:
        scheduler.set_custom_get_difficulty(function)
    return [scheduler.update_difficulty(step) for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (ramp(2, 10, 4), [4, 6, 8, 10, 10]),
        (ramp(0, 12, 9, degree=2), [4, 5, 6, 8, 8, 9, 10, 11, 12, 12]),
        (ramp(8, 40, 8, 16), [16, 16, 16, 16, 16, 32, 32, 32, 32, 40, 40]),
        (ramp(5, 5, 4, 8), [5, 5]),
        (discrete([1, 3, 2], [2, 3]), [1, 1, 3, 2, 2]),
        (discrete([1, 3, 2], [2, 3], most=3), [1, 1, 3, 3, 3]),
        (discrete([1, 2, 3, 4], [0, 2, 2]), [2, 2, 4]),
    ],
)
def test_worked_examples(config, expected):
    assert updates(config, len(expected)) == expected


def test_the_rounding_is_that_of_floats():
    assert CurriculumScheduler(ramp(0, 100, 100)).get_difficulty(29) == 28


def test_a_custom_function_is_no_longer_asked_at_the_maximum():
    answers = iter([torch.tensor(3), np.int64(2), 9])
    found = updates(custom(1, 9), 5, lambda step: next(answers))
    assert found == [3, 2, 9, 9, 9]
    assert {type(each) for each in found} == {int}


def test_a_missing_or_bad_custom_function_is_named():
    scheduler = CurriculumScheduler(custom(1, 9))
    with pytest.raises(RuntimeError, match="no function was set"):
        scheduler.update_difficulty(1)
    with pytest.raises(TypeError, match="must be callable; found int"):
        scheduler.set_custom_get_difficulty(3)
    scheduler.set_custom_get_difficulty(lambda step: float("nan"))
    with pytest.raises(ValueError, match="at step 4 must be finite"):
        scheduler.update_difficulty(4)
    assert scheduler.get_current_difficulty() == 1


def test_state_and_current_difficulty():
    first, second = CurriculumScheduler(ramp(2, 10, 4)), CurriculumScheduler(custom(0, 1))
    assert (first.get_difficulty(3), first.get_current_difficulty()) == (8, 2)
    first.update_difficulty(2)
    second.set_state(first.get_state())
    assert second.get_state() == ramp(2, 10, 4) | {"current_difficulty": 6}
    first.set_current_difficulty(10)
    assert (first.update_difficulty(3), second.update_difficulty(3)) == (10, 8)
    with pytest.raises(ValueError, match=r"state\.current_difficulty must be a number; it is missing"):
        second.set_state(ramp(2, 10, 4))


ramps = st.builds(
    lambda least, span, *rest: ramp(least, least + span, *rest),
    st.integers(-20, 50) | st.floats(0, 9),
    st.integers(0, 300) | st.floats(0, 9),
    st.integers(1, 100) | st.floats(0.5, 100),
    st.integers(1, 40) | st.floats(0.1, 5),
    st.sampled_from([None, 1, 2, 3, 0.5, 1.7, 0.001, 500]),
)
stairs = st.lists(st.tuples(st.integers(1, 9), st.integers(-1, 30) | st.floats(0, 30)), min_size=1).map(
    lambda pairs: discrete([d for d, _ in pairs], sorted(step for _, step in pairs[1:]), most=9)
)


@settings(max_examples=300)
@given(ramps | stairs)
def test_the_table_equals_the_scheduler_step_by_step(config):
    table = module.as_schedule(CurriculumScheduler(config))
    assert list(map(table, range(250))) == updates(config, 250)


@pytest.mark.parametrize("steps", [10**6, 10**12, 2**60])
@pytest.mark.parametrize("degree", [None, 2])
def test_a_long_ramp_is_tabulated_from_a_few_steps_a_change(monkeypatch, steps, degree):
    scheduler, formula, calls = CurriculumScheduler(ramp(8, 1024, steps, 8, degree)), module._fixed, []
    monkeypatch.setattr(module, "_fixed", lambda *args: calls.append(args) or formula(*args))
    changes = list(module.as_schedule(scheduler)._changes())
    assert len(calls) < 128 * 25
    assert [difficulty for _, difficulty in changes] == list(range(8, 1025, 8))
    for (_, before), (step, after) in itertools.pairwise(changes):
        assert (scheduler.get_difficulty(step), scheduler.get_difficulty(step + 1)) == (before, after)
