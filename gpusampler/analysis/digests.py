"""Checksums of what decides an analysis: the data in memory, the functions' code and their models' weights.

Each has a label that says what it covers. Counters, caches and other state that changes while nothing that
matters does are left to the batches that `verification` computes again.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import json
import os
import re
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

# Anything larger is read in evenly spaced blocks that add up to this much.
_ARRAY_BYTES = 1 << 28
_PARAMETER_BYTES = 1 << 20
_LIST_ITEMS = 1 << 20
_BLOCKS = 256
# How far the search for data and models goes from the dataset or a function.
_DEPTH = 4
_WIDTH = 256
# Starts the digest of what may rightly differ from host to host: fingerprints, and lists of paths.
_LOCAL = "local:"
_DATA, _MODEL = "the data in ", "the model of "
# Where the work runs differs from rank to rank, and changes no result.
_DEVICE_OR_RANK = re.compile(r"(.*_)?(device|gpu)(_id|_index)?|((local|global|node)_)?rank|world_size")
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")


def of_dataset(dataset: Any) -> dict[str, str]:
    """Return a digest of each array, list, pandas column or Hugging Face dataset that `dataset` is or has."""
    return dict(_data(_DATA + type(dataset).__name__, dataset, len(dataset), _DEPTH))


def of_metrics(functions: Mapping[str, Any]) -> dict[str, str]:
    """Return digests of each metric's code and settings, and of the weights of the models that it uses."""
    return dict(found for name, fn in functions.items() for found in _metric(name, "", fn, _DEPTH, {}))


def of_array(array: Any, budget: int = sys.maxsize) -> str:
    """Return a digest of a tensor's or an array's shape and values, reading about `budget` bytes at most."""
    checksum = zlib.crc32(repr(tuple(array.shape)).encode())
    rows = array.reshape(1) if array.ndim == 0 else array
    for block in _blocks(len(rows), budget * len(rows) // max(1, rows.nbytes)):
        part = rows[block]
        if isinstance(part, Tensor):
            flat = part.detach().cpu().resolve_conj().resolve_neg().contiguous()
            part = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
        checksum = zlib.crc32(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def host_independent(found: Mapping[str, str]) -> dict[str, str]:
    """Return the digests that must be the same on every host."""
    return {label: digest for label, digest in found.items() if not digest.startswith(_LOCAL)}


def first_difference(old: Mapping[str, str], new: Mapping[str, str]) -> str | None:
    """Return the label of a digest that has changed, or of data or a model that replaced another.

    A digest that merely came or went is no change: a cache may have been filled, or Python upgraded.
    """
    before, after = ({_place(label): digest for label, digest in side.items()} for side in (old, new))
    for label, digest in new.items():
        if before.get(_place(label), digest) != digest:
            return label
    gone = [place for place in before if place not in after]
    came = [label for label in new if _place(label) not in before and new[label] not in before.values()]
    replaced = tuple(kind for kind in (_DATA, _MODEL) if any(place.startswith(kind) for place in gone))
    return next((label for label in came if label.startswith(replaced)), None)


def _place(label: str) -> str:
    """Return a label without the dataset's type, which is there only for messages."""
    return re.sub(rf"^{_DATA}\w+", _DATA, label)


def _blocks(count: int, budget: int) -> Iterator[slice]:
    """Cover `count` rows, or an even spread of `budget` of them, in blocks."""
    if count <= budget:
        size = max(4096, -(-count // _BLOCKS))
        return (slice(start, start + size) for start in range(0, count, size))
    blocks = max(2, min(_BLOCKS, budget))
    size = max(1, budget // blocks)
    starts = (i * (count - size) // (blocks - 1) for i in range(blocks))
    return (slice(start, start + size) for start in starts)


def is_plain_array(value: Any) -> bool:
    """Tell whether `of_array` can read `value`."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
    )


def _data(label: str, value: Any, samples: int, depth: int) -> Iterator[tuple[str, str]]:
    if is_plain_array(value):
        if value.ndim and len(value) >= samples:
            paths = isinstance(value, np.ndarray) and value.dtype.kind in "SU" and value.size
            local = _LOCAL if paths and _has_path(str(value.flat[0])) else ""
            yield label, local + of_array(value, _ARRAY_BYTES)
    elif (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame | pandas.Series):
        if len(value) >= samples:
            yield from _table(label, value.to_frame() if value.ndim == 1 else value)
    elif isinstance(fingerprint := getattr(value, "__dict__", {}).get("_fingerprint"), str):
        yield label, _LOCAL + fingerprint
    elif (
        isinstance(value, list | tuple | np.ndarray) and len(value) == samples and (found := _of_list(value))
    ):
        yield label, found
    elif depth and isinstance(value, Subset):
        yield from _data(f"{label}.indices", value.indices, len(value), depth - 1)
        yield from _inner(f"{label}.dataset", value.dataset, depth - 1)
    elif depth and isinstance(value, ConcatDataset):
        for i, part in enumerate(value.datasets):
            yield from _inner(f"{label}.datasets[{i}]", part, depth - 1)
    elif isinstance(value, range):
        yield label, repr(value)
    elif depth == _DEPTH or (depth and isinstance(value, Dataset | Mapping | list | tuple)):
        for suffix, member in _members(value):
            yield from _data(label + suffix, member, samples, depth - 1)


def _inner(label: str, dataset: Any, depth: int) -> Iterator[tuple[str, str]]:
    return _data(label, dataset, len(dataset) if hasattr(dataset, "__len__") else 1, depth)


def _table(label: str, frame: Any) -> Iterator[tuple[str, str]]:
    """Yield a digest of each column of a pandas frame, and of its index."""
    columns = [(f"{label}.iloc[:, {i}]", column) for i, (_, column) in enumerate(frame.items())]
    for place, column in [*columns, (f"{label}.index", frame.index.to_flat_index().to_series())]:
        if isinstance(column.dtype, np.dtype) and not column.dtype.hasobject:
            yield place, of_array(column.to_numpy(), _ARRAY_BYTES)
        elif found := _of_list(column.to_numpy(dtype=object, na_value="")):
            yield place, found


def _has_path(item: Any, depth: int = _DEPTH) -> bool:
    """Tell whether an item of a list may be, or hold, a file's path."""
    if isinstance(item, str):
        return "\n" not in item and ("/" in item or "\\" in item)
    if depth and isinstance(item, dict | list | tuple):
        return any(_has_path(member, depth - 1) for _, member in _members(item))
    return isinstance(item, os.PathLike)


def _of_list(items: Any) -> str | None:
    """Return a digest of a list of plain data. Unlike a pickle, JSON depends on nothing but the values."""

    def encode(item: Any) -> Any:
        if is_plain_array(item):
            return of_array(item, _ARRAY_BYTES)
        if isinstance(item, bytes | np.generic):
            return zlib.crc32(item if isinstance(item, bytes) else item.tobytes())
        return os.fspath(item)  # A TypeError for anything but a path.

    if not len(items) or items[0] is None:  # An empty cache, most likely.
        return None
    checksum = 0
    try:
        for block in _blocks(len(items), _LIST_ITEMS):
            checksum = zlib.crc32(json.dumps(list(items[block]), default=encode).encode(), checksum)
    except (TypeError, ValueError, RecursionError):
        return None
    return f"{_LOCAL if _has_path(items[0]) else ''}{checksum:08x}"


def _members(value: Any) -> list[tuple[str, Any]]:
    """Return the entries of a small container, or an object's attributes, each with how to address it."""
    if isinstance(value, dict | list | tuple):
        if len(value) > _WIDTH:
            return []
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", member) for key, member in entries if isinstance(key, str | int)]
    if isinstance(value, type | types.ModuleType):
        return []
    return [(f".{key}", member) for key, member in getattr(value, "__dict__", {}).items()]


def _metric(name: str, path: str, value: Any, depth: int, seen: dict[int, int]) -> Iterator[tuple[str, str]]:
    if seen.get(id(value), -1) >= depth:
        return
    seen[id(value)] = _DEPTH if isinstance(value, torch.nn.Module) else depth
    if isinstance(value, torch.nn.Module):
        parameters = [p for p in value.parameters() if is_plain_array(p)]
        digests = "".join(of_array(p.detach().flatten(), _PARAMETER_BYTES) for p in parameters)
        label = f"{_MODEL}metric {name!r} ({path.lstrip('.') or type(value).__name__})"
        yield label, f"{zlib.crc32(digests.encode()):08x}"
    if not path and (code := _code(value)) is not None:
        # Bytecode changes with Python, so the label keeps other versions from being compared.
        yield f"the code of metric {name!r} ({sys.implementation.cache_tag})", _of_code(code)
    if not path or isinstance(value, functools.partial):
        where = f" ({path.lstrip('.')})" if path else ""
        text = _settings(value).encode(errors="surrogatepass")
        yield f"an argument or default of metric {name!r}{where}", f"{zlib.crc32(text):08x}"
    if depth and not isinstance(value, torch.nn.Module):
        for suffix, member in _references(value):
            yield from _metric(name, path + suffix, member, depth - 1, seen)


def _code(fn: Any) -> types.CodeType | None:
    """Return the code that calling `fn` runs, behind any partials and decorators."""
    for _ in range(32):
        if isinstance(fn, functools.partial):
            fn = fn.func
        elif hasattr(fn, "__wrapped__"):
            fn = fn.__wrapped__
        elif isinstance(fn, torch.nn.Module):
            fn = fn.forward
        else:
            break
    code = getattr(fn, "__code__", None) or getattr(type(fn).__call__, "__code__", None)
    return code if isinstance(code, types.CodeType) else None


def _of_code(code: types.CodeType) -> str:
    """Return a digest that ignores where the code is, its comments and the names of its variables."""

    def describe(constant: Any) -> str:
        if isinstance(constant, types.CodeType):
            return _of_code(constant)
        if isinstance(constant, str) and "<locals>" in constant:  # Python 3.10 lists inner functions' names.
            return ""
        return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)

    text = repr((code.co_names, [describe(constant) for constant in code.co_consts]))
    return f"{zlib.crc32(code.co_code + text.encode()):08x}"


def _names(code: types.CodeType) -> Iterator[str]:
    """Yield the global names that code may use, in its comprehensions and inner functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _references(value: Any) -> list[tuple[str, Any]]:
    """Return what a callable, or something that it uses, can reach in one step."""
    if isinstance(value, functools.partial):
        return [(".func", value.func), *_members(value.args), *_members(value.keywords)]
    if isinstance(value, types.MethodType):
        return [(".self", value.__self__), (".method", value.__func__)]
    if not isinstance(value, types.FunctionType):
        return _members(value)
    code = value.__code__
    found = [(f".{name}", value.__globals__[name]) for name in _names(code) if name in value.__globals__]
    for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found.append((f".{name}", cell.cell_contents))
    return found + _members(value.__defaults__ or ()) + _members(value.__kwdefaults__ or {})


def _settings(fn: Any) -> str:
    """Return text that changes with `fn`'s defaults and a partial's arguments, but not with their names."""
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    while isinstance(fn, functools.partial):
        args, keywords, fn = fn.args + args, fn.keywords | keywords, fn.func
    try:
        bound = inspect.signature(fn).bind_partial(*args, **keywords)
        bound.apply_defaults()
        parameters = bound.signature.parameters.values()
        rest = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), "")
        named = dict(bound.arguments)
        args, keywords = (), named.pop(rest, {})
    except (TypeError, ValueError):  # Many built-in functions have no signature.
        named = {}
    values = [_plain(value) for name, value in named.items() if not _DEVICE_OR_RANK.fullmatch(name)]
    extra = {name: _plain(keywords[name]) for name in sorted(keywords) if not _DEVICE_OR_RANK.fullmatch(name)}
    return repr((values, _plain(args), extra)) if values or args or extra else ""


def _plain(value: Any) -> str:
    """Describe a value that cannot change. A list or any other object may be state, such as a log."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple):
        return repr([_plain(item) for item in value])
    if isinstance(value, frozenset):
        return repr(sorted(map(_plain, value)))
    if isinstance(value, enum.Enum):
        return repr(value.name)
    if isinstance(value, str) and _DEVICE.fullmatch(value):
        return "?"
    return repr(value) if value is None or isinstance(value, int | float | str | bytes) else "?"
