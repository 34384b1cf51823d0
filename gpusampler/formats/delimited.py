"""CSV, TSV and a bare column of numbers. Rows in messages count from 1, as a spreadsheet shows them."""

from __future__ import annotations

import contextlib
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from .cells import decimal_mark, first_true, looks_numeric, mostly_numeric, to_numbers
from .columns import BadFile, choose, is_row_id, parsed_as, refuse_column, show
from .doubts import first_value_doubts, header_doubts, order_doubts
from .layout import NO_DELIMITER, Layout, sniff
from .rows import sample_rows
from .text import read_text

_SUMMARY = re.compile(r"(grand )?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)


class _Reading(NamedTuple):
    values: NDArray[Any]
    doubts: list[str]  # to warn of, if this reading is the one returned
    joins_lines: bool  # whether a quoted cell spans lines


def read_delimited(path: Path, column: str | None) -> NDArray[Any]:
    """Read one column of a table, whatever its delimiter."""
    data = read_text(path)
    if hint := re.match(rb'(?i)"?sep=[\t;|,]"?\n', data):  # Excel's note of the delimiter is a comment
        data = b"#\n" + data[hint.end() :]
    layout = sniff(data, column, quoted=True)
    try:
        reading = _read(data, layout, column, quoted=True)
    except BadFile:
        if (unquoted := _read_unquoted(data, column)) is None:
            raise
        reading = unquoted
    unquoted = _read_unquoted(data, column) if reading.joins_lines else None
    if unquoted is not None and len(unquoted.values) != len(reading.values):
        raise BadFile(
            f"it is ambiguous: it has {len(reading.values)} rows if quotation marks enclose cells that "
            f"span lines, and {len(unquoted.values)} if they are plain text; save it as CSV or Parquet"
        )
    for doubt in reading.doubts:
        warnings.warn(f"{path}: {doubt}", stacklevel=4)
    return reading.values


def _read_unquoted(data: bytes, column: str | None) -> _Reading | None:
    """Read a TSV whose writer never quotes, so that its text can hold any quotation marks, if it can be one.

    Each line is then a row and must have every cell, so this cannot merge rows.
    """
    if b'"' in data and b"\t" in data:
        with contextlib.suppress(BadFile):
            if (layout := sniff(data, column, quoted=False)).delimiter == "\t":
                return _read(data, layout, column, quoted=False)
    return None


def _read(data: bytes, layout: Layout, column: str | None, *, quoted: bool) -> _Reading:
    start = layout.rows[layout.first].offset if layout.first < len(layout.rows) else len(data)
    stop = _end_of_values(data, start, layout.delimiter)
    if stop == start:
        rows = [row for row in layout.rows if row.reach]
        if len(rows) > 1:
            raise BadFile(f"it holds no numbers, only text such as {show(' '.join(rows[-1].cells))}")
        raise BadFile("it holds no values")
    sample = layout.columns(layout.first)
    position = _choose(layout, sample, column)
    name = layout.names[position]

    def place(i: int) -> str:
        return f"row {layout.first + i + 1}" + (f", column {show(name)}" if name else "")

    quoted = quoted and data.find(b'"', start, stop) >= 0
    try:
        cells = _split(data, start, stop, layout, position, quoted=quoted)
    except BadFile:
        if quoted:  # a stray quotation mark is the likelier cause
            _check_quotes(data, start, stop, layout.delimiter)
        raise
    joins_lines = quoted and len(cells) != data.count(b"\n", start, stop) + 1
    if joins_lines or (quoted and _ends_in_quote(data, stop, layout)):
        _check_quotes(data, start, stop, layout.delimiter)
    if layout.width == 1:
        _check_one_column(cells, layout)

    mark = decimal_mark([cell for cells in sample if mostly_numeric(cells) for cell in cells])
    try:
        values = to_numbers(cells, place, mark=mark, semicolons=layout.delimiter == ";")
    except BadFile as error:
        top = layout.rows[layout.first]
        if column is None and str(error).startswith(f"{place(0)}:") and str(error).endswith("not a number"):
            cell = top.cells[position]
            split = layout.width == 1 and re.search(r"[\t;|,]", cell)
            advice = (
                "it names more columns than the rows below hold" if split else f"pass column={show(cell)}"
            )
            raise BadFile(f"{error}; if row {layout.first + 1} is the header, {advice}") from None
        raise
    _check_last_row(data, stop, layout, sample, values)
    doubts = [
        *first_value_doubts(layout, sample[position], position, values),
        *order_doubts(layout, sample, position),
        *(header_doubts(layout, name) if column is None else ()),
    ]
    return _Reading(values, doubts, joins_lines)


def _choose(layout: Layout, sample: list[list[str]], column: str | None) -> int:
    """Return the position of the column to read."""
    numeric = [mostly_numeric(cells) for cells in sample]
    if layout.header is not None:
        return choose(layout.names, [True] if layout.width == 1 else numeric, column)
    top = layout.rows[layout.first]
    if len(top.cells) != layout.width and top.reach:
        raise BadFile(_ragged(layout.first + 1, len(top.cells), layout.width))
    refuse_column(column, f"no header names it (the first row is {show(' '.join(top.cells))})")
    if layout.width == 1:
        return 0
    if sum(numeric) != 1:
        decimal = " (one name if the commas are decimal)" if layout.delimiter == "," else ""
        raise BadFile(
            f"row {layout.first + 1}: {sum(numeric)} of {layout.width} columns hold numbers, and no header "
            f"names them; add a header{decimal} and pass column="
        )
    return numeric.index(True)


def _end_of_values(data: bytes, start: int, delimiter: str) -> int:
    """The end of the last row that is not empty.

    Rows of only delimiters are empty too. A lone "" is not: it is how pandas writes a missing value.
    """
    stop = len(data)
    filler = b" \t\n\x1a" + (b"" if delimiter == NO_DELIMITER else b'"' + delimiter.encode())
    while stop > start:
        block = data[max(start, stop - 4096) : stop]
        kept = len(block.rstrip(filler))
        stop -= len(block) - kept
        if kept:
            line_end = data.find(b"\n", stop)
            # A quoted cell may close on a later line.
            if line_end >= 0 and data.count(b'"', line_end) % 2:
                line_end = data.find(b"\n", data.find(b'"', line_end))
            return len(data) - data.endswith(b"\x1a") if line_end < 0 else line_end
    return start


def _split(data: bytes, start: int, stop: int, layout: Layout, position: int, *, quoted: bool) -> Any:
    """Return one column's cells, as bytes. Empty lines give empty cells; no row is skipped."""
    names = [str(i) for i in range(layout.width)]
    parse = pyarrow.csv.ParseOptions(
        delimiter=layout.delimiter,
        quote_char='"' if quoted else False,
        newlines_in_values=quoted,
        ignore_empty_lines=False,
    )
    convert = pyarrow.csv.ConvertOptions(
        include_columns=[names[position]], column_types={names[position]: pa.binary()}
    )

    def attempt(**options: Any) -> Any:
        read = pyarrow.csv.ReadOptions(column_names=names, **options)
        source = pa.BufferReader(pa.py_buffer(data).slice(start, stop - start))
        return pyarrow.csv.read_csv(source, read, parse, convert).column(0)

    with parsed_as("a table"):
        try:
            return attempt()
        except pa.ArrowInvalid:
            pass
        try:  # A row may be longer than a block, and only a single thread counts rows.
            return attempt(use_threads=False, block_size=min(stop - start + 1, 1 << 28))
        except pa.ArrowInvalid as error:
            found = re.search(r"Row #(\d+): Expected \d+ columns, got (\d+)", str(error))
            if found is None:
                raise
            raise BadFile(_ragged(layout.first + int(found[1]), int(found[2]), layout.width)) from None


def _ragged(row: int, cells: int, width: int) -> str:
    cause = "it is empty or truncated" if cells < width else "quote any cell that holds the delimiter"
    return f"row {row} has {cells} cell{'s' * (cells != 1)} where the others have {width}: {cause}"


def _last_line(data: bytes, stop: int) -> bytes:
    return data[data.rfind(b"\n", 0, stop) + 1 : stop]


def _ends_in_quote(data: bytes, stop: int, layout: Layout) -> bool:
    """Tell whether the last line stops inside a quoted cell, as a truncated file can."""
    line = _last_line(data, stop) + b"\n."
    return len(sample_rows(line, layout.delimiter, quoted=True)) == 1


def _check_quotes(data: bytes, start: int, stop: int, delimiter: str) -> None:
    """Raise unless quotation marks only enclose whole cells. A stray one makes Arrow merge rows silently."""
    text = np.frombuffer(data, np.uint8, stop - start, start)
    marks = np.flatnonzero(text == ord('"'))
    outside = marks - 1  # what precedes an opening mark, or follows a closing one
    outside[1::2] += 2
    # At either end, clipping finds the mark itself, which is allowed.
    stray = ~np.isin(text.take(outside, mode="clip"), list(b'"\n' + delimiter.encode()))
    if stray.any():
        which = int(np.argmax(stray))
        fault = 'a quotation mark does not enclose a whole cell; quote the cell and write the mark as ""'
    elif len(marks) % 2:
        which, fault = len(marks) - 1, "a quoted cell is never closed; the file may be truncated"
    else:
        return
    line = data.count(b"\n", 0, start + int(marks[which - which % 2])) + 1
    raise BadFile(f"line {line}: {fault}")


def _check_one_column(cells: Any, layout: Layout) -> None:
    """Raise if a single column could be several, with spaces between them."""
    assert layout.delimiter == NO_DELIMITER
    spaced = any(re.search(r"\d +\d", cell) for cell in layout.columns(layout.first)[0])
    if spaced and (row := first_true(pc.match_substring_regex(cells, r"^[-+\d.,e ]*\d +\d"))) is not None:
        raise BadFile(
            f"row {layout.first + row + 1}: the space could separate thousands or columns; "
            "save the file with commas or tabs between columns, and no thousands separators"
        )


def _check_last_row(
    data: bytes, stop: int, layout: Layout, sample: list[list[str]], values: NDArray[Any]
) -> None:
    """Raise if the last row is a spreadsheet's total, which would pass for one more sample."""
    last = sample_rows(_last_line(data, stop), layout.delimiter, quoted=True)[0].cells
    if len(values) < 2 or len(last) != layout.width:
        return
    for position, (cell, cells) in enumerate(zip(last, sample, strict=True)):
        lacks_id = not cell and layout.header is not None and is_row_id(layout.names, position) and cells[0]
        if _SUMMARY.fullmatch(cell) or lacks_id:
            with np.errstate(all="ignore"):
                total = values[:-1].sum(dtype=np.float64)
                sums_up = np.isclose(float(values[-1]), [total, total / (len(values) - 1)], rtol=1e-3).any()
            if sums_up or (cell and ("" in last or looks_numeric(cells[0]))):
                row, sign = layout.first + len(values), show(cell) if cell else "no id"
                raise BadFile(f"row {row} ({sign}) looks like a summary, not a sample; delete it")
