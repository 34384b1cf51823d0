"""The first rows of a delimited table, split into cells: the sample from which its layout is judged."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpusampler.formats.cells import is_missing, looks_numeric

MOST_COLUMNS = 16384
_SAMPLE_ROWS = 200
_SAMPLE_BYTES = 1 << 17
_FEWEST_ROWS = 12  # sampled even if they are long


class TextRow(NamedTuple):
    """A row as a spreadsheet shows it: a quoted cell can span lines. Its cells have no padding."""

    offset: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """The number of cells up to the last that is not empty."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell), default=0)

    @property
    def has_number(self) -> bool:
        return any(map(looks_numeric, self.cells))

    @property
    def is_comment(self) -> bool:
        """Whether it is a comment, as "# seed, 5" and "#loss" are. "#N/A" and "#tag,5" are values."""
        first = self.cells[0]
        if not first.startswith("#") or is_missing(first):
            return False
        return first.startswith("# ") or not self.has_number

    @property
    def names(self) -> list[str]:
        """The cells as a header, which `numpy.savetxt` writes as a comment."""
        if not self.is_comment:
            return self.cells
        return [self.cells[0].removeprefix("#").strip(), *self.cells[1:]]


def sample_rows(data: bytes, delimiter: str, *, quoted: bool) -> list[TextRow]:
    """Split the first rows of `data` as Arrow will. The csv module has a global limit on a cell's length."""
    rest = b"([^\n" + re.escape(delimiter.encode()) + b"]*)"
    cell = re.compile((rb'(?:"([^"]*(?:""[^"]*)*)"?)?' if quoted else b"()") + rest)
    rows: list[TextRow] = []
    position = 0
    while position < len(data) and len(rows) < (_SAMPLE_ROWS if position < _SAMPLE_BYTES else _FEWEST_ROWS):
        row = TextRow(position, [])
        while not row.cells or data[position - 1 : position] not in (b"\n", b""):
            if len(row.cells) > MOST_COLUMNS:
                position = data.find(b"\n", position) + 1 or len(data)
                break
            found = cell.match(data, position)
            assert found is not None, "the pattern also matches nothing"
            text = ((found[1] or b"").replace(b'""', b'"') + found[2]).decode().strip()
            row.cells.append(text[1:-1].strip() if re.fullmatch(r"\".*\"|'.*'", text) else text)
            position = found.end() + 1
        rows.append(row)
    return rows
