"""The errors about a file's contents, and how their messages quote it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path


class BadFile(ValueError):
    """A fault in a file's contents. `reading` adds the file's name."""

    def __init__(self, message: str, *, needs_column: bool = False) -> None:
        super().__init__(message)
        self.needs_column = needs_column


class ColumnNeeded(ValueError):
    """Naming a column would help. Callers that name columns in another way add how to do that."""


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn a `BadFile` into a `ValueError` that starts with `name`."""
    try:
        yield
    except BadFile as error:
        raise (ColumnNeeded if error.needs_column else ValueError)(f"{name}: {error}") from error.__cause__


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


def first_bytes(path: Path) -> bytes:
    """Return enough of a file to tell its format, unless it only stands in for the data."""
    with open(path, "rb") as file:
        if (start := file.read(32)).startswith(b"version https://git-lfs"):
            raise BadFile("it is a Git LFS pointer, not the data; run git lfs pull")
    return start


def show(text: str) -> str:
    """Quote `text` from a file, cut to fit in a one-line message."""
    return repr(text if len(text) <= 40 else text[:37] + "...")


def listing(names: Sequence[str]) -> str:
    """Quote the first few `names`."""
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(map(show, names[:20])) + more or "none"
