"""The bytes of a text file, in one form however they were saved."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpusampler.formats.errors import BadFile, parsed_as

# Latin-1 stands in for all other code pages: their text is garbled, but the numbers beside it are read.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]


def read_text(path: Path) -> bytes:
    """Return the file as UTF-8, with no byte-order mark and with LF line ends."""
    from charset_normalizer import from_bytes

    data = path.read_bytes()
    if path.suffix.lower() == ".gz":
        with parsed_as("a gzip file"):
            data = pa.input_stream(pa.py_buffer(data), compression="gzip").read()
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    # They are ranked by likeness to prose, which a table lacks. So put first what has lines, and then UTF-8.
    best = max(readings, key=lambda r: ("\n" in str(r), r.encoding == "utf_8" and r.multi_byte_usage > 0))
    text = str(best)
    if data.startswith(b"PK\3\4") or sum(character < "\t" for character in text[:64]) > 3:
        raise BadFile("it is truncated or not text; if it is a workbook or an archive, export it as CSV")
    data = text.lstrip("\ufeff").encode()
    # The second pass is for CR CR LF, which Python's csv module writes on Windows without newline="".
    for line_end in (b"\r\n", b"\r\n", b"\r"):
        if b"\r" in data:
            data = data.replace(line_end, b"\n")
    return data


def to_buffer(data: bytes | memoryview) -> Any:
    """Copy `data` for Arrow. One of its threads can abort the process if it frees Python's memory at exit."""
    sink = pa.BufferOutputStream()
    sink.write(data)
    return sink.getvalue()
