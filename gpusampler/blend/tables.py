"""The phases of sources as the table of `Laps` in `kernels/blend.h`."""

from __future__ import annotations

import array
import hashlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.blend.history import LapPhase
from gpusampler.blend.interleave import HALF, LEAF
from gpusampler.blend.laps import Merge, Run
from gpusampler.blend.source import IN_ORDER, SHUFFLED
from gpusampler.streams.base import Purpose

_STYLES = {SHUFFLED: sig.SHUFFLED, IN_ORDER: sig.IN_ORDER}


class LapTables:
    """Knows each source's name, which keys its shuffles, its style and its base."""

    def __init__(
        self, names: Sequence[str], styles: Sequence[str | tuple[int, int]], bases: Sequence[int]
    ) -> None:
        digests = (hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:7] for name in names)
        domain = Purpose.ITEM.domain()
        self._domains = [domain | int.from_bytes(digest, "little") for digest in digests]
        self._styles, self._bases = styles, bases

    def build(
        self,
        sources: Sequence[int],
        phases: Iterable[Sequence[LapPhase]],
        usual: Mapping[int, int],
        carried: Mapping[int, int],
    ) -> Array:
        """Return the table for some sources, given the address of each one's first item in both stores."""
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
            base, address = self._bases[source], usual.get(source, 0)
            rows: list[int] = []
            for _, given, laps, pool in own:
                size = root = done = 0
                if (remainder := laps.remainder) and (size := remainder.size):
                    root = place(remainder.whole, carried.get(source, 0) if laps.carried else address, base)
                    done = remainder.done
                rows += given, size, root, done, LEAF | len(words), sig.MASK // (pool.lap_items or 1)
                words += address + pool.lap_first, pool.lap_items, laps.shuffles, base
            style = self._styles[source]
            if isinstance(style, tuple):
                code = len(words)
                words += *sig.Divisor.of(style[0]), *sig.Divisor.of(style[1])
            else:
                code = _STYLES[style]
            at = sig.SOURCE_WORDS * number
            words[at : at + sig.SOURCE_WORDS] = len(words), len(own) - 1, self._domains[source], code
            words += rows
            words.append(sig.MASK)
        return np.frombuffer(array.array("Q", words), np.uint64)
