"""Stable sorts of sample ids on the device, built from one counting sort of 16-bit keys."""

from __future__ import annotations

import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.streams.base import id_dtype

_SAMPLES_A_COUNTER = 8  # so that counters take 1 byte a sample
# On a GPU: the counters that stay in its cache, and the fewest threads that keep its memory busy.
_CACHED_COUNTERS, _BUSY_WORKERS = 3 << 20, 1 << 15


def count_keys(backend: Backend, keys: Tensor, columns: int) -> sig.Chunks:
    """Count 16-bit keys below `columns`, in each worker's chunk and those before. The last row has all."""
    n = len(keys)
    most = min(n // (_SAMPLES_A_COUNTER * columns), max(_CACHED_COUNTERS // columns, _BUSY_WORKERS))
    workers = max(1, min(backend.workers(n), most))
    counters = backend.zeros((workers + 1) * columns).view(workers + 1, columns)
    chunks = sig.Chunks(keys, n, -(-n // workers), counters, columns)
    backend.launch(sig.CountStages(chunks), workers, work=n)
    backend.accumulate(counters)
    return chunks


def place_sorted(backend: Backend, chunks: sig.Chunks, out: Tensor, ids: Tensor | None = None) -> Tensor:
    """Fill `out` with the first of the counted places, or of the `ids` there, in the order of their keys."""
    starts = backend.zeros(chunks.columns)
    starts[1:].copy_(chunks.counters[-1, :-1])
    backend.accumulate(starts)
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


def sort_by_stage(
    backend: Backend, stage: Tensor, stages: int, ids: Tensor | None
) -> tuple[Tensor, list[int]]:
    """Return some ids, by default all, in the order of their stages, and how many each has. Waits."""
    chunks = count_keys(backend, _at(backend, stage, ids), stages)
    sizes = chunks.counters[-1].tolist()
    return place_sorted(backend, chunks, backend.empty(chunks.n, id_dtype(len(stage))), ids), sizes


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
    chunks = count_keys(backend, _at(backend, flags, ids), 2)
    return place_sorted(backend, chunks, backend.empty(int(chunks.counters[-1, 0]), dtype), ids)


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
