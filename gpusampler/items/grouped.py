"""Batches made of groups, each of one label."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from gpusampler import checks
from gpusampler.arrays.labels import Labels, plain_label
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.items.base import Histogram, Items, Plan, Rule, SourceOrder
from gpusampler.items.distinct import DistinctLabels, filler_warning
from gpusampler.items.rows import Patterns, Rows, running
from gpusampler.schedules import abridged
from gpusampler.streams.columns import float_of_key, key_of_float


@dataclass(frozen=True)
class Grouped(Rule):
    """A batch is `groups` runs of `size` samples, each run of one of a source's `labels`.

    A label's last group is filled from its own other samples.

    Args:
        size: With one group a batch, it may be a dict from label to size.
        distinct: Give a batch different labels, all of one source. In a source without labels each sample
            is then its own label; otherwise such a source is one label.
        equal_labels: With `distinct`, give every label equally many groups, however many samples it has.
    """

    size: int | Mapping[Any, int]
    groups: int = 1
    _: KW_ONLY
    distinct: bool = False
    equal_labels: bool = False

    def __post_init__(self) -> None:
        own = vars(self)
        own.update({name: checks.flag(name, own[name]) for name in ("distinct", "equal_labels")})
        own["groups"] = checks.integer("groups", self.groups, 1)
        if not isinstance(self.size, Mapping):
            own["size"] = checks.integer("size", self.size, 1)
        elif self.groups > 1 or self.distinct:
            raise ValueError("size must be an int with distinct, or with groups above 1; found a dict")
        elif not self.size:
            raise ValueError("size must give the size of every label; found an empty dict")
        else:
            sizes = ((plain_label(key), each) for key, each in self.size.items())
            own["size"] = {key: checks.integer(f"size[{key!r}]", each, 1) for key, each in sizes}
        checks.integer("size * groups", max(self._samples_an_item) * self._items_a_batch, 1, 2**28)
        if self.equal_labels and not self.distinct:
            raise ValueError("equal_labels needs distinct=True")

    def _items(self, source: SourceOrder, unit: int) -> Items:
        must = self._must(source)
        if source.metrics:
            raise ValueError(f"{must} no metrics, since small clusters would be mostly filler")
        if isinstance(self.size, Mapping):
            if source.size and source.labels is None:
                raise ValueError(f"{must} labels, since size is a dict by label")
            return SizedGroups(source.name, self.size, source.labels)
        if self.distinct:
            return DistinctLabels(source, self.size, self.groups, equal=self.equal_labels)
        return Groups(source.name, self.size, labelled=source.labels is not None)

    @property
    def _refuses(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset({"repeats", "balance", *["exact_epochs"] * self.distinct})

    @property
    def _items_a_batch(self) -> int:
        return 1 if self.distinct else self.groups

    @property
    def _samples_an_item(self) -> set[int]:
        sizes = self.size.values() if isinstance(self.size, Mapping) else [self.size]
        return {size * self.groups // self._items_a_batch for size in sizes}

    @property
    def _name(self) -> str:
        return "Grouped with distinct" if self.distinct else "Grouped"


class Groups(Rows):
    """Labels with 5 and 2 samples give, at size 2, three rows of the first and one of the second."""

    reads = "labels"

    def __init__(self, source: str, size: int, *, labelled: bool) -> None:
        self.identity, self._source, self._size, self._labelled = f"Grouped({size})", source, size, labelled

    def _sizes(self, labels: Array) -> Array:
        return np.full_like(labels, self._size)

    def patterns(self, histogram: Histogram) -> Patterns:
        sizes, counts, labels = self._sizes(histogram.values), histogram.counts, len(histogram.counts)
        ones, zeros = np.ones(labels, np.int64), np.zeros(labels, np.int64)
        return Patterns(-(-counts // sizes), ones, running(counts), np.arange(labels), zeros, sizes)

    def plan(self, histogram: Histogram) -> Plan:
        plan, sizes = super().plan(histogram), self._sizes(histogram.values)
        rows = np.ceil(histogram.counts / sizes)
        clash = rows @ (rows - 1) / max(plan.rows * (plan.rows - 1.0), 1) * self._labelled
        return plan._replace(warnings=filler_warning(self._source, histogram.counts, sizes), clash=clash)

    def recognise(self, values: Array) -> Array:
        return np.zeros_like(values)


class SizedGroups(Groups):
    """Each label has its own size. A histogram knows a label by its key, as `kernels/values.h` defines it."""

    def __init__(self, source: str, sizes: Mapping[Any, int], labels: Labels | None) -> None:
        super().__init__(source, 0, labelled=False)
        self.identity = f"Grouped({abridged(str(sorted(map(str, sizes.items()))))})"
        if labels:
            self._names, self._real = labels.names, labels.array.data.is_floating_point()
            self._bias = sig.Values.of(labels.array.data).bias
            numbers = ((labels.number_of(label), size) for label, size in sizes.items())
            self._by_key = {
                key_of_float(number) if self._real else number - self._bias: size
                for number, size in numbers
                if number is not None
            }

    def _sizes(self, labels: Array) -> Array:
        try:
            return np.array([self._by_key[key] for key in labels.tolist()], np.int64)
        except KeyError as error:
            (key,) = error.args
            label = self._names[key] if self._names else float_of_key(key) if self._real else key + self._bias
            raise ValueError(
                f"size must give the size of every label; {label!r}, of source {self._source!r}, has none"
            ) from None

    def recognise(self, values: Array) -> Array:
        return self._sizes(values)
