"""What a `batch_size` and a kind of items must answer, and the records that pass through them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor

from gpusampler.arrays import Labels
from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.schedules import Change, Discrete
from gpusampler.streams.columns import UserArray

MAX_TOKENS = 2**28


class Drawn(NamedTuple):
    """Items on the device. A sample is its index. A row is an address, with the key and number of its lap."""

    items: Tensor
    keys: Tensor | None = None
    shuffles: Tensor | None = None


class Histogram(NamedTuple):
    """`counts[i]` samples have the length or the label `values[i]`. The values ascend."""

    values: Array
    counts: Array


class Plan(NamedTuple):
    """How some samples make `rows` rows, which show `shown` samples, filler included.

    Kernels read `columns`, which are ints from 0. `clash` is the chance that two rows have one label.
    """

    rows: int
    shown: int
    columns: Sequence[Array]
    warnings: Sequence[str] = ()
    clash: float = 0.0


class Items:
    """What one source gives. These defaults are single samples, and each lap shuffles them all."""

    identity = ""
    """Stands for the kind in a state, and so must name all that decides its plans."""
    order = "shuffled"
    """Stands for `style` in a state."""
    style: int | tuple[int, ...] = sig.SHUFFLED
    """How a lap goes through the items: one of the codes of `kernels/blend.h`, or the words of `Blocks`."""
    reads: ClassVar[Literal["lengths", "labels"] | None] = None
    """The column by which samples are sorted for a plan. With None there are no plans."""
    joins_laps: ClassVar[bool] = True
    """Whether the rest of a lap can be planned apart. If not, a change of members begins a new lap."""
    budget = 0
    """The tokens that an item may hold, if it has such a limit. Weights are then shares of tokens."""
    most_samples = 1
    """The samples that an item under a budget may hold."""
    to_fill = ""
    """Another argument that may keep items under a budget from being full."""
    longest = MAX_TOKENS
    too_long: str | None = None
    """What becomes of a sample that is longer than `longest`."""

    def plan(self, histogram: Histogram) -> Plan:
        """Plan rows for some samples, which are counted in the order of their values."""
        raise NotImplementedError

    def recognise(self, values: Array) -> Array:
        """Return what a plan depends on in the values of a histogram."""
        return values

    def padded(self, lengths: Array) -> Array | None:
        """Return what each length counts for as the longest of a batch; None if nothing is padded."""
        return None

    def warnings(self, backend: Backend, name: str, kept: Tensor | None) -> Iterator[str]:
        """Yield what is valid about keeping these ids, but probably not what was meant."""
        yield from ()

    def empty(self, backend: Backend, count: int) -> Drawn:
        """Return room for all that `expand` must know of some items."""
        return Drawn(backend.empty(count))

    def expand(
        self, backend: Backend, plans: sig.Plans, seed: int, drawn: Drawn
    ) -> tuple[Tensor, Array | None]:
        """Return the indices of some items, of any source, and where each ends unless each is one sample."""
        return drawn.items, None

    def samples(self, backend: Backend, plans: sig.Plans, drawn: Drawn) -> int:
        """Return how many indices `expand` would give."""
        return len(drawn.items)

    def costs(self, backend: Backend, plans: sig.Plans, drawn: Drawn) -> Tensor | None:
        """Queue an int for each item that rises with its training time; None if that is its length."""
        return None


class SourceOrder(NamedTuple):
    """A source as the user described it. `shuffle` is its items unless a rule chooses others.

    `lengths` may be one int for all samples. `by` names each metric's criterion, and `changes` are those of
    their difficulties, which never fall.
    """

    name: str
    size: int
    shuffle: Items
    ids: UserArray | None = None
    exclude: UserArray | None = None
    lengths: UserArray | int | None = None
    labels: Labels | None = None
    metrics: Sequence[UserArray] = ()
    by: Sequence[str] = ()
    changes: Sequence[Change] = ()
    cut: Any = None
    """How its samples are cut from documents, if they are."""

    @property
    def arrays(self) -> list[UserArray]:
        given = self.ids, self.exclude, self.lengths, self.labels and self.labels.array, *self.metrics
        return [each for each in given if isinstance(each, UserArray)]


class Rule(ABC):
    """A `batch_size`: what the items are, and how many of them make a batch."""

    _refuses: frozenset[str] = frozenset({"repeats"})
    """The arguments of `DataSampler` that make no sense with it."""
    _whole = True
    """Whether all its numbers are whole, so that lengths need not count in thousandths."""

    @abstractmethod
    def _items(self, source: SourceOrder, unit: int) -> Items:
        """Return a source's items, or refuse the source. A length of 1 counts as `unit`."""

    @property
    def _items_a_batch(self) -> int | Discrete:
        return 1

    @property
    def _samples_an_item(self) -> set[int]:
        """The sizes that an item can have, or none if they depend on the data."""
        return set()

    @property
    def _name(self) -> str:
        """What errors call it."""
        return type(self).__name__

    def _must(self, source: SourceOrder) -> str:
        """Refuse a source that is not plainly shuffled, and return how any other refusal begins."""
        must = f"under {self._name}, source {source.name!r} must have"
        if source.shuffle.style != sig.SHUFFLED:
            raise ValueError(f"{must} shuffle=True, since the rule chooses the neighbours of each sample")
        return must
