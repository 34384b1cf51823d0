"""Where a whole run stands at the start of a step. It is plain numbers, and the same for every seed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpusampler.blend.laps import LapPlace, Pool
from gpusampler.blend.shares import SharePlace, tree_of


class Setting(NamedTuple):
    """What the schedules say about one step: its `items`, the weights, and each source's pool.

    `lap_pools` are those pools as the lap under way counts them, which differs if it was carried over.
    """

    items: int
    weights: tuple[int, ...]
    pools: Sequence[Pool]
    lap_pools: Sequence[Pool]
    in_order: Sequence[bool]


class Ledger(NamedTuple):
    """After `position` items of all sources, and before `step`.

    That step's setting is not in it yet, so editing it cannot change the ledger. Only skipped data is drawn
    under that setting first, and then `entered` is true.
    """

    step: int
    position: int
    shares: SharePlace
    laps: Sequence[LapPlace]
    entered: bool = False

    @classmethod
    def fresh(cls, sources: int) -> Ledger:
        return cls(0, 0, SharePlace((0,) * sources, (0,) * sources), [LapPlace()] * sources)

    def entering(self, setting: Setting) -> Ledger:
        each = zip(self.laps, setting.lap_pools, setting.pools, setting.in_order, strict=True)
        laps = [
            laps.admitting(lap_pool, in_order=in_order, idle=not pool.items) if laps.remainder else laps
            for laps, lap_pool, pool, in_order in each
        ]
        return Ledger(self.step, self.position, self.shares.with_weights(setting.weights), laps, True)

    def skipping(self, steps: int, setting: Setting) -> Ledger:
        """Count as seen the items of some steps, all of them under this step's setting."""
        entered, items = self.entering(setting), steps * setting.items
        tree, done = tree_of(entered.shares), entered.shares.done
        each = zip(entered.laps, tree.counts(done), tree.counts(done + items), setting.pools, strict=True)
        laps = [laps.after(after - before, pool) for laps, before, after, pool in each]
        return Ledger(
            self.step, self.position + items, entered.shares._replace(done=done + items), laps, True
        )
