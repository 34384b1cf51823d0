"""Computing saved batches again, to see whether the data and the metrics are still the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusampler.analysis.job import Job
from gpusampler.analysis.mapping import map_batch
from gpusampler.analysis.shards import Shard, describe

_MOST = 8
_TOLERANCE = 1e-4  # Above the noise between float32 kernels, and below most real changes.


def choose(checks: Sequence[Shard], samples: int) -> list[Shard]:
    """Pick an even spread of 1 to 8 batches, about a quarter at most of the `samples` they vouch for."""
    count = min(_MOST, len(checks), max(1, samples // (4 * len(checks[0].span))))
    return [checks[i * (len(checks) - 1) // max(1, count - 1)] for i in range(count)]


def find_change(job: Job, checks: Sequence[Shard]) -> tuple[str, bool] | None:
    """Return how a batch differs from what was saved, and whether it differs every time; else `None`."""
    for saved in checks:
        fresh = map_batch(job, saved.span)
        if change := difference(job, saved, fresh):
            return change, difference(job, fresh, map_batch(job, saved.span)) is not None
    return None


def difference(job: Job, old: Shard, new: Shard, tolerance: float = _TOLERANCE) -> str | None:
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
