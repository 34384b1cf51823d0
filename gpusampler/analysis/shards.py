"""The results for a span of positions, and the `.npz` files that hold them.

A file has one array, `header`, of JSON text: a note of the writer's, and each shard's span and metric names.
Shard i's arrays are `i.ids`, `i.values.j` and `i.totals.j`, where j counts those names. All are in C order.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpusampler.analysis import totals
from gpusampler.formats.atomic import atomic_write

_VERSION = 1


@dataclass(frozen=True)
class Shard:
    """The results for the dataset's positions in `span`, on the host."""

    span: range
    ids: NDArray[np.int64] | None  # from the batches' id field, if they have one
    values: dict[str, NDArray[Any]]  # one for each position
    totals: dict[str, NDArray[Any]]  # running sums

    @property
    def kinds(self) -> dict[str, str]:
        """The kind of each metric, as a job and a manifest list them."""
        return dict.fromkeys(self.values, "per_sample") | dict.fromkeys(self.totals, "total")

    def only(self, name: str) -> Shard:
        """Return the part that belongs to one metric."""
        if name in self.totals:
            return Shard(self.span, None, {}, {name: self.totals[name]})
        return Shard(self.span, self.ids, {name: self.values[name]}, {})


def describe(span: range) -> str:
    """Name a span of positions in a message."""
    return f"sample {span.start}" if len(span) == 1 else f"samples {span.start} to {span.stop - 1}"


def check_same_id_source(first: range, first_has_ids: bool, later: range, later_has_ids: bool) -> None:
    """Refuse a dataset of which only a part has the id field."""
    if first_has_ids != later_has_ids:
        has, lacks = (first, later) if first_has_ids else (later, first)
        raise ValueError(
            f"every batch or none must have the id field; it is there for {describe(has)} and not for "
            f"{describe(lacks)}. Pass index_key=None to ignore it"
        )


def add_totals(sums: dict[str, NDArray[Any]], shard: Shard) -> None:
    """Add a shard's totals to the running `sums`."""
    for name, running in shard.totals.items():
        if name in sums:
            pair = torch.from_numpy(sums[name]), torch.from_numpy(running)
            running = totals.add(name, *pair, describe(shard.span)).numpy()
        sums[name] = running


def join(shards: Sequence[Shard]) -> Shard:
    """Make one shard of several that follow each other."""
    first = shards[0]
    sums: dict[str, NDArray[Any]] = {}
    for shard in shards:
        check_same_id_source(first.span, first.ids is not None, shard.span, shard.ids is not None)
        add_totals(sums, shard)
    ids = [shard.ids for shard in shards if shard.ids is not None]
    return Shard(
        range(first.span.start, shards[-1].span.stop),
        np.concatenate(ids) if ids else None,
        {name: np.concatenate([shard.values[name] for shard in shards]) for name in first.values},
        sums,
    )


def write_shards(path: Path, shards: Sequence[Shard], note: dict[str, Any]) -> None:
    """Write shards, and a note of plain data, to one file, whole or not at all."""
    entries = [[s.span.start, s.span.stop, list(s.values), list(s.totals)] for s in shards]
    header = json.dumps({"version": _VERSION, "note": note, "shards": entries})
    arrays: dict[str, Any] = {"header": np.frombuffer(header.encode(), np.uint8)}
    for i, shard in enumerate(shards):
        if shard.ids is not None:
            arrays[f"{i}.ids"] = shard.ids
        arrays.update({f"{i}.values.{j}": array for j, array in enumerate(shard.values.values())})
        arrays.update({f"{i}.totals.{j}": array for j, array in enumerate(shard.totals.values())})
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with atomic_write(path) as file:
        np.savez(file, **arrays)


def read_shards(path: Path) -> tuple[list[Shard], dict[str, Any]]:
    """Return what `write_shards` wrote, or no shards and an empty note if the file is absent or damaged."""
    if not path.is_file():
        return [], {}
    with open(path, "rb") as file:
        try:
            arrays = np.load(file, allow_pickle=False)
            header = json.loads(arrays["header"].tobytes()) if arrays.zip.testzip() is None else {}
            if header["version"] != _VERSION:
                return [], {}
            return [_shard(arrays, i, *entry) for i, entry in enumerate(header["shards"])], header["note"]
        except MemoryError:
            raise
        except Exception:  # Damage shows as any of a dozen errors, from zipfile, NumPy or json.
            return [], {}


def _shard(arrays: Any, i: int, start: int, stop: int, values: list[str], sums: list[str]) -> Shard:
    return Shard(
        range(start, stop),
        arrays.get(f"{i}.ids"),
        {name: arrays[f"{i}.values.{j}"] for j, name in enumerate(values)},
        {name: arrays[f"{i}.totals.{j}"] for j, name in enumerate(sums)},
    )
