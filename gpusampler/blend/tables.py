"""The phases of sources as the `LapTable` of `kernels/blend.h`."""

from __future__ import annotations

import array
import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.blend.history import History, LapPhase
from gpusampler.blend.interleave import HALF, LEAF
from gpusampler.blend.laps import LapPlace, Merge, Run
from gpusampler.streams.base import Purpose

_BETWEEN_LAPS = LapPlace()


def name_key(name: str) -> int:
    """Return the number by which a source's name keys its shuffles."""
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:7], "little")


class LapTables:
    """Knows the key of each source's name, the style of its items, and its first index."""

    def __init__(
        self, names: Sequence[int], styles: Sequence[int | tuple[int, ...]], bases: Sequence[int]
    ) -> None:
        self._names, self._styles, self._bases = names, styles, bases

    def build(self, history: History, sources: Sequence[int], phases: Iterable[Sequence[LapPhase]]) -> Array:
        domain = Purpose.ITEM.domain()
        words = [0] * (sig.SOURCE_WORDS * len(sources))
        placed: dict[int, int] = {}

        def place(part: Run | Merge, address: int, base: int) -> int:
            """Add a tree. Phases share most of their nodes, and each is added once."""
            if id(part) not in placed:
                if isinstance(part, Run):
                    flag, row = LEAF, (address + part.first, part.size, part.shuffle, base)
                else:
                    left, right = (
                        place(part.left.whole, address, base),
                        place(part.right.whole, address, base),
                    )
                    flag, row = 0, (part.fraction, HALF, left, right, part.left.done, part.right.done)  # type: ignore[assignment]
                placed[id(part)] = flag | len(words)
                words.extend(row)
            return placed[id(part)]

        for number, (source, own) in enumerate(zip(sources, phases, strict=True)):
            base, address = self._bases[source], history.members_of(source, _BETWEEN_LAPS).first_item
            rows: list[int] = []
            for _, given, laps, pool in own:
                size = root = done = 0
                if (remainder := laps.remainder) and (size := remainder.size):
                    root = place(remainder.whole, history.members_of(source, laps).first_item, base)
                    done = remainder.done
                rows += given, size, root, done, LEAF | len(words), sig.MASK // (pool.lap_items or 1)
                words += address + pool.lap_first, pool.lap_items, laps.shuffles, base
            style = self._styles[source]
            if not isinstance(style, int):  # The kernel finds such words by their place.
                words += style
                style = len(words) - len(style)
            at = sig.SOURCE_WORDS * number
            words[at : at + sig.SOURCE_WORDS] = len(words), len(own) - 1, domain | self._names[source], style
            words += rows
            words.append(sig.MASK)
        return np.frombuffer(array.array("Q", words), np.uint64)
