"""Single samples as items, shuffled so that neighbours stay near each other."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.items.base import Items
from gpusampler.streams.sorting import gather

_BLOCKS_CHECKED = 1000
_STRADDLING = 0.1


class InBlocks(Items):
    """A lap shuffles blocks of `size` kept samples, and then the samples of each `window` blocks in a row."""

    def __init__(self, size: int, window: int) -> None:
        self.order, self.style = str((size, window)), (*sig.Divisor.of(size), *sig.Divisor.of(window))
        self._size, self._window = size, window

    def warnings(self, backend: Backend, name: str, kept: Tensor | None) -> Iterator[str]:
        if kept is None:
            return
        firsts = np.arange(0, len(kept), self._size * max(len(kept) // self._size // _BLOCKS_CHECKED, 1))
        places = backend.upload(np.concatenate([firsts, np.minimum(firsts + self._size, len(kept)) - 1]))
        ids = backend.send_to_host(gather(backend, sig.Values.unsigned(kept), places))()
        first, last = np.split(ids // self._size, 2)
        if (share := np.mean(first != last)) > _STRADDLING:
            yield (
                f"Blocks counts kept samples, so ids or exclude move {share:.0%} of the blocks of source "
                f"{name!r} off its shards of {self._size:,}, and a lap opens each shard at least twice. "
                "Leave out whole shards, or keep all samples and let the dataset replace the bad ones"
            )
