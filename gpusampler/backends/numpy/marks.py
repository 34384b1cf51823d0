"""The kernels that flag and mark samples."""

from __future__ import annotations

import numpy as np

from gpusampler.backends import signatures as sig
from gpusampler.backends.base import raw_array
from gpusampler.backends.numpy import common
from gpusampler.backends.numpy.common import u64


def set_flags(k: sig.SetFlags, items: slice) -> None:
    flags = raw_array(k.flags)
    ids = (common.look_up(k.ids, common.numbers(items) + u64(k.start)).astype(u64) - u64(k.base)).view(
        np.int64
    )
    flags[ids] = np.maximum(flags[ids], k.value) if k.only_raise else k.value


def pack_marks(k: sig.PackMarks, items: slice) -> None:
    flags = raw_array(k.flags)[8 * items.start : min(8 * items.stop, k.n)]
    k.marks.numpy()[items] = np.packbits(flags != 0, bitorder="little")


def unpack_marks(k: sig.UnpackMarks, items: slice) -> None:
    ids = np.arange(items.start, items.stop)
    raw_array(k.flags)[items] |= (k.marks.numpy()[ids >> 3] >> (ids & 7) & 1).astype(np.uint16)
