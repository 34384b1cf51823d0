"""The `.bin`/`.idx` pairs of DeepSpeed and Megatron: rows of numbers, of any lengths.

`.bin` holds the rows, concatenated. `.idx` is little-endian and unpadded:

    magic, u64 version, u8 dtype code, u64 N, u64 D,
    i32 sizes[N], i64 byte offsets[N], i64 documents[D], and in some of Megatron's, i8 modes[N]

Several files cannot be replaced in one step. So `replace_pairs` writes them to a folder `.new`, renames that
to `.ready`, and then moves them out of it. The reader takes any file that is still in `.ready` from there.
"""

from __future__ import annotations

import os
import shutil
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpusampler.formats.atomic import atomic_write, sync_folder

READY = ".ready"

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DEEPSPEED = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<u2", 7: "<u4", 8: "<u8"}
_MEGATRON = {**_DEEPSPEED, 6: "<f8", 7: "<f4", 8: "<u2"}
_LONGEST_ROW = 2**31 - 1
_CHUNK = 1 << 15  # rows checked at a time: the temporaries stay in the cache


class IndexedFile:
    """A checked pair. `path` may end in `.bin`, in `.idx` or in neither.

    `sizes` holds the length of each row, as int32. `values` holds all rows, concatenated, in the file's
    dtype; it is mapped copy-on-write, so writing to it never reaches the file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.bin_path = _current_pair(path)[0]
        self.sizes, dtype, count = read_rows(path)
        self.values: NDArray[Any] = (
            np.asarray(np.memmap(self.bin_path, dtype, "c", shape=count)) if count else np.empty(0, dtype)
        )

    def __len__(self) -> int:
        return len(self.sizes)


def read_rows(path: str | os.PathLike[str]) -> tuple[NDArray[np.int32], np.dtype[Any], int]:
    """Check a pair, and return the length of each row, the dtype of the values and their number."""
    bin_path, idx_path = _current_pair(path)
    sizes, dtypes, count = _read_index(idx_path)
    return sizes, _dtype_that_fills(bin_path, count, dtypes), count


def read_sizes(path: str | os.PathLike[str]) -> NDArray[np.int32]:
    """Return the length of each row. The `.bin` is not read and may be absent; if present, it must fit."""
    bin_path, idx_path = _current_pair(path)
    return (read_rows(path) if bin_path.exists() else _read_index(idx_path))[0]


def indexed_exists(path: str | os.PathLike[str]) -> bool:
    """Tell whether `path` names a pair that has an index."""
    return _current_pair(path)[1].is_file()


def write_indexed(path: str | os.PathLike[str], values: ArrayLike, sizes: ArrayLike) -> None:
    """Write the integers `values`, in their own dtype, as rows of the lengths `sizes`.

    A full disk leaves the old pair. A kill may leave no index, but never an index of other rows.
    """
    flat, lengths = np.asarray(values), np.asarray(sizes)
    for name, array in (("values", flat), ("sizes", lengths)):
        if array.dtype.kind not in "iu" and array.size:
            raise TypeError(f"{name} must be integers to go in a .bin/.idx pair; found {array.dtype}")
        if array.ndim != 1:
            raise ValueError(f"{name} must have one dimension; found shape {list(array.shape)}")
    if lengths.size and not 0 <= lengths.min() <= lengths.max() <= _LONGEST_ROW:
        raise ValueError(f"sizes must be from 0 to 2^31 - 1; found {lengths.min()} to {lengths.max()}")
    lengths = lengths.astype("<i4")
    if (total := lengths.sum(dtype=np.int64)) != flat.size:
        raise ValueError(f"sizes must add up to the number of values, {flat.size}; found {total}")

    dtype = flat.dtype.newbyteorder("<") if flat.dtype.kind in "iu" else np.dtype("<i8")
    code = next(code for code, name in _DEEPSPEED.items() if np.dtype(name) == dtype)
    offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * dtype.itemsize
    documents = np.array([0, len(lengths)], "<i8")

    bin_path, idx_path = _pair_paths(path)
    with atomic_write(idx_path) as index:
        index.write(_HEADER.pack(_MAGIC, 1, code, len(lengths), len(documents)))
        index.writelines(part.data for part in (lengths, offsets.astype("<i8", copy=False), documents))
        index.flush()
        with atomic_write(bin_path) as rows:
            rows.write(np.ascontiguousarray(flat, dtype).data)
            rows.flush()
            idx_path.unlink(missing_ok=True)


def replace_pairs(folder: Path, pairs: Iterable[tuple[str, ArrayLike, ArrayLike]]) -> None:
    """Write pairs, given as name, values and sizes, so that a kill leaves all old ones or all new ones.

    A folder takes one writer at a time.
    """
    _move_ready_files(folder)
    draft = folder / ".new"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        for name, values, sizes in pairs:
            write_indexed(draft / name, values, sizes)
        os.replace(draft, folder / READY)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    sync_folder(folder)
    _move_ready_files(folder)


def _move_ready_files(folder: Path) -> None:
    """Move the files in `.ready`, if there is one, into place. A later call can finish a killed one."""
    if not (ready := folder / READY).is_dir():
        return
    for file in [*folder.glob("*.bin.new"), *folder.glob("*.idx.new")]:  # Version 0.1 moved them via these.
        os.replace(file, ready / file.stem)
        file.unlink(missing_ok=True)  # Renaming a hard link onto the same file leaves both names.
    indexes = list(ready.glob("*.idx"))
    for index in indexes:  # DeepSpeed does not look in `.ready`, and must never see old and new together.
        (folder / index.name).unlink(missing_ok=True)
    for file in [*ready.glob("*.bin"), *indexes]:
        os.replace(file, folder / file.name)
    sync_folder(folder)
    shutil.rmtree(ready)


def _pair_paths(path: str | os.PathLike[str]) -> tuple[Path, Path]:
    name = os.fspath(path)
    stem = name[:-4] if name.endswith((".bin", ".idx")) else name
    return Path(stem + ".bin"), Path(stem + ".idx")


def _current_pair(path: str | os.PathLike[str]) -> list[Path]:
    """Return the `.bin` and the `.idx` to read, which a killed `replace_pairs` may have left out of place."""
    pair = list(_pair_paths(path))
    if (ready := pair[0].parent / READY).is_dir():
        return [next(filter(Path.exists, (ready / file.name, Path(f"{file}.new"))), file) for file in pair]
    return pair


def _size(path: Path) -> int:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    return path.stat().st_size


def _read_index(path: Path) -> tuple[NDArray[np.int32], list[np.dtype[Any]], int]:
    """Return the row lengths, the dtypes that agree with the index (DeepSpeed's first), and the total."""
    length = _size(path)
    with open(path, "rb") as file:
        header = file.read(_HEADER.size)
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise ValueError(
                f"{path}: not a memory-mapped index of DeepSpeed or Megatron: "
                f"it must start with {_MAGIC!r}; found {header[: len(_MAGIC)]!r}"
            )
        if len(header) < _HEADER.size:
            raise ValueError(f"{path}: truncated: the header takes {_HEADER.size} bytes; found {length}")
        _, version, code, rows, documents = _HEADER.unpack(header)
        if version != 1:
            raise ValueError(f"{path}: the format version must be 1; found {version}")
        if code not in _DEEPSPEED:
            raise ValueError(f"{path}: the dtype code must be from 1 to 8; found {code}")
        needed = _HEADER.size + 12 * rows + 8 * documents
        if length not in (needed, needed + rows):
            raise ValueError(
                f"{path}: {'truncated' if length < needed else 'damaged'}: the header claims {rows} rows "
                f"and {documents} documents, which take {needed} bytes; found {length}"
            )
        sizes = np.fromfile(file, "<i4", rows)
        if rows and sizes.min() < 0:
            row = int(np.argmax(sizes < 0))
            raise ValueError(f"{path}: row {row} has a negative length, {sizes[row]}")

        # Only Megatron appends modes. Without them, code 7 is four bytes wide either way: DeepSpeed's wins.
        tables = (_DEEPSPEED, _MEGATRON) if length == needed else (_MEGATRON,)
        dtypes = list(dict.fromkeys(np.dtype(table[code]) for table in tables))
        before = 0
        for start in range(0, rows, _CHUNK):
            part = sizes[start : start + _CHUNK]
            firsts = np.cumsum(part, dtype=np.int64) - part + before
            offsets = np.fromfile(file, "<i8", len(part))
            # Keep the dtypes under which each row begins where the one before it ends.
            kept = [dtype for dtype in dtypes if np.array_equal(offsets, firsts * dtype.itemsize)]
            if not kept:
                row, width = max((int(np.argmax(offsets != firsts * d.itemsize)), d.itemsize) for d in dtypes)
                raise ValueError(
                    f"{path}: damaged: row {start + row} must start at byte {firsts[row] * width}, "
                    f"where the rows before it end; found {offsets[row]}"
                )
            dtypes, before = kept, firsts[-1] + part[-1]
    return sizes, dtypes, int(before)


def _dtype_that_fills(path: Path, count: int, dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    """The first of `dtypes` of which `count` values make up the whole `.bin` at `path`."""
    length = _size(path)
    for dtype in dtypes:
        if count * dtype.itemsize == length:
            return dtype
    needed = count * dtypes[0].itemsize
    raise ValueError(
        f"{path}: {'truncated' if length < needed else 'does not match its index'}: "
        f"the index lists {count} values of {dtypes[0].name}, which take {needed} bytes; found {length}"
    )
