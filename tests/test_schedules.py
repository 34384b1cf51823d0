import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpusampler import Discrete, Linear, Root


def test_linear_is_exact_where_floats_are_not():
    assert [Linear(0, 100, 100)(step) for step in range(103)] == [*range(101), 100, 100]
    assert [Linear(0.0, 1.0, 10, increment=0.1)(step) for step in range(11)] == [k / 10 for k in range(11)]
    assert Linear(2**60, 2**60 + 10, 10)(3) == 2**60 + 3
    assert Root(0, 100, 10_000)(841) == 29
    assert Root(0, 100, 10_000)(840) == 28


def test_default_increments():
    assert Linear(0, 1050, 10**6)(999_999) == 1040
    assert Linear(8, 12, 100)(49) == 9
    assert Linear(8.0, 12, 100)(49) == 9.96
    assert type(Linear(8, 12, 100)(49)) is int


def test_rounding_is_toward_start():
    assert [Linear(10, 0, 4, increment=3)(step) for step in range(5)] == [10, 10, 7, 4, 0]


@given(
    start=st.integers(-50, 50),
    end=st.integers(-50, 50),
    steps=st.integers(1, 60),
    degree=st.sampled_from([1, 2, 3, 0.5, 1.5, 1 / 3]),
    increment=st.sampled_from([1, 2, 7, 200, 0.25, 0.1]),
)
def test_root_equals_a_search_for_the_level(start, end, steps, degree, increment):
    schedule = Root(start, end, steps, degree=degree, increment=increment)
    p, q = Fraction(degree).limit_denominator(10).as_integer_ratio()
    size, span, level, expected = Fraction(str(increment)), abs(end - start), 0, []
    for step in range(steps):
        while span and ((level + 1) * size / span) ** p <= Fraction(step, steps) ** q:
            level += 1
        expected.append(float(start + level * size * (1 if end > start else -1)))
    expected += [end, end]
    assert [schedule(step) for step in range(steps + 2)] == expected
    changes = [next(run) for _, run in itertools.groupby(enumerate(expected), lambda pair: pair[1])]
    assert list(schedule._changes()) == changes


def test_discrete():
    for until in ([2, 5], [2, 5, 6], np.array([2, 5]), torch.tensor([2, 5])):
        schedule = Discrete([3, 1.5, math.inf], until)
        assert [schedule(step) for step in range(8)] == [3, 3, 1.5, 1.5, 1.5] + [math.inf] * 3
    assert Discrete([[1, 2], np.array([3, 4])], [1])(1) == [3, 4]


def test_from_function_is_tabulated_now_and_holds_its_last_value():
    scale = [2]
    schedule = Discrete.from_function(lambda step: scale[0] * (step // 3), 9)
    scale[0] = 100
    assert [schedule(step) for step in range(13)] == [0, 0, 0, 2, 2, 2, 4, 4, 4, 6, 6, 6, 6]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Linear(0, 1, 0), ValueError, "steps must be from 1 .* found 0"),
        (lambda: Linear(0, 1, 2.5), TypeError, "steps must be an int; found 2.5"),
        (lambda: Linear("0", 1, 2), TypeError, "start must be an int or a float"),
        (lambda: Linear(0, math.inf, 2), ValueError, "end must be finite"),
        (lambda: Linear(0, 1, 2, increment=0), ValueError, "increment must be above 0"),
        (lambda: Linear(0, 1, 10**9, increment=1e-9), ValueError, "at most 1,000,000 changes"),
        (lambda: Linear(0, 1, 2)(-1), ValueError, "step must be at least 0"),
        (lambda: Root(0, 1, 2, degree=-1), ValueError, "degree must be above 0"),
        (lambda: Root(0, 1, 2, degree=math.pi), ValueError, "degree must be a ratio"),
        (lambda: Root(0, 1, 2, degree=10**30), ValueError, "degree must be a ratio"),
        (lambda: Discrete([10**400], []), ValueError, "within the range of a float64"),
        (lambda: Discrete([], []), ValueError, "difficulties must not be empty"),
        (lambda: Discrete(5, []), TypeError, "difficulties must be a list"),
        (lambda: Discrete([1, 2, 3], [4]), ValueError, "until must have 2 or 3 entries"),
        (lambda: Discrete([1, 2, 3], [4, 4]), ValueError, r"until must rise; found until\[1\] = 4"),
        (lambda: Discrete([1, math.nan], [4]), ValueError, r"difficulties\[1\] must be a number"),
        (
            lambda: Discrete.from_function(lambda step: None, 3),
            TypeError,
            r"fn\(0\) must be an int or a float",
        ),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make()
