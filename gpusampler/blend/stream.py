"""The blend's order, and the stream that launches its kernels."""

from __future__ import annotations

import copy
import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.blend.history import History, LapPhase, SharePhase
from gpusampler.blend.interleave import LEAF
from gpusampler.blend.laps import LapPlace, Pool
from gpusampler.blend.ledger import Ledger
from gpusampler.blend.lengths import Lengths
from gpusampler.blend.members import Arranged, Members
from gpusampler.blend.schedule import BlendSchedule, EpochSizes, StepSizes
from gpusampler.blend.shares import tree_of
from gpusampler.blend.source import BoundSource, any_fractions, bind_source, bytes_to_bind
from gpusampler.blend.store import Store
from gpusampler.blend.tables import LapTables, name_key
from gpusampler.checks import Number
from gpusampler.items.base import Drawn, Rule, SourceOrder
from gpusampler.items.budget import THOUSANDTHS
from gpusampler.items.samples import SHUFFLED, Counted
from gpusampler.schedules import Change
from gpusampler.streams.base import Purpose, RankSlice
from gpusampler.streams.columns import Loading, UserArray
from gpusampler.streams.order import Order

EVERY_SLOT = RankSlice(origin=0, run=1, stride=1)
_ONE = sig.Divisor.of(1)


class BlendStream:
    """Maps a step and a slot in it to an item, for any seed.

    A step has one *slot* for each of its items, or with `repeats` that many in a row. With the weights 3 and
    1 and steps of 8, the slots of step 2 hold the first source's items 12 to 17 and the second's 4 and 5.
    """

    def __init__(self, backend: Backend, order: BlendOrder) -> None:
        self.backend, self.repeats, self.names, self.sizes = backend, order.repeats, order.names, order.sizes
        self.bases = list(itertools.accumulate(self.sizes, initial=0))
        whole = order.rule._whole and not any_fractions(backend, order.detailed.values())
        self.unit = 1 if whole else THOUSANDTHS
        """What a length of 1 counts as."""
        self.sources, arranged, lengths = [BoundSource(SHUFFLED)] * len(self.names), {}, {}
        items = {number: order.rule._items(source, self.unit) for number, source in order.detailed.items()}
        for number, source in order.detailed.items():
            self.sources[number], arranged[number], own = bind_source(
                backend, source, items[number], self.unit
            )
            lengths.update({number: own} if own else {})
        self.items = self.sources[0].items
        """All sources' items are of one kind, so this answers for them all."""
        self.lengths = Lengths(backend, self.bases, lengths)
        digests = repr([self.sources[number].lengths_digest for number in lengths])
        self.lengths_digest = hashlib.sha256(digests.encode()).hexdigest()[:16]
        self.warnings = [warning for each in arranged.values() for warning in each.warnings]
        keys, styles = list(map(name_key, self.names)), [source.items.style for source in self.sources]
        self.store, placed = Store(backend, self.bases, keys).adding(arranged)
        self._own_extent, self._lap_tables = self.store.extent, LapTables(keys, styles, self.bases)
        self.in_order = [style == sig.IN_ORDER for style in styles]
        self._any_in_order = any(self.in_order)
        members = [placed.get(number) or Members.of_all(size) for number, size in enumerate(self.sizes)]
        self.all_items = sum([each.everything.lap_items for each in members])
        if not self.all_items:
            raise ValueError("at least one source must keep a sample; found that all are empty")
        self.schedule = BlendSchedule(
            self.names,
            members,
            order.weights,
            order.temperature,
            EpochSizes(order.step_items[0][1], self.all_items)
            if order.exact_epochs
            else StepSizes(order.step_items),
            by_tokens=bool(self.items.budget) and not order.exact_epochs,
        )
        self._start(Ledger.fresh(len(self.names)), {})

    @property
    def samples_an_item(self) -> int:
        """The mean of the source whose items are largest, rounded up."""
        pools = (members.everything for members in self.schedule.members)
        return max(-(-pool.shown // (pool.lap_items or 1)) for pool in pools) if self.items.reads else 1

    def described(self) -> list[tuple[str, int, str]]:
        """Return each source's name, its size, and the digest of its arrays."""
        return list(zip(self.names, self.sizes, [source.digest for source in self.sources], strict=True))

    def starting_from(
        self, start: Ledger, carried: Mapping[int, Arranged], warnings: list[str]
    ) -> BlendStream:
        """Return this stream going on from a ledger, whose `carried` laps have members of their own."""
        other = copy.copy(self)
        other.warnings = warnings
        other._start(start, carried)
        return other

    def become(self, other: BlendStream) -> None:
        vars(self).update(vars(other))

    def _start(self, start: Ledger, carried: Mapping[int, Arranged]) -> None:
        self.store, placed = self.store.adding(carried, self._own_extent)
        self.history = History(start, self.schedule, placed, self.in_order)
        self._laps: tuple[range, Tensor] | None = None  # the steps that a table serves, and the table
        self._shares: tuple[SharePhase, Tensor, int, int] | None = None
        self.notes: dict[Any, Any] = {}
        """What others have worked out about this run, and may use again."""

    def draw(self, seed: int, step: int, slots: RankSlice, count: int) -> Drawn:
        """Queue the items in `count` slots, counted from the start of `step`, of steps that are as large."""
        drawn, items = self.items.empty(self.backend, count), self.history.sizes.at(step)[0]
        a_step, first = items * self.repeats, step
        step, last = (first + slots.position(i) // a_step for i in (0, count - 1))
        while step <= last:
            table, covered = self.lap_table(step)
            phase, done, stop = self.history.shares_at(step)
            stop, zero = min(stop, covered, last + 1), (step - first) * a_step
            parts = [slots.split(each, zero, (stop - first) * a_step) for each in drawn if each is not None]
            nodes, root, skip = self._share_table(phase)
            steps = sig.Steps(
                sig.Divisor.of(self.repeats),
                sig.Divisor.of(items),
                self.history.position(step),
                Purpose.TURN.domain(),
            )
            sources = sig.Sources(nodes, root, done + skip, self._any_in_order)
            self._launch(
                Drawn(*[out for out, _ in parts]), seed, parts[0][1].for_kernel(zero), steps, sources, table
            )
            step = stop
        return drawn

    def draw_remainder(self, seed: int, source: int, laps: LapPlace, first: int, count: int) -> Drawn:
        """Queue some of the items that remain of a source's lap, as they would come if nothing changed."""
        table = self._table([source], [[LapPhase(step=0, given=0, laps=laps, pool=Pool())]])
        return self._draw_alone(seed, 0, first, count, table)

    def draw_source(self, seed: int, source: int, step: int, first: int, count: int) -> Drawn | None:
        """Queue a source's items from number `first`, which come from `step` on; None if no table has all."""
        table, covered = self.lap_table(step)
        if covered <= self.schedule.events[-1] and first + count > self.history.given(source, covered):
            return None
        return self._draw_alone(seed, source, first, count, table)

    def expand(self, seed: int, drawn: Drawn) -> tuple[Tensor, Array | None]:
        """Return the items' indices and, for rows, where each ends. That waits for this stream's own work."""
        return self.items.expand(self.backend, self.store.plans, seed, drawn)

    def samples_in(self, drawn: Drawn) -> int:
        return self.items.samples(self.backend, self.store.plans, drawn)

    def costs(self, drawn: Drawn) -> Tensor:
        costs = self.items.costs(self.backend, self.store.plans, drawn)
        return self.lengths.of(drawn.items) if costs is None else costs

    def lap_table(self, step: int) -> tuple[Tensor, int]:
        """Return a table that serves a step, and the first step that it does not serve."""
        if self._laps is None or step not in self._laps[0]:
            phases, stop = self.history.phases_from(step)
            self._laps = range(step, stop), self._table(range(len(self.names)), phases)
        return self._laps[1], self._laps[0].stop

    def _draw_alone(self, seed: int, leaf: int, first: int, count: int, table: Tensor) -> Drawn:
        drawn, alone = self.items.empty(self.backend, count), sig.Sources(None, LEAF | leaf, first)
        self._launch(drawn, seed, EVERY_SLOT.for_kernel(), sig.Steps(_ONE, _ONE), alone, table)
        return drawn

    def _launch(
        self,
        drawn: Drawn,
        seed: int,
        slots: sig.RankSlice,
        steps: sig.Steps,
        sources: sig.Sources,
        table: Tensor,
    ) -> None:
        laps, count = sig.LapTable(table, seed, Purpose.MEMBER.domain()), drawn.items.numel()
        kernel = sig.DrawBlend(*drawn, slots, steps, sources, laps, self.store.plans.ids)
        self.backend.launch(kernel, count, work=16 * count)

    def _table(self, sources: Sequence[int], phases: Iterable[Sequence[LapPhase]]) -> Tensor:
        return self.backend.upload(self._lap_tables.build(self.history, sources, phases))

    def _share_table(self, phase: SharePhase) -> tuple[Tensor, int, int]:
        if self._shares is None or self._shares[0] is not phase:
            words, root, skip = tree_of(phase.shares).for_kernel(phase.skips)
            self._shares = phase, self.backend.upload(words), root, skip
        return self._shares[1:]


@dataclass(frozen=True)
class BlendOrder(Order[BlendStream]):
    """Sources blended by `weights`, whose changes may be empty.

    A source that is not `detailed` is all its samples, shuffled. `step_items` are the changes of a step's
    size.
    """

    names: list[str]
    sizes: list[int]
    detailed: Mapping[int, SourceOrder]
    weights: Sequence[Change]
    temperature: Number
    step_items: Sequence[tuple[int, int]]
    repeats: int
    rule: Rule
    exact_epochs: bool
    binds_early = True

    @property
    def arrays(self) -> Sequence[UserArray]:
        return [array for source in self.detailed.values() for array in source.arrays]

    def bytes_needed(self, device: torch.device) -> int:
        """The peak is while a source is bound beside what earlier ones keep, or while all are joined."""
        peak = kept = 0
        for source in self.detailed.values():
            stays, binding = bytes_to_bind(source, device, sorts=not isinstance(self.rule, Counted))
            peak, kept = max(peak, kept + binding), kept + stays
        return max(peak, 2 * kept * (len(self.detailed) > 1))

    def bind(self, loading: Loading) -> BlendStream:
        return BlendStream(loading.backend, self)
