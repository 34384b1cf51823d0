"""The three backends, which give the same bits, and the choice between them."""

from __future__ import annotations

import functools
import importlib.util
import os
import threading
import warnings

import torch

from gpusampler.backends import advice, forks, startup
from gpusampler.backends.base import Backend
from gpusampler.backends.cuda import CudaBackend
from gpusampler.backends.native import NativeBackend
from gpusampler.backends.numpy import NumpyBackend

__all__ = [
    "Backend",
    "FailedCheck",
    "NumpyBackend",
    "cpu_backend",
    "cuda_backend",
    "cuda_obstacle",
    "default_backend",
    "forced",
    "native_backend",
]


class FailedCheck(str):
    """The reason for having no backend, where a GPU could be used but failed its start-up check."""


def forced() -> str | None:
    """Return the backend that GPUSAMPLER_BACKEND asks for, if any."""
    name = os.environ.get("GPUSAMPLER_BACKEND", "").strip().lower()
    if name not in ("", "cuda", "native", "numpy"):
        raise ValueError(f"GPUSAMPLER_BACKEND must be cuda, native, numpy or unset; found {name!r}")
    return name or None


@functools.cache
def native_backend() -> Backend | str:
    """Return the native backend, or the reason why there is none."""
    try:
        return NativeBackend()
    except OSError as error:
        return str(error)


def cpu_backend() -> Backend:
    """Return the best backend for the CPU that GPUSAMPLER_BACKEND allows."""
    if (name := forced()) != "numpy":
        native = native_backend()
        if isinstance(native, Backend):
            return native
        if name == "native":
            raise ValueError(f"GPUSAMPLER_BACKEND is native, but {native}")
    return NumpyBackend()


def cuda_obstacle() -> str | None:
    """Return what rules out the CUDA backend, as far as can be told without starting CUDA."""
    if (name := forced()) in ("native", "numpy"):
        return f"GPUSAMPLER_BACKEND is {name}"
    if forks.cuda_is_lost():
        return "this process was forked from one that had used CUDA"
    if torch.cuda.device_count() == 0:
        return "torch finds no CUDA device"
    if torch.version.hip:
        return "this torch is built for ROCm, and the GPU kernels run only on NVIDIA's CUDA"
    if importlib.util.find_spec("cupy") is None:
        return advice.for_missing_cupy()
    return None


def cuda_backend(index: int | None = None) -> Backend | str:
    """Return the backend of a CUDA device (default: the current one), or the reason why there is none."""
    if obstacle := cuda_obstacle():
        return obstacle
    if not torch.cuda.is_available():
        return "torch cannot start CUDA"
    if index is not None and index >= torch.cuda.device_count():
        return f"torch finds only {torch.cuda.device_count()} CUDA devices"
    with _building:
        return _checked(torch.cuda.current_device() if index is None else index)


def default_backend(index: int | None = None) -> Backend:
    """Return the CUDA backend if it can run, and else the CPU's, with one warning if a GPU lies idle."""
    if not forks.cuda_is_lost() and torch.cuda.device_count() == 0 and forced() != "cuda":
        return cpu_backend()
    cuda = cuda_backend(index)
    if isinstance(cuda, Backend):
        return cuda
    if not forks.cuda_is_lost():
        if forced() == "cuda":
            raise ValueError(f"GPUSAMPLER_BACKEND is cuda, but {cuda}")
        if forced() is None:
            _warn_once(f"gpusampler draws the same indices on the CPU, because {cuda}")
    return cpu_backend()


_building = threading.Lock()


@functools.cache
def _checked(index: int) -> Backend | str:
    """Build a device's backend and check its kernels. What may pass later raises, and so is not cached."""
    try:
        backend = CudaBackend(torch.device("cuda", index))
    except Exception as error:  # CuPy's errors have no common base
        return advice.for_cupy_error(index, error)
    with backend.aside():
        try:
            wrong = startup.first_wrong_case(backend)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:
            return FailedCheck(f"cuda:{index} failed its start-up check ({type(error).__name__}: {error})")
    if wrong:
        return FailedCheck(f"cuda:{index} failed its start-up check (wrong results from {wrong})")
    return backend


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
