"""The index files that DeepSpeed's analyzers leave in `save_path/<metric>/`, which its sampler reads."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..analysis.shards import Shard, describe
from ..formats.atomic import sync_folder
from ..formats.indexed import write_indexed

Rows = tuple[NDArray[Any], NDArray[Any]]  # All rows' values, and each row's length.


def check_whole(shard: Shard) -> None:
    """Refuse floats that the files cannot hold."""
    sums = {name: pair[0] + pair[1] for name, pair in shard.totals.items() if pair.dtype.kind == "f"}
    for name, values in (shard.values | sums).items():
        if values.dtype.kind != "f":
            continue
        flat = np.ravel(values).astype(np.float64)
        if (bad := (flat != np.floor(flat)) | (np.abs(flat) >= 2.0**63)).any():
            row = int(bad.argmax())
            where = describe(shard.span if name in sums else shard.span[row : row + 1])
            raise ValueError(
                f"metric {name!r} must give whole numbers, since DeepSpeed's files hold only integers; found "
                f"{flat[row]} for {where}. Scale and round it, or use gpusampler.analyze and "
                "gpusampler.CurriculumSampler, which take floats"
            )


def narrowest(values: NDArray[Any]) -> NDArray[Any]:
    """Return whole numbers in the smallest dtype that holds them: unsigned, unless one is negative."""
    low, high = (int(values.min()), int(values.max())) if values.size else (0, 0)
    return values.astype(np.min_scalar_type(high if low >= 0 else min(low, -high - 1)))


def group_by_value(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the stable order of `values`, the distinct ones, ascending, and where each starts in it."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    return order, ordered[starts], starts


def write_total(save_path: Path, name: str, total: NDArray[Any]) -> None:
    """Write the file of an `accumulate_value_over_samples` metric."""
    _replace(save_path / name, iter([("metric_value", (narrowest(total.ravel()), np.array([total.size])))]))


def write_per_sample(save_path: Path, name: str, values: NDArray[Any], ids: NDArray[Any] | None) -> None:
    """Write the files of a `single_value_per_sample` metric, listing ties in the order of `ids`."""
    _replace(save_path / name, _per_sample_rows(narrowest(values), ids))


def _per_sample_rows(values: NDArray[Any], ids: NDArray[Any] | None) -> Iterator[tuple[str, Rows]]:
    samples = len(values)
    yield "sample_to_metric", (values, np.ones(samples, np.int32))
    order, distinct, starts = group_by_value(values if ids is None else values[ids])
    ranked = narrowest(order if ids is None else ids[order])
    yield "index_to_metric", (distinct, np.ones(len(distinct), np.int32))
    yield "index_to_sample", (ranked, np.diff(starts, append=samples))
    merged = starts[:: max(1, len(distinct) // 100)]
    yield "index_to_sample_percentile_merged", (ranked, np.diff(merged, append=samples))


def _replace(folder: Path, pairs: Iterator[tuple[str, Rows]]) -> None:
    """Write every pair aside before any old one goes, and never leave old and new ones readable together."""
    aside = folder / f".new-{secrets.token_hex(8)}"
    aside.mkdir(parents=True)
    try:
        for suffix, rows in pairs:
            write_indexed(aside / f"{folder.name}_{suffix}", *rows)
    except BaseException:
        shutil.rmtree(aside, ignore_errors=True)
        raise
    indexes = list(aside.glob("*.idx"))
    for index in indexes:
        (folder / index.name).unlink(missing_ok=True)
    for file in [*aside.glob("*.bin"), *indexes]:
        os.replace(file, folder / file.name)
    aside.rmdir()
    sync_folder(folder)
