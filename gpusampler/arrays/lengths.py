"""Lengths: numbers, or a column of lists of tokens whose lengths they are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from gpusampler.arrays.cells import is_array, open_column
from gpusampler.arrays.vectors import filled, is_sized
from gpusampler.streams.columns import UserArray


def as_lengths(value: Any) -> UserArray:
    """Return the lengths. Those of Arrow's lists come from their offsets, with no token read."""
    cells = open_column(value, _count_arrow)
    rows = cells.present
    if is_sized(rows) and not is_array(rows) and is_sized(next(iter(rows), 0)):
        cells = cells._replace(present=np.fromiter(map(_count, rows), np.int64, len(rows)))
    return filled("lengths", cells, allow_empty=True)


def _count(tokens: Any) -> int:
    """Return the length of a list of tokens. Its first token stands for the rest."""
    if type(tokens) is list and tokens and type(tokens[0]) is int:
        return len(tokens)
    if not is_sized(tokens) or isinstance(tokens, Mapping):
        _refuse(type(tokens).__name__)
    if getattr(tokens, "ndim", 1) > 1:
        _refuse(f"shape {list(tokens.shape)}")
    if len(tokens) and not hasattr(tokens, "is_cuda"):
        first = next(iter(tokens))
        first = first.as_py() if hasattr(first, "as_py") else first
        if is_sized(first) or np.asarray(first).dtype.kind not in "buif":
            _refuse(f"a list of {type(first).__name__}")
    return len(tokens)


def _count_arrow(column: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    if not pa.types.is_nested(getattr(column.type, "storage_type", column.type)):
        return column
    token = column.type.value_type if hasattr(column.type, "value_field") else column.type
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null
    if not any(is_kind(token) for is_kind in kinds):
        _refuse(str(column.type))
    return pc.list_value_length(column)


def _refuse(found: str) -> NoReturn:
    raise TypeError(f"lengths must hold a number or a flat list of tokens a sample; found {found}")
