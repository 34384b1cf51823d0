"""The index files that DeepSpeed's analyzers leave in `save_path/<metric>/`, which its sampler reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusampler.analysis.job import Job
from gpusampler.analysis.shards import Shard, describe
from gpusampler.formats.indexed import replace_pairs


def check_whole(shard: Shard) -> None:
    """Refuse floats that the files cannot hold."""
    for name, values in shard.values.items():
        check_whole_values(name, values, lambda row: describe(shard.span[row : row + 1]))
    for name, running in shard.totals.items():
        check_whole_values(name, running[0] + running[1], lambda _: describe(shard.span))


def check_whole_values(name: str, values: NDArray[Any], where: Callable[[int], str]) -> None:
    """Refuse a metric's values unless they are whole. `where` describes a place among them."""
    if values.dtype.kind != "f":
        return
    flat = np.ravel(values).astype(np.float64)
    if (bad := (flat != np.floor(flat)) | (np.abs(flat) >= 2.0**63)).any():
        row = int(bad.argmax())
        raise ValueError(
            f"metric {name!r} must give whole numbers, since DeepSpeed's files hold only integers; found "
            f"{flat[row]} for {where(row)}. Scale and round it, or use gpusampler.analyze and "
            "gpusampler.CurriculumSampler, which take floats"
        )


def _narrowest(values: NDArray[Any]) -> NDArray[Any]:
    """Return whole numbers in the smallest dtype that holds them: unsigned, unless one is negative."""
    low, high = (int(values.min()), int(values.max())) if values.size else (0, 0)
    return values.astype(np.min_scalar_type(high if low >= 0 else min(low, -high - 1)))


def group_by_value(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the stable order of `values`, the distinct ones, ascending, and where each starts in it."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    return order, ordered[starts], starts


def write_metric(job: Job, folder: Path, values: NDArray[Any], ids: NDArray[Any] | None = None) -> None:
    """Write the files of the metric that `folder` is named for. Ties are listed in the order of `ids`."""
    replace_pairs(folder, _pairs(folder.name, job.kinds[folder.name], _narrowest(values.ravel()), ids))


def _pairs(name: str, kind: str, values: NDArray[Any], ids: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name of each of a metric's pairs, the values of all its rows, and the length of each row."""
    samples = len(values)
    if kind == "total":
        yield f"{name}_metric_value", values, [samples]
        return
    yield f"{name}_sample_to_metric", values, np.ones(samples, np.int32)
    order, distinct, starts = group_by_value(values if ids is None else values[ids])
    ranked = _narrowest(order if ids is None else ids[order])
    yield f"{name}_index_to_metric", distinct, np.ones(len(distinct), np.int32)
    yield f"{name}_index_to_sample", ranked, np.diff(starts, append=samples)
    merged = starts[:: max(1, len(distinct) // 100)]
    yield f"{name}_index_to_sample_percentile_merged", ranked, np.diff(merged, append=samples)
