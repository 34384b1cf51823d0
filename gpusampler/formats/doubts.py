"""Tables that read well but have a second reading: an error if it is as likely, or else a warning's text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .columns import BadFile, is_row_label, plain, show
from .layout import Layout

_NEAR_ZERO = 10  # small counts start at 0 too often for a warning


def first_value_doubts(
    layout: Layout, cells: list[str], position: int, values: NDArray[Any]
) -> Iterator[str]:
    """Check whether the first of the sampled `cells` of a table with no header is a number as a name."""
    if layout.header is not None or min(len(cells), len(values)) < 2 or not re.fullmatch(r"[0-9]+", cells[0]):
        return
    top, *rest = cells
    floats = sum(not cell.lstrip("+-").isdigit() for cell in rest) if values.dtype.kind == "f" else 0
    where = f"row {layout.first + 1}: {show(top)}"
    advice = f"add a header if it is a value, or else pass column={show(top)}"
    pandas = "the header that pandas gives an unnamed column"
    if top == "0" and top not in rest and 2 * floats > len(rest):
        raise BadFile(f"{where} above floats could be a value, or {pandas}; {advice}")
    if top == "0" and _far_from_zero(values[1:]):
        yield f"{where} was read as a value, but no other is near it, and it could be {pandas}; {advice}"
    elif floats == len(rest) > 1 and (top == str(position) or values[0] / 10 > np.abs(values[1:]).max()):
        yield f"{where} was read as a value, but above these floats it could be a header; {advice}"


def _far_from_zero(values: NDArray[Any]) -> bool:
    """Tell whether 0 is out of place among `values`. It is not among 1, 2, 3, nor before 100, 200, 300."""
    sizes = np.abs(values, dtype=np.float64)
    nearest = sizes.min()
    if nearest < _NEAR_ZERO:
        return False
    steps = np.diff(np.unique(sizes))
    return bool(len(steps) == 0 or nearest > steps.min())


def header_doubts(layout: Layout, name: str) -> Iterator[str]:
    """Check whether a header that nobody named could be a broken first value, below the true header."""
    if layout.has_rival_header or (layout.width == 1 and layout.rows_touching_header()):
        yield (
            f"took row {layout.first}, {show(name)}, as the header and the text above it as a "
            f"title. Pass column={show(name)} to confirm that it is not a broken first value"
        )


def order_doubts(layout: Layout, sample: list[list[str]], chosen: int) -> Iterator[str]:
    """Check whether the first rows' ids are out of order, as they are once a spreadsheet has sorted them."""
    for position, cells in enumerate(sample):
        name = layout.names[position]
        # Not any "... id": a document's or a class's says nothing of the order of samples.
        own = is_row_label(layout.names, position) or re.fullmatch(
            r"(sample |row )?(id|idx|index)", plain(name)
        )
        if layout.header is None or position == chosen or not own:
            continue
        ids = [int(cell) for cell in cells if re.fullmatch(r"[0-9]{1,18}", cell)]
        if ids != sorted(ids):
            yield (
                f"column {show(name)} is not in ascending order, but values are read in row order. "
                "If it holds the samples' positions in the dataset, sort the rows by it"
            )
