"""The index files that DeepSpeed's analyzers leave in `save_path/<metric>/`, which its sampler reads."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusampler.analysis.job import Job
from gpusampler.analysis.shards import Shard, describe
from gpusampler.formats.atomic import atomic_write, sync_folder
from gpusampler.formats.indexed import pair_paths, publish, staged_path, write_indexed

Rows = tuple[NDArray[Any], NDArray[Any]]  # All rows' values, and each row's length.

_DRAFT, _READY = ".new", ".ready"  # A metric's new files, while they are written and once all are whole.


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
    _replace(folder, _pairs(job.kinds[folder.name], _narrowest(values.ravel()), ids))


def _pairs(kind: str, values: NDArray[Any], ids: NDArray[Any] | None) -> Iterator[tuple[str, Rows]]:
    samples = len(values)
    if kind == "total":
        yield "metric_value", (values, np.array([samples]))
        return
    yield "sample_to_metric", (values, np.ones(samples, np.int32))
    order, distinct, starts = group_by_value(values if ids is None else values[ids])
    ranked = _narrowest(order if ids is None else ids[order])
    yield "index_to_metric", (distinct, np.ones(len(distinct), np.int32))
    yield "index_to_sample", (ranked, np.diff(starts, append=samples))
    merged = starts[:: max(1, len(distinct) // 100)]
    yield "index_to_sample_percentile_merged", (ranked, np.diff(merged, append=samples))


def newest(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Return where to read a pair so that it fits the metric's others, even after a reduce was killed."""
    index = pair_paths(path)[1]
    waiting = index.parent / _READY / index.name
    return waiting if waiting.is_file() else path


def _replace(folder: Path, pairs: Iterator[tuple[str, Rows]]) -> None:
    """Replace a metric's pairs as one: the old ones count until the draft is renamed, then the new ones.

    A folder takes one writer at a time.
    """
    _move_in(folder)
    draft = folder / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        for suffix, rows in pairs:
            write_indexed(draft / f"{folder.name}_{suffix}", *rows)
        os.replace(draft, folder / _READY)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    sync_folder(folder)
    _move_in(folder)


def _move_in(folder: Path) -> None:
    """Put the ready pairs, if any, in place. Each stays readable throughout, and a later call can go on."""
    ready = folder / _READY
    if not ready.is_dir():
        return
    for index in list(ready.glob("*.idx")):
        rows, (bin_path, idx_path) = index.with_suffix(".bin"), pair_paths(folder / index.name)
        staged_path(bin_path).unlink(missing_ok=True)
        try:
            os.link(rows, staged_path(bin_path))
        except OSError:  # A file system without hard links.
            with open(rows, "rb") as source, atomic_write(ready / "copy") as copy:
                shutil.copyfileobj(source, copy)
            os.replace(ready / "copy", staged_path(bin_path))
        os.replace(index, staged_path(idx_path))
    staged = [pair_paths(index.with_suffix("")) for index in folder.glob("*.idx.new")]
    sync_folder(folder)
    for _, idx_path in staged:  # DeepSpeed knows no staged pairs, and must never see old and new together.
        idx_path.unlink(missing_ok=True)
    for pair in staged:
        publish(*pair)
    shutil.rmtree(ready)
