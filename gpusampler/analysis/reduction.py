"""The reduce: put each shard's values in order of sample id, and add up the totals."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpusampler.analysis import totals
from gpusampler.analysis.job import Job
from gpusampler.analysis.shards import Shard, add_totals, check_same_id_source


class Reducer:
    """Takes shards, and gives the results once it has had every position."""

    def __init__(self, job: Job) -> None:
        self._samples = job.samples
        self.ids = SampleIds(job)
        self._values: dict[str, NDArray[Any]] = {}
        self._sums: dict[str, NDArray[Any]] = {}

    def add(self, shard: Shard) -> None:
        ids = self.ids.of(shard)
        places = slice(shard.span.start, shard.span.stop) if ids is None else ids
        for name, values in shard.values.items():
            held = self._values[name] if name in self._values else np.empty(self._samples, values.dtype)
            self._values[name] = held.astype(np.promote_types(held.dtype, values.dtype), copy=False)
            self._values[name][places] = values
        add_totals(self._sums, shard)

    def results(self) -> dict[str, NDArray[Any]]:
        sums = {name: totals.finish(name, torch.from_numpy(pair)) for name, pair in self._sums.items()}
        return self._values | {name: total.numpy() for name, total in sums.items()}


class SampleIds:
    """Decides each sample's id, and finds a bad one as soon as its shard arrives."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._first: tuple[range, bool] | None = None
        self._seen = np.zeros(job.samples, bool)
        self._warned = False

    def of(self, shard: Shard) -> NDArray[np.int64] | None:
        """Return the ids of a shard's samples, or `None` if they are its positions."""
        job, span = self._job, shard.span
        ids = None if job.index_key is None else shard.ids
        listed = None if job.sample_indices is None else job.sample_indices[span.start : span.stop]
        if self._first is None:
            self._first = (span, ids is not None)
            if ids is None and job.sample_indices is not None:
                advice = "Leave sample_indices out to number the samples by position"
                self._claim(job.sample_indices, 0, "sample_indices", advice)
        check_same_id_source(*self._first, span, ids is not None)
        if ids is not None:
            advice = "If the field is not what the training dataset's __getitem__ takes, pass index_key=None"
            self._claim(ids, span.start, f"the batch's {job.index_key!r} field", advice)
        self.warn_if_ambiguous(shard)
        return listed if ids is None else ids

    def warn_if_ambiguous(self, *shards: Shard) -> None:
        """Warn, once, if the shards' ids may not be the ones that the caller meant."""
        for shard in shards:
            if not self._warned and (warning := _id_warning(self._job, shard)):
                self._warned = True
                warnings.warn(warning, stacklevel=1)

    def _claim(self, ids: NDArray[np.int64], start: int, source: str, advice: str) -> None:
        """Mark ids as taken. With n of them in range and none twice, none can be missing either."""
        samples = self._job.samples
        bad, fault = (ids < 0) | (ids >= samples), "is out of range"
        if not bad.any():
            bad, fault = self._seen[ids], "came before"
            ordered = np.sort(ids)
            if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
                bad[np.flatnonzero(ids == repeated[0])[1]] = True
        if bad.any():
            row = int(bad.argmax())
            raise ValueError(
                f"sample ids must be each of 0 to {samples - 1} exactly once, but {source} gives {ids[row]} "
                f"at position {start + row}, which {fault}. {advice}"
            )
        self._seen[ids] = True


def _id_warning(job: Job, shard: Shard) -> str | None:
    key, start, stop = job.index_key, shard.span.start, shard.span.stop
    if key is None or (shard.ids is None and not job.chose_index_key):
        return None
    if shard.ids is None:
        return f"index_key is {key!r}, but the batches have no such field. If that is meant, pass None"
    if job.sample_indices is None and job.chose_index_key:
        return None
    others = np.arange(start, stop) if job.sample_indices is None else job.sample_indices[start:stop]
    row = int((shard.ids != others).argmax())
    if shard.ids[row] == others[row]:
        return None
    found = f"the batch's {key!r} field gives the id {shard.ids[row]} at position {start + row}"
    if job.sample_indices is not None:
        advice = "The field wins; pass index_key=None to use sample_indices"
        return f"{found}, and sample_indices gives {others[row]}. {advice}"
    return (
        f"{found}, so the results follow the field and not this dataset's order. If training reads this very "
        f"dataset, pass index_key=None; if it reads one in the field's order, pass index_key={key!r}"
    )
