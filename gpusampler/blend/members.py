"""A source's members: its kept samples, sorted by the step that admits them, and planned into rows."""

from __future__ import annotations

import bisect
import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.backends.narrow import narrow_columns
from gpusampler.blend.digests import IdDigests
from gpusampler.blend.laps import Pool
from gpusampler.items.base import Histogram, Items, Plan
from gpusampler.items.rows import running
from gpusampler.schedules import MAX_STEP
from gpusampler.streams.columns import Column
from gpusampler.streams.sorting import gather, keep_unflagged, sort_by_stage, sort_ids

NEVER = MAX_STEP + 1
"""The step of a last cluster, of samples that the schedules never admit."""


class Keys(NamedTuple):
    """Our own copy of a source's lengths or labels, each less `base`, and the range of that copy.

    A copy of one value stands for all samples.
    """

    values: sig.Values
    least: int
    most: int
    base: int = 0


class Members(NamedTuple):
    """What the host knows of them. From `steps[i]` on, the pool is `pools[i]`. `everything` is all."""

    steps: Sequence[int]
    pools: Sequence[Pool]
    everything: Pool
    identities: dict[int, str] | None = None
    """What recognises the plan of each pool, by its samples."""
    clash: float = 0.0
    """The chance that two of their items have one label."""
    digests: IdDigests | None = None
    """None if their ids are 0, 1 and so on, and so are not stored."""
    first_id: int = 0
    first_item: int = 0
    """The addresses that a `Store` has given them."""

    @classmethod
    def of_all(cls, size: int) -> Members:
        pool = Pool.of_samples(size)
        return cls((0,), (pool,), pool)

    def pool_at(self, step: int) -> Pool:
        stage = bisect.bisect_right(self.steps, step)
        return self.pools[stage - 1] if stage else Pool()


class Arranged(NamedTuple):
    """Members, with what goes to the device: their ids, and the rows and the words of each of their plans."""

    members: Members
    ids: Tensor | None = None
    plans: Sequence[tuple[int, Array]] = ()
    warnings: Sequence[str] = ()


def own_copy(backend: Backend, column: Column, least: int, most: int) -> Keys:
    """Copy how far each key lies above `least`, cut off at `most`, in as few bytes as will do."""
    values, n = column.values.of_ids(None), len(column.values.data)
    if most - least < 2**16:
        narrow = backend.empty(n, torch.int16)
        backend.launch(sig.Digits(narrow, values, least, most - least, 0, 16), n)
        return Keys(sig.Values.unsigned(narrow), 0, most - least, least)
    keys = gather(backend, values).clamp_(least, most)
    if most - least < 2**31:
        return Keys(sig.Values.of(keys.sub_(least).int()), 0, most - least, least)
    return Keys(sig.Values.of(keys), least, most)


def arrange(
    backend: Backend,
    size: int,
    kept: Tensor | None,
    stages: tuple[Tensor, Sequence[int]] | None,
    items: Items,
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
    if keys and len(keys.values.data) == size:
        ids = sort_ids(backend, keys.values, keys.least, keys.most, ids)
    steps, bounds = [0], [count]
    if stages:
        ids, sizes = sort_by_stage(backend, stages[0], len(stages[1]), ids)
        steps = [step for step, each in zip(stages[1], sizes, strict=True) if each]
        bounds = np.cumsum([each for each in sizes if each]).tolist()
    if items.reads:
        arranged = _planned(items, steps, bounds, *_cells(backend, ids, size, bounds, keys), later_laps)
    else:
        pools = [Pool.of_samples(end) for end in bounds]
        arranged = Arranged(Members(steps, pools, pools[-1]))
    return arranged._replace(
        members=arranged.members._replace(digests=None if ids is None else IdDigests()), ids=ids
    )


def _cells(
    backend: Backend, ids: Tensor | None, size: int, bounds: list[int], keys: Keys | None
) -> tuple[Array, Array]:
    """Return where each *cell*, a stretch of one cluster and one length or label, begins, and that value."""
    starts = np.array([0, *bounds[:-1]], np.int64)
    if keys is None or ids is None or len(keys.values.data) < size:
        return starts, np.full_like(starts, keys.most + keys.base if keys else 0)
    repeats = backend.empty(len(ids), torch.int16)
    backend.launch(sig.FlagRepeats(repeats, keys.values.of_ids(ids)), len(ids))
    backend.launch(sig.SetFlags(repeats, sig.Ids.of(backend.upload(starts)), value=0), len(starts))
    changes = gather(backend, sig.Values.unsigned(keep_unflagged(backend, repeats)))
    values = gather(backend, keys.values, gather(backend, sig.Values.unsigned(ids), changes))
    return backend.send_to_host(changes)(), backend.send_to_host(values)() + keys.base


def _planned(
    items: Items, steps: list[int], bounds: list[int], starts: Array, values: Array, later_laps: bool
) -> Arranged:
    """Plan each cluster alone, so that a pool is the first rows. Laps over all samples get one more plan."""
    counts = np.diff(starts, append=bounds[-1])
    cuts = itertools.pairwise(np.searchsorted(starts, [0, *bounds]).tolist())
    plans, pools, identities, warnings, clash = [], [Pool()], {}, list[str](), 0.0
    identity = hashlib.sha256(items.identity.encode())
    for step, end, (low, high) in zip(steps, bounds, cuts, strict=True):
        own, before = Histogram(values[low:high], counts[low:high]), pools[-1]
        plan = Plan(rows=0, shown=end - before.samples, columns=())
        if step != NEVER:
            plan = items.plan(own)
            plans.append(_stored(plan, np.array([end - before.samples]), np.array([before.samples])))
            warnings, clash = [*warnings, *plan.warnings], plan.clash
        rows, tokens = before.items + plan.rows, int(own.values @ own.counts) if items.budget else 0
        pools.append(Pool(end, rows, before.shown + plan.shown, before.tokens + tokens, lap_items=rows))
        described = np.concatenate([[high - low], own.counts, items.recognise(own.values)])
        identity.update(described.astype("<i8").tobytes())
        identities[end] = identity.hexdigest()
    if items.budget and later_laps and (len(bounds) > 1 or steps[0] == NEVER):
        by_value = np.argsort(values, kind="stable")
        values, counts = values[by_value], counts[by_value]
        firsts = np.flatnonzero(np.diff(values, prepend=-1))
        plan = items.plan(Histogram(values[firsts], np.add.reduceat(counts, firsts)))
        if steps[-1] != NEVER:
            plans.append(_stored(plan, counts, starts[by_value]))
        pools[-1] = pools[-1]._replace(lap_first=pools[-1].items, lap_items=plan.rows)
        identities[bounds[-1]] += " and whole"
    return Arranged(Members(steps, pools[1:], pools[-1], identities, clash), None, plans, warnings)


def _stored(plan: Plan, counts: Array, places: Array) -> tuple[int, Array]:
    """Return a plan's rows and words. It counts first `counts[0]` samples from `places[0]`, and so on."""
    return plan.rows, narrow_columns([running(counts), places, *plan.columns])
