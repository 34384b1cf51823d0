"""CuPy's part: the real `__global__` wrappers, built for the host, and launched on the machine's streams."""

import ctypes
import importlib.machinery
import subprocess
import types
from pathlib import Path

import numpy as np
import torch

from gpusampler.backends import cuda, signatures, sources

SHIM = Path(__file__).with_name("shim.h")
COMPILER = ["g++", "-std=c++17", "-x", "c++", "-include", str(SHIM)]
ORDERS = {"forward": (0, 1), "reversed": (-1, -1), "scattered": (5, 2**31 - 1)}
"""The first thread to run, and the step to the next, which no grid's size shares a factor with."""


def build(path, *flags):
    """Compile the source that the launcher hands to CuPy into a library at `path`, and return that."""
    entries = "".join(
        f'extern "C" void run_{name}(const void* bytes, const Word* launch) '
        f"{{ run_grid(gpusampler_{name}, bytes, launch); }}\n"
        for name in signatures.NAMES.values()
    )
    command = [*COMPILER, "-shared", "-fPIC", "-ffp-contract=off", *flags, "-o", str(path), "-"]
    subprocess.run(command, input=sources.inlined("cuda.cu") + entries, text=True, check=True)
    return path


class Array:
    """As much of `cupy.ndarray` as an input needs."""

    __cuda_array_interface__ = __dlpack__ = None

    def __init__(self, tensor):
        self.tensor = tensor
        self.flags = types.SimpleNamespace(c_contiguous=tensor.is_contiguous())

    def __getitem__(self, where):
        return Array(self.tensor[where])

    def copy(self):
        return Array(self.tensor.clone(memory_format=torch.contiguous_format))


def _choice(a, size=None, replace=True, p=None):
    chances = None if p is None else p.tensor.cpu().numpy()
    return Array(torch.from_numpy(np.random.default_rng(0).choice(a, size, replace, chances)).cuda())


def module(machine, path):
    """Return what stands in for the package `cupy`."""
    library = ctypes.CDLL(str(path))
    kernels = {f"gpusampler_{name}": kernel for kernel, name in signatures.NAMES.items()}

    class RawModule:
        def __init__(self, *, code, options):
            assert (code, options) == (sources.inlined("cuda.cu"), cuda.OPTIONS), (
                "rung 2 builds something else"
            )
            self.device = machine.local.device

        def get_function(self, name):
            machine.touch(machine.local.device)
            return lambda *args, **kwargs: launch(kernels[name], self.device, *args, **kwargs)

    def launch(kernel, device, grid, block, args, *, stream=None):
        assert device == machine.local.device, "the kernel was loaded on another device"
        (blocks,), (threads,), (by_value, count) = grid, block, args
        assert 1 <= blocks < 2**31
        assert 1 <= threads <= 1024
        assert (by_value.size, by_value.nbytes, count.nbytes) == (1, signatures.size_of(kernel), 8)
        packed, name = by_value.tobytes(), signatures.NAMES[kernel]
        used = [found for found in map(machine.containing, np.frombuffer(packed, "u8").tolist()) if found]
        order = [each % (blocks * threads) for each in ORDERS[machine.thread_order]]
        shape = (ctypes.c_uint64 * 5)(int(count), blocks, threads, *order)

        def run():
            for allocation in used:
                allocation.check()
            getattr(library, f"run_{name}")(packed, shape)

        machine.launched[kernel] += 1
        machine.streams[device, stream.ptr if stream else 0].submit(run)

    cupy = types.ModuleType("cupy")
    cupy.__spec__ = importlib.machinery.ModuleSpec("cupy", None)
    cupy.__version__ = "14.2.0"
    cupy.RawModule, cupy.ndarray = RawModule, Array
    cupy.cuda = types.SimpleNamespace(Device=machine.on_device)
    cupy.asarray = lambda values: Array(torch.from_numpy(values).cuda())
    cupy.from_dlpack = Array
    cupy.random = types.SimpleNamespace(permutation=lambda n: _choice(n, n, False), choice=_choice)
    return cupy
