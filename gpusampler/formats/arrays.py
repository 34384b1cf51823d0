"""Files of arrays: NumPy's, torch's and safetensors. Each holds one array, or several that have names."""

from __future__ import annotations

import contextlib
import functools
import mmap
import pickle
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpusampler.formats.columns import FileColumn, choose, index_positions, refuse_column
from gpusampler.formats.errors import BadFile, parsed_as
from gpusampler.formats.exact import DTYPES, Inexact, without_rounding

_SEVERAL = "more bytes follow the array; if several arrays were saved to one file, join them and save once"
_NOT_PLAIN = (
    "it is damaged, or holds more than tensors and plain numbers (a NumPy array, say). Other objects are "
    "never unpickled, since that can run code; save a tensor"
)


def map_npy(path: Path) -> NDArray[Any]:
    """Map a `.npy` file copy-on-write."""
    with parsed_as("a NumPy array of numbers"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about headers that Python 2 wrote
        array = np.lib.format.open_memmap(path, "c")
    if array.offset + array.nbytes < path.stat().st_size:
        raise BadFile(_SEVERAL)
    return np.asarray(array)


def read_npy(path: Path, column: str | None) -> FileColumn:
    """Read the array, or one field of a structured array."""
    array = map_npy(path)
    if array.dtype.names:
        return _read_named(array.dtype.names, array.__getitem__, column)
    refuse_column(column, "the file holds one unnamed array")
    return FileColumn(_to_vector(array))


def read_npz(path: Path, column: str | None) -> FileColumn:
    """Read one array of the archive."""

    def load(name: str) -> NDArray[Any] | BadFile:
        with archive.open(f"{name}.npy") as stream:
            try:
                array = np.lib.format.read_array(stream, allow_pickle=False)
            except ValueError as error:  # Pickled text beside the numbers does no harm.
                return BadFile(f"truncated, damaged or not a NumPy array of numbers ({error!s:.80})")
            return BadFile(_SEVERAL) if stream.read(1) else array

    with parsed_as("an .npz archive"), zipfile.ZipFile(path) as archive:
        return _read_named([name[:-4] for name in archive.namelist() if name.endswith(".npy")], load, column)


def read_safetensors(path: Path, column: str | None) -> FileColumn:
    """Read one tensor of the file."""
    import safetensors

    with parsed_as("a safetensors file"), safetensors.safe_open(path, "pt") as file:
        return _read_named(file.keys(), file.get_tensor, column)


def read_pt(path: Path, column: str | None) -> FileColumn:
    """Read a tensor, a list of numbers or one entry of a dict, without running any code from the file."""
    length = path.stat().st_size
    kind = "a file of torch.save, version 1.6 or later"
    with open(path, "rb") as file, parsed_as(kind), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the pickle protocol
        # torch allocates what an entry claims before it reads it, and lets a pickle call bytearray(n).
        with zipfile.ZipFile(file) as archive:
            if (claimed := sum(member.file_size for member in archive.infolist())) > length:
                raise BadFile(f"damaged: its entries claim {claimed} bytes, and the file holds {length}")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data.find(b"\nbytearray\n") >= 0:
                raise BadFile(_NOT_PLAIN)
        file.seek(0)
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise BadFile(_NOT_PLAIN) from None  # torch's own message advises loading it unsafely

    if isinstance(content, dict):
        entries = {
            str(key) if isinstance(key, str | int) else type(key).__name__: content[key] for key in content
        }
        found = _read_named(list(entries), entries.__getitem__, column)
    else:
        refuse_column(column, "the file holds no dict")
        found = FileColumn(_to_vector(content))
    if isinstance(found.values, torch.Tensor) and found.values.nbytes > length and not found.values.stride(0):
        raise BadFile(
            f"the tensor claims {len(found.values)} values, more than the file's {length} bytes hold; "
            "if it came from expand(), save tensor.contiguous()"
        )
    return found


def check_shape(shape: Sequence[int]) -> None:
    """Raise unless `shape` has one value for each of at least one sample."""
    if not _is_column(shape):
        raise BadFile(f"a metric has one value a sample, so shape [n] or [n, 1]; found {list(shape)}")
    if shape[0] == 0:
        raise BadFile("it holds no values")


def _read_named(names: Sequence[str], load: Callable[[str], Any], column: str | None) -> FileColumn:
    """Choose among named arrays. If `column` is given, only it and the indexes are loaded."""
    load = functools.cache(load)
    chosen = choose(names, map(_is_numeric, map(load, names)), column, map(_length, map(load, names)))
    found = FileColumn(_to_vector(load(names[chosen])))
    for name in (names[i] for i in index_positions(names, chosen)):
        if _is_numeric(index := load(name)) and _length(index) == len(found.values):
            with contextlib.suppress(BadFile, TypeError):  # What is no array of ids says nothing.
                found.indexes[name] = np.asarray(_to_vector(index))
    return found


def _is_column(shape: Sequence[int]) -> bool:
    return len(shape) == 1 or (len(shape) == 2 and shape[1] == 1)


def _is_numeric(entry: Any) -> bool:
    if isinstance(entry, list | tuple):
        return any(isinstance(item, int | float | torch.Tensor) for item in entry)
    if isinstance(entry, np.ndarray):
        return entry.dtype.kind in "biuf" and entry.itemsize <= 8 and _is_column(entry.shape)
    return isinstance(entry, torch.Tensor) and not entry.is_nested and _is_column(entry.shape)


def _length(entry: Any) -> int:
    """Return how many samples an entry could describe. An array that cannot be read counts as two."""
    if isinstance(entry, np.ndarray | torch.Tensor) and not getattr(entry, "is_nested", False):
        return next((size for size in entry.shape if size != 1), 1)
    return len(entry) if isinstance(entry, list | tuple) else 2 * isinstance(entry, BadFile | dict)


def _to_vector(entry: Any) -> NDArray[Any] | torch.Tensor:
    if isinstance(entry, BadFile):
        raise entry
    if isinstance(entry, list | tuple):
        return _from_list(entry)
    _check_array(entry)
    check_shape(entry.shape)
    return (entry.detach().resolve_neg() if isinstance(entry, torch.Tensor) else entry).reshape(-1)


def _check_array(array: Any) -> None:
    if isinstance(array, np.ndarray):
        plain = array.dtype.kind in "biuf" and array.itemsize <= 8
    elif not isinstance(array, torch.Tensor):
        raise BadFile(f"it must hold a tensor or a list of numbers; found {type(array).__name__}")
    elif array.layout != torch.strided or array.is_nested or array.is_meta:
        raise BadFile("the tensor must be dense and hold its values; found a sparse, nested or meta one")
    else:
        plain = array.dtype in DTYPES
    if not plain:
        raise BadFile(f"values must be ints or floats of at most 64 bits; found {array.dtype}")


def _from_list(items: Sequence[Any]) -> NDArray[Any] | torch.Tensor:
    """Convert numbers, or one-element tensors, to the dtype that keeps each exactly."""
    check_shape([len(items)])
    for row, item in enumerate(items):
        if isinstance(item, torch.Tensor):
            _check_array(item)
            if item.numel() != 1:
                raise BadFile(f"row {row} must be one number; found shape {list(item.shape)}. Use torch.cat")
        elif not isinstance(item, int | float):
            raise BadFile(f"row {row} must be a number; found {type(item).__name__}")
    numbers = [item.item() if isinstance(item, torch.Tensor) else item for item in items]
    dtypes = {getattr(item, "dtype", None) for item in items}
    if len(dtypes) == 1 and None not in dtypes:
        return torch.tensor(numbers, dtype=dtypes.pop(), device="cpu")
    try:
        array = without_rounding(numbers, np.array(numbers))
    except Inexact as error:
        raise BadFile(
            f"row {error.index}: no 64-bit type holds both this integer, exactly, and the other values"
        ) from None
    return array.astype(np.int64) if array.dtype == bool else array
