"""The plain values that a function is called with: the arguments of a `partial`, and defaults."""

from __future__ import annotations

import enum
import functools
import inspect
import re
from typing import Any

import numpy as np

# Where the work runs differs from rank to rank, and changes no result.
_PLACE_NAME = re.compile(r"(.*_)?(device|gpu)(_id|_index)?|((local|global|node)_)?rank|world_size")
_PLACE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")


def describe(fn: Any) -> str:
    """Return text that changes with any of `fn`'s settings, but not with the names of its parameters."""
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
    values = [_plain(value) for name, value in named.items() if not _PLACE_NAME.fullmatch(name)]
    extra = {name: _plain(keywords[name]) for name in sorted(keywords) if not _PLACE_NAME.fullmatch(name)}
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
    if isinstance(value, str) and _PLACE.fullmatch(value):
        return "?"
    return repr(value) if value is None or isinstance(value, int | float | str | bytes) else "?"
