"""Writing a file so that a kill or a full disk leaves either the old file or the whole new one."""

from __future__ import annotations

import contextlib
import glob
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Give a binary file that replaces `path` when the block ends, and is removed if the block raises.

    The folder must exist. A kill can leave a hidden `.*.tmp` file in it, which nothing reads.
    """
    target = Path(path)
    # Not `tempfile`: its files are private to their owner, and these are shared like any other.
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(draft)):
            raise type(error)(error.errno, error.strerror, str(target)) from None
        raise
    sync_folder(target.parent)


def remove_drafts(path: Path) -> None:
    """Remove the temporary files that killed writes of `path` have left beside it, where that is allowed."""
    for draft in list(path.parent.glob(f".{glob.escape(path.name[:40])}.{'?' * 16}.tmp")):
        with contextlib.suppress(OSError):
            draft.unlink()


def sync_folder(folder: Path) -> None:
    """Make the renames in `folder` survive a power cut, on file systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
