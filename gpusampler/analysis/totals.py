"""Sums over a whole dataset that neither overflow nor depend on how the work was shared out.

A running sum is a pair of tensors, stacked. For integers these are the sums of the upper and of the lower
32 bits, each in 64. For floats they are a float64 sum and the sum of its rounding errors.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_LOW = 2**32 - 1


@dataclass(frozen=True)
class Total:
    """A metric of the whole dataset: `fn(batch)` gives one batch's sum, of any fixed shape, and they add up.

    The result is int64 for integers and float64 for floats, whatever the width that `fn` returns.
    """

    fn: Callable[[Any], Any]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"Total needs a function of a batch; found {type(self.fn).__name__}")


def start(value: Tensor) -> Tensor:
    """Return a running sum that holds only `value`."""
    if value.is_floating_point():
        value = (value.cpu() if value.is_mps else value).double()
        return torch.stack([value, torch.zeros_like(value)])
    value = value.long()
    return torch.stack([value >> 32, value & _LOW])


def add(name: str, left: Tensor, right: Tensor, where: str) -> Tensor:
    """Add two running sums of the metric `name`. `where` names the samples of the right one."""
    if left.shape != right.shape:
        raise ValueError(
            f"metric {name!r} is a Total, so it must have one shape in every batch; "
            f"found {list(left.shape[1:])}, then {list(right.shape[1:])} for {where}"
        )
    if left.device != right.device:
        left, right = left.cpu(), right.cpu()
    if not left.is_floating_point() and not right.is_floating_point():
        return left + right
    (a, a_error), (b, b_error) = _as_floats(left), _as_floats(right)
    total = a + b
    from_b = total - a  # Knuth's two-sum: what the rounding lost can be found exactly.
    return torch.stack([total, (a - (total - from_b)) + (b - from_b) + a_error + b_error])


def finish(name: str, running: Tensor) -> Tensor:
    """Return the value of a running sum."""
    if running.is_floating_point():
        total = running[0] + running[1]
        if not total.isfinite().all():
            raise OverflowError(f"the total of metric {name!r} is beyond the range of float64")
        return total
    high = running[0] + (running[1] >> 32)
    if ((high < -(2**31)) | (high >= 2**31)).any():
        raise OverflowError(f"the total of metric {name!r} is beyond the range of int64; return floats")
    return (high << 32) | (running[1] & _LOW)


def _as_floats(running: Tensor) -> tuple[Tensor, Tensor]:
    if running.is_floating_point():
        return running[0], running[1]
    return running[0].double() * 2.0**32, running[1].double()
