"""Rung 3: the signature table equals the compiled kernels, since nothing checks a launch's arguments."""

import contextlib
import re
import shutil
import subprocess
import types

import pytest
import torch

from gpusampler.backends import cuda, signatures, sources
from tests.ladder import nvrtc
from tests.ladder.standin.cupy import COMPILER

TRAITS = """
template <class T> constexpr int target = -1;
template <class T> constexpr int target<T*> = sizeof(T);
template <> constexpr int target<void*> = 0;
template <> constexpr int target<const void*> = 0;
"""


@pytest.mark.parametrize("kernel", signatures.NAMES, ids=signatures.NAMES.values())
def test_parameter_sizes_equal_the_ptx(kernel):
    header = nvrtc.build("sm_90").entries()[signatures.NAMES[kernel]].split(")")[0]
    parameters = re.findall(r"\.param .*?\.[bu](\d+) \w+(?:\[(\d+)\])?", header)
    assert [int(bits) // 8 * int(count or 1) for bits, count in parameters] == [signatures.size_of(kernel), 8]


def words(signature, prefix=""):
    """Yield each word's path, and the width it points to: 0 for any, and -1 if it is no pointer."""
    for field, rule in zip(signature._fields, signatures._rules(signature), strict=True):
        if hasattr(rule, "_fields"):
            yield from words(rule, f"{prefix}{field}.")
        else:
            yield prefix + field, -1 if rule is int else 0 if rule is None else rule.itemsize


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
def test_fields_have_the_same_order_and_kind_as_in_the_structs():
    claims = []
    for kernel in signatures.NAMES:
        for number, (path, width) in enumerate(words(kernel)):
            field = f"(({kernel.__name__}*)0)->{path}"
            claims += [
                f"__builtin_offsetof({kernel.__name__}, {path}) == {8 * number}",
                f"sizeof({field}) == 8 && target<decltype({field})> == {width}",
            ]
    source = sources.inlined("cuda.cu") + TRAITS + "".join(f'static_assert({c}, "{c}");\n' for c in claims)
    done = subprocess.run([*COMPILER, "-fsyntax-only", "-"], input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_the_real_cupy_takes_a_launch_as_far_as_the_driver(monkeypatch):
    """CuPy converts the stream and the arguments before it asks for a context, which then fails."""
    cupy = pytest.importorskip("cupy")
    with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
        cupy.cuda.runtime.getDeviceCount()
        pytest.skip("there is a driver, which would run a kernel that does not exist")
    asked = []

    class Kernel(cupy.RawKernel):
        kernel = cupy.cuda.function.Function.__new__(cupy.cuda.function.Function)

    class Module(cupy.RawModule):
        def get_function(self, name):
            return Kernel("", name)

    class Stream(cuda.RawStream):
        ptr = property(lambda self: asked.append(self[0]) or self[0])

    monkeypatch.setattr(cuda, "RawStream", Stream)
    monkeypatch.setattr(cupy, "RawModule", Module)
    for owner, name in [(torch.cuda, "device"), (torch.cuda, "Stream"), (cupy.cuda, "Device")]:
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: types.SimpleNamespace(cuda_stream=77))
    backend = cuda.CudaBackend(torch.device("cpu"))
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
        backend.launch(signatures.Philox(backend.empty(2), 1, 2, 3), 1)
    assert asked == [77]
