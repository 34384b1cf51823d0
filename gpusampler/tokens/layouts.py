"""One file of tokens: where they lie in it, what its index says, and reading them."""

from __future__ import annotations

import functools
import os
import re
import struct
import weakref
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusampler.formats.errors import BadFile, first_bytes, parsed_as, reading
from gpusampler.formats.indexed import indexed_exists, read_rows

_LLMC_HEADER = 1024
_LLMC = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # magic: version, dtype
_NOT_TOKENS = {
    b"PK\3\4": "a zip archive, such as torch.save and numpy.savez write",
    b"\x1f\x8b\x08": "compressed with gzip; unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
    b"PAR1": "a Parquet table; load it as a Hugging Face dataset, and give that to Pieces or Windows",
}
_HEAD = 256  # the tokens by which a file is recognised; part of a stored format
_MOST_OPEN = 64  # files, in one process and over all datasets


class Layout(NamedTuple):
    """What a file says of itself. `lengths` are those of its documents, if it has an index."""

    dtype: np.dtype[Any]
    tokens: int
    offset: int = 0
    lengths: NDArray[Any] | None = None


@dataclass(frozen=True, eq=False)
class TokenFile:
    """`tokens` of `dtype`, from byte `offset` to the file's end. It holds nothing open, so it pickles."""

    path: Path
    dtype: np.dtype[Any]
    tokens: int
    offset: int
    has_index: bool

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return these tokens, read-only and in the file's dtype."""
        opened, width, data = _opened(self), self.dtype.itemsize, b""
        while missing := (stop - start) * width - len(data):
            if not (more := os.pread(opened.descriptor, missing, self.offset + stop * width - missing)):
                raise ValueError(f"{self.path}: it has been cut short since the dataset was built")
            data += more
        return np.frombuffer(data, self.dtype)

    def head(self) -> NDArray[Any]:
        return self.read(0, min(self.tokens, _HEAD))

    def checksum(self) -> int:
        """Tell apart files of one size, as shards often are, by their first tokens."""
        return zlib.crc32(self.head().astype("<i8").data)


class _Opened:
    """A descriptor that is closed when the cache and every reading thread have let go of it."""

    def __init__(self, file: TokenFile) -> None:
        self.descriptor = os.open(file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        size, found = file.offset + file.tokens * file.dtype.itemsize, os.fstat(self.descriptor).st_size
        if found != size:
            raise ValueError(f"{file.path}: it had {size} bytes when the dataset was built; found {found}")


_opened = functools.lru_cache(_MOST_OPEN)(_Opened)


def inspect(path: Path, dtype: np.dtype[Any] | None) -> tuple[TokenFile, NDArray[Any] | None]:
    """Check a file, and return it with the lengths of its documents if it has an index."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    with reading(path):
        layout = _layout(path, dtype)
        if layout.dtype.kind not in "iu":
            raise BadFile(f"tokens must be ints; found {layout.dtype}")
        needed, size = layout.offset + layout.tokens * layout.dtype.itemsize, path.stat().st_size
        if size != needed:
            raise BadFile(
                f"{'truncated' if size < needed else 'longer than its header or index says'}: "
                f"{layout.tokens} tokens of {layout.dtype.name} take {needed} bytes; found {size}"
            )
    file = TokenFile(path, layout.dtype, layout.tokens, layout.offset, layout.lengths is not None)
    return file, layout.lengths


def _layout(path: Path, dtype: np.dtype[Any] | None) -> Layout:
    start = first_bytes(path)
    if path.suffix == ".bin" and indexed_exists(path):  # Its first tokens may spell any short magic.
        lengths, found, tokens = read_rows(path)
        return Layout(found, tokens, lengths=lengths)
    for magic, kind in _NOT_TOKENS.items():
        if start.startswith(magic):
            raise BadFile(f"it must hold plain tokens, but is {kind}")
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _numpy(path)
    if int.from_bytes(start[:4], "little") in _LLMC:
        return _llmc(start)
    if path.suffix == ".ds":
        return _datatrove(path, dtype)
    return _raw(path, dtype)


def _numpy(path: Path) -> Layout:
    with parsed_as("a NumPy array of tokens"):
        array = np.lib.format.open_memmap(path, "r")
    if not array.flags.c_contiguous:
        raise BadFile("the array must be stored row by row; save numpy.ascontiguousarray of it")
    return Layout(array.dtype, array.size, array.offset)


def _llmc(start: bytes) -> Layout:
    if len(start) < 12:
        raise BadFile(f"truncated: llm.c's header takes {_LLMC_HEADER} bytes; found {len(start)}")
    magic, version, tokens = struct.unpack_from("<III", start)
    expected, dtype = _LLMC[magic]
    if version != expected:
        raise BadFile(f"llm.c's header of {magic} must have version {expected}; found {version}")
    return Layout(np.dtype(dtype), tokens, _LLMC_HEADER)


def _datatrove(path: Path, dtype: np.dtype[Any] | None) -> Layout:
    """The first line of `.metadata` ends in a token's bytes. Without it, the index and the size show them."""
    index, metadata = Path(f"{path}.index"), Path(f"{path}.metadata")
    if metadata.is_file() and (stated := re.search(rb"\|([24])\s", metadata.read_bytes())):
        dtype = np.dtype(f"<u{int(stated[1])}")
    if not index.is_file():
        return _raw(path, dtype)
    if (size := index.stat().st_size) % 8:
        raise BadFile(f"{index.name} is truncated: it must hold numbers of 8 bytes; found {size} bytes")
    lengths = np.diff(np.fromfile(index, "<i8"), prepend=0)
    if len(lengths) and lengths.min() < 0:
        raise BadFile(f"{index.name} is damaged: document {np.argmax(lengths < 0)} ends before it starts")
    tokens = int(lengths.sum())
    if dtype is None:
        dtype = np.dtype("<u2" if path.stat().st_size < 3 * tokens else "<u4")
    return Layout(dtype, tokens, lengths=lengths)


def _raw(path: Path, dtype: np.dtype[Any] | None) -> Layout:
    if dtype is None:
        index = {".bin": f"{path.stem}.idx", ".ds": f"{path.name}.index"}.get(path.suffix)
        raise BadFile(
            f"it has no header{f', and there is no {index} beside it' if index else ''}, so dtype must say "
            'what a token is, such as "uint16" or "uint32"'
        )
    return Layout(dtype, -(-path.stat().st_size // dtype.itemsize))
