"""The kernels of laps by rates."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array, raw_array
from gpusampler.backends.numpy import common
from gpusampler.backends.numpy.common import u32, u64

_TOP_BIT = u64(2**63)


def _fixed_point(rates: Array) -> Array:
    return (rates.view(np.float32) * np.float32(2**32)).astype(u64)


def _counts(accounts: sig.Accounts, stripes: Any, laps: int) -> Array:
    """Return how often each sample of some stripes comes in the next laps, in a row for each stripe."""
    assert accounts.credits is not None
    rates, credits = (
        raw_array(each).reshape(-1, sig.STRIPE)[stripes] for each in (accounts.rates, accounts.credits)
    )
    counts: Array = (credits + u64(laps) * _fixed_point(rates)) >> u64(32)
    return counts


def _parts(record: sig.Record) -> tuple[Array, Array, Array]:
    """Return a record's faults, ids and rates."""
    words = raw_array(record.words)
    return words[: sig.FAULTS], words[sig.FAULTS :][: record.size], words[sig.FAULTS + record.size :]


def record_update(k: sig.RecordUpdate, items: slice) -> None:
    faults, recorded_ids, recorded_rates = _parts(k.record)
    ids, key = raw_array(k.ids)[items], common.load_keys(k.rates, items)
    given = (ids != _TOP_BIT) & (np.abs(key) <= sig.INFINITE_KEY)
    in_range = (key >= 0) & (key <= np.float64(sig.LARGEST_RATE).view(np.int64))
    for fault, bad in enumerate([ids[(ids >= u64(k.n)) & (ids != _TOP_BIT)], key[given & ~in_range]]):
        faults[fault] = bad.view(u64).max(initial=faults[fault])
    with np.errstate(under="ignore"):
        narrow = np.where(in_range, key, 0).view(np.float64).astype(np.float32).view(u32)
    recorded_ids[items] = np.where(given, ids, _TOP_BIT)
    recorded_rates[items] = np.where(narrow >= 2**24, narrow, 0)


def apply_update(k: sig.ApplyUpdate, items: slice) -> None:
    faults, ids, rates = _parts(k.record)
    if faults.any():
        np.maximum(raw_array(k.faults), faults, out=raw_array(k.faults))
        return
    given = ids[items] != _TOP_BIT
    named = ids[items][given].view(np.int64)
    if k.clear:
        raw_array(k.rates)[named] = 0
    else:
        np.maximum.at(raw_array(k.rates), named, rates[items][given].astype(u32))


def move_credits(k: sig.MoveCredits, items: slice) -> None:
    if k.accounts.credits is None:
        credits = common.random_bits(k.seed, k.domain, common.numbers(items))[0]
    else:
        earned = u64(k.laps & sig.MASK) * _fixed_point(raw_array(k.accounts.rates)[items])
        credits = raw_array(k.accounts.credits)[items] + earned
    raw_array(k.out)[items] = credits.astype(u32)


def count_stripes(k: sig.CountStripes, items: slice) -> None:
    counts, (entries, samples) = _counts(k.accounts, items, k.laps), raw_array(k.out).reshape(2, -1)
    entries[items], samples[items] = counts.sum(axis=1), np.count_nonzero(counts, axis=1)


def draw_lap(k: sig.DrawLap, items: slice) -> None:
    entry = common.permuted(common.locate(k.rank_slice, items) // u64(k.repeats.value), *k.permutation)
    ends = raw_array(k.ends)[: k.stripes]
    stripe = np.searchsorted(ends, entry, side="right")
    running = _counts(k.accounts, stripe, 1).cumsum(axis=1)
    within = entry - (ends[stripe] - running[:, -1])
    k.out.numpy()[items] = sig.STRIPE * stripe + (running <= within[:, None]).sum(axis=1)
