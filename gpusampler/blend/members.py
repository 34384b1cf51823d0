"""A source's members: its kept samples, sorted by the step that admits them, and planned into rows."""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.blend.laps import Pool
from gpusampler.items.rule import RowPlan, Rule, TokenBudget
from gpusampler.schedules import MAX_STEP
from gpusampler.streams.sorting import gather, keep_unflagged, sort_by_stage, sort_ids

NEVER = MAX_STEP + 1
"""The step of a last cluster, of samples that the schedules never admit."""


class Keys(NamedTuple):
    """Our own copy of a source's lengths or labels, and the range of their keys."""

    values: sig.Values
    least: int
    most: int


class Plan(NamedTuple):
    """Rows whose samples are counted in another order than the ids have.

    Those before `cell_ends[i]`, and no earlier end, stand `shifts[i]` further on among the ids.
    """

    rows: RowPlan
    cell_ends: Array
    shifts: Array


class Members(NamedTuple):
    """What the host knows of them. From `steps[i]` on, the pool is `pools[i]`; `everything` is all of them.

    `bounds` are where the clusters end, and `identities` recognises the plan of each pool, by its samples.
    """

    steps: Sequence[int]
    pools: Sequence[Pool]
    everything: Pool
    bounds: Sequence[int]
    identities: dict[int, str] | None = None

    @classmethod
    def of_all(cls, size: int) -> Members:
        pool = Pool.of_samples(size)
        return cls((0,), (pool,), pool, (size,))

    def pool_at(self, step: int) -> Pool:
        stage = bisect.bisect_right(self.steps, step)
        return self.pools[stage - 1] if stage else Pool()


class Arranged(NamedTuple):
    """Members, with what goes to the device: their ids, which are 0, 1 and so on if None, and their plans."""

    members: Members
    ids: Tensor | None = None
    plans: Sequence[Plan] = ()


def arrange(
    backend: Backend,
    size: int,
    kept: Tensor | None,
    stages: tuple[Tensor, Sequence[int]] | None,
    rule: Rule | None,
    keys: Keys | None,
    *,
    later_laps: bool = True,
) -> Arranged:
    """Sort the `kept` ids of `size` samples by cluster, then by their `keys`, and plan their rows. Waits.

    `stages` is each sample's stage, and the step at which each stage begins. Without it, all are there at 0.
    `later_laps` says whether the members serve more than the lap under way.
    """
    ids, count = kept, size if kept is None else len(kept)
    if not count:
        return Arranged(Members.of_all(0))
    keys = keys if rule else None
    if keys:
        ids = sort_ids(backend, keys.values, keys.least, keys.most, ids)
    steps, bounds = [0], [count]
    if stages:
        ids, sizes = sort_by_stage(backend, stages[0], len(stages[1]), ids)
        steps = [step for step, each in zip(stages[1], sizes, strict=True) if each]
        bounds = np.cumsum([each for each in sizes if each]).tolist()
    if rule is None:
        pools = [Pool.of_samples(end) for end in bounds]
        return Arranged(Members(steps, pools, pools[-1], bounds), ids)
    return _planned(rule, steps, bounds, *_cells(backend, ids, bounds, keys), later_laps)._replace(ids=ids)


def _cells(backend: Backend, ids: Tensor | None, bounds: list[int], keys: Keys | None) -> tuple[Array, Array]:
    """Return the histogram: where each stretch of one cluster and one key begins, and that key."""
    starts = np.array([0, *bounds[:-1]], np.int64)
    if keys is None or ids is None:
        return starts, np.zeros_like(starts)
    repeats = backend.empty(len(ids), torch.int16)
    backend.launch(sig.FlagRepeats(repeats, keys.values.of_ids(ids)), len(ids))
    changes = keep_unflagged(backend, repeats)
    starts = np.union1d(starts, backend.send_to_host(gather(backend, sig.Values.unsigned(changes)))())
    firsts = gather(backend, sig.Values.unsigned(ids), backend.upload(starts.copy()))
    return starts, backend.send_to_host(gather(backend, keys.values, firsts))()


def _planned(
    rule: Rule, steps: list[int], bounds: list[int], starts: Array, values: Array, later_laps: bool
) -> Arranged:
    """Plan each cluster alone, so that a pool is the first rows.

    Laps over all samples get a plan of their own.
    """
    counts, budget = np.diff(starts, append=bounds[-1]), isinstance(rule, TokenBudget)
    cuts = np.searchsorted(starts, [0, *bounds]).tolist()
    plans, pools, identities = [], [Pool()], {}
    identity = hashlib.sha256(rule._identity().encode())
    for step, low, high, end in zip(steps, cuts, cuts[1:], bounds, strict=False):
        own_values, own_counts, before = values[low:high], counts[low:high], pools[-1]
        items, shown = before.items, before.shown + end - before.samples
        if step != NEVER:
            rows = rule._plan(own_values, own_counts)
            plans.append(
                Plan(rows._replace(group=rows.group + before.samples), np.array([end]), np.array([0]))
            )
            items += int(rows.rows.sum())
            shown = before.shown + int(np.repeat(rows.rows, rows.entries) @ rows.count)
        tokens = before.tokens + int(own_values @ own_counts) * budget
        pools.append(Pool(end, items, shown, tokens, 0, items))
        identity.update(
            np.concatenate([[high - low], own_counts, own_values * budget]).astype("<i8").tobytes()
        )
        identities[end] = identity.hexdigest()
    if budget and later_laps and (len(bounds) > 1 or steps[0] == NEVER):
        by_value = np.argsort(values, kind="stable")
        values, counts = values[by_value], counts[by_value]
        firsts, ends = np.flatnonzero(np.diff(values, prepend=-1)), counts.cumsum()
        rows = rule._plan(values[firsts], np.add.reduceat(counts, firsts))
        if steps[-1] != NEVER:
            plans.append(Plan(rows, ends, starts[by_value] - (ends - counts)))
        pools[-1] = pools[-1]._replace(lap_first=pools[-1].items, lap_items=int(rows.rows.sum()))
        identities[bounds[-1]] += " and whole"
    return Arranged(Members(steps, pools[1:], pools[-1], bounds, identities), None, plans)
