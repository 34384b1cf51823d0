"""`gpusampler info`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Iterator

import torch

import gpusampler
from gpusampler import backends, selfcheck
from gpusampler.backends import Backend

SUMMARY = "show versions, devices and backends, and check each backend"
DESCRIPTION = """\
Show versions, devices, and the backend that samplers use and why. Then check every backend that
can run here against the known answers. The exit code is 1 if one fails, or if GPUSAMPLER_BACKEND
asks for one that cannot run.
"""

_VARIABLE = "GPUSAMPLER_BACKEND"
_FASTEST_FIRST = ("cuda", "native", "numpy")
_PACKAGES = ("torch", "numpy", "cupy", "pyarrow", "matplotlib", "deepspeed")
_CUPY = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")


def configure(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments of its own."""


def run(args: argparse.Namespace) -> int:
    forced = backends.forced()
    print("Versions")
    _row("gpusampler", f"{gpusampler.__version__} in {os.path.dirname(gpusampler.__file__)}")
    _row("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        _row(package, _version(package))

    print("\nDevices")
    _row("cpu", f"{os.cpu_count()} cores; torch's threads: {torch.get_num_threads()}")
    for index in range(torch.cuda.device_count()):
        _row(f"cuda:{index}", _gpu(index))

    print("\nBackends")
    obstacles = {name: _obstacle(name) for name in _FASTEST_FIRST}
    passed = True
    for name, obstacle in obstacles.items():
        if obstacle and not isinstance(obstacle, backends.FailedCheck):
            _row(name, f"unavailable: {obstacle}")
        elif fault := obstacle or _fault(name):
            _row(name, f"self-check FAILED: {fault}")
            passed = False
        else:
            _row(name, f"self-check passed, {len(selfcheck.CASES)} known answers")

    if forced and obstacles[forced]:
        raise ValueError(f"{_VARIABLE} is {forced}, but {obstacles[forced]}")
    chosen = forced or next(name for name in _FASTEST_FIRST if not obstacles[name])
    faster = _FASTEST_FIRST[: _FASTEST_FIRST.index(chosen)]
    why = "; and ".join(f"{name} is unavailable: {obstacles[name]}" for name in faster) or "it is the fastest"
    print(f"\nIn use: {chosen}, because {f'{_VARIABLE} asks for it' if forced else why}")
    if not passed:
        raise RuntimeError("a backend failed its self-check, so its indices cannot be trusted")
    return 0


def _row(name: str, text: str) -> None:
    print(f"  {name:<12}{text}", flush=True)


def _version(package: str) -> str:
    if package == "torch":
        built = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        built = f"for ROCm {torch.version.hip}" if torch.version.hip else built
        return f"{torch.__version__}, built {built}"
    found = []
    for name in _CUPY if package == "cupy" else [package]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(importlib.metadata.version(name) + ("" if name == package else f" ({name})"))
    return ", ".join(found) or "not installed"


def _gpu(index: int) -> str:
    try:
        gpu = torch.cuda.get_device_properties(index)
    except Exception as error:  # a broken driver is just what this command is for
        return f"torch cannot start it ({type(error).__name__}: {error})"
    return f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, compute capability {gpu.major}.{gpu.minor}"


@contextlib.contextmanager
def _forcing(name: str) -> Iterator[None]:
    before = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = name
    try:
        yield
    finally:
        del os.environ[_VARIABLE]
        if before is not None:
            os.environ[_VARIABLE] = before


def _obstacle(name: str) -> str | None:
    """Return why a backend cannot run, if it cannot."""
    if name == "numpy":
        return None
    with _forcing(name):
        found = backends.cuda_backend() if name == "cuda" else backends.native_backend()
    return None if isinstance(found, Backend) else found


def _fault(name: str) -> str | None:
    """Return what a backend gets wrong, if anything."""
    with _forcing(name):
        try:
            wrong = selfcheck.failures()
        except Exception as error:  # the other backends are still worth checking
            return f"{type(error).__name__}: {error}"
    return f"wrong indices in {', '.join(wrong)}" if wrong else None
