"""NVRTC from its pip package, which needs neither a driver nor CuPy."""

import ctypes
import functools
import importlib.metadata
import re
from typing import NamedTuple

import pytest

from gpusampler.backends import cuda, sources

ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")


class Build(NamedTuple):
    log: str
    ptx: str
    cubin: bytes

    def entries(self):
        """Return each kernel's PTX, by its name without the prefix."""
        parts = re.split(r"\.entry gpusampler_(\w+)", self.ptx)
        return dict(zip(parts[1::2], parts[2::2], strict=True))


@functools.cache
def _library():
    try:
        files = {file.name: file for file in importlib.metadata.files("nvidia-cuda-nvrtc")}
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvrtc")
    # NVRTC opens its builtins by name, which finds them only if they are already loaded.
    patterns = (r"libnvrtc-builtins\.so[.\d]+", r"libnvrtc\.so[.\d]+")
    paths = [next(file for name, file in files.items() if re.fullmatch(each, name)) for each in patterns]
    return [ctypes.CDLL(str(path.locate())) for path in paths][-1]


@functools.cache
def build(architecture):
    """Compile the launcher's source with the launcher's options, and ask for a report on registers."""
    nvrtc, program = _library(), ctypes.c_void_p()
    # Beside a driver, NVRTC would answer a second build from the driver's cache, with no report in its log.
    options = [*cuda.OPTIONS, *ADDED_BY_CUPY, f"-arch={architecture}", "--ptxas-options=-v", "--no-cache"]
    source = sources.inlined("cuda.cu").encode()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None) == 0

    def fetch(what):
        size = ctypes.c_size_t()
        assert getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size)) == 0
        buffer = ctypes.create_string_buffer(size.value)
        assert getattr(nvrtc, f"nvrtcGet{what}")(program, buffer) == 0
        return buffer

    try:
        array = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), array)
        log = fetch("ProgramLog").value.decode()
        assert status == 0, log
        return Build(log, fetch("PTX").value.decode(), fetch("CUBIN").raw)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
