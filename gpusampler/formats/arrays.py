"""NumPy's `.npy` and `.npz` files. No header is trusted: its claim is checked against the bytes there are."""

from __future__ import annotations

import io
import math
import os
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .columns import BadFile, choose, parsed_as, refuse_column

_LONGEST_HEADER = 1 << 14


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int


def read_npy(path: Path, column: str | None) -> NDArray[Any]:
    """Map the array copy-on-write. `column` picks a field of a structured array."""
    with open(path, "rb") as file:
        header = read_header(file)
        count = _count(header, os.fstat(file.fileno()).st_size)
        array = np.asarray(np.memmap(file, header.dtype, "c", header.offset, count))
    if (names := array.dtype.names) is None:
        refuse_column(column, "the file holds one unnamed array")
    else:
        array = array[names[choose(names, [_is_number(array.dtype[name]) for name in names], column)]]
    return _numbers(array)


def read_npz(path: Path, column: str | None) -> NDArray[Any]:
    """Read one array of the archive."""
    with open(path, "rb") as file, parsed_as("an .npz archive"), zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        headers = []
        for member in members:
            with archive.open(member) as stream:
                headers.append(read_header(stream))
        chosen = choose(
            [member.filename.removesuffix(".npy") for member in members],
            [len(headers) == 1 or (_is_number(h.dtype) and is_column(h.shape)) for h in headers],
            column,
        )
        header, member = headers[chosen], members[chosen]
        _count(header, member.file_size)
        data = bytearray()  # grows with the bytes that arrive, since the archive's sizes are claims too
        with archive.open(member) as stream:
            stream.read(header.offset)
            while block := stream.read(1 << 20):
                data += block
        _count(header, header.offset + len(data))
    return _numbers(np.frombuffer(data, header.dtype))


def is_column(shape: Sequence[int]) -> bool:
    """Tell whether `shape` is [n] or [n, 1]."""
    return len(shape) == 1 or (len(shape) == 2 and shape[1] == 1)


def check_shape(shape: Sequence[int]) -> None:
    """Raise unless `shape` has one value for each of at least one sample."""
    if not is_column(shape) or shape[0] < 0:
        raise BadFile(f"a metric has one value a sample, so shape [n] or [n, 1]; found {list(shape)}")
    if shape[0] == 0:
        raise BadFile("it holds no values")


def _is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def _numbers(array: NDArray[Any]) -> NDArray[Any]:
    check_shape(array.shape)
    if not _is_number(array.dtype):
        raise BadFile(f"values must be ints or floats of at most 64 bits; found {array.dtype}")
    return array.reshape(-1)


def read_header(file: IO[bytes]) -> _Header:
    start = io.BytesIO(file.read(_LONGEST_HEADER))
    with parsed_as("a NumPy array"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about headers that Python 2 wrote
        major, minor = np.lib.format.read_magic(start)
        if major not in (1, 2, 3):
            raise BadFile(f"the .npy format version must be 1, 2 or 3; found {major}.{minor}")
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(start)
    return _Header(tuple(map(int, shape)), dtype, start.tell())


def _count(header: _Header, length: int) -> int:
    """Return the number of values, once it is certain that `length` bytes hold exactly those."""
    if header.dtype.hasobject:
        raise BadFile("it holds pickled Python objects, which are never loaded; save an array of numbers")
    if header.dtype.itemsize == 0:
        raise BadFile(f"values must be ints or floats; found {header.dtype}")
    check_shape(header.shape)
    count = math.prod(header.shape)
    held, extra = divmod(max(length - header.offset, 0), header.dtype.itemsize)
    if held < count:
        raise BadFile(f"truncated at row {held}: the header claims {count} values, and the file holds {held}")
    if held > count or extra:
        raise BadFile(
            f"more bytes follow the {count} values that the header claims. If several arrays were saved "
            "to one file, concatenate them and save once"
        )
    return count
