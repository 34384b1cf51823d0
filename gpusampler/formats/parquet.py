"""A Parquet file, or a folder of shards. Rows in messages count from 0 within their file."""

from __future__ import annotations

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from numpy.typing import NDArray

from .cells import first_true, to_numbers, to_numpy
from .columns import BadFile, choose, listing, parsed_as, plain, reading, show

_NUMBERED = re.compile(r"(.*?)(\d+)[-_]of[-_](\d+)(.*)")
_UUID = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)
_SPLITS = {"train", "test", "validation", "valid", "val", "dev", "eval"}


def read_parquet(path: Path, column: str | None) -> NDArray[Any]:
    """Read one column of a file."""
    return _join({path: _read_column(path, column)[1]})


def read_shards(shards: list[Path], column: str | None) -> NDArray[Any]:
    """Read one column of every shard, in the order of the numbers in their names: 2 comes before 10."""
    shards = sorted(shards, key=_natural_order)
    _check_series(shards)
    doubts = [*_check_gaps(shards), *_order_doubts(shards)]
    parts, names = {}, set()
    for shard in shards:
        with reading(shard):
            name, parts[shard] = _read_column(shard, column)
            names.add(plain(name))
            if len(names) > 1:
                raise BadFile(f"its numbers are in {show(name)}, unlike those of the shards before it")
    values = _join(parts)
    for doubt in doubts:
        warnings.warn(f"{shards[0].parent}: {doubt}", stacklevel=5)
    return values


def _read_column(path: Path, column: str | None) -> tuple[str, NDArray[Any]]:
    with open(path, "rb") as source, parsed_as("a Parquet file"):
        file = pyarrow.parquet.ParquetFile(source)
        schema = file.schema_arrow
        numeric = [len(schema) == 1 or _is_number(dtype) for dtype in schema.types]
        name = schema.names[choose(schema.names, numeric, column)]
        cells = file.read([name]).column(name)
        if len(cells) != file.metadata.num_rows:
            raise BadFile(f"damaged: the footer claims {file.metadata.num_rows} rows; found {len(cells)}")
        return name, _values(cells, name) if len(cells) else np.empty(0)


def _is_number(dtype: Any) -> bool:
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    return bool(pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype))


def _values(cells: Any, name: str) -> NDArray[Any]:
    def place(row: int) -> str:
        return f"row {row}, column {show(name)}"

    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if cells.null_count:
        row = first_true(pc.is_null(cells)) or 0
        raise BadFile(f"{place(row)}: the cell is empty (null), and every sample needs a value")
    if pa.types.is_decimal(cells.type) or cells.type in (pa.string(), pa.large_string()):
        return to_numbers(cells.cast(pa.string()), place)
    if not _is_number(cells.type) and cells.type != pa.bool_():
        raise BadFile(f"column {show(name)} must hold one number a row; found {cells.type}")
    values = to_numpy(cells)
    if values.dtype.kind == "f" and (missing := np.isnan(values)).any():
        raise BadFile(
            f"{place(int(missing.argmax()))}: the value is missing (NaN), and every sample needs one"
        )
    return values


def _join(parts: dict[Path, NDArray[Any]]) -> NDArray[Any]:
    """Concatenate shards in a dtype that keeps every value."""
    parts = {path: values for path, values in parts.items() if len(values)}
    if not parts:
        raise BadFile("it holds no values")
    arrays = list(parts.values())
    if np.result_type(*{values.dtype for values in arrays}).kind == "f":
        for path, values in parts.items():
            if values.dtype.kind in "iu" and max(int(values.max()), -int(values.min())) > 2**53:
                raise BadFile(
                    f"{path.name} holds integers beyond 2^53, and other shards hold another type, "
                    "so joining them would round; save all shards with one type"
                )
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", path.name)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], path.name


def _check_series(shards: list[Path]) -> None:
    """Raise if the names show that shards are missing, or that the folder mixes datasets."""
    splits = {word for shard in shards for word in re.findall(r"[a-z]+", shard.stem.lower())} & _SPLITS
    numbered = [found for shard in shards if (found := _NUMBERED.fullmatch(shard.stem))]
    series = {(found[1], int(found[3])) for found in numbered}
    if len(splits) > 1 or len(series) > 1 or 0 < len(numbered) < len(shards):
        raise BadFile(
            f"the folder mixes shards of several datasets or splits ({listing([s.name for s in shards])}); "
            "give each a folder of its own"
        )
    for _, total in series:
        numbers = [int(found[2]) for found in numbered]
        low = min(numbers[0], 1)
        if len(numbers) != total or numbers != list(range(low, low + total)):
            raise BadFile(
                f"the names say that there are {total} shards, each once; found {len(numbers)}: "
                f"{listing([shard.name for shard in shards])}"
            )


def _order_doubts(shards: list[Path]) -> Iterator[str]:
    """Yield a warning if other readers, which sort names as text, give the rows in another order."""
    for first, second in pairwise(shard.name for shard in shards):
        if first > second:
            yield (
                f"read {first!r} before {second!r}, in numeric order, but pyarrow and Hugging Face datasets "
                "sort names as text and give the rows in another order. Pad the numbers with zeros, here and "
                "in the dataset, so that both orders agree"
            )
            return


def _check_gaps(shards: list[Path]) -> Iterator[str]:
    """Raise if names that differ in one number skip one, or yield a warning if their writer may do that."""
    families: dict[tuple[bool, tuple[str, ...]], dict[tuple[int, ...], str]] = defaultdict(dict)
    for shard in shards:
        # Spark counts partitions before its UUID, and the files of each partition after it.
        stem, *after = _UUID.split(shard.name)
        pieces = re.split(r"([0-9]+)", stem)
        families[bool(after), tuple(pieces[::2])][tuple(map(int, pieces[1::2]))] = shard.name

    for (has_uuid, _), family in families.items():
        varying = [numbers for numbers in zip(*family, strict=True) if len(set(numbers)) > 1]
        if len(varying) != 1:
            continue
        names = dict(zip(varying[0], family.values(), strict=True))
        numbers = sorted(names)
        step = math.gcd(*numbers)
        step = step if step >= 100 else 1  # names can count rows: 0, 1000, 2000
        counts_shards = step == 1 and numbers[0] < 1000  # rather than rows, years or dates
        if counts_shards and numbers[0] > 1:
            yield f"the numbers start at {names[numbers[0]]!r}; check that no shard is missing before it"
        if gap := next(((low, high) for low, high in pairwise(numbers) if high - low > step), None):
            where = f"between {names[gap[0]]!r} and {names[gap[1]]!r}"
            if counts_shards and not has_uuid:
                raise BadFile(f"a shard is missing {where}; restore it, or renumber the shards if none is")
            reason = "Spark skips those of empty partitions, but " * has_uuid
            yield f"the names skip a number {where}; {reason}check that no shard is missing"
