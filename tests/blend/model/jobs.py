"""The arguments of a sampler, as plain records."""

import dataclasses
import functools
import itertools

from gpusampler import Discrete, Grouped, Packed, Padded
from tests.model import WORD

TURN, ITEM, MEMBER, MEETING, WALK, STRETCH = range(9, 15)
ONE = 2**64


def at(value, step):
    return value(step) if isinstance(value, Discrete) else value


def low(key):
    return key[0] + key[1] * WORD


def ceil(a, b):
    return -(-a // b)


@dataclasses.dataclass(frozen=True)
class Cut:
    """`Windows` over documents of these lengths, or `Pieces` if `overlap` is None."""

    documents: tuple
    length: int
    overlap: int | None = None

    @property
    def spans(self):
        """Each sample's tokens, as a range of those of all documents."""
        ends = list(itertools.accumulate(self.documents, initial=0))
        if self.overlap is not None:
            starts = range(0, ends[-1] - self.length + 1, self.length - self.overlap)
            return [range(start, start + self.length) for start in starts]
        return [
            range(start, min(start + self.length, end))
            for first, end in itertools.pairwise(ends)
            for start in range(first, end, self.length)
        ]


@dataclasses.dataclass(frozen=True)
class Data:
    """The arguments of a `Source`. A metric is (values, schedule, by). A `cut` gives the size and lengths."""

    size: int
    ids: list | None = None
    exclude: list | None = None
    metrics: tuple = ()
    lengths: list | None = None
    labels: list | None = None
    shuffle: object = True
    cut: Cut | None = None

    @property
    def chosen(self):
        ids = range(self.size) if self.ids is None else self.ids
        return [i for i in ids if i not in (self.exclude or ())]


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of a `DataSampler`.

    `batches` is `world_size * grad_accum_steps`, or with `split_batches` only the latter.
    """

    sources: dict
    weights: object = None
    batch_size: object = 1
    batches: int = 1
    repeats: int = 1
    temperature: float = 1.0
    seed: int = 0
    steps_per_epoch: int | None = None
    split_batches: bool = False
    exact_epochs: bool = False
    balance: int | None = None
    unit: int = 1
    """What a length of 1 counts as, once `in_ints` has decided that."""

    @property
    def rule(self):
        return self.batch_size if isinstance(self.batch_size, Packed | Padded | Grouped) else None

    @property
    def budget(self):
        return self.batch_size if isinstance(self.batch_size, Packed | Padded) else None

    @property
    def distinct(self):
        return isinstance(self.rule, Grouped) and self.rule.distinct

    def accumulation(self, ranks):
        return self.batches if self.split_batches else self.batches // ranks

    def items_a_batch(self, step):
        if isinstance(self.rule, Grouped):
            return 1 if self.distinct else self.rule.groups
        return at(getattr(self.rule, "rows", 1) if self.rule else self.batch_size, step)

    def items_a_step(self, step):
        return self.items_a_batch(step) * self.batches // self.repeats

    @functools.cached_property
    def in_ints(self):
        """This job, in thousandths unless its budget and lengths are whole."""
        budget, replace = self.budget, dataclasses.replace
        lengths = [data.lengths[i] for data in self.sources.values() if data.lengths for i in data.chosen]
        unit = 1 if all(x % 1 == 0 for x in [*lengths, budget.max_tokens if budget else 0]) else 1000
        sources = {
            name: replace(data, lengths=data.lengths and [round(float(x) * unit) for x in data.lengths])
            for name, data in self.sources.items()
        }
        if budget:
            budget = replace(budget, max_tokens=round(float(budget.max_tokens) * unit))
        if getattr(budget, "multiple_of", 1) > 1:
            budget = replace(budget, multiple_of=budget.multiple_of * unit)
        return replace(self, sources=sources, batch_size=budget or self.batch_size, unit=unit)
