"""Builds the native backend, if there is a C++ compiler. The rest is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Extension, find_packages, setup

source_hash = runpy.run_path("gpusampler/backends/sources.py")["host_source_hash"]()

native = Extension(
    "gpusampler.backends._host",
    sources=["kernels/host.cpp"],
    depends=sorted(str(header) for header in Path("kernels").glob("*.h")),
    define_macros=[("SOURCE_HASH", f"{source_hash}ull")],
    # -O2 does not vectorise the tile loops; a fused multiply-add would round differently from a GPU.
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math", "-pthread"],
    extra_link_args=["-pthread"],
    language="c++",
    optional=True,
    py_limited_api=True,
)

setup(
    # Never a top-level package `kernels`: Hugging Face owns that name.
    packages=[*find_packages(include=["gpusampler*"]), "gpusampler._kernels"],
    package_dir={"gpusampler._kernels": "kernels"},
    package_data={"gpusampler": ["py.typed", "*.txt"], "gpusampler._kernels": ["*.h", "*.cu", "*.cpp"]},
    ext_modules=[native],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
