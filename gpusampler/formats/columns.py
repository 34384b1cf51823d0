"""What every reader shares: choosing the column to read, and the errors about a file's contents."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Iterator, Sequence

# Numbers that say which sample a row is, not how hard it is. They are read only when asked for.
_ROW_LABEL = re.compile(r"|unnamed: 0(\.\d+)?|index level \d+")
_IDENTIFIER = re.compile(r"(.* )?(id|idx|index)")


class BadFile(ValueError):
    """A fault in a file's contents. `reading` adds the file's name."""


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn a `BadFile` into a `ValueError` that starts with `name`."""
    try:
        yield
    except BadFile as error:
        raise ValueError(f"{name}: {error}") from error.__cause__


@contextlib.contextmanager
def parsed_as(kind: str) -> Iterator[None]:
    """Report whatever a library's parser raises as damage: bad bytes make them raise almost anything."""
    try:
        yield
    except (BadFile, PermissionError):
        raise
    except Exception as error:
        cause = "".join(c if c.isprintable() else " " for c in str(error)[:200]).strip()
        raise BadFile(f"truncated, damaged or not {kind} ({cause or type(error).__name__})") from error


def plain(name: str) -> str:
    """`name` without what people vary: letter case, stray spaces, and `_` or `-` for a space."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def choose(names: Sequence[str], numeric: Sequence[bool], column: str | None) -> int:
    """Return the position of `column` in `names`, or of the only numeric column if it is None."""
    if column is not None:
        found = [i for i, name in enumerate(names) if name == column]
        found = found or [i for i, name in enumerate(names) if plain(name) == plain(column)]
        if not found:
            raise BadFile(f"there is no column {column!r}; found {listing(names)}")
        if len(found) > 1:
            raise BadFile(f"column={column!r} fits {len(found)} columns; give them different names")
        return found[0]

    found = [i for i, is_numeric in enumerate(numeric) if is_numeric]
    if not found:
        raise BadFile(f"no column holds numbers; found {listing(names)}")
    found = [i for i in found if not is_row_label(names, i)] or found
    if len(found) > 1:
        choices = listing([names[i] for i in found])
        raise BadFile(f"several columns hold numbers, so pass column= with one of {choices}")
    only = found[0]
    if len(names) > 1 and is_row_id(names, only):
        raise BadFile(
            f"only {show(names[only])} holds numbers, and it looks like a row id, not a metric; "
            f"pass column= with one of {listing(names)}"
        )
    return only


def is_row_label(names: Sequence[str], position: int) -> bool:
    """Tell whether a column is the index that pandas saves beside the data."""
    name = names[position]
    return bool(_ROW_LABEL.fullmatch(plain(name))) and (position == 0 or bool(name))


def is_row_id(names: Sequence[str], position: int) -> bool:
    """Tell whether a column's name says that it numbers the samples."""
    return is_row_label(names, position) or bool(_IDENTIFIER.fullmatch(plain(names[position])))


def asks_for_column(error: ValueError) -> bool:
    """Tell whether naming a column would help, for callers that name it in another way."""
    return re.search(r"pass column=|: column must name", str(error)) is not None


def refuse_column(column: str | None, reason: str) -> None:
    """Raise if a column was asked of a file that has no names to check it against."""
    if column is not None:
        raise BadFile(f"there is no column {column!r}: {reason}, so leave column= out")


def show(text: str) -> str:
    """`text` from a file, quoted and cut to fit in a one-line message."""
    return repr(text if len(text) <= 40 else text[:37] + "...")


def listing(names: Sequence[str]) -> str:
    """The first few `names`, for a message."""
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(map(show, names[:20])) + more or "none"
