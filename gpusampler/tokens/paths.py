"""From a path, a pattern or a list of those to the files that hold the tokens."""

from __future__ import annotations

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gpusampler.formats.errors import listing
from gpusampler.formats.shard_order import natural_order


def find_files(paths: Any) -> list[Path]:
    """Return the files in the order of a list, and a pattern's in the order of the numbers in their names."""
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | Mapping)
    names = list(paths) if several else [paths]
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"paths must be a path, a pattern or a list of those; found {name!r:.60}")
    if not names or "" in names:
        raise ValueError("paths must not be empty")
    named = [path for name in names for path in _named_by(os.path.expanduser(name))]
    if not hasattr(paths, "__getitem__"):  # A set or `Path.glob` has another order on each machine.
        named = _in_order(named)
    ((path, count),) = Counter(map(os.path.realpath, named)).most_common(1)
    if count > 1:
        raise ValueError(f"paths must name each file once; found {path} {count} times")
    return list(dict.fromkeys(map(_data_file, named)))


def _named_by(name: str) -> list[Path]:
    if os.path.isfile(name):
        return [Path(name)]
    if os.path.isfile(f"{name}.idx"):  # Megatron's prefix, under which it also makes a folder for its cache
        return [Path(f"{name}.bin")]
    if os.path.isdir(name):
        pattern = os.path.join(name, "*.bin")
        raise ValueError(f"{name}: it is a folder; name its token files with a pattern, such as {pattern!r}")
    paths = _in_order(Path(each) for each in set(glob.glob(name, recursive=True)) if not os.path.isdir(each))
    if not paths:
        cause = "no file matches this pattern" if glob.has_magic(name) else "no such file"
        raise FileNotFoundError(f"{name}: {cause}")
    kinds = {re.sub(r"\d+", "", _data_file(path).suffix): path.name for path in paths}
    if len(kinds) > 1:  # Any file at all would pass for raw tokens.
        raise ValueError(
            f"{name}: the pattern matches files of several kinds, such as {listing(list(kinds.values()))}; "
            "make it match only tokens, or give a list of patterns"
        )
    return paths


def _data_file(path: Path) -> Path:
    """Return the file of tokens that `path` is, or that it lies beside as an index."""
    name = re.sub(r"\.ds\.(index|metadata|loss)$", ".ds", re.sub(r"\.idx$", ".bin", path.name))
    return path.absolute().with_name(name)


def _in_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: [natural_order(Path(part)) for part in path.parts])
