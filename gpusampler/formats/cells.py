"""Converting cells of text to numbers, exactly and a column at a time. An ambiguous cell is an error."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpusampler.formats.errors import BadFile, show

Locator = Callable[[int], str]
"""A function that gives the words that locate value i in its file, such as "row 7, column 'loss'"."""

_PADDING = " \t\u00a0\u202f\u2009\ufeff\u200b"
_INTEGER = r"-?[0-9]+"
_MISSING = re.compile(
    r"|[-\u2013\u2014?.]+|[-+]?nan|<?na>?|n[./ ]a\.?|null|none|nil|undefined|tbd"
    r"|#n/a|#[a-z/0]+[!?]|#{3,}|\\n",
    re.IGNORECASE,
)
_NUMBER_LIKE = re.compile(
    r"[^\w#]{0,4}(?:\d[\d.,'\u2019\s]*(?:e[-+]?\d+)?|inf|infinity)[^\w]{0,4}", re.IGNORECASE
)
_TWO_READINGS = r"-?[1-9][0-9]{0,2}[.,][0-9]{3}"


def _spelling(mark: str) -> str:
    """The pattern of a number whose decimal mark is `mark`, with or without thousands separators."""
    group = "[{}'\u2019 \u00a0\u202f\u2009]".format("," if mark == "." else ".")
    whole = f"(?:[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[0-9]+)"
    return f"-?(?:(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?|(?i:inf|infinity))"


def is_missing(cell: str) -> bool:
    """Tell whether `cell` is empty, or one of the words that stand for no value."""
    return bool(_MISSING.fullmatch(cell))


def looks_numeric(cell: str) -> bool:
    """Tell whether `cell` was meant as a number. "5%" counts, though `to_numbers` refuses it."""
    return len(cell) < 400 and bool(_NUMBER_LIKE.fullmatch(cell))


def mostly_numeric(cells: list[str]) -> bool:
    """Tell whether a column with these cells is one of numbers, even if some are broken."""
    numbers = sum(map(looks_numeric, cells))
    return numbers > 0 and 3 * numbers >= sum(not is_missing(cell) for cell in cells)


def decimal_mark(cells: list[str]) -> str | None:
    """The decimal mark that `cells` prove a file to use, if they prove exactly one."""
    proofs = (cell for cell in cells if len(cell) < 40 and not re.fullmatch(_TWO_READINGS, cell))
    marks = {found[1] for cell in proofs if (found := re.fullmatch(r"-?[0-9]+([.,])[0-9]+", cell))}
    return marks.pop() if len(marks) == 1 else None


def to_numbers(
    cells: Any, place: Locator, *, mark: str | None = None, semicolons: bool = False
) -> NDArray[Any]:
    """Convert a chunked array of text to int64, uint64 or, unless all are written as integers, float64.

    `mark` is the decimal mark that the file is known to use. It and `semicolons`, which says that the
    file's delimiter is one, settle cells such as 1.234 and 1,234 where the column itself does not.
    """
    if len(cells) == 0:
        return np.empty(0)
    values = _cast_if_certain(cells, mark, semicolons)
    if values is None:
        cells = _tidy(cells)
        values = _cast_if_certain(cells, mark, semicolons)
    if values is None:
        cells = _respell(cells, place, mark, semicolons)
        values = _cast(cells)
        assert values is not None, "every cell was checked"
        _check_exact(values, cells, place)
    return values


def below_rounding(values: NDArray[Any]) -> bool:
    """Tell whether `values` are integers, or floats too small to be rounded integers. NaN is neither."""
    return values.dtype.kind != "f" or bool(values.min() > -(2**53) and values.max() < 2**53)


def first_true(mask: Any) -> int | None:
    """The position of the first true element of an Arrow array."""
    position: int = pc.index(mask, True).as_py()
    return None if position < 0 else position


def to_numpy(column: Any) -> NDArray[Any]:
    """Copy the chunks of a column without nulls into one writable array."""
    return np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in column.chunks])


def to_index(cells: Any) -> NDArray[Any]:
    """Convert a column of ids to floats or, if some are not numbers, its first and last rows to objects."""
    with contextlib.suppress(pa.ArrowException):
        if not cells.null_count:
            cells[:100].cast(pa.float64(), safe=False)  # a cast that fails is slow, so let it fail early
            return to_numpy(cells.cast(pa.float64(), safe=False))
    return np.fromiter(cells[:200].to_pylist() + cells[200:][-20:].to_pylist(), object)


def _cast_if_certain(cells: Any, mark: str | None, semicolons: bool) -> NDArray[Any] | None:
    """Convert a column at Arrow's speed, or return None if any cell needs a closer look."""
    if mark == ",":
        if _holds(cells, "."):
            return None
        cells = pc.replace_substring(cells, ",", ".")
    values = _cast(cells)
    if values is None or not below_rounding(values):
        return None
    unsure = values.dtype.kind == "f" and mark is None and (semicolons or _may_be_thousands(cells[:1000]))
    return None if unsure else values


def _may_be_thousands(cells: Any) -> bool:
    """Tell whether cells like 512 and 1.300 both occur. As decimals they would be 512.000, or 1.3."""
    return all(first_true(_matches(cells, p)) is not None for p in (_INTEGER, r"-?[1-9]\d{0,2}\.\d\d0"))


def _cast(cells: Any) -> NDArray[Any] | None:
    """Convert plainly written numbers."""
    for text in map(_bytes, cells.chunks):
        # Arrow reads 0xFF as an integer, and +5 only as a float.
        if b"x" in text or b"X" in text or (b"+" in text and text.count(b"+") > text.lower().count(b"e+")):
            return None
    for dtype in (pa.int64(), pa.uint64(), pa.float64()):
        with contextlib.suppress(pa.ArrowInvalid):
            cells[:100].cast(dtype)  # a cast that fails is slow, so let it fail early
            return to_numpy(cells.cast(dtype))
    return None


def _bytes(chunk: Any) -> bytes:
    """The text of all cells of a chunk, joined. Searching it is far quicker than searching each cell."""
    return bytes(chunk.buffers()[2] or b"")


def _holds(cells: Any, character: str) -> bool:
    return any(character.encode() in _bytes(chunk) for chunk in cells.chunks)


def _matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def _tidy(cells: Any) -> Any:
    """Return the cells as strings without padding, plus signs or typeset minus signs."""
    cells = pc.utf8_trim(cells, _PADDING)
    if _holds(cells, '"'):  # Arrow leaves the quotes of a cell that is padded
        cells = pc.replace_substring_regex(cells, '^" *(.*?) *"$', r"\1")
    if _holds(cells, "\u2212"):
        cells = pc.replace_substring(cells, "\u2212", "-")
    if _holds(cells, "+"):
        cells = pc.replace_substring_regex(cells, r"^\+([^-+])", r"\1")
    return cells


def _respell(cells: Any, place: Locator, mark: str | None, semicolons: bool) -> Any:
    """Find the one way of writing numbers that fits every cell, and rewrite them plainly."""
    misfits = {m: first_true(pc.invert(_matches(cells, _spelling(m)))) for m in ".,"}
    fitting = [m for m, row in misfits.items() if row is None]
    if not fitting:
        bad = max(row for row in misfits.values() if row is not None)
        raise BadFile(f"{place(bad)}: {_fault(cells[bad].as_py())}")
    if len(fitting) == 2 and (row := first_true(_matches(cells, _TWO_READINGS))) is not None:
        fitting = [_choose_mark(cells, row, place, mark, semicolons)]

    separators = "[^-+0-9a-zA-Z" + fitting[0] + "]"
    if pc.any(pc.match_substring_regex(cells, separators)).as_py():
        cells = pc.replace_substring_regex(cells, separators, "")
    return pc.replace_substring(cells, ",", ".") if fitting[0] == "," else cells


def _choose_mark(cells: Any, row: int, place: Locator, mark: str | None, semicolons: bool) -> str:
    """Return the decimal mark of a column in which every separator could also be for thousands."""
    cell = cells[row].as_py()
    found = "," if "," in cell else "."
    if mark is not None:
        trusted = found == mark
    elif found == ",":
        trusted = semicolons
    elif semicolons:  # 512 beside 1.024 suggests thousands
        trusted = first_true(_matches(cells, _INTEGER)) is None
    else:
        trusted = not _may_be_thousands(cells)
    if not trusted or _holds(cells, "." if found == "," else ","):
        raise BadFile(
            f"{place(row)}: {show(cell)} could be {cell.replace(',', '.')} or {cell.replace(found, '')}; "
            "save the numbers without thousands separators, and with decimal points"
        )
    return found


def _fault(cell: str) -> str:
    if not cell:
        return "the cell is empty, and every sample needs a value"
    if is_missing(cell):
        return f"the value is missing ({show(cell)}), and every sample needs one"
    if len(cell) < 400 and any(re.fullmatch(_spelling(m), cell) for m in ".,"):
        return f"{show(cell)} uses another decimal mark than the rows above it"
    return f"{show(cell)} is not a number"


def _check_exact(values: NDArray[Any], cells: Any, place: Locator) -> None:
    """Raise if conversion to float64 changed a number that is written as an integer, or overflowed."""
    if values.dtype.kind != "f" or not (large := np.abs(values) >= 2**53).any():
        return
    may_be_rounded = pc.or_(_matches(cells, _INTEGER), pa.array(np.isinf(values)))
    for row in np.flatnonzero(large & to_numpy(may_be_rounded)).tolist():
        cell = cells[row].as_py()
        if np.isinf(values[row]):
            if "inf" not in cell.lower():
                raise BadFile(f"{place(row)}: {show(cell)} is too large for float64")
        elif f"{abs(values[row]):.0f}" != cell.lstrip("-0"):
            raise BadFile(
                f"{place(row)}: no 64-bit type holds both the integer {show(cell)}, exactly, "
                "and the other values"
            )
