import struct

import numpy as np
import pytest

from gpusampler.formats import load_metric


def refusal(path, column=None):
    """The message with which `path` is refused, which must be one line that names it."""
    with pytest.raises(ValueError, match=r"\A[^\n]+\Z") as caught:
        load_metric(path, column)
    assert str(path.with_suffix("")) in str(caught.value)
    return str(caught.value)


def index_bytes(code, width, sizes, *, modes=False):
    """An `.idx` file, packed field by field as Megatron writes it."""
    n = len(sizes)
    offsets = [width * sum(sizes[:i]) for i in range(n)]
    fields = struct.pack(f"<QBQQ{n}i{n}q{n + 1}q", 1, code, n, n + 1, *sizes, *offsets, *range(n + 1))
    return b"MMIDIDX\0\0" + fields + (np.zeros(n, "i1").tobytes() if modes else b"")
