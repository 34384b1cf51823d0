"""What `Packed` and `Padded` share: rows that may hold so many tokens."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from gpusampler import checks
from gpusampler.backends.base import Array
from gpusampler.checks import Number
from gpusampler.items.base import MAX_TOKENS, Items, Rule, SourceOrder
from gpusampler.items.rows import Rows

THOUSANDTHS = 1000


def work(lengths: Array, unit: int) -> Array:
    """Return what samples cost in a transformer 4,096 wide, counted in pairs of tokens that attend."""
    return np.asarray(lengths * (lengths + 24_576 * unit))


@dataclass(frozen=True)
class TokenBudget(Rule):
    max_tokens: Number
    max_samples: int | None
    too_long: str
    _refuses = frozenset({"repeats", "split_batches"})

    def __post_init__(self) -> None:
        if callable(self.max_tokens):
            raise TypeError("max_tokens must be a number; for a warm-up, give Packed a Discrete of rows")
        budget = checks.number("max_tokens", self.max_tokens)
        if budget == int(budget):
            budget = checks.integer("max_tokens", int(budget), 1, MAX_TOKENS)
        elif round(budget * THOUSANDTHS) < 1:
            raise ValueError(f"max_tokens must be at least 0.001; found {budget}")
        vars(self).update(max_tokens=budget, _whole=isinstance(budget, int))
        if self.max_samples is not None:
            vars(self)["max_samples"] = checks.integer("max_samples", self.max_samples, 1)
        if self.too_long not in ("error", "drop", "alone"):
            raise ValueError(f'too_long must be "error", "drop" or "alone"; found {self.too_long!r}')

    @abstractmethod
    def _rows(self, unit: int) -> Items: ...

    def _items(self, source: SourceOrder, unit: int) -> Items:
        must = self._must(source)
        if source.size and source.lengths is None:
            raise ValueError(f"{must} lengths; pass Source(data, lengths=...)")
        return self._rows(unit)


class BudgetRows(Rows):
    """Its numbers count a length of 1 as `unit`. A subclass gives what else is in its `identity`."""

    reads: ClassVar[Literal["lengths"]] = "lengths"

    def __init__(self, rule: TokenBudget, unit: int, name: str, *more: object) -> None:
        self.budget = self.longest = round(rule.max_tokens * unit)
        if self.budget > MAX_TOKENS:
            raise ValueError(
                f"max_tokens must be at most {MAX_TOKENS // unit:,} unless it and all lengths are whole, "
                f"since they then count in thousandths; found {rule.max_tokens}"
            )
        self.most_samples, self.too_long = min(rule.max_samples or self.budget, self.budget), rule.too_long
        self._unit = unit
        numbers = ", ".join(map(str, [self.budget, self.most_samples, *more]))
        self.identity = f"{name}({numbers}){' in thousandths' * (unit > 1)}"

    def cost(self, lengths: Array) -> Array:
        padded = self.padded(lengths)
        return work(lengths if padded is None else padded, self._unit)
