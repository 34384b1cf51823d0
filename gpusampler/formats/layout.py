"""Finding a delimited table's delimiter, header and first row of values.

Rows are only ever skipped above a header, or as comments at the top. Wherever a row could be either a
title or a broken value, it is taken as a value, so that reading it fails and nothing shifts.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container

from gpusampler.formats.cells import is_missing, looks_numeric, mostly_numeric
from gpusampler.formats.columns import plain
from gpusampler.formats.errors import BadFile, show
from gpusampler.formats.rows import MOST_COLUMNS, TextRow, sample_rows

NO_DELIMITER = "\x1f"  # that of a single column: Arrow needs some character
_DELIMITERS = "\t;|,"  # the earliest wins a tie, since commas can be decimal
_BROKEN_NUMBER = re.compile(r"^\W?\d|[\s=:~]\W?\d[\d.,]*\W*$")  # such as "1.5x" and "about 1.5"


class Layout:
    """One reading of a table's first `rows`.

    `rows[first:]` are values, each of `width` cells. `header` is the position of the header, or None.
    Rows that start at an offset in `not_headers` cannot be a header unless they name `column`.
    """

    def __init__(
        self, delimiter: str, rows: list[TextRow], column: str | None, not_headers: Container[int] = ()
    ) -> None:
        self.delimiter, self.rows = delimiter, rows
        split = [row for row in rows if len(row.cells) > 1 and row.filled and not row.is_comment]
        split = [row for row in split if row.has_number] or split
        widths = Counter(len(row.cells) for row in split)
        self.width = max(widths, key=lambda width: (widths[width], width), default=1)
        # Rows may end in a delimiter that the header lacks, or the other way round.
        self._filled = max((row.filled for row in split if len(row.cells) == self.width), default=1)
        self._numbers_start = next((i for i, row in enumerate(rows) if self._holds_values(row)), len(rows))

        named = None if column is None else self._named_header(column)
        self._is_named = named is not None
        self._candidates = [] if self._is_named else self._possible_headers(not_headers)
        self.header = self._likely_header() if named is None else named
        if self.header is None:
            self.first = next((i for i, row in enumerate(rows) if not row.is_comment), len(rows))
        else:
            self.first = self.header + 1
        fits = [self._holds_values(row) for row in rows[self.first :] if row.filled]
        self.score = (self._is_named, sum(fits) + (self.header is not None), -fits.count(False))

    @property
    def names(self) -> list[str]:
        """A name for each column, empty where the file gives none."""
        names = [] if self.header is None else self.rows[self.header].names
        return (names + [""] * self.width)[: self.width]

    def columns(self, start: int) -> list[list[str]]:
        """The sampled cells of each column, from row `start` on."""
        body = [row.cells for row in self.rows[start:] if len(row.cells) == self.width]
        return [[cells[i] for cells in body] for i in range(self.width)]

    def _holds_values(self, row: TextRow) -> bool:
        return len(row.cells) == self.width and row.has_number and not row.is_comment

    def _fits(self, row: TextRow) -> bool:
        return len(row.cells) >= self._filled and 0 < row.filled <= self.width

    def _named_header(self, column: str) -> int | None:
        rows = self.rows[: self._numbers_start + 1] if looks_numeric(column) else self.rows
        wanted = plain(column)
        found = [i for i, row in enumerate(rows) if self._fits(row) and wanted in map(plain, row.names)]
        return min(found, key=lambda i: (rows[i].filled < self._filled, rows[i].is_comment), default=None)

    def _possible_headers(self, not_headers: Container[int]) -> list[int]:
        rows, start = self.rows, self._numbers_start
        numeric = [mostly_numeric(cells) for cells in self.columns(start)]

        def could_be_header(row: TextRow) -> bool:
            broken = any(
                cell and (is_missing(cell) or _BROKEN_NUMBER.search(cell[:80])) for cell in row.cells
            )
            names_numbers = any(name and is_numeric for name, is_numeric in zip(row.names, numeric))  # noqa: B905
            fits = self._fits(row) and row.offset not in not_headers
            return fits and not broken and (names_numbers or not any(numeric))

        return [i for i, row in enumerate(rows[:start]) if could_be_header(row)]

    def _likely_header(self) -> int | None:
        rows = self.rows
        found = [i for i in self._candidates if not rows[i].is_comment]
        if self._numbers_its_columns() and not any(rows[i].filled >= self._filled for i in found):
            return self._numbers_start
        found = found or self._candidates[-1:]
        if not found:
            return None
        found = [i for i in found if i >= self._paragraph_start(found[-1])]
        return next((i for i in found if not self._is_title(rows[i])), found[-1])

    def _numbers_its_columns(self) -> bool:
        """Tell whether the first row of numbers is the header that pandas gives columns with no name."""
        start, numbers = self._numbers_start, [str(i) for i in range(self.width)]
        if self.width == 1 or start == len(self.rows):
            return False
        cells = self.rows[start].cells
        if cells == numbers:  # saved without the index: only text below shows that these are no values
            return any(below and not mostly_numeric(below) for below in self.columns(start + 1))
        return cells == ["", *numbers[:-1]]

    @property
    def has_other_header(self) -> bool:
        """Tell whether a row that was skipped as a title would do as the header too."""
        above = [self.rows[i] for i in self._candidates if i < (self.header or 0)]
        return any(row.filled >= self._filled and not row.is_comment for row in above)

    def _is_title(self, row: TextRow) -> bool:
        return row.filled < self._filled if self._filled > 1 else len(row.cells[0].split()) > 1

    def _paragraph_start(self, position: int) -> int:
        return next((i + 1 for i in reversed(range(position)) if not self.rows[i].filled), 0)

    def rows_just_above_header(self) -> list[TextRow]:
        """The skipped rows, comments aside, that no empty row separates from the header."""
        header = self.header or 0
        return [row for row in self.rows[self._paragraph_start(header) : header] if not row.is_comment]

    def check_skipped_rows(self) -> None:
        """Raise if a row that is not read could be one of values."""
        self._check_comments()
        just_above = self.rows_just_above_header()
        for number, row in enumerate(self.rows[: self.header or 0], 1):
            only_numbers = row.filled and all(looks_numeric(cell) for cell in row.cells if cell)
            if only_numbers or (row in just_above and self._holds_values(row) and row.filled >= self._filled):
                raise BadFile(
                    f"row {self.first} ({show(' '.join(self.names))}) is text among numbers: it cannot be "
                    f"the header, since row {number} above it holds values"
                )

    def _check_comments(self) -> None:
        """Raise if a comment such as "# Intro,0.5", with no header below it, could as well be a sample."""
        numeric = [i for i, cells in enumerate(self.columns(self.first)) if mostly_numeric(cells)]
        if self._is_named or 0 in numeric:
            return
        start = self.header or 0
        for number, row in enumerate(self.rows[start : self.first], start + 1):
            cells = [row.cells[i] for i in numeric] if len(row.cells) == self.width else []
            if row.is_comment and cells and all(looks_numeric(cell) or is_missing(cell) for cell in cells):
                raise BadFile(
                    f"row {number} ({show(' '.join(row.cells))}) could be a comment or a sample; "
                    "add a header, below the comments and above the samples"
                )


def sniff(data: bytes, column: str | None, *, quoted: bool) -> Layout:
    """Return the reading of `data` that finds `column`, and then explains the most rows."""
    layouts = [Layout(d, sample_rows(data, d, quoted=quoted), column) for d in _DELIMITERS]
    split = {row.offset for layout in layouts for row in layout.rows if row.filled > 1}
    layouts = [layout for layout in layouts if layout.width > 1]
    layouts.append(Layout(NO_DELIMITER, sample_rows(data, NO_DELIMITER, quoted=quoted), column, split))
    layout = max(layouts, key=lambda layout: layout.score)
    if layout.width > MOST_COLUMNS:
        raise BadFile(f"its rows have more than {MOST_COLUMNS} cells; a metric has one row a sample")
    layout.check_skipped_rows()
    return layout
