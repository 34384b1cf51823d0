"""CSV, TSV and a bare column of numbers. Rows in messages count from 1, as a spreadsheet shows them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from gpusampler.formats.cells import (
    decimal_mark,
    first_true,
    is_missing,
    looks_numeric,
    mostly_numeric,
    to_index,
    to_numbers,
)
from gpusampler.formats.columns import (
    TOTAL,
    FileColumn,
    choose,
    ends_in_total,
    index_positions,
    is_id,
    refuse_column,
)
from gpusampler.formats.errors import BadFile, parsed_as, show
from gpusampler.formats.layout import NO_DELIMITER, Layout, sniff
from gpusampler.formats.rows import sample_rows
from gpusampler.formats.text import read_text, to_buffer

_LONGEST_ROW = 1 << 28
_NUMBER = rb"[-+]?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|inf|nan)"
_SAVETXT = re.compile(
    rb"((?:#.*\n)*)(?:# *)?([^#\d\s][^\t\n]*)\n *(%s(?: +%s)+) *(?:\n|\Z)" % (_NUMBER, _NUMBER)
)
# Kaldi's tables begin with rows of a name, spaces and a number. So may a title, but its table ends otherwise.
_KALDI = re.compile(rb'(?:(?![-+]?[\d.]+ |#)(?=\S*\w)[^\s,;|"]+ +%s *(?:\n|\Z)|\s*\Z){2}' % _NUMBER)
_SPACED = re.compile(rb"[^\s,;|]+ [^\t,;|]+")
_ROOT = rb'"?(?:[a-z]:)?[/\\]'
# First rows that are no part of the table: Excel's note of the delimiter, and the folder to which the paths
# of a fairseq manifest are relative.
_NOTE = re.compile(
    rb'(?i)"?sep=[\t;|,]"?\n|(?:[./]+[\t ]*\n|%s[^\t\n]*(?:\t[\t ]*)?\n(?!%s))(?=[^\t\n]+\t)' % (_ROOT, _ROOT)
)


def read_delimited(path: Path, column: str | None) -> FileColumn:
    """Read one column of a table, whatever its delimiter."""
    data = _spaces_to_tabs(read_text(path))
    if note := _NOTE.match(data):
        data = b"#\n" + data[note.end() :]
    layout = sniff(data, column, quoted=True)
    try:
        found, joins_lines = _read(data, layout, column, quoted=True)
    except BadFile:
        if (unquoted := _read_unquoted(data, column)) is None:
            raise
        return unquoted
    unquoted = _read_unquoted(data, column) if joins_lines else None
    if unquoted is not None and len(unquoted.values) != len(found.values):
        raise BadFile(
            f"it is ambiguous: it has {len(found.values)} rows if quotation marks enclose cells that "
            f"span lines, and {len(unquoted.values)} if they are plain text; save it as CSV or Parquet"
        )
    return found


def _spaces_to_tabs(data: bytes) -> bytes:
    """Put tabs between Kaldi's columns, and those of `numpy.savetxt` if a header has a word for each."""
    found = _SAVETXT.match(data)
    if found and len(names := re.findall(rb"[^ ,]+", found[2])) == len(found[3].split()):
        top, data = found[1] + b"\t".join(names) + b"\n", data[found.start(3) :]
    elif _KALDI.match(data) and _SPACED.fullmatch(_last_line(data, len(data.rstrip())).strip()):
        top = b""
    else:
        return data
    return top + b"\n".join(b"\t".join(line.split()) for line in data.split(b"\n"))


def _read_unquoted(data: bytes, column: str | None) -> FileColumn | None:
    """Read a TSV whose writer never quotes, so that its text can hold any quotation marks, if it can be one.

    Each line is then a row and must have every cell, so this cannot merge rows.
    """
    if b'"' in data and b"\t" in data:
        with contextlib.suppress(BadFile):
            if (layout := sniff(data, column, quoted=False)).delimiter == "\t":
                return _read(data, layout, column, quoted=False)[0]
    return None


def _read(data: bytes, layout: Layout, column: str | None, *, quoted: bool) -> tuple[FileColumn, bool]:
    """Return the column, and whether any quoted cell spans lines."""
    start = layout.rows[layout.first].offset if layout.first < len(layout.rows) else len(data)
    stop = _end_of_values(data, start, layout.delimiter)
    if stop == start:
        rows = [row for row in layout.rows if row.filled]
        if len(rows) > 1:
            raise BadFile(f"it holds no numbers, only text such as {show(' '.join(rows[-1].cells))}")
        raise BadFile("it holds no values")
    sample = layout.columns(layout.first)
    position = _choose(layout, sample, column)
    name = layout.names[position]
    ids = [] if layout.header is None else index_positions(layout.names, position)

    def place(i: int) -> str:
        return f"row {layout.first + i + 1}" + (f", column {show(name)}" if name else "")

    quoted = quoted and data.find(b'"', start, stop) >= 0
    try:
        cells, *indexes = _split(data, start, stop, layout, [position, *ids], quoted=quoted)
    except BadFile:
        if quoted:  # a stray quotation mark is the likelier cause
            _check_quotes(data, start, stop, layout.delimiter)
        raise
    joins_lines = quoted and len(cells) != data.count(b"\n", start, stop) + 1
    if joins_lines or (quoted and _ends_in_quote(data, stop, layout)):
        _check_quotes(data, start, stop, layout.delimiter)
    if layout.width == 1:
        _check_one_column(data[start : min(stop, start + 4096)], cells, layout)

    mark = decimal_mark([cell for cells in sample if mostly_numeric(cells) for cell in cells])
    try:
        values = to_numbers(cells, place, mark=mark, semicolons=layout.delimiter == ";")
    except BadFile as error:
        top = "".join(layout.rows[layout.first].cells[position : position + 1])
        if column is not None or looks_numeric(top) or is_missing(top):
            raise
        split = layout.width == 1 and re.search(r"[\t;|,]", top) is not None
        advice = "it names more columns than the rows below hold" if split else f"pass column={show(top)}"
        raise BadFile(
            f"{error}; if row {layout.first + 1} is the header, {advice}", needs_column=not split
        ) from None
    _check_last_row(data, stop, layout, sample, values)
    found = FileColumn(
        values, {layout.names[i]: to_index(index) for i, index in zip(ids, indexes, strict=True)}
    )
    if layout.header is None:
        found.warnings += _check_first_value(layout.first + 1, sample[position], position, values)
    if column is None and (
        layout.has_other_header or (layout.width == 1 and layout.rows_just_above_header())
    ):
        found.warnings.append(
            f"took row {layout.first}, {show(name)}, as the header and the text above it as a "
            f"title. Pass column={show(name)} to confirm that it is not a broken first value"
        )
    return found, joins_lines


def _choose(layout: Layout, sample: list[list[str]], column: str | None) -> int:
    """Return the position of the column to read."""
    numeric = [mostly_numeric(cells) for cells in sample]
    if layout.header is not None:
        return choose(layout.names, numeric, column)
    top = layout.rows[layout.first]
    if len(top.cells) != layout.width and top.filled:
        raise BadFile(_ragged(layout.first + 1, len(top.cells), layout.width))
    refuse_column(column, f"no header names it (the first row is {show(' '.join(top.cells))})")
    if layout.width == 1:
        return 0
    if sum(numeric) != 1:
        decimal = " (one name if the commas are decimal)" if layout.delimiter == "," else ""
        raise BadFile(
            f"row {layout.first + 1}: {sum(numeric)} of {layout.width} columns hold numbers, and no header "
            f"names them; add a header{decimal} and pass column=",
            needs_column=True,
        )
    return numeric.index(True)


def _end_of_values(data: bytes, start: int, delimiter: str) -> int:
    """The end of the last row that is not empty.

    Rows of only delimiters are empty too. A lone "" is not: it is how pandas writes a missing value.
    """
    filler = b" \t\n\x1a" + (b"" if delimiter == NO_DELIMITER else b'"' + delimiter.encode())
    if (stop := len(data.rstrip(filler))) <= start:
        return start
    line_end = data.find(b"\n", stop)
    if line_end >= 0 and data.count(b'"', line_end) % 2:  # a quoted cell may close on a later line
        line_end = data.find(b"\n", data.find(b'"', line_end))
    return len(data) - data.endswith(b"\x1a") if line_end < 0 else line_end


def _split(data: bytes, start: int, stop: int, layout: Layout, positions: list[int], *, quoted: bool) -> Any:
    """Return the cells of some columns, as text. Empty lines give empty cells; no row is skipped."""
    wanted = dict.fromkeys(map(str, positions), pa.string())
    convert = pyarrow.csv.ConvertOptions(include_columns=list(wanted), column_types=wanted)
    parse = pyarrow.csv.ParseOptions(
        delimiter=layout.delimiter,
        quote_char='"' if quoted else False,
        newlines_in_values=quoted,
        ignore_empty_lines=False,
    )
    # One thread, since only that counts rows, and since in pyarrow 14 and 15 several can hang on a long row.
    read = pyarrow.csv.ReadOptions(
        column_names=list(map(str, range(layout.width))),
        use_threads=False,
        block_size=min(stop - start + 1, _LONGEST_ROW),
    )
    ragged: dict[int, Any] = {}
    parse.invalid_row_handler = lambda row: ragged.update({row.number: row.actual_columns}) or "error"
    with parsed_as("a table"):
        try:
            return pyarrow.csv.read_csv(to_buffer(memoryview(data)[start:stop]), read, parse, convert).columns
        except pa.ArrowInvalid:
            for number, cells in ragged.items():
                raise BadFile(_ragged(layout.first + number, cells, layout.width)) from None
            raise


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


def _check_one_column(top: bytes, cells: Any, layout: Layout) -> None:
    """Raise if a single column could be several. `top` is the text of its first rows."""
    # R, and pandas with index_label=False, write row names with no name above them.
    lines = top.split(b"\n")[: len(cells) if top.count(b"\n") + 1 == len(cells) else -1]
    pairs = [
        re.fullmatch(rb'(?:(\d{1,18})|"(\d{1,18})"),(?!0\d)(?:%s)?' % _NUMBER, line.strip()) for line in lines
    ]
    if pairs and all(pairs):
        names = [int(pair[1] or pair[2]) for pair in pairs if pair]
        if len(set(names)) == len(names) or 2 * (np.diff(names) == 1).sum() > len(names):
            raise BadFile(
                f"row {layout.first + 1}: the comma in {show(lines[0].decode())} could follow a row name, or "
                "be a decimal or thousands mark; name both columns in the header, or save plain numbers "
                "with decimal points"
            )
    spaced = any(re.search(r"\d +\d", cell) for cell in layout.columns(layout.first)[0])
    if spaced and (row := first_true(pc.match_substring_regex(cells, r"^[-+\d.,e ]*\d +\d"))) is not None:
        raise BadFile(
            f"row {layout.first + row + 1}: the space could separate thousands or columns; "
            "add a header with one word for each column, or save the numbers without thousands separators"
        )


def _check_last_row(
    data: bytes, stop: int, layout: Layout, sample: list[list[str]], values: NDArray[Any]
) -> None:
    """Raise if the last row is a spreadsheet's total, which would pass for one more sample."""
    last = sample_rows(_last_line(data, stop), layout.delimiter, quoted=True)[0].cells
    if len(values) < 2 or len(last) != layout.width:
        return
    for position, (cell, cells) in enumerate(zip(last, sample, strict=True)):
        lacks_id = not cell and layout.header is not None and is_id(layout.names, position) and cells[0]
        out_of_place = cell and ("" in last or looks_numeric(cells[0]))
        if (TOTAL.fullmatch(cell) or lacks_id) and (out_of_place or ends_in_total(values)):
            row, sign = layout.first + len(values), show(cell) if cell else "no id"
            raise BadFile(f"row {row} ({sign}) looks like a summary, not a sample; delete it")


def _check_first_value(row: int, cells: list[str], position: int, values: NDArray[Any]) -> Iterator[str]:
    """Raise, or yield a warning, if the first of `cells` could be a number that serves as a header."""
    if min(len(cells), len(values)) < 2 or not re.fullmatch(r"[0-9]+", cells[0]):
        return
    top, *rest = cells
    floats = sum(not cell.lstrip("+-").isdigit() for cell in rest) if values.dtype.kind == "f" else 0
    where = f"row {row}: {show(top)}"
    advice = f"add a header if it is a value, or else pass column={show(top)}"
    pandas = "the header that pandas gives an unnamed column"
    if top == "0" and top not in rest and 2 * floats > len(rest):
        raise BadFile(f"{where} above floats could be a value, or {pandas}; {advice}", needs_column=True)
    if top == "0" and _far_from_zero(values[1:]):
        yield f"{where} was read as a value, but no other is near it, and it could be {pandas}; {advice}"
    elif floats == len(rest) > 1 and (top == str(position) or values[0] / 10 > np.abs(values[1:]).max()):
        yield f"{where} was read as a value, but above these floats it could be a header; {advice}"


def _far_from_zero(values: NDArray[Any]) -> bool:
    """Tell whether 0 would be an outlier among `values`. It would not for 1, 2, 3 or for 100, 200, 300."""
    sizes = np.abs(values, dtype=np.float64)
    if (nearest := sizes.min()) < 10:  # small counts start at 0 too often for a warning
        return False
    steps = np.diff(np.unique(sizes))
    return bool(len(steps) == 0 or nearest > steps.min())
