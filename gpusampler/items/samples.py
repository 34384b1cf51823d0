"""Single samples as items, in batches of a given count."""

from __future__ import annotations

from dataclasses import dataclass

from gpusampler.backends import signatures as sig
from gpusampler.items.base import Items, Rule, SourceOrder
from gpusampler.schedules import Discrete


class _InOrder(Items):
    order, style = "in order", sig.IN_ORDER


SHUFFLED, IN_ORDER = Items(), _InOrder()


@dataclass(frozen=True)
class Counted(Rule):
    """What an int or a ramp stands for as a `batch_size`."""

    size: int | Discrete
    _refuses = frozenset[str]()

    def _items(self, source: SourceOrder, unit: int) -> Items:
        return source.shuffle

    @property
    def _items_a_batch(self) -> int | Discrete:
        return self.size

    @property
    def _samples_an_item(self) -> set[int]:
        return {1}
