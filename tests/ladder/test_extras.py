"""The extras `cuda12` and `cuda13` bring all that the real CuPy needs to compile, with no CUDA toolkit."""

import importlib.metadata
import re
from pathlib import Path

import pytest

from gpusampler.backends import cuda, sources
from tests.processes import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_cupy_compiles_with_nvrtc_and_headers_from_the_extra(extra):
    (listed,) = re.findall(rf"^{extra} = (.*)", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    try:
        files = [
            file for name in re.findall(r'"([\w-]+)[^"]*"', listed) for file in importlib.metadata.files(name)
        ]
    except importlib.metadata.PackageNotFoundError as missing:
        pytest.skip(f"needs {missing.name}")
    cupy = pytest.importorskip("cupy", minversion="14.1")  # older ones look in a toolkit first
    brought = {file.locate().resolve() for file in files}

    options = cupy._core.core.assemble_cupy_compiler_options(cuda.OPTIONS)
    headers = {Path(each[2:], "cuda_runtime.h").resolve() for each in options if each.startswith("-I")}
    assert headers & brought
    program = cupy.cuda.compiler._NVRTCProgram(sources.inlined("cuda.cu"))
    assert b"gpusampler_permute" in program.compile((*options, "-arch=compute_90"))[0]
    loaded = re.findall(r"/\S+/libnvrtc\.so\S*", Path("/proc/self/maps").read_text())
    assert set(map(Path, loaded)) & brought
