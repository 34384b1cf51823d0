"""What arguments refer to: Python objects, columns of files, and schedules."""

from __future__ import annotations

import argparse
import ast
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from gpusampler.formats import load_metric
from gpusampler.formats.errors import ColumnNeeded
from gpusampler.formats.indexed import indexed_exists
from gpusampler.schedules import Discrete, Linear, Root

_SCHEDULES = {"linear": Linear, "root": Root, "discrete": Discrete}


class UsageError(Exception):
    """The command line itself is wrong, whatever the files hold."""


def at_least(low: int) -> Callable[[str], int]:
    """Return an argparse type for ints from `low` up."""

    def parse(text: str) -> int:
        try:
            if int(text) >= low:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be an int of at least {low}; found {text!r}")

    return parse


def import_object(reference: str) -> Any:
    """Return the object that `module:name` or `path/to/file.py:name` refers to."""
    source, _, name = reference.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"a Python object must be given as module:name or file.py:name; found {reference!r}")
    file = Path(source).expanduser().absolute() if source.endswith(".py") else None
    if file and not file.is_file():
        raise FileNotFoundError(f"{source}: no such file")
    # Through sys.path, so that the module finds its neighbours, and spawned loader workers find it.
    folder = str(file.parent) if file else os.getcwd()
    if folder not in sys.path:
        sys.path.insert(0, folder)
    module = call_users(f"importing {source}", importlib.import_module, file.stem if file else source)
    if file and not (module.__file__ and file.samefile(module.__file__)):
        raise ImportError(f"{source} has the name of another module, {module.__name__}; rename the file")
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ImportError(f"{module.__file__ or source} defines no {name!r}") from None


def call_users(what: str, function: Callable[..., Any], *args: Any) -> Any:
    """Run the user's code, so that an error from it says whose it is."""
    try:
        return function(*args)
    except Exception as error:
        raise RuntimeError(
            f"{what} raised {type(error).__name__}: {error} (--traceback shows where)"
        ) from error


def load_column(reference: str) -> tuple[str, Tensor]:
    """Return a name for what `FILE` or `FILE:COLUMN` holds, and its values. Either may contain colons."""
    parts = reference.split(":")
    for count in range(len(parts), 0, -1):
        path = os.path.expanduser(":".join(parts[:count]))
        if os.path.exists(path) or (Path(path).name and indexed_exists(Path(path))):
            column = ":".join(parts[count:]) or None
            try:
                return column or Path(path).absolute().stem, load_metric(path, column)
            except ColumnNeeded as error:
                raise ValueError(f"{error}. Here, name a column as {path}:COLUMN") from None
    return reference, load_metric(reference)


def parse_schedule(text: str) -> Any:
    """Return the schedule that a call with literal arguments spells, or that `module:name` refers to."""
    if ":" in text and not text.rstrip().endswith(")"):
        return import_object(text)
    try:
        call = ast.parse(text.strip(), mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError
        kind = _SCHEDULES[call.func.id.lower()]
        args = [ast.literal_eval(each) for each in call.args]
        keywords = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, TypeError, KeyError, MemoryError, RecursionError):
        raise UsageError(
            "a schedule must be Linear(start, end, steps), Root(start, end, steps) or "
            f"Discrete([difficulties], [until]), in plain numbers, or module:name; found {text!r:.80}"
        ) from None
    try:
        inspect.signature(kind).bind(*args, **keywords)
        return kind(*args, **keywords)
    except (TypeError, ValueError) as error:
        raise UsageError(f"in the schedule {text!r:.80}: {error}") from None
