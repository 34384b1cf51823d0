"""The portable backend, and the readable reference: each kernel as a NumPy function of its name."""

from __future__ import annotations

from gpusampler.backends import signatures
from gpusampler.backends.base import HostBackend
from gpusampler.backends.numpy import blend, draws, marks, rates, rows, stages, tree
from gpusampler.backends.numpy.common import tiles

_FUNCTIONS = {
    kernel: next(
        getattr(module, name)
        for module in (blend, draws, marks, rates, rows, stages, tree)
        if hasattr(module, name)
    )
    for kernel, name in signatures.NAMES.items()
}


class NumpyBackend(HostBackend):
    name = "numpy"
    largest_block = 1 << 15

    def launch(self, kernel: signatures.Kernel, count: int, *, work: int | None = None) -> None:
        for items in tiles(count):
            _FUNCTIONS[type(kernel)](kernel, items)

    def workers(self, n: int) -> int:
        return 1
