"""`load_metric`: from a path to its reader, and from the reader's array to a tensor."""

from __future__ import annotations

import importlib.util
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpusampler.formats.arrays import check_shape, read_npy, read_npz, read_pt, read_safetensors
from gpusampler.formats.columns import FileColumn, check_indexes, choose
from gpusampler.formats.errors import BadFile, first_bytes, listing, reading
from gpusampler.formats.exact import to_tensor
from gpusampler.formats.folder import file_name, is_analysis_folder, metric_file, read_manifest
from gpusampler.formats.indexed import READY, IndexedFile, indexed_exists, read_sizes

_PARQUET = (".parquet", ".pq")
_ARROW = (".arrow", ".feather", ".ipc")
_SAVED_DATASET = (["state.json", "dataset_info.json"], ["dataset_dict.json"])
_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITED = (".csv", ".tsv", ".tab", ".txt", ".dat", "")
_PER_SAMPLE = "_sample_to_metric"  # how DeepSpeed's analyzer ends the names of its files
_TOTAL = "_metric_value"
_BY_VALUE = ("_index_to_metric", "_index_to_sample", "_index_to_sample_percentile_merged")


def load_metric(path: str | os.PathLike[str], column: str | None = None) -> torch.Tensor:
    """Return a file's values in row order, as a one-dimensional CPU tensor of the file's dtype.

    `path` is a `.npy`, `.npz` or `.pt` file, a folder that `analyze` wrote, or a `.bin`/`.idx` pair of
    DeepSpeed or Megatron. With the `tables` extra it can be a safetensors, Parquet, Arrow, Feather, CSV or
    JSON file, a folder of shards, or a folder of Hugging Face's `save_to_disk`. `column` names the column,
    array or metric, and is needed if several hold numbers.

    A `.npy` in this machine's byte order is mapped, not read. Writing to the tensor never changes the file.

    No value is ever dropped or guessed: a broken or ambiguous file is a `ValueError` that names the file,
    the row and the cause.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path; found {type(path).__name__}")
    if not isinstance(column, str | None):
        raise TypeError(f"column must be a name or None; found {column!r} ({type(column).__name__})")
    if not os.fspath(path):
        raise ValueError("path must not be empty")
    source = Path(os.path.expanduser(path))
    with reading(source):
        found = _read(source, column)
        values = found.values
        check_shape(values.shape)
        for warning in [*found.warnings, *check_indexes(found)]:
            warnings.warn(f"{source}: {warning}", stacklevel=2)
    if isinstance(values, torch.Tensor):
        return values.contiguous()
    if values.dtype.kind == "b" and values.view(np.uint8).max() > 1:
        raise ValueError(f"{source}: damaged: it holds booleans that are neither 0 nor 1")
    return to_tensor(np.require(values, requirements="W"))


def _read(path: Path, column: str | None) -> FileColumn:
    if path.is_dir():
        return _read_folder(path, column)
    start = first_bytes(path) if path.is_file() else b""
    if path.suffix == ".bin" and start.startswith(b"PK\3\4") and not indexed_exists(path):
        return read_pt(path, column)  # Hugging Face gives this suffix to files of torch.save
    if path.suffix in (".bin", ".idx") or (not path.exists() and indexed_exists(path)):
        return FileColumn(_read_indexed(path, column))
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    if not path.is_file():
        raise BadFile("it must be a regular file or a folder")

    suffix = path.suffix.lower()
    if reader := {".npy": _read_npy, ".npz": read_npz, ".pt": read_pt, ".pth": read_pt}.get(suffix):
        return reader(path, column)
    if suffix == ".safetensors":
        _require(path, "safetensors")
        return read_safetensors(path, column)
    if suffix in _PARQUET + _ARROW:
        _require(path, "pyarrow")
        from gpusampler.formats.arrow import read_table

        return read_table(path, column)
    inner = Path(path.stem).suffix.lower() if suffix == ".gz" else suffix
    if inner in _JSON + _DELIMITED:
        _require(path, "pyarrow", "charset_normalizer")
        from gpusampler.formats import delimited, json_files

        return (json_files.read_json if inner in _JSON else delimited.read_delimited)(path, column)
    raise BadFile(
        "the name must end in .npy, .npz, .pt, .safetensors, .bin, .idx, .parquet, .arrow, .feather, .csv, "
        f".tsv, .txt, .json or .jsonl; found {path.suffix!r}"
        + (", so save it as CSV" if suffix in (".xlsx", ".xls", ".ods") else "")
    )


def _require(path: Path, *modules: str, package: str = "'gpusampler[tables]'") -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ImportError(f"{path}: reading it needs {module}; run pip install {package}")


def _read_npy(path: Path, column: str | None) -> FileColumn:
    """Read a `.npy`. If it is a metric of an analysis, check it against that folder's manifest."""
    manifest = read_manifest(path.parent) if is_analysis_folder(path.parent) else None
    for name in manifest.kinds if manifest else ():
        if file_name(name) == path.name:
            return read_npy(metric_file(path.parent, name), None if column == name else column)
    return read_npy(path, column)


def _read_folder(folder: Path, column: str | None) -> FileColumn:
    if is_analysis_folder(folder):
        return read_npy(metric_file(folder, column), None)
    if any(all((folder / name).is_file() for name in names) for names in _SAVED_DATASET):
        _require(folder, "datasets", package="datasets")
        from gpusampler.formats.arrow import read_dataset

        return read_dataset(folder, column)

    # Spark and pyarrow hide their own files behind these two characters.
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "_")))
    for suffixes in (_PARQUET, _ARROW):
        if shards := [path for path in entries if path.suffix.lower() in suffixes and not path.is_dir()]:
            if nested := [path.name for path in entries if any(path.glob(f"*{shards[0].suffix}"))]:
                raise BadFile(f"it has more shards in {listing(nested)}, so the order of the rows is unknown")
            _require(folder, "pyarrow")
            from gpusampler.formats.arrow import read_tables

            return read_tables(shards, column)

    pairs = {path for below in ("", "*/") for path in folder.glob(f"{below}*{_PER_SAMPLE}.idx")}
    for ready in (*folder.glob(READY), *folder.glob(f"*/{READY}")):  # A killed reduce leaves its index here.
        if indexed_exists(index := ready.with_name(f"{ready.resolve().parent.name}{_PER_SAMPLE}.idx")):
            pairs.add(index)
    # Beside the final files lie those of each worker, in folders that are not named after a metric.
    if final := sorted(path for path in pairs if path.stem == path.resolve().parent.name + _PER_SAMPLE):
        names = [path.stem.removesuffix(_PER_SAMPLE) for path in final]
        with reading(path := final[choose(names, [True] * len(final), column)]):
            return FileColumn(_read_indexed(path, None))
    raise BadFile(
        "a folder must hold the output of analyze, DeepSpeed's analyzer or save_to_disk, or else shards; "
        f"found {listing([path.name for path in entries])}"
    )


def _read_indexed(path: Path, column: str | None) -> NDArray[Any]:
    """Read a metric of DeepSpeed's, which has one value a row, or else the lengths of a corpus's rows."""
    stem = path.stem if path.suffix in (".bin", ".idx") else path.name
    if column is not None:
        want_values = choose(["lengths", "values"], [True, True], column) == 1
    elif stem.endswith(_BY_VALUE):
        metric = stem[: stem.rindex("_index_to_")]
        raise BadFile(f"its rows are distinct values, not samples; load {metric}{_PER_SAMPLE} beside it")
    else:
        want_values = stem.endswith((_PER_SAMPLE, _TOTAL))

    if not want_values:
        sizes = read_sizes(path)
        check_shape(sizes.shape)
        if column is not None or (sizes != 1).any():
            return sizes
    file = IndexedFile(path)
    if len(file) > 1 and (odd := file.sizes != 1).any():
        row = int(odd.argmax())
        raise BadFile(f"row {row} holds {file.sizes[row]} values, and a metric has one a sample")
    return file.values
