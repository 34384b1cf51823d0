"""Telling whether results made elsewhere, by an earlier run or on another rank, are of the same job.

The evidence is of three kinds, cheapest first: the arguments, the digests, and checks. A check is the saved
result of one batch, which is computed again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusampler.analysis import batches, digests
from gpusampler.analysis.job import Job
from gpusampler.analysis.mapping import map_batch, map_span
from gpusampler.analysis.rank_group import RankGroup
from gpusampler.analysis.shards import Shard, describe
from gpusampler.formats.folder import Manifest, describe_metrics

_MOST_CHECKS = 8
_REPEATS = 8  # A random result can come out the same twice.
_TOLERANCE = 1e-4  # Above the noise between float32 kernels, and below most real changes.
_ROUNDING = 0.02  # What half precision on different hardware may explain.
_RULE = "every rank must analyze the whole of the same dataset in the same way"
_ADVICE = (
    "Give splits, shuffles and models the same seed on every rank; "
    "analyze(verify=False) allows a difference that is meant"
)
_log = logging.getLogger("gpusampler")


class FailedComparison(NamedTuple):
    """A reason not to trust saved results: either they are stale, or there is no telling whether they are."""

    reason: str
    is_stale: bool


def choose_checks(checks: Sequence[Shard], samples: int) -> list[Shard]:
    """Pick an even spread of 1 to 8 batches, which together hold at most about a quarter of `samples`."""
    count = min(_MOST_CHECKS, len(checks), max(1, samples // (4 * len(checks[0].span)))) if checks else 0
    return [checks[i * (len(checks) - 1) // max(1, count - 1)] for i in range(count)]


def compare_arguments(job: Job, saved: Manifest) -> str | None:
    """Say how the call that made a folder differs from this one, if it does."""
    if saved.samples != job.samples:
        return f"it is of {saved.samples} samples, and this dataset has {job.samples}"
    if saved.kinds != job.kinds:
        old, new = describe_metrics(saved.kinds), describe_metrics(job.kinds)
        return f"its metrics are {old}, and this call's are {new}"
    # Shards are in order of position, so until the end it costs nothing to take the ids from elsewhere.
    if saved.index_key != job.index_key and (saved.complete or job.index_key is not None):
        return f"its index_key is {saved.index_key!r}, and this call's is {job.index_key!r}"
    if saved.complete and saved.sample_indices != job.sample_indices_digest:
        return "it was made with other sample_indices"
    return None


def compare_contents(
    job: Job, saved: Mapping[str, str], current: Mapping[str, str], checks: Sequence[Shard], unchecked: str
) -> FailedComparison | None:
    """Compare the digests and repeat the checks of saved results. `unchecked` says why if there are none."""
    if label := digests.first_difference(saved, current):
        return FailedComparison(f"{label} has changed", True)
    for check in checks:
        fresh = map_batch(job, check.span)
        if change := _difference(job, check, fresh):
            if not _difference(job, fresh, map_batch(job, check.span)):
                return FailedComparison(change, True)
            cause = "that changes on every call (dropout, random masks?), so nothing can be checked"
            return FailedComparison(f"{change}; {cause}", False)
    return None if checks else FailedComparison(unchecked, False)


def compare_ranks(job: Job, ranks: RankGroup, saves: bool) -> None:
    """Raise on all ranks unless they made the same call on the same data."""
    call = {
        "len(dataset)": job.samples,
        "metrics": describe_metrics(dict(sorted(job.kinds.items()))),
        "batch_size": job.batch_size,
        "index_key": job.index_key,
        "sample_indices": job.sample_indices_digest,
        "out": "a folder" if saves else None,
        "verify": job.verify,
    }
    calls = ranks.gather(lambda: call)
    for rank, other in enumerate(calls):
        for key, value in calls[0].items():
            if other[key] != value:
                raise ValueError(f"{_RULE}, but {key} is {value} on rank 0 and {other[key]} on rank {rank}")
    if not job.verify or ranks.size == 1:
        return
    found = ranks.gather(digests.of_dataset, job.dataset)
    for rank, own in enumerate(found):
        if label := digests.first_difference(
            digests.host_independent(found[0]), digests.host_independent(own)
        ):
            raise ValueError(f"{_RULE}, but {label} differs between rank 0 and rank {rank}. {_ADVICE}")
    covers_no_data = all(label.endswith(".indices") for label in found[0])
    if covers_no_data or any(own != found[0] for own in found):
        # One worker, if any: a dataset may open files on first use, which a later fork must not inherit.
        _compare_first_batch(dataclasses.replace(job, num_workers=min(job.num_workers, 1)), ranks)


def _compare_first_batch(job: Job, ranks: RankGroup) -> None:
    span = range(min(job.batch_size, job.samples))
    with contextlib.closing(batches.load(job, itertools.repeat(span, 1 + _REPEATS), seed=0)) as loaded:
        results = ranks.gather(lambda: map_span(job, span, loaded)[0])
        odd = [rank for rank, own in enumerate(results) if _difference(job, results[0], own)]
        if not odd:
            return
        again = (map_span(job, span, loaded)[0] for _ in range(_REPEATS))
        is_random = any(ranks.gather(any, (_difference(job, results[ranks.rank], own) for own in again)))
    far = [rank for rank in odd if _difference(job, results[0], results[rank], _ROUNDING)]
    finding = f"rank 0 and rank {(far or odd)[0]} get different results for {describe(span)}"
    if far and not is_random:
        raise ValueError(f"{_RULE}, but {finding}. {_ADVICE}")
    if ranks.rank == 0:
        cause = "the results change on every call" if is_random else "rounding may explain that"
        _log.warning("Cannot tell whether the ranks hold the same data: %s, but %s", finding, cause)


def _difference(job: Job, old: Shard, new: Shard, tolerance: float = _TOLERANCE) -> str | None:
    """Say how two results for one batch differ, if they do. Floats may be off by the share `tolerance`."""
    where = describe(old.span)
    if job.index_key is not None and not np.array_equal(np.asarray(old.ids), np.asarray(new.ids)):
        return f"the {job.index_key!r} field of {where} has changed"
    for name, values in old.values.items():
        if (row := _first_unequal(values, new.values[name], tolerance)) is not None:
            return (
                f"metric {name!r} gave {values[row]} for sample {old.span[row]}, "
                f"and now gives {new.values[name][row]}"
            )
    for name, before in old.totals.items():
        now = new.totals[name]
        if before.shape != now.shape or _first_unequal(before.ravel(), now.ravel(), tolerance) is not None:
            return f"metric {name!r} now gives another sum for {where}"
    return None


def _first_unequal(old: NDArray[Any], new: NDArray[Any], tolerance: float) -> int | None:
    if old.dtype.kind == "f" and new.dtype.kind == "f":
        old, new = old.astype(np.float64), new.astype(np.float64)
        sizes = np.abs(old[np.isfinite(old)])
        typical = np.median(sizes) if len(sizes) else 0.0  # Values near zero carry the noise of larger terms.
        unequal = ~np.isclose(new, old, rtol=tolerance, atol=tolerance * typical / 10)
    else:
        unequal = old != new
    return int(unequal.argmax()) if unequal.any() else None
