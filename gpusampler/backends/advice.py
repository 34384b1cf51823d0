"""What to tell a user whose GPU lies idle because CuPy is missing or cannot run."""

from __future__ import annotations

import os
import tempfile

import torch


def extra() -> str | None:
    """Return the extra of this package that suits torch's version of CUDA, if one does."""
    major = (torch.version.cuda or "").split(".")[0]
    return f"cuda{major}" if major in ("12", "13") else None


def for_missing_cupy() -> str:
    if name := extra():
        return f"CuPy is missing; install the extra gpusampler[{name}]"
    return (
        f"CuPy is missing, and gpusampler has no extra for this torch's CUDA {torch.version.cuda}; install "
        "a torch built for CUDA 12 or 13, and then the extra gpusampler[cuda12] or gpusampler[cuda13]"
    )


def for_cupy_error(index: int, error: Exception) -> str:
    """Return why CuPy could not build the kernels for a device, with the remedy if we know one."""
    problem = f"CuPy cannot run on cuda:{index} ({type(error).__name__}: {error})"
    folder = os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
    if isinstance(error, OSError) and not _can_write(folder):
        return (
            f"{problem}; its cache folder {folder} cannot be written, so set CUPY_CACHE_DIR to one that can"
        )
    if (name := extra()) and any(part in str(error) for part in ("CUDA headers", "libnvrtc")):
        return f"{problem}; the extra gpusampler[{name}] brings NVRTC and the headers"
    return problem


def _can_write(folder: str) -> bool:
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(1 << 20))  # more than the kernels take, so that a full disk shows
    except OSError:
        return False
    return True
