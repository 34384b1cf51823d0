"""Stable sorts of sample ids on the device.

A GPU uses torch's sort where memory allows. Otherwise all is built from one counting sort of 16-bit keys,
which needs a tenth of the memory. Both give the same order.
"""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.streams.base import id_dtype

_SAMPLES_A_COUNTER = 8  # so that counters take 1 byte a sample
# On a GPU: the counters that stay in its cache, and the fewest threads that keep its memory busy.
_CACHED_COUNTERS, _BUSY_WORKERS = 3 << 20, 1 << 15
_SIGN_BIT = -(2**15)  # flipped, it makes 16 unsigned bits sort as torch's int16


class Counted(NamedTuple):
    """`sizes` says how many places have each key. The places are `sorted` already, or in `chunks`."""

    sizes: Tensor
    sorted: Tensor | None = None
    chunks: sig.Chunks | None = None


def count_keys(backend: Backend, keys: Tensor, columns: int) -> Counted:
    """Count 16-bit keys below `columns`."""
    n = len(keys)
    if n <= backend.largest_sort:
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            return _count_by_sorting(keys, columns)
    most = min(n // (_SAMPLES_A_COUNTER * columns), max(_CACHED_COUNTERS // columns, _BUSY_WORKERS))
    workers = max(1, min(backend.workers(n), most))
    counters = backend.zeros((workers + 1) * columns).view(workers + 1, columns)
    chunks = sig.Chunks(keys, n, -(-n // workers), counters, columns)
    backend.launch(sig.CountStages(chunks), workers, work=n)
    backend.accumulate(counters)
    return Counted(counters[-1], chunks=chunks)


def _count_by_sorting(keys: Tensor, columns: int) -> Counted:
    ascending, places = (keys ^ _SIGN_BIT).sort(stable=True)
    each_key = torch.arange(_SIGN_BIT, _SIGN_BIT + columns + 1, dtype=torch.int16, device=keys.device)
    return Counted(torch.searchsorted(ascending, each_key).diff(), places.int())


def place_sorted(
    backend: Backend, counted: Counted, out: Tensor, ids: Tensor | None = None, start: int = 0
) -> Tensor:
    """Fill `out` with the first of the counted places, or of the `ids` there, in the order of their keys.

    A `start` must be the count of key 0, whose part of `out` is then left alone. It uses up the counts.
    """
    if counted.sorted is not None:
        places = counted.sorted[start : len(out)]
        out[start:].copy_(places if ids is None else ids.index_select(0, places))
        return out
    chunks = counted.chunks
    assert chunks is not None
    starts = backend.zeros(chunks.columns)
    starts[1:].copy_(counted.sizes[:-1])
    backend.accumulate(starts)
    if start:
        starts[:1].fill_(-1)
    kernel = sig.PlaceIds(chunks, starts, sig.Ids.of(out), len(out), sig.Ids.of(ids))
    backend.launch(kernel, len(chunks.counters) - 1, work=chunks.n)
    return out


def sort_ids(
    backend: Backend, values: sig.Values, least: int, most: int, ids: Tensor | None = None
) -> Tensor:
    """Return some ids, by default all, in the order of their values. Equal values keep their order.

    `least` and `most` bound the values' keys. It never waits for the device.
    """
    n = len(values.data)
    count, bits = n if ids is None else len(ids), max(1, (most - least).bit_length())
    if count <= backend.largest_sort:
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            places = _narrow_keys(backend, values.of_ids(ids), count, least, most).sort(stable=True).indices
            return (places if ids is None else ids.index_select(0, places)).to(id_dtype(n))
    # Wide digits save passes, but every worker needs a counter for each value of a digit.
    widest = min(max((count // (_SAMPLES_A_COUNTER * backend.workers(count))).bit_length() - 1, 6), 16)
    widest = widest if bits <= widest else min(widest, 13)  # more places to write to than a cache holds
    width = -(-bits // -(-bits // widest))
    digits = backend.empty(count, torch.int16)
    for shift in range(0, bits, width):
        backend.launch(sig.Digits(digits, values.of_ids(ids), least, most - least, shift, width), count)
        ids = place_sorted(
            backend, count_keys(backend, digits, 1 << width), backend.empty(count, id_dtype(n)), ids
        )
    assert ids is not None
    return ids


def _narrow_keys(backend: Backend, values: sig.Values, count: int, least: int, most: int) -> Tensor:
    """Return keys in as few bytes as will do, since torch's sort makes a pass for each."""
    if most - least < 2**15:
        keys = backend.empty(count, torch.int16)
        backend.launch(sig.Digits(keys, values, least, most - least, 0, 16), count)
        return keys
    keys = backend.empty(count)
    backend.launch(sig.GatherKeys(keys, values), count)
    return keys.sub_(least).int() if most - least < 2**31 else keys


def sort_by_stage(
    backend: Backend, stage: Tensor, stages: int, ids: Tensor | None
) -> tuple[Tensor, list[int]]:
    """Return some ids, by default all, in the order of their stages, and how many each has. Waits."""
    counted = count_keys(backend, _at(backend, stage, ids), stages)
    sizes = counted.sizes.tolist()
    return place_sorted(backend, counted, backend.empty(sum(sizes), id_dtype(len(stage))), ids), sizes


def flag_all_but(backend: Backend, n: int, ids: Tensor | None, count: int) -> Tensor:
    """Return a flag for each of n samples, which is 1 except for the first `count` ids."""
    flags = backend.zeros(n, torch.int16)
    backend.launch(sig.SetFlags(flags, sig.Ids(), value=1), n)
    backend.launch(sig.SetFlags(flags, sig.Ids.of(ids), value=0), count)
    return flags


def keep_unflagged(backend: Backend, flags: Tensor, ids: Tensor | None = None) -> Tensor:
    """Return those of some ids, by default all, whose flag is 0 and not 1. They keep their order. Waits."""
    dtype = id_dtype(len(flags))
    if not len(flags if ids is None else ids):
        return backend.empty(0, dtype)
    counted = count_keys(backend, _at(backend, flags, ids), 2)
    return place_sorted(backend, counted, backend.empty(int(counted.sizes[0]), dtype), ids)


def gather(backend: Backend, values: sig.Values, ids: Tensor | None = None) -> Tensor:
    """Return the keys of some values, by default all, as int64."""
    out = backend.empty(len(values.data if ids is None else ids))
    backend.launch(sig.GatherKeys(out, values.of_ids(ids)), len(out))
    return out


def _at(backend: Backend, keys: Tensor, ids: Tensor | None) -> Tensor:
    """Return the 16-bit keys of some ids."""
    if ids is None:
        return keys
    out = backend.empty(len(ids), torch.int16)
    backend.launch(sig.Digits(out, sig.Values.unsigned(keys).of_ids(ids), 0, sig.MASK, 0, 16), len(ids))
    return out
