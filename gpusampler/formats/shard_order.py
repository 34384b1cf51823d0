"""The order of a folder's shards, and what their names show to be missing or mixed."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from gpusampler.formats.errors import BadFile, listing

_NUMBERED = re.compile(r"(.*\D|)(\d+)[-_]of[-_](\d+)(.*)")
_UUID = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)
_SPLITS = {"train", "test", "validation", "valid", "val", "dev", "eval"}


def order_shards(shards: list[Path]) -> tuple[list[Path], list[str]]:
    """Return the shards in the order of the numbers in their names (2 before 10), and any warnings."""
    shards = sorted(shards, key=natural_order)
    _check_series(shards)
    return shards, [*_check_gaps(shards), *_check_text_order(shards)]


def natural_order(path: Path) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", path.name)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], path.name


def _check_series(shards: list[Path]) -> None:
    """Raise if the names show that shards are missing, or that the folder mixes datasets."""
    # Words that every name has, such as "eval" in "train-eval_loss-0", tell no splits apart.
    splits = {tuple(w for w in re.findall(r"[a-z]+", shard.stem.lower()) if w in _SPLITS) for shard in shards}
    numbered = [found for shard in shards if (found := _NUMBERED.fullmatch(shard.stem))]
    series = {(found[1], int(found[3])) for found in numbered}
    if len(splits - {()}) > 1 or len(series) > 1 or 0 < len(numbered) < len(shards):
        raise BadFile(
            f"the folder mixes shards of several datasets or splits ({listing([s.name for s in shards])}); "
            "give each a folder of its own"
        )
    for _, total in series:
        numbers = [int(found[2]) for found in numbered]
        low = min(numbers[0], 1)
        if len(numbers) != total or numbers != list(range(low, low + total)):
            raise BadFile(
                f"the names say that there are {total} shards, each once; found {len(numbers)}: "
                f"{listing([shard.name for shard in shards])}"
            )


def _check_text_order(shards: list[Path]) -> Iterator[str]:
    """Yield a warning if other readers, which sort names as text, give the rows in another order."""
    for first, second in pairwise(shard.name for shard in shards):
        if first > second:
            yield (
                f"read {first!r} before {second!r}, in numeric order, but pyarrow and Hugging Face datasets "
                "sort names as text and give the rows in another order. Pad the numbers with zeros, here and "
                "in the dataset, so that both orders agree"
            )
            return


def _check_gaps(shards: list[Path]) -> Iterator[str]:
    """Raise if names that differ in one number skip one, or yield a warning if their writer may do that."""
    families: dict[tuple[bool, tuple[str, ...]], dict[tuple[int, ...], str]] = defaultdict(dict)
    for shard in shards:
        # Spark counts partitions before its UUID, and the files of each partition after it.
        stem, *after = _UUID.split(shard.name)
        pieces = re.split(r"([0-9]+)", stem)
        families[bool(after), tuple(pieces[::2])][tuple(map(int, pieces[1::2]))] = shard.name

    for (has_uuid, _), family in families.items():
        varying = [numbers for numbers in zip(*family, strict=True) if len(set(numbers)) > 1]
        if len(varying) != 1:
            continue
        names = dict(zip(varying[0], family.values(), strict=True))
        numbers = sorted(names)
        step = math.gcd(*numbers)
        step = step if step >= 100 else 1  # names can count rows: 0, 1000, 2000
        counts_shards = step == 1 and numbers[0] < 1000  # rather than rows, years or dates
        if counts_shards and numbers[0] > 1:
            yield f"the numbers start at {names[numbers[0]]!r}; check that no shard is missing before it"
        if gap := next(((low, high) for low, high in pairwise(numbers) if high - low > step), None):
            where = f"between {names[gap[0]]!r} and {names[gap[1]]!r}"
            if counts_shards and not has_uuid:
                raise BadFile(f"a shard is missing {where}; restore it, or renumber the shards if none is")
            reason = "Spark skips those of empty partitions, but " * has_uuid
            yield f"the names skip a number {where}; {reason}check that no shard is missing"
