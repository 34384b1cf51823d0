"""Choosing the column to read, and checking it against the file's own index. Every reader uses these."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpusampler.formats.errors import BadFile, listing, show

_PANDAS_INDEX = re.compile(r"|unnamed: 0(\.\d+)?|index level \d+")
_ANY_ID = re.compile(r"(.* )?(id|idx|index)")
# A document's or a class's id says nothing about the order of the samples.
_SAMPLE_ID = re.compile(r"(sample |row |example )?(ids?|idx|index|indices)|level 0")
TOTAL = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)
_STATISTIC = re.compile(rf"{TOTAL.pattern}|avg|all|count|std|min|max|median|[\d.]+%", re.IGNORECASE)


@dataclass
class FileColumn:
    """What a reader found.

    `indexes` holds, by name, the columns that say which sample each row is. Of an index that is not all
    numbers, a reader may keep only the first and last rows.
    """

    values: NDArray[Any] | torch.Tensor
    indexes: dict[str, NDArray[Any]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    name: str = ""


def plain(name: str) -> str:
    """Return `name` without what people vary: letter case, stray spaces, and `_` or `-` for a space."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def choose(
    names: Sequence[str], numeric: Iterable[bool], column: str | None, lengths: Iterable[int] = ()
) -> int:
    """Return the position of `column` in `names`, or of the only numeric column if it is None.

    `lengths` is for formats whose columns can differ in length. Neither iterable is used if `column` is set.
    """
    if column is not None:
        found = [i for i, name in enumerate(names) if name == column]
        found = found or [i for i, name in enumerate(names) if plain(name) == plain(column)]
        if not found:
            raise BadFile(f"there is no column {column!r}; found {listing(names)}")
        if len(found) > 1:
            raise BadFile(f"column={column!r} fits {len(found)} columns; give them different names")
        return found[0]
    if len(names) == 1:
        return 0

    found = [i for i, is_numeric in enumerate(numeric) if is_numeric]
    if not found:
        raise BadFile(f"no column holds numbers, one for each sample; found {listing(names)}")
    found = [i for i in found if not _is_pandas_index(names, i)] or found
    only, sizes = found[0], list(lengths)
    if len(found) > 1:
        cause, names = "several columns hold numbers, so", [names[i] for i in found]
    elif is_id(names, only):
        cause = f"only {show(names[only])} holds numbers, and it looks like a row id, not a metric;"
    elif sizes and sizes[only] < max(sizes):
        longest = names[sizes.index(max(sizes))]
        cause = f"{show(names[only])} is shorter than {show(longest)} and may be a summary;"
    else:
        return only
    raise BadFile(f"{cause} pass column= with one of {listing(names)}", needs_column=True)


def refuse_column(column: str | None, reason: str) -> None:
    """Raise if a column was asked of a file that has no names to check it against."""
    if column is not None:
        raise BadFile(f"there is no column {column!r}: {reason}, so leave column= out")


def _is_pandas_index(names: Sequence[str], position: int) -> bool:
    return bool(_PANDAS_INDEX.fullmatch(plain(names[position]))) and (position == 0 or bool(names[position]))


def is_id(names: Sequence[str], position: int) -> bool:
    """Tell whether a column's name says that it identifies something, rather than measures it."""
    return _is_pandas_index(names, position) or bool(_ANY_ID.fullmatch(plain(names[position])))


def index_positions(names: Sequence[str], chosen: int) -> list[int]:
    """Return the positions of the columns, other than `chosen`, that say which sample each row is."""
    found = (
        i for i, name in enumerate(names) if _is_pandas_index(names, i) or _SAMPLE_ID.fullmatch(plain(name))
    )
    return [i for i in found if i != chosen]


def ends_in_total(values: NDArray[Any] | torch.Tensor) -> bool:
    """Tell whether the last value is the sum or the mean of the others."""
    floats = _floats(values)
    with np.errstate(all="ignore"):
        total = floats[:-1].sum()
        return len(floats) > 1 and bool(
            np.isclose(floats[-1], [total, total / (len(floats) - 1)], rtol=1e-3).any()
        )


def check_indexes(column: FileColumn) -> Iterator[str]:
    """Raise if an index shows that the rows were sorted or summed up. Yield a warning for other disorder."""
    for name, index in column.indexes.items():
        where = f"column {show(name)}" if name else "the index"
        if index.dtype.kind not in "iuf":
            labels = ["" if label is None else str(label).strip() for label in index]
            numbers = [re.fullmatch(r"[0-9]{1,18}", label) for label in labels]
            words = [label for label, number in zip(labels, numbers, strict=True) if not number]
            if words and all(map(_STATISTIC.fullmatch, words)):
                raise BadFile(f"{where} labels rows as {listing(words)}: those are a summary, not samples")
            if labels[0] and (not labels[-1] or TOTAL.fullmatch(labels[-1])) and ends_in_total(column.values):
                raise BadFile("the last row looks like a summary, not a sample; delete it")
            index = np.array([int(number[0]) for number in numbers if number])
        if _ascends(index):
            continue
        if shows_sorting(index, column.values):
            raise BadFile(
                f"{where} shows that the rows were sorted by their values, so a row's position and its id "
                "name different samples. Sort the rows by it, or drop it if the dataset is sorted too"
            )
        yield (
            f"{where} is not in ascending order, but values are read in row order. "
            "If it holds the samples' positions in the dataset, sort the rows by it"
        )


def shows_sorting(index: NDArray[Any], values: NDArray[Any] | torch.Tensor) -> bool:
    """Tell whether an index that is out of order shows that the rows were sorted by their values."""
    floats = _floats(values)
    if _ascends(floats) == _ascends(floats[::-1]) or index.min() not in (0, 1):
        return False
    # Ids that count the rows give a table a second order. A shuffled table is often the dataset itself.
    return np.array_equal(np.sort(index), np.arange(max(len(index), len(floats))) + index.min())


def _ascends(array: NDArray[Any]) -> bool:
    return not (array[1:] < array[:-1]).any()


def _floats(values: NDArray[Any] | torch.Tensor) -> NDArray[np.float64]:
    return np.asarray(values.double() if isinstance(values, torch.Tensor) else values, np.float64)
