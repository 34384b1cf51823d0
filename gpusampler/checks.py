"""Checks of scalar arguments. Each error names the argument, the rule and the value found."""

from __future__ import annotations

import math
import numbers
import operator
import sys
from typing import Any

import numpy as np

Number = int | float


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """Return `value` as an int from `low` to `high`, both included."""
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        result = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int; found {_show(value)}") from None
    if result < low or (high is not None and result > high):
        rule = f"at least {low}" if high is None else f"from {low} to {_bound(high)}"
        raise ValueError(f"{name} must be {rule}; found {result}")
    return result


def number(name: str, value: Any, *, finite: bool = True) -> Number:
    """Return `value`, which may be a NumPy scalar or a one-element tensor, as an int or a float."""
    found = value
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be an int or a float; found {_show(found)}")
    if isinstance(value, numbers.Integral):
        if abs(int(value)) > sys.float_info.max:
            raise ValueError(
                f"{name} must be within the range of a float64; found {int(value).bit_length()} bits"
            )
        return int(value)
    result = float(value)
    if math.isnan(result) or (finite and math.isinf(result)):
        raise ValueError(f"{name} must be {'finite' if finite else 'a number'}; found {result}")
    return result


def positive(name: str, value: Any) -> Number:
    """Return `value` as a finite number above zero."""
    result = number(name, value)
    if result <= 0:
        raise ValueError(f"{name} must be above 0; found {result}")
    return result


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool. Strings are refused, since "false" is true."""
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False; found {_show(value)}")
    return bool(value)


def _show(value: Any) -> str:
    text = repr(value)
    return f"{text if len(text) <= 60 else text[:57] + '...'} ({type(value).__name__})"


def _bound(high: int) -> str:
    if high >= 2**32 - 1:
        if high & (high - 1) == 0:
            return f"2^{high.bit_length() - 1}"
        if high & (high + 1) == 0:
            return f"2^{high.bit_length()} - 1"
    return str(high)
