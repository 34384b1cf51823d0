"""JSON Lines: an object, or a bare number, on each line. Rows in messages are lines, counted from 1.

Arrow reads a clean file. Anything that it refuses or could round is read again by Python, which either
gets every value or names the row at fault.
"""

from __future__ import annotations

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from .cells import below_rounding, mostly_numeric, to_numbers, to_numpy
from .columns import BadFile, choose, plain, refuse_column, show
from .text import decode, read_text

_SAMPLE_ROWS = 200


class _Number(str):
    """A JSON number, as it was written."""


class _Object(list[tuple[str, Any]]):
    """A JSON object as its pairs, since a dict would hide a repeated key."""


_DECODER = json.JSONDecoder(
    parse_int=_Number, parse_float=_Number, parse_constant=_Number, object_pairs_hook=_Object, strict=False
)


def read_jsonl(path: Path, column: str | None) -> NDArray[Any]:
    """Read one field of every row. A file that is one JSON array is read too, with its items as rows."""
    data = read_text(path)
    sample = [value for _, value in itertools.islice(_rows(data), _SAMPLE_ROWS)]
    if not sample:
        raise BadFile("it holds no values")
    if not isinstance(sample[0], _Object):
        refuse_column(column, "its rows are not objects")
        return _read_slowly(data, None)

    fields: dict[str, list[Any]] = {}
    for name, value in itertools.chain.from_iterable(row for row in sample if isinstance(row, _Object)):
        fields.setdefault(name, []).append(value)
    names = list(fields)
    numeric = [any(isinstance(value, _Number) for value in values) for values in fields.values()]
    if not any(numeric):
        numeric = [mostly_numeric([v for v in values if isinstance(v, str)]) for values in fields.values()]
    name = names[choose(names, [True] if len(names) == 1 else numeric, column)]
    integers = all(isinstance(value, _Number) and value.lstrip("-").isdigit() for value in fields[name])
    values = _read_quickly(data, name, integers)
    return _read_slowly(data, name) if values is None else values


def _read_quickly(data: bytes, name: str, integers: bool) -> NDArray[Any] | None:
    if re.search(rb"\n[ \t]*null", data):  # older Arrow crashes if such a row starts one of its blocks
        return None
    for dtype in [pa.int64(), pa.float64()] if integers else [pa.float64()]:
        try:
            options = pyarrow.json.ParseOptions(
                explicit_schema=pa.schema({name: dtype}), unexpected_field_behavior="ignore"
            )
            column = pyarrow.json.read_json(pa.BufferReader(data), parse_options=options).column(0)
        except (pa.ArrowException, UnicodeError):
            continue
        if column.null_count or not len(column):
            return None
        values = to_numpy(column)
        return values if below_rounding(values) else None
    return None


def _read_slowly(data: bytes, name: str | None) -> NDArray[Any]:
    field = "" if name is None else f", field {show(name)}"
    numbers: list[int] = []
    cells: list[bytes] = []
    for number, value in _rows(data):
        if name is not None:
            value = _field(number, value, name)
        elif number != len(cells) + 1:
            raise BadFile(f"row {len(cells) + 1} is empty, and every sample needs a value")
        if not isinstance(value, str):
            found = "a list or an object" if isinstance(value, list) else json.dumps(value)
            raise BadFile(f"row {number}{field}: every sample needs a number; found {found}")
        numbers.append(number)
        cells.append(value.encode(errors="replace"))
    return to_numbers(
        pa.chunked_array([pa.array(cells, pa.large_binary())]), lambda i: f"row {numbers[i]}{field}"
    )


def _field(number: int, row: Any, name: str) -> Any:
    if not isinstance(row, _Object):
        raise BadFile(f"row {number} must be an object, as the first is")
    found = [value for key, value in row if key == name]
    found = found or [value for key, value in row if plain(key) == plain(name)]
    if len(found) != 1:
        raise BadFile(f"row {number} has {len(found) or 'no'} field{'s' * bool(found)} {show(name)}")
    return found[0]


def _rows(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each row's number and value. An empty line is no row, as in every reader of the dataset itself."""
    if re.match(rb"\s*\[", data) and not re.match(rb"\s*\[[^\n]*\][ \t]*\n\s*\[", data):
        yield from enumerate(_parse(data, 1), 1)
        return
    for number, line in enumerate(io.BytesIO(data), 1):
        if line.strip():
            yield number, _parse(line.rstrip(), number)


def _parse(text: bytes, number: int) -> Any:
    try:
        return _DECODER.decode(decode(text).lstrip("\ufeff"))  # joined files keep their marks
    except json.JSONDecodeError as error:
        raise BadFile(
            f"row {number + error.lineno - 1} is truncated or not JSON: {error.msg} (character {error.colno})"
        ) from None
    except RecursionError:
        raise BadFile(f"row {number} is nested too deeply") from None
