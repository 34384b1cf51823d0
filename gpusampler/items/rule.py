"""The interface of a batch rule, and the plan that it makes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from gpusampler import checks
from gpusampler.backends.base import Array

MAX_TOKENS = 2**28


class RowPlan(NamedTuple):
    """Rows of samples, as patterns. Samples are counted in ascending order of their length or label.

    Pattern p stands for `rows[p]` rows, and owns the next `entries[p]` values of the other arrays. An entry
    gives each row `count` members of a group, which is the `group_size` samples from `group` on. The
    pattern's first row gets them from member `first` on, and each later row goes on from there, round and
    round. Every lap numbers a group's members anew.
    """

    rows: Array
    entries: Array
    group: Array
    group_size: Array
    first: Array
    count: Array  # type: ignore[assignment]


class Rule(ABC):
    """Says which samples may share a batch. A row is what a blend counts, and a batch is a few rows."""

    _rows_a_batch: int = 1

    @abstractmethod
    def _plan(self, values: Array, counts: Array) -> RowPlan:
        """Plan rows for `counts[i]` samples of each of the ascending `values`, using every sample."""

    @abstractmethod
    def _identity(self) -> str:
        """Return the text that stands for the rule in a saved state: all that decides its plans."""


@dataclass(frozen=True)
class TokenBudget(Rule):
    """A rule under which a batch is one row, of at most `max_tokens`."""

    max_tokens: int
    max_samples: int | None
    too_long: str

    def __post_init__(self) -> None:
        vars(self)["max_tokens"] = checks.integer("max_tokens", self.max_tokens, 1, MAX_TOKENS)
        if self.max_samples is not None:
            vars(self)["max_samples"] = checks.integer("max_samples", self.max_samples, 1)
        if self.too_long not in ("error", "drop", "alone"):
            raise ValueError(f'too_long must be "error", "drop" or "alone"; found {self.too_long!r}')

    @property
    def _longest(self) -> int:
        """The length of the longest sample that fits."""
        return self.max_tokens

    @property
    def _most_samples(self) -> int:
        return min(self.max_samples or self.max_tokens, self.max_tokens)
