"""The blend's order, and the stream that launches its kernels."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.blend.history import History, LapPhase, SharePhase
from gpusampler.blend.interleave import LEAF
from gpusampler.blend.laps import Laps, Pool
from gpusampler.blend.ledger import Handover, Ledger
from gpusampler.blend.members import Arranged
from gpusampler.blend.schedule import BlendSchedule, StepSizes
from gpusampler.blend.shares import tree_of
from gpusampler.blend.source import IN_ORDER, SHUFFLED, BoundSource, SourceOrder, bind_source
from gpusampler.blend.store import Store
from gpusampler.blend.tables import LapTables
from gpusampler.checks import Number
from gpusampler.items.rule import Rule, TokenBudget
from gpusampler.schedules import Change
from gpusampler.streams.base import Purpose, RankSlice
from gpusampler.streams.columns import Loading, UserArray
from gpusampler.streams.order import Order

_ONE = sig.Divisor.of(1)


class Drawn(NamedTuple):
    """Items on the device: indices or, with `keys`, the addresses of rows and what keys their samples."""

    items: Tensor
    keys: Tensor | None


class Start(NamedTuple):
    """All that a stream needs to go on from a ledger."""

    origin: Handover
    history: History
    carried: Store


class BlendStream:
    """A *slot* is a place in a step: one for each item, or with `repeats` that many in a row."""

    def __init__(self, backend: Backend, order: BlendOrder) -> None:
        self.backend, self.rule, self.repeats = backend, order.rule, order.repeats
        self.names, self.sizes = order.names, order.sizes
        self.bases = list(itertools.accumulate(self.sizes, initial=0))
        self.styles: list[str | tuple[int, int]] = [SHUFFLED] * len(self.names)
        self.sources, arranged = [BoundSource()] * len(self.names), {}
        for number, source in order.detailed.items():
            self.styles[number] = source.style
            self.sources[number], arranged[number] = bind_source(backend, source, order.rule)
        self.usual = Store(backend, sig.IN_USUAL, arranged, self.bases, self.sizes)
        self.schedule = BlendSchedule(
            self.names,
            list(self.usual.members.values()),
            order.weights,
            order.temperature,
            StepSizes(order.step_items),
            by_tokens=isinstance(order.rule, TokenBudget),
        )
        self._in_order = [style == IN_ORDER for style in self.styles]
        self._any_in_order = any(self._in_order)
        self._lap_tables = LapTables(self.names, self.styles, self.bases)
        fresh, carried = Ledger.fresh(len(self.names)), self.store({})
        self.start_from(
            Start(Handover(self.names, self.sizes, fresh), self.history_from(fresh, carried), carried)
        )

    def described(self) -> list[tuple[str, int, str]]:
        """Return each source's name, its size, and the digest of its arrays."""
        return list(zip(self.names, self.sizes, [source.digest for source in self.sources], strict=True))

    def store(self, arranged: dict[int, Arranged]) -> Store:
        """Return a store for the members of laps that were carried over."""
        return Store(self.backend, sig.IN_CARRIED, arranged, self.bases)

    def history_from(self, start: Ledger, carried: Store) -> History:
        return History(start, self.schedule, carried.members, self._in_order)

    def start_from(self, start: Start) -> Handover:
        """Make this the stream of a run that goes on from a ledger, and return its `origin`."""
        self.origin, self.history, self.carried = start
        self._laps: tuple[int, int, Tensor] | None = None  # the steps that a table serves, and the table
        self._shares: tuple[SharePhase, Tensor, int, int] | None = None
        self.shown: dict[tuple[int, int], tuple[int, int, int]] = {}
        """For `stats`, by seed and source: the last step asked about, and the items and samples before it."""
        return self.origin

    def draw(self, seed: int, step: int, rank_slice: RankSlice, count: int) -> Drawn:
        """Queue a rank's next `count` slots.

        They count from the start of `step`, and all its steps are as large.
        """
        drawn, items = self._empty(count), self.schedule.sizes.at(step)[0]
        slots, first = items * self.repeats, step
        step, last = (first + rank_slice.position(i) // slots for i in (0, count - 1))
        while step <= last:
            table, covered = self.lap_table(step)
            phase, done, stop = self.history.shares_at(step)
            stop, zero = min(stop, covered, last + 1), (step - first) * slots
            out, own = rank_slice.split(drawn.items, zero, (stop - first) * slots)
            keys = (
                None if drawn.keys is None else rank_slice.split(drawn.keys, zero, (stop - first) * slots)[0]
            )
            nodes, root, skip = self._share_table(phase)
            steps = sig.Steps(
                sig.Divisor.of(self.repeats),
                sig.Divisor.of(items),
                self.history.position(step),
                Purpose.TURN.domain(),
            )
            sources = sig.Sources(nodes, root, done + skip, self._any_in_order)
            self._launch(Drawn(out, keys), seed, own.for_kernel(zero), steps, sources, table)
            step = stop
        return drawn

    def steps(self, seed: int, first: int, count: int) -> tuple[Tensor, Array]:
        """Return the indices of all ranks in some steps of one size, and where each step ends."""
        slots = self.schedule.sizes.at(first)[0] * self.repeats
        indices, ends = self.indices(seed, self.draw(seed, first, RankSlice(0, 1, 1), count * slots))
        return indices, np.arange(1, count + 1) * slots if ends is None else ends[slots - 1 :: slots]

    def draw_remainder(self, seed: int, source: int, laps: Laps, first: int, count: int) -> Drawn:
        """Queue some of the items that remain of a source's lap, as they would come if nothing changed."""
        drawn, phase = self._empty(count), LapPhase(0, 0, laps, Pool())
        table = self.backend.upload(self._table([source], [[phase]]))
        positions = RankSlice(0, 1, 1).for_kernel()
        self._launch(drawn, seed, positions, sig.Steps(_ONE, _ONE), sig.Sources(None, LEAF, first), table)
        return drawn

    def draw_source(self, seed: int, source: int, step: int, first: int, count: int) -> Drawn | None:
        """Queue a source's items from number `first`, which come from `step` on; None if no table has all."""
        table, covered = self.lap_table(step)
        if covered <= self.schedule.events[-1] and first + count > self.history.given(source, covered):
            return None
        drawn, positions = self._empty(count), RankSlice(0, 1, 1).for_kernel()
        self._launch(
            drawn, seed, positions, sig.Steps(_ONE, _ONE), sig.Sources(None, LEAF | source, first), table
        )
        return drawn

    def row_ends(self, drawn: Drawn) -> tuple[Tensor, Tensor]:
        """Queue the running sums of some rows' sizes, and their patterns."""
        count = len(drawn.items)
        ends, patterns = self.backend.empty(count), self.backend.empty(count)
        self.backend.launch(sig.SizeRows(ends, patterns, drawn.items, self._plans()), count)
        self.backend.accumulate(ends)
        return ends, patterns

    def indices(self, seed: int, drawn: Drawn) -> tuple[Tensor, Array | None]:
        """Return the items' indices and, for rows, where each ends. That waits for this stream's own work."""
        if drawn.keys is None:
            return drawn.items, None
        ends, patterns = self.row_ends(drawn)
        found = self.backend.send_to_host(ends)()
        out, domain = self.backend.empty(int(found[-1])), Purpose.MEMBER.domain()
        kernel = sig.FillRows(
            out, ends, patterns, drawn.items, drawn.keys, len(ends), self._plans(), seed, domain
        )
        self.backend.launch(kernel, len(out), work=16 * len(out))
        return out, found

    def _plans(self) -> sig.BothPlans:
        return sig.BothPlans(self.usual.for_kernel, self.carried.for_kernel)

    def _empty(self, count: int) -> Drawn:
        return Drawn(self.backend.empty(count), self.backend.empty(count) if self.rule else None)

    def _launch(
        self,
        drawn: Drawn,
        seed: int,
        slots: sig.RankSlice,
        steps: sig.Steps,
        sources: sig.Sources,
        table: Tensor,
    ) -> None:
        laps, ids = (
            sig.Laps(table, seed, Purpose.MEMBER.domain()),
            (self.usual.for_kernel.ids, self.carried.for_kernel.ids),
        )
        count = drawn.items.numel()
        self.backend.launch(sig.DrawBlend(*drawn, slots, steps, sources, laps, *ids), count, work=16 * count)

    def _table(self, sources: Sequence[int], phases: Iterable[Sequence[LapPhase]]) -> Array:
        return self._lap_tables.build(sources, phases, self.usual.addresses, self.carried.addresses)

    def lap_table(self, step: int) -> tuple[Tensor, int]:
        """Return a table that serves a step, and the first step that it does not serve."""
        if self._laps is None or not self._laps[0] <= step < self._laps[1]:
            phases, stop = self.history.phases_from(step)
            self._laps = step, stop, self.backend.upload(self._table(range(len(self.names)), phases))
        return self._laps[2], self._laps[1]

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
    rule: Rule | None
    binds_early = True
    bytes_a_sample = 15

    @property
    def arrays(self) -> Sequence[UserArray]:
        return [array for source in self.detailed.values() for array in source.arrays]

    def bind(self, loading: Loading) -> BlendStream:
        return BlendStream(loading.backend, self)
