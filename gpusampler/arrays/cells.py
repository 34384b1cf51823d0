"""Opening a column: out of the library that wraps it, and apart from its missing cells."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gpusampler.schedules import is_series

_NUMBER = int | float | np.number | Tensor


class Cells(NamedTuple):
    """`[3, None, 5]` has the `present` cells `[3, 5]`, and the mask `missing` is `[False, True, False]`.

    Cells stay in an array, and are a list only if the column held Python objects already.
    """

    present: Any
    missing: NDArray[np.bool_] | None = None
    row_numbers: NDArray[Any] | None = None
    """The index of a pandas column, if it holds ints that are out of order."""


def open_column(value: Any, shrink: Callable[[Any], Any] = lambda column: column) -> Cells:
    """Return a column's cells. `shrink` makes a smaller Arrow column of one, before any of it is copied."""
    row_numbers = None
    if hasattr(value, "iloc") and value.index.dtype.kind in "iu" and not value.index.is_monotonic_increasing:
        row_numbers = np.asarray(value.index)
    if _is_dataset_column(value):
        value = _of_dataset(value, shrink)
    elif is_series(value) and hasattr(value.dtype, "pyarrow_dtype"):
        value = shrink(value.array.__arrow_array__())
    elif is_arrow(value):
        value = shrink(value)
    elif hasattr(value, "__array__") and not (
        is_tensor(value) or hasattr(value, "isna") or np.isscalar(value)
    ):
        value = np.asanyarray(value)

    missing = _missing(value)
    if missing is None or not missing.any():
        missing = None
    elif is_arrow(value):
        value = value.drop_null()
    elif isinstance(value, list | tuple):
        value = [cell for cell, absent in zip(value, missing, strict=True) if not absent]
    else:
        value = value[~missing]
    return Cells(_plain(value), missing, row_numbers)


def is_tensor(value: Any) -> bool:
    """Return whether `value` is torch's or on a GPU, where a look at its cells would wait."""
    return isinstance(value, Tensor) or hasattr(value, "__cuda_array_interface__")


def is_array(value: Any) -> bool:
    """Return whether `value` has a type of its own for its cells, so that it must not be iterated."""
    return hasattr(value, "__array__") or is_tensor(value)


def is_arrow(value: Any) -> bool:
    """Return whether `value` is an Arrow column, whole or in chunks."""
    return hasattr(value, "null_count") and hasattr(value, "to_pylist")


def _is_dataset_column(value: Any) -> bool:
    return hasattr(value, "source") and hasattr(value, "column_name") and hasattr(value, "features")


def _of_dataset(value: Any, shrink: Callable[[Any], Any]) -> Any:
    """Return the Arrow column behind a Hugging Face one, such as `data["meta"]["score"]`."""
    import pyarrow as pa
    import pyarrow.compute as pc

    dataset, path = value, list[str]()
    while _is_dataset_column(dataset):
        dataset, path = dataset.source, [dataset.column_name, *path]
    if not hasattr(dataset, "_indices"):  # it streams, and has no length
        return value
    if dataset.format["type"] == "custom":  # only running the transform tells what the rows hold
        return list(value)
    column = dataset.data.column(path[0])
    column = shrink(pc.struct_field(column, path[1:]) if path[1:] else column)
    if dataset._indices is not None:  # `select` and `shuffle` only keep a list of rows
        column = column.take(dataset._indices.column(0))
    # A state names its metrics' dtypes, so keep those that the rows have in Python.
    if pa.types.is_floating(column.type) and dataset.format["type"] is None:
        return column.cast(pa.float64())
    if column.type == pa.uint64() and (pc.max(column).as_py() or 0) < 2**63:
        return column.cast(pa.int64())
    return column


def _missing(value: Any) -> NDArray[np.bool_] | None:
    if is_arrow(value):
        return np.asarray(value.is_null()) if value.null_count else None
    if isinstance(value, list | tuple):
        kinds = set(map(type, value))
        if kinds <= {str, list, tuple} or all(issubclass(kind, _NUMBER) for kind in kinds):
            return None  # among numbers, NaN is one too
        return np.fromiter(map(_is_missing, value), np.bool_, len(value))
    if hasattr(value, "isna"):
        mask = np.asarray(value.isna())
    elif np.ma.is_masked(value):
        mask = np.ma.getmaskarray(value)
    elif isinstance(value, np.ndarray) and value.dtype == object:
        mask = np.frompyfunc(_is_missing, 1, 1)(value)
    else:
        return None
    return np.asarray(np.any(mask, axis=tuple(range(1, value.ndim))), np.bool_) if value.ndim else None


def _is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and cell != cell) or type(cell).__name__ == "NAType"


def _plain(value: Any) -> Any:
    """Take cells out of pandas, unless they are text that it keeps better than NumPy would."""
    if hasattr(value, "isna"):
        dtype = getattr(value, "dtype", None)
        if str(dtype) in ("category", "string", "str"):
            return value
        value = np.asarray(value, getattr(dtype, "numpy_dtype", None))
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
        return value.tolist()
    return value
