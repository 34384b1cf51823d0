"""What `DataAnalyzer`'s `custom_*` hooks share with the steps that they leave in place.

A hook may replace any one step, so the others must use DeepSpeed's objects and intermediate files. In
`save_path/<metric>/worker<w>_thread<t>/`, these are `<metric>_sample_to_metric` and one
`<metric>_metric_to_sample_<value>.csv` of ids for each value, or `<metric>_metric_value` for a total.
Without hooks, none of this is used.
"""

from __future__ import annotations

import glob
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpusampler.analysis import totals
from gpusampler.analysis.shards import Shard, describe
from gpusampler.deepspeed.analyzer_files import check_whole_values, group_by_value
from gpusampler.formats.indexed import IndexedFile, indexed_exists, write_indexed


class Builder:
    """Stands in for DeepSpeed's `MMapIndexedDatasetBuilder`."""

    def __init__(self, name: str, dtype: Any) -> None:
        self._name = name
        self._dtype = dtype
        self._values: list[NDArray[Any]] = [np.empty(0, np.int64)]
        self._sizes: list[NDArray[Any]] = [np.empty(0, np.int64)]

    def add_rows(self, values: NDArray[Any], sizes: Any) -> None:
        check_whole_values(self._name, values, lambda _: "a row from a hook")
        self._values.append(values.astype(np.int64).ravel())
        self._sizes.append(np.asarray(sizes))

    def add_item(self, row: Any) -> None:
        values = torch.as_tensor(row, device="cpu").numpy()
        self.add_rows(values, [values.size])

    add_item_numpy = add_item

    def add_items(self, rows: Iterable[Any]) -> None:
        for row in rows:
            self.add_item(row)

    def end_document(self) -> None:
        """Do nothing: the analyzer's files are one document each."""

    def finalize(self, index_file: str) -> None:
        """Write the rows, in the declared dtype if they fit in it."""
        values = np.concatenate(self._values)
        declared = values.astype(self._dtype)
        fits = declared.dtype.kind in "iu" and np.array_equal(declared, values)
        write_indexed(index_file, declared if fits else values, np.concatenate(self._sizes))


def begin(folder: Path, name: str, kind: str, dtype: Any) -> dict[str, Any]:
    """Return one metric's entry of `metric_results`."""
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "total":
        return {"metric_value": None, "metric_value_fname": str(folder / f"{name}_metric_value")}
    return {
        "sample_to_metric_fname": str(folder / f"{name}_sample_to_metric"),
        "sample_to_metric_builder": Builder(name, dtype),
        "metric_to_sample_fname": str(folder / f"{name}_metric_to_sample"),
        "metric_to_sample_dict": defaultdict(list),
    }


def update(state: dict[str, Any], name: str, shard: Shard) -> None:
    """Add a shard, whose `ids` are its samples' or `None` for its positions, to a metric's entry."""
    if name in shard.totals:
        total = totals.finish(name, torch.from_numpy(shard.totals[name])).long()
        state["metric_value"] = total if state["metric_value"] is None else state["metric_value"] + total
        return
    values, builder = shard.values[name].astype(np.int64), state["sample_to_metric_builder"]
    if isinstance(builder, Builder):
        builder.add_rows(values, np.ones(len(values), np.int64))
    else:  # DeepSpeed's own, from `custom_map_init`.
        builder.add_items(values[:, None])
    order, distinct, starts = group_by_value(values)
    ids = order + shard.span.start if shard.ids is None else shard.ids[order]
    for value, members in zip(distinct.tolist(), np.split(ids, starts[1:]), strict=True):
        state["metric_to_sample_dict"][value] += members.tolist()


def end(state: Mapping[str, Any], dtype: Any) -> None:
    """Write a metric's entry to its intermediate files."""
    if "metric_value" in state:
        if state["metric_value"] is not None:
            builder = Builder(Path(state["metric_value_fname"]).name.removesuffix("_metric_value"), dtype)
            builder.add_item(state["metric_value"])
            builder.finalize(state["metric_value_fname"] + ".idx")
        return
    state["sample_to_metric_builder"].end_document()
    state["sample_to_metric_builder"].finalize(state["sample_to_metric_fname"] + ".idx")
    for value, ids in state["metric_to_sample_dict"].items():
        if ids:
            with open(f"{state['metric_to_sample_fname']}_{value}.csv", "a") as file:
                file.write(",".join(str(int(id_)) for id_ in ids) + "\n")


def clear(folder: Path, name: str) -> None:
    """Remove a metric's intermediate files from one thread's folder."""
    for kind in ("sample_to_metric.*", "metric_to_sample_*.csv", "metric_value.*"):
        for file in list(folder.glob(f"{glob.escape(name)}_{kind}")):
            file.unlink(missing_ok=True)


def read(folder: Path, name: str, kind: str, span: range) -> Shard | None:
    """Return what the intermediate files say of the samples in `span`, or `None` if there are none."""
    if kind == "total":
        if not indexed_exists(path := folder / f"{name}_metric_value"):
            return None
        total = torch.from_numpy(IndexedFile(path).values.astype(np.int64))
        return Shard(span, None, {}, {name: totals.start(total).numpy()})
    values, ids = [], []
    for file in folder.glob(f"{glob.escape(name)}_metric_to_sample_*.csv"):
        try:
            ids.append(np.array(file.read_text().replace(",", " ").split(), np.int64))
            values.append(np.full(len(ids[-1]), int(file.stem.rpartition("_")[2]), np.int64))
        except (ValueError, OverflowError) as error:
            raise ValueError(
                f"{file}: its name must end in an integer, and it must hold ids: {error}"
            ) from None
    if not ids:
        return None
    if (count := sum(map(len, ids))) != len(span):
        raise ValueError(
            f"{folder}: the hooks must record one value for each of {describe(span)}; found {count}"
        )
    return Shard(span, np.concatenate(ids), {name: np.concatenate(values)}, {})
