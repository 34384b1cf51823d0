"""A source's `lengths`: numbers, or a column of lists whose lengths they are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from gpusampler.arrays import as_vector, is_sized


def as_lengths(value: Any) -> Tensor:
    """Return the lengths as a vector. Those of Arrow's lists come from their offsets, with no token read."""
    dataset = getattr(value, "source", None)
    if hasattr(dataset, "_indices") and dataset.format["type"] != "custom":  # type: ignore[union-attr]
        # A column of a Hugging Face dataset, whose `select` and `shuffle` only keep a list of rows.
        column, rows = _of_lists(dataset.data.column(value.column_name)), dataset._indices  # type: ignore[union-attr]
        value = column if rows is None else column.take(rows.column(0))
    elif type(value).__module__.startswith("pyarrow"):
        value = _of_lists(value)
    elif is_sized(value) and getattr(value, "ndim", 1) == 1 and is_sized(first := next(iter(value), 0)):
        if isinstance(first, Mapping) or getattr(first, "ndim", 1) > 1:
            found = type(first).__name__ if isinstance(first, Mapping) else f"shape {list(np.shape(first))}"
            raise TypeError(f"lengths must hold a number or a flat list of tokens a sample; found {found}")
        value = np.fromiter(map(len, value), np.int64, len(value))
    return as_vector("lengths", value, allow_empty=True)


def _of_lists(column: Any) -> Any:
    import pyarrow.compute

    return pyarrow.compute.list_value_length(column) if hasattr(column.type, "value_field") else column
