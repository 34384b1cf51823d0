"""Updates of rates, from the moment they are made until a lap is planned from them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array

ENTRY = np.dtype([("step", "<i8"), ("id", "<i8"), ("rate", "<f4")])
"""One sample's new rate on the host. It is a stored format."""
RATE_RULE = "be from 0 to 2^20"

Arrival = Callable[[], Tensor]
"""Returns a record of `kernels/rates.h`, once the current CUDA stream may read it."""


def record(backend: Backend, n: int, ids: Tensor, rates: Tensor) -> Arrival:
    """Check and copy an update on the current CUDA stream. On the CPU, a fault is raised at once."""
    words = backend.zeros(sig.FAULTS + 2 * ids.numel())
    kernel = sig.RecordUpdate(sig.Record(words, ids.numel()), ids, sig.Values.of(rates, real=True), n)
    backend.launch(kernel, ids.numel(), work=0)
    if not backend.queues_work:
        raise_fault(n, *words.numpy()[: sig.FAULTS].tolist())
    return backend.hand_over(words)


def raise_fault(n: int, bad_id: int, bad_key: int, note: str = "") -> None:
    if bad_id:
        raise ValueError(f"indices must be from 0 to {n - 1}; found {bad_id}{note}")
    if bad_key:
        rate = np.copysign(np.int64(abs(bad_key)).view(np.float64), bad_key)
        raise ValueError(f"rates must {RATE_RULE}, or NaN to leave one as it is; found {rate}{note}")


class UpdateLog:
    """The updates of the latest steps. Applying some of them again, in order, changes nothing."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._steps: dict[int, list[Arrival]] = {}  # ascending
        self.faults = backend.zeros(sig.FAULTS)
        """Those of the updates that were due to be applied."""

    @classmethod
    def of(cls, backend: Backend, n: int, entries: Array) -> UpdateLog:
        log = cls(backend)
        for step in np.unique(entries["step"]).tolist():
            own = entries[entries["step"] == step]
            rates = backend.upload(own["rate"].astype(np.float64)).view(torch.float64)
            log.add(step, record(backend, n, backend.upload(own["id"].copy()), rates))
        return log

    def add(self, step: int, update: Arrival) -> None:
        """Add an update to a step, or to the latest one that has any, if training has gone back since."""
        self._steps.setdefault(max(step, next(reversed(self._steps), step)), []).append(update)

    def forget(self, before: int) -> None:
        while self._steps and (oldest := next(iter(self._steps))) < before:
            del self._steps[oldest]

    def apply(self, rates: Tensor, after: float, until: float) -> bool:
        """Write the updates of the steps after one and until another. Return whether there were any."""
        due = self._between(after, until)
        for step in due:
            records = [_as_record(arrival()) for arrival in self._steps[step]]
            for clear in (True, False):
                for each in records:
                    self._backend.launch(sig.ApplyUpdate(rates, self.faults, each, clear), each.size, work=0)
        return bool(due)

    def entries(self, after: float, until: float) -> Array:
        """Return the entries that count, by step and then by id. Waits for the device."""
        parts = [np.empty(0, ENTRY)]
        for step in self._between(after, until):
            parts += _entries(step, (arrival().cpu().numpy() for arrival in self._steps[step]))
        found = np.concatenate(parts)
        found = found[np.lexsort((-found["rate"], found["id"], found["step"]))]
        largest = np.ones(len(found), bool)
        largest[1:] = (np.diff(found["id"]) != 0) | (np.diff(found["step"]) != 0)
        return found[largest]

    def _between(self, after: float, until: float) -> list[int]:
        """Return the steps that have updates. An update must not cost a look at all of a long `lag`."""
        if until <= after:
            return []
        steps = self._steps if until - after > len(self._steps) else range(int(after) + 1, int(until) + 1)
        return [step for step in steps if after < step <= until and step in self._steps]


def _as_record(words: Tensor) -> sig.Record:
    return sig.Record(words, (words.numel() - sig.FAULTS) // 2)


def _entries(step: int, records: Iterable[Array]) -> Iterable[Array]:
    for words in records:
        if not words[: sig.FAULTS].any():
            ids, rates = words[sig.FAULTS :].reshape(2, -1)
            entries = np.empty(len(ids), ENTRY)
            entries["step"], entries["id"], entries["rate"] = (
                step,
                ids,
                rates.astype(np.int32).view(np.float32),
            )
            yield entries[ids >= 0]
