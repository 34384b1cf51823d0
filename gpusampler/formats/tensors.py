"""Files of `torch.save`: a tensor, a list of numbers, or a dict of those."""

from __future__ import annotations

import mmap
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .arrays import check_shape, is_column
from .columns import BadFile, choose, parsed_as, refuse_column
from .exact import DTYPES, Inexact, without_rounding

_NOT_PLAIN = (
    "it is damaged, or holds more than tensors and plain numbers (a NumPy array, say). Other objects are "
    "never unpickled, since that can run code; save a tensor"
)


def read_pt(path: Path, column: str | None) -> torch.Tensor:
    """Load the file onto the CPU without running any code from it."""
    length = path.stat().st_size
    content = _load(path, length)
    if isinstance(content, dict):
        values = list(content.values())
        names = [str(key) if isinstance(key, str | int) else type(key).__name__ for key in content]
        content = values[choose(names, [len(values) == 1 or _is_numeric(v) for v in values], column)]
    else:
        refuse_column(column, "the file holds no dict")
    if isinstance(content, list | tuple):
        return _from_list(content)
    if not isinstance(content, torch.Tensor):
        raise BadFile(f"it must hold a tensor or a list of numbers; found {type(content).__name__}")
    _check_tensor(content)
    check_shape(content.shape)
    if content.numel() * content.element_size() > length:
        raise BadFile(
            f"the tensor claims {content.numel()} values, more than the file's {length} bytes hold; "
            "if it came from expand(), save tensor.contiguous()"
        )
    return content.detach().resolve_neg().reshape(-1).contiguous()


def _load(path: Path, length: int) -> Any:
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
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise BadFile(_NOT_PLAIN) from None  # torch's own message advises loading it unsafely


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(isinstance(item, int | float | torch.Tensor) for item in value)
    return isinstance(value, torch.Tensor) and not value.is_nested and is_column(value.shape)


def _check_tensor(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise BadFile("the tensor must be dense and hold its values; found a sparse, nested or meta one")
    if tensor.dtype not in DTYPES:
        raise BadFile(f"values must be ints or floats; found {tensor.dtype}")


def _from_list(items: list[Any] | tuple[Any, ...]) -> torch.Tensor:
    """Convert numbers, or one-element tensors, to the dtype that keeps each exactly."""
    check_shape([len(items)])
    numbers, dtypes = [], set()
    for row, item in enumerate(items):
        if isinstance(item, torch.Tensor):
            _check_tensor(item)
            if item.numel() != 1:
                raise BadFile(f"row {row} must be one number; found shape {list(item.shape)}. Use torch.cat")
        elif not isinstance(item, int | float):
            raise BadFile(f"row {row} must be a number; found {type(item).__name__}")
        numbers.append(item.item() if isinstance(item, torch.Tensor) else item)
        dtypes.add(getattr(item, "dtype", None))

    if len(dtypes) == 1 and None not in dtypes:
        return torch.tensor(numbers, dtype=dtypes.pop(), device="cpu")
    try:
        array = without_rounding(numbers, np.array(numbers))
    except Inexact as error:
        raise BadFile(
            f"row {error.index}: no 64-bit type holds both this integer, exactly, and the other values"
        ) from None
    wide = np.dtype({"f": "f8", "u": "u8"}.get(array.dtype.kind, "i8"))
    return torch.from_numpy(array.astype(wide, copy=False).view(wide))
