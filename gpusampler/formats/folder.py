"""The folder that `analyze` writes.

    manifest.json   what was analysed, and whether the analysis is complete
    <name>.npy      one file for each metric
    checks.npz      a few batches' results, which a later run computes again before it reuses the folder
    .shards/        the work of an unfinished run

The manifest is written first, as incomplete, and again last. Only that second write makes the rest count.
"""

from __future__ import annotations

import json
import re
import unicodedata
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from gpusampler.formats.arrays import map_npy
from gpusampler.formats.atomic import atomic_write
from gpusampler.formats.errors import BadFile, ColumnNeeded

MANIFEST = "manifest.json"
CHECKS = "checks.npz"
SHARDS = ".shards"

_FORMAT = "gpusampler-analysis"
_VERSION = 1
_LARGEST_MANIFEST = 1 << 26
_LONGEST_FILE_NAME = 255
_UNSAFE = re.compile(r'[\x00-\x1f\x7f\ud800-\udfff/\\:*?"<>|%]|^\.')
_DTYPES = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"}


@dataclass(frozen=True)
class Result:
    """What the manifest of a complete analysis knows of one metric's file."""

    dtype: str
    shape: tuple[int, ...]
    crc32: int


@dataclass(frozen=True)
class Manifest:
    """The contents of `manifest.json`."""

    run: str  # a random name, which the run's shards and checks carry too
    samples: int
    kinds: dict[str, str]  # for each metric, "per_sample" or "total"
    index_key: str | None
    sample_indices: str | None  # their digest
    digests: dict[str, str]  # of the data, code and weights, by description
    results: dict[str, Result] = field(default_factory=dict)

    @property
    def complete(self) -> bool:
        return bool(self.results)


def is_analysis_folder(path: Path) -> bool:
    """Tell whether `analyze` wrote to `path`, even if it did not finish or the manifest is damaged."""
    if (path / SHARDS).is_dir() or (path / CHECKS).is_file():
        return True
    if not (path / MANIFEST).is_file():
        return False
    with open(path / MANIFEST, "rb") as file:
        return _FORMAT.encode() in file.read(4096)


def metric_file(folder: Path, column: str | None) -> Path:
    """Return the checked `.npy` of a metric; for `None`, that of the only per-sample metric."""
    manifest = read_manifest(folder)
    if manifest is None or not manifest.complete:
        raise ValueError(f"{folder}: the analysis is unfinished; run it again with the same out to finish it")
    per_sample = [name for name, kind in manifest.kinds.items() if kind == "per_sample"]
    if column is None and len(per_sample) == 1:
        column = per_sample[0]
    if column is None or column not in manifest.kinds:
        raise ColumnNeeded(
            f"{folder}: column must name one of the metrics, {describe_metrics(manifest.kinds)}; "
            f"found {column!r}"
        )
    _map_checked(folder, column, manifest.results[column])
    return folder / file_name(column)


def describe_metrics(kinds: dict[str, str]) -> str:
    """List metrics for a message."""
    return ", ".join(f"{name!r}{' (a Total)' if kind == 'total' else ''}" for name, kind in kinds.items())


def file_name(name: str) -> str:
    """Return a metric's file name. What a file system could take for more than text is percent-encoded."""

    def escape(match: re.Match[str]) -> str:
        return "%2E" if match[0] == "." else quote(match[0], safe="", errors="surrogatepass")

    return _UNSAFE.sub(escape, name) + ".npy"


def check_names(names: Iterable[str]) -> None:
    """Refuse metric names that would not each get a file of their own on every file system."""
    taken: dict[str, str] = {}
    for name in names:
        file = file_name(name)
        if len(file.encode()) > _LONGEST_FILE_NAME:
            raise ValueError(
                f"a metric's name must fit in a file name of {_LONGEST_FILE_NAME} bytes; "
                f"found {name[:40]!r}..., which needs {len(file.encode())}"
            )
        other = taken.setdefault(unicodedata.normalize("NFD", file).casefold(), name)
        if other != name:
            raise ValueError(
                "metric names must differ in more than letter case or Unicode form, or some file systems "
                f"would give them one file; found {other!r} and {name!r}"
            )


def write_result(folder: Path, name: str, values: NDArray[Any]) -> Result:
    """Write one metric's file, and return its entry for the manifest."""
    values = np.asarray(values, order="C")
    with atomic_write(folder / file_name(name)) as file:
        # Not `np.save`: it writes past the file object, and so loses the cause when the disk is full.
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(values))
        file.write(values.reshape(-1).data)
    return Result(values.dtype.name, values.shape, _checksum(values))


def read_result(folder: Path, name: str, result: Result) -> NDArray[Any]:
    """Read one metric's file in full, and check that its values are the ones that were written."""
    return _map_checked(folder, name, result).astype(result.dtype)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Replace the folder's manifest in one step."""
    metrics = {
        name: {"kind": kind, "file": file_name(name)}
        | (vars(manifest.results[name]) if manifest.complete else {})
        for name, kind in manifest.kinds.items()
    }
    content = {
        "format": _FORMAT,
        "version": _VERSION,
        "complete": manifest.complete,
        "run": manifest.run,
        "samples": manifest.samples,
        "metrics": metrics,
        "index_key": manifest.index_key,
        "sample_indices": manifest.sample_indices,
        "digests": manifest.digests,
    }
    with atomic_write(folder / MANIFEST) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def read_manifest(folder: Path) -> Manifest | None:
    """Return the folder's manifest, checked, or `None` if it has none."""
    path = folder / MANIFEST
    if not path.exists():
        return None
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_MANIFEST:
            raise ValueError(f"it must be a file of at most {_LARGEST_MANIFEST >> 20} MiB")
        return _parse(json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not a usable manifest of an analysis: {error}") from None


def _parse(content: Any) -> Manifest:
    if _field(content, "format", str) != _FORMAT:
        raise ValueError(f"'format' must be {_FORMAT!r}; found {content['format']!r:.60}")
    if (version := _field(content, "version", int)) != _VERSION:
        advice = ", which needs a newer gpusampler" if version > _VERSION else ""
        raise ValueError(f"'version' must be {_VERSION}; found {version}{advice}")
    complete, samples = _field(content, "complete", bool), _field(content, "samples", int)
    metrics, digests = _field(content, "metrics", dict), _field(content, "digests", dict)
    if samples < 1 or not metrics:
        raise ValueError(f"it must list samples and metrics; found {samples} and {len(metrics)}")
    check_names(metrics)
    kinds, results = {}, {}
    for name, entry in metrics.items():
        kinds[name] = _field(entry, "kind", str)
        if kinds[name] not in ("per_sample", "total"):
            raise ValueError(f"'kind' must be 'per_sample' or 'total'; found {kinds[name]!r:.60}")
        if _field(entry, "file", str) != file_name(name):
            raise ValueError(f"the file of {name!r} must be {file_name(name)!r}; found {entry['file']!r:.60}")
        if complete:
            dtype, shape = _field(entry, "dtype", str), _field(entry, "shape", list)
            if dtype not in _DTYPES:
                raise ValueError(f"'dtype' must be one of {sorted(_DTYPES)}; found {dtype!r:.60}")
            if kinds[name] == "per_sample" and shape != [samples]:
                raise ValueError(f"the shape of {name!r} must be [{samples}]; found {shape!r:.60}")
            results[name] = Result(dtype, tuple(shape), _field(entry, "crc32", int))
    return Manifest(
        run=_field(content, "run", str),
        samples=samples,
        kinds=kinds,
        index_key=_field(content, "index_key", str, type(None)),
        sample_indices=_field(content, "sample_indices", str, type(None)),
        digests={label: _field(digests, label, str) for label in digests},
        results=results,
    )


def _field(parent: Any, key: str, *types: type) -> Any:
    if not isinstance(parent, dict) or key not in parent:
        raise ValueError(f"{key!r} is missing")
    if type(parent[key]) not in types:
        raise ValueError(f"{key!r:.60} must be of type {types[0].__name__}; found {parent[key]!r:.60}")
    return parent[key]


def _map_checked(folder: Path, name: str, result: Result) -> NDArray[Any]:
    """Map a metric's file, and check that its dtype, shape and values agree with the manifest."""
    path = folder / file_name(name)
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file, though the manifest lists the metric {name!r}")
    try:
        values = map_npy(path)
        if (values.dtype.name, values.shape) != (result.dtype, result.shape):
            listed = f"{result.dtype} {list(result.shape)!r:.60}"
            raise BadFile(f"the manifest lists {listed}; found {values.dtype.name} {list(values.shape)}")
        if _checksum(values) != result.crc32:
            raise BadFile("its checksum differs from the manifest's")
    except BadFile as error:
        raise ValueError(
            f"{path}: damaged or replaced since the analysis: {error}. Delete the folder and analyze again"
        ) from None
    return values


def _checksum(values: NDArray[Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).reshape(-1).data)
