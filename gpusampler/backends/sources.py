"""The kernels' source text. The build runs this file alone, so it imports nothing of ours."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent


def kernel_folder() -> Path:
    """Return where the C++ is: inside the package once installed, beside it in a checkout."""
    installed = _PACKAGE / "_kernels"
    return installed if (installed / "all.h").exists() else _PACKAGE.parent / "kernels"


def inlined(name: str) -> str:
    """Return a source file with our headers pasted in, since CuPy's cache ignores included files."""
    seen: set[str] = set()

    def paste(file: str) -> str:
        if file in seen:
            return ""
        seen.add(file)
        text = (kernel_folder() / file).read_text(encoding="utf-8").replace("#pragma once\n", "")
        return re.sub(r'^#include "(.+)"$', lambda match: paste(match[1]), text, flags=re.MULTILINE)

    return paste(name)


def host_source_hash() -> int:
    """Return 64 bits that identify the source of the native library."""
    return int.from_bytes(hashlib.sha256(inlined("host.cpp").encode()).digest()[:8], "little")
