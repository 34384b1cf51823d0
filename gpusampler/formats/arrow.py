"""Tables that Arrow holds: Parquet, Arrow and Feather files, folders of them, and Hugging Face datasets.

Rows in messages count from 0 within their file.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from numpy.typing import NDArray

from gpusampler.formats.cells import first_true, to_index, to_numbers, to_numpy
from gpusampler.formats.columns import FileColumn, choose, index_positions, plain
from gpusampler.formats.errors import BadFile, listing, parsed_as, reading, show
from gpusampler.formats.shard_order import order_shards


def read_table(path: Path, column: str | None) -> FileColumn:
    """Read one column of a Parquet, Arrow or Feather file. Only that column and the indexes are decoded."""
    if path.suffix.lower() in (".parquet", ".pq"):
        with pa.OSFile(str(path)) as source, parsed_as("a Parquet file"):
            file = pyarrow.parquet.ParquetFile(source)
            found = _read(file.schema_arrow, file.read, column)
            if len(found.values) != (claimed := file.metadata.num_rows):
                raise BadFile(f"damaged: the footer claims {claimed} rows; found {len(found.values)}")
            return found
    with parsed_as("an Arrow or Feather file"), pa.memory_map(str(path)) as source:
        data = source.read_buffer()
        # Hugging Face writes Arrow's stream format, which has no footer.
        reader = pa.ipc.open_file if data[:6].to_pybytes() == b"ARROW1" else pa.ipc.open_stream
        schema = reader(data).schema

        def select(names: list[str]) -> Any:
            options = pa.ipc.IpcReadOptions(included_fields=[schema.names.index(name) for name in names])
            table = reader(data, options=options).read_all()
            table.validate(full=True)  # Arrow trusts the offsets in the file
            return table

        return _read(schema, select, column)


def read_dataset(folder: Path, column: str | None) -> FileColumn:
    """Read one column of a folder that Hugging Face's `save_to_disk` wrote."""
    import datasets

    with parsed_as("a folder of save_to_disk"):
        dataset = datasets.load_from_disk(str(folder.absolute()))
        if isinstance(dataset, dict):
            if len(dataset) != 1:
                raise BadFile(f"it holds the splits {listing(list(dataset))}; give the folder of one of them")
            (dataset,) = dataset.values()
        return _read(dataset.data.schema, dataset.data.table.select, column)


def read_tables(shards: list[Path], column: str | None) -> FileColumn:
    """Read one column of every shard, and join them in a dtype that keeps every value."""
    shards, warnings = order_shards(shards)
    parts: dict[Path, FileColumn] = {}
    for shard in shards:
        with reading(shard):
            parts[shard] = part = read_table(shard, column)
            if plain(part.name) != plain(parts[shards[0]].name):
                raise BadFile(f"its numbers are in {show(part.name)}, unlike those of the shards before it")
    parts = {shard: part for shard, part in parts.items() if len(part.values)}
    joined = FileColumn(
        np.concatenate([part.values for part in parts.values()] or [np.empty(0)]), warnings=warnings
    )
    indexes: dict[str, list[NDArray[Any]]] = {}
    start = 0
    for shard, part in parts.items():
        values = np.asarray(part.values)
        converted = joined.values.dtype != values.dtype and np.asarray(joined.values).dtype.kind == "f"
        if converted and values.dtype.kind in "iu" and max(int(values.max()), -int(values.min())) > 2**53:
            raise BadFile(
                f"{shard.name} holds integers beyond 2^53, and other shards hold another type, "
                "so joining them would round; save all shards with one type"
            )
        for name, index in part.indexes.items():
            restarts = index.dtype.kind == "f" and index.min() == 0 and index.max() == len(index) - 1
            indexes.setdefault(name, []).append(index + start if restarts else index)
        start += len(values)
    joined.indexes = {name: np.concatenate(pieces) for name, pieces in indexes.items()}
    return joined


def _read(schema: Any, select: Callable[[list[str]], Any], column: str | None) -> FileColumn:
    names = schema.names
    chosen = choose(names, map(_is_number, schema.types), column)
    name = names[chosen]
    # pandas lists its index in the metadata: as a column's name or, if it is evenly spaced, as a range.
    listed = (schema.pandas_metadata or {}).get("index_columns", [])
    others = [names[i] for i in index_positions(names, chosen)] + listed
    ids = [each for each in names if each in others and each != name and names.count(each) == 1]
    table = select([name, *ids])
    if not len(table):
        return FileColumn(np.empty(0), name=name)
    found = FileColumn(_values(table[name], name), {each: to_index(table[each]) for each in ids}, name=name)
    for each in listed:
        if isinstance(each, dict) and each["step"] < 0:
            found.indexes[""] = each["start"] + each["step"] * np.arange(len(table))
    return found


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
    if values.dtype.kind == "f" and (nan := np.isnan(values)).any():
        raise BadFile(f"{place(int(nan.argmax()))}: the value is missing (NaN), and every sample needs one")
    return values
