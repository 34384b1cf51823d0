"""The kernels compiled for this CPU at install time."""

from __future__ import annotations

import ctypes
from pathlib import Path

import torch

from gpusampler.backends import signatures, sources
from gpusampler.backends.base import HostBackend

_WORK_PER_THREAD = 1 << 16  # below this, starting a thread costs about what it saves


class NativeBackend(HostBackend):
    """Building one raises `OSError`, with the reason, if the library is missing or stale."""

    name = "native"
    largest_block = 1 << 17

    def __init__(self) -> None:
        path = next(Path(__file__).parent.glob("_host.*"), None)
        if path is None:
            raise OSError("the library was not compiled; install a C++17 compiler, then reinstall gpusampler")
        library = ctypes.CDLL(str(path))
        library.gpusampler_source_hash.restype = ctypes.c_uint64
        if library.gpusampler_source_hash() != sources.host_source_hash():
            raise OSError(f"{path} was compiled from other kernel sources; reinstall gpusampler")
        self.vectors: int = library.gpusampler_vectors()
        """The widest instructions to use: 0 for the baseline, 1 for AVX2 and 2 for AVX-512."""
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint64)
        self._functions = {
            kernel: prototype((f"gpusampler_{name}", library)) for kernel, name in signatures.NAMES.items()
        }

    def launch(self, kernel: signatures.Kernel, count: int, *, work: int | None = None) -> None:
        threads = self.workers(count if work is None else work)
        self._functions[type(kernel)](signatures.pack(kernel, self.device), count, threads, self.vectors)

    def workers(self, n: int) -> int:
        return 1 if n < 2 * _WORK_PER_THREAD else min(torch.get_num_threads(), n // _WORK_PER_THREAD)
