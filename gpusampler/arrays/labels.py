"""Labels: numbers as they are, and strings or tuples as their places in sorted order."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gpusampler.arrays.cells import is_array, is_arrow, is_tensor, open_column
from gpusampler.arrays.vectors import filled, is_sized
from gpusampler.checks import Number
from gpusampler.streams.columns import UserArray

_RULE = "labels must be all strings or all numbers, or tuples of those that have one length"


class Labels(NamedTuple):
    """`["b", "a", "b"]` has the `array` `[1, 0, 1]` and the `names` `["a", "b"]`. Numbers have no names."""

    array: UserArray
    names: Sequence[Any] = ()

    def number_of(self, label: Any) -> Number | None:
        """Return what stands for a label in `array`, or None if no sample can have that label."""
        label = _python(label)
        if not self.names:
            if not isinstance(label, int | float):
                return None
            dtype = self.array.data.dtype
            return torch.tensor(label, dtype=dtype, device="cpu").item() if dtype.is_floating_point else label
        try:
            place = bisect.bisect_left(self.names, label)
        except TypeError:
            return None
        return place if place < len(self.names) and self.names[place] == label else None


class _Coded(NamedTuple):
    """Sample i has the label `distinct[codes[i]]`. These are in any order, and some may be unused."""

    codes: NDArray[Any]
    distinct: list[Any]


def as_labels(value: Any) -> Labels:
    """Return labels as numbers."""
    cells = open_column(value, _encode_arrow)
    labels = cells.present
    # Saved states have the numbers of a DataFrame's one named column as their places.
    is_table = (
        hasattr(value, "iloc") and value.ndim == 2 and len(labels) and isinstance(value.columns[0], str)
    )
    if not is_table and not _have_names(labels):
        return Labels(filled("labels", cells))
    try:
        codes, distinct = _coded(labels)
        used = np.zeros(len(distinct), np.bool_)
        used[codes] = True
        names = sorted({distinct[code] for code in np.flatnonzero(used).tolist()})
    except TypeError as error:
        raise TypeError(f"{_RULE}; found others ({error})") from None
    for name in names if isinstance(names[0], tuple) else ():
        if len(name) != len(names[0]) or not all(isinstance(x, Real | str) and x == x for x in name):
            raise TypeError(f"{_RULE}; found {names[0]!r:.60} and {name!r:.60}")
    place_of = {name: place for place, name in enumerate(names)}
    places = np.array([place_of.get(name, 0) for name in distinct], np.int32)
    return Labels(filled("labels", cells._replace(present=places[codes])), names)


def _have_names(labels: Any) -> bool:
    """Return whether the first label is a string or a tuple."""
    if isinstance(labels, Mapping) or not is_sized(labels) or not len(labels):
        return False
    if is_tensor(labels):
        return bool(labels.ndim == 2 and labels.shape[1] > 1)
    first = _python(getattr(labels, "iloc", labels)[0] if is_array(labels) else next(iter(labels)))
    return isinstance(first, str | tuple)


def _python(cell: Any) -> Any:
    """Return a cell of any library as a number, a string or a tuple. A row of one is that one."""
    if type(cell) in (str, int):
        return cell
    cell = cell.as_py() if hasattr(cell, "as_py") else cell.tolist() if hasattr(cell, "tolist") else cell
    if not isinstance(cell, list | tuple):
        return cell
    return _python(cell[0]) if len(cell) == 1 else tuple(map(_python, cell))


def plain_label(label: Any) -> Any:
    """Return a label of any library in Python's own types, and so that equal labels print alike."""
    label = _python(label)
    if isinstance(label, tuple):
        return tuple(map(plain_label, label))
    return int(label) if isinstance(label, int | float) and label % 1 == 0 else label


def _encode_arrow(column: Any) -> Any:
    return column.dictionary_encode() if str(column.type) in ("string", "large_string") else column


def _coded(labels: Any) -> _Coded:
    if is_arrow(labels):
        return _coded_arrow(labels)
    if hasattr(labels, "factorize"):
        codes, distinct = labels.factorize()
        return _Coded(codes, list(map(_python, distinct.tolist())))
    if is_tensor(labels):
        labels = torch.as_tensor(labels).detach().cpu()
        labels = labels.double() if labels.is_floating_point() else labels
    if is_array(labels) and (labels := np.asarray(labels)).dtype != object:
        if labels.ndim > 1:
            return _coded_rows([_coded(field) for field in labels.swapaxes(0, 1)])
        distinct, codes = np.unique(labels, return_inverse=True)
        return _Coded(codes, distinct.tolist())
    code_of: dict[Any, int] = {}
    codes = (code_of.setdefault(label, len(code_of)) for label in map(_python, labels))
    return _Coded(np.fromiter(codes, np.int64, len(labels)), list(code_of))


def _coded_arrow(column: Any) -> _Coded:
    import pyarrow.compute as pc

    if hasattr(column.type, "value_field"):
        least, most = pc.min_max(pc.list_value_length(column)).as_py().values()
        if least != most or not most:
            raise TypeError(f"lists of {least} to {most} values")
        return _coded_rows([_coded_arrow(pc.list_element(column, i)) for i in range(most)])
    if column.null_count:
        raise TypeError("a null within a tuple")
    column = column if hasattr(column.type, "index_type") else column.dictionary_encode()
    column = column.combine_chunks() if hasattr(column, "chunks") else column
    return _Coded(np.asarray(column.indices), list(map(_python, column.dictionary.to_pylist())))


def _coded_rows(fields: list[_Coded]) -> _Coded:
    """Join the fields of tuples, one at a time, which is far quicker than sorting whole rows."""
    codes = np.zeros(len(fields[0].codes), np.int64)
    rows: list[tuple[Any, ...]] = [()]
    for field in fields:
        width = len(field.distinct)
        pairs, codes = np.unique(codes * width + field.codes, return_inverse=True)
        rows = [(*rows[pair // width], field.distinct[pair % width]) for pair in pairs.tolist()]
    return _Coded(codes, rows) if len(fields) > 1 else fields[0]
