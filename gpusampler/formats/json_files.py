"""JSON Lines, a JSON array of rows, or a JSON object of columns. Rows in messages count from 1.

Arrow reads clean JSON Lines. Anything that it refuses or could round is read again by Python, which either
gets every value or names the row at fault.
"""

from __future__ import annotations

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from gpusampler.formats.cells import below_rounding, mostly_numeric, to_index, to_numbers, to_numpy
from gpusampler.formats.columns import FileColumn, choose, index_positions, plain, refuse_column
from gpusampler.formats.errors import BadFile, show
from gpusampler.formats.text import read_text, to_buffer

_SAMPLE_ROWS = 200
_ONE_ARRAY = re.compile(rb"\s*\[(?![^\n]*\][ \t]*\n\s*\[)")
_ONE_OBJECT = re.compile(rb"\s*\{(?![^\n]*\n\s*(?:\xef\xbb\xbf)?\{)(?![^\n]*\}[ \t]*\n\s*[^\s,}\]])")


class _Number(str):
    """A JSON number, as it was written."""


class _Object(tuple[tuple[str, Any], ...]):
    """A JSON object as its pairs, since a dict would hide a repeated key."""


_DECODER = json.JSONDecoder(
    parse_int=_Number, parse_float=_Number, parse_constant=_Number, object_pairs_hook=_Object, strict=False
)


def read_json(path: Path, column: str | None) -> FileColumn:
    """Read one field of every row, or one list of an object of lists."""
    data = read_text(path)
    if not _ONE_ARRAY.match(data) and not _ONE_OBJECT.match(data):
        return _read_rows(_lines(data), column, data)
    document = _parse(data, 1)
    if isinstance(document, list) or (
        _is_sequence(document) and not any(_is_sequence(v) for _, v in document)
    ):
        return _read_rows(enumerate(_items(document), 1), column)
    return _read_object(document, column, may_be_row=".json" not in map(str.lower, path.suffixes[-2:]))


def _is_sequence(value: Any) -> bool:
    """Tell whether `value` is a list, or an object whose keys are row numbers, which pandas writes."""
    if isinstance(value, _Object):
        return bool(value) and all(key.isdecimal() and len(key) < 19 for key, _ in value)
    return isinstance(value, list)


def _items(sequence: Any) -> list[Any]:
    if isinstance(sequence, list):
        return sequence
    for (before, _), (key, _) in itertools.pairwise(sequence):
        if int(key) <= int(before):
            raise BadFile(
                f"the key {key!r} follows {before!r}, so the rows were sorted or shuffled, and a row's "
                "position and its key name different samples. Order the keys by number, or save a list"
            )
    return [value for _, value in sequence]


def _read_object(document: _Object, column: str | None, *, may_be_row: bool) -> FileColumn:
    """Read an object of columns. A lone number in it is a summary, unless the object may be a row."""
    names, entries = [name for name, _ in document], [entry for _, entry in document]
    if len(names) > 1 and _is_sequence(document) and isinstance(entries[0], _Object):
        raise BadFile("its rows and its columns are both numbered, so either could be the samples")
    entries = [[entry] if may_be_row and isinstance(entry, str) else entry for entry in entries]
    lists = [e if isinstance(e, list) else [v for _, v in e] if _is_sequence(e) else [] for e in entries]
    chosen = choose(names, _numeric([items[:_SAMPLE_ROWS] for items in lists]), column, map(len, lists))
    if not _is_sequence(entries[chosen]):
        raise BadFile(f"{show(names[chosen])} must be a list with a number for each sample, not a summary")
    values = _numbers(enumerate(_items(entries[chosen]), 1), f", field {show(names[chosen])}")
    ids = [i for i in index_positions(names, chosen) if len(lists[i]) == len(values)]
    return FileColumn(values, {names[i]: _index(lists[i]) for i in ids})


def _read_rows(rows: Iterator[tuple[int, Any]], column: str | None, lines: bytes | None = None) -> FileColumn:
    """Read numbered rows. If they are JSON Lines, `lines` is their text."""
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    rows = itertools.chain(sample, rows)
    if not sample:
        raise BadFile("it holds no values")
    if not isinstance(sample[0][1], _Object):
        refuse_column(column, "its rows are not objects")
        return FileColumn(_numbers(rows, ""))

    fields: dict[str, list[Any]] = {}
    for name, value in itertools.chain.from_iterable(row for _, row in sample if isinstance(row, _Object)):
        fields.setdefault(name, []).append(value)
    names = list(fields)
    chosen = choose(names, _numeric(list(fields.values())), column)
    name, ids = names[chosen], [names[i] for i in index_positions(names, chosen)]
    if lines and (found := _read_with_arrow(lines, name, ids, fields)):
        return found
    kept = [
        (number, _field(number, row, name), [dict(row).get(each) for each in ids]) for number, row in rows
    ]
    values = _numbers((row[:2] for row in kept), f", field {show(name)}")
    return FileColumn(values, {each: _index([row[2][i] for row in kept]) for i, each in enumerate(ids)})


def _numeric(samples: list[list[Any]]) -> list[bool]:
    """Tell which fields hold numbers. Numbers written as strings count only if there are no others."""
    numeric = [any(isinstance(value, _Number) for value in values) for values in samples]
    if any(numeric):
        return numeric
    return [mostly_numeric([value for value in values if isinstance(value, str)]) for values in samples]


def _read_with_arrow(
    data: bytes, name: str, ids: list[str], fields: dict[str, list[Any]]
) -> FileColumn | None:
    if re.search(rb"\n[ \t]*null", data):  # older Arrow crashes if such a row starts one of its blocks
        return None
    types = {each: pa.float64() if isinstance(fields[each][0], _Number) else pa.string() for each in ids}
    integers = all(isinstance(value, _Number) and value.lstrip("-").isdigit() for value in fields[name])
    for dtype in [pa.int64(), pa.float64()] if integers else [pa.float64()]:
        try:
            schema = pa.schema({name: dtype} | types)
            options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
            table = pyarrow.json.read_json(to_buffer(data), parse_options=options)
        except (pa.ArrowException, UnicodeError):
            continue
        if table[name].null_count or not len(table) or not below_rounding(values := to_numpy(table[name])):
            return None
        return FileColumn(values, {each: to_index(table[each]) for each in ids})
    return None


def _numbers(rows: Iterable[tuple[int, Any]], field: str) -> NDArray[Any]:
    numbers: list[int] = []
    cells: list[str] = []
    for number, value in rows:
        if not field and number != len(cells) + 1:
            raise BadFile(f"row {len(cells) + 1} is empty, and every sample needs a value")
        if not isinstance(value, str):
            found = "a list or an object" if isinstance(value, list | _Object) else json.dumps(value)
            raise BadFile(f"row {number}{field}: every sample needs a number; found {found}")
        numbers.append(number)
        cells.append(value)
    return to_numbers(_to_arrow(cells), lambda i: f"row {numbers[i]}{field}")


def _index(labels: list[Any]) -> NDArray[Any]:
    return to_index(_to_arrow([label if isinstance(label, str) else "" for label in labels]))


def _to_arrow(cells: list[str]) -> Any:
    # An escape in a JSON string can give half of a surrogate pair, which UTF-8 cannot hold.
    return pa.chunked_array([pa.array([cell.encode(errors="replace") for cell in cells], pa.string())])


def _field(number: int, row: Any, name: str) -> Any:
    if not isinstance(row, _Object):
        raise BadFile(f"row {number} must be an object, as the first is")
    found = [value for key, value in row if key == name]
    found = found or [value for key, value in row if plain(key) == plain(name)]
    if len(found) != 1:
        raise BadFile(f"row {number} has {len(found) or 'no'} field{'s' * bool(found)} {show(name)}")
    return found[0]


def _lines(data: bytes) -> Iterator[tuple[int, Any]]:
    """Yield each line's number and value. An empty line is no row, as in every reader of the dataset."""
    for number, line in enumerate(io.BytesIO(data), 1):
        if line.strip():
            yield number, _parse(line.rstrip(), number)


def _parse(text: bytes, number: int) -> Any:
    try:
        return _DECODER.decode(text.decode().lstrip("\ufeff"))  # joined files keep their marks
    except json.JSONDecodeError as error:
        raise BadFile(
            f"row {number + error.lineno - 1} is truncated or not JSON: {error.msg} (character {error.colno})"
        ) from None
    except RecursionError:
        raise BadFile(f"row {number} is nested too deeply") from None
