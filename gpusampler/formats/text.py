"""The bytes of a text table, in one form however they were saved."""

from __future__ import annotations

import codecs
from pathlib import Path

import pyarrow as pa

from .columns import BadFile, parsed_as

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def read_text(path: Path) -> bytes:
    """Return the file with no byte-order mark, with LF line ends, and with ASCII characters as ASCII.

    Other characters stay as they are unless the file is UTF-16 or UTF-32: numbers do not need them.
    """
    data = path.read_bytes()
    if path.suffix.lower() == ".gz":
        with parsed_as("a gzip file"):
            data = pa.input_stream(pa.py_buffer(data), compression="gzip").read()
    if encoding := _wide_encoding(data):
        with parsed_as(f"{encoding} text"):
            data = data.decode(encoding).encode()
    data = data.removeprefix(codecs.BOM_UTF8).removeprefix(codecs.BOM_UTF8)  # re-saving can add a second
    # The second pass is for CR CR LF, which Python's csv module writes on Windows without newline="".
    for line_end in (b"\r\n", b"\r\n", b"\r"):
        if b"\r" in data:
            data = data.replace(line_end, b"\n")
    if sum(byte < ord("\t") for byte in data[:64]) > 3:
        raise BadFile("it is not text, but binary data such as a workbook or an archive; export it as CSV")
    return data


def decode(text: bytes) -> str:
    """Decode a cell as UTF-8, or else as the code page that Excel uses in western locales."""
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text.decode("cp1252", "replace")


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[0:16:2], data[1:16:2]
    if odd and all(even) and not any(odd):
        return "utf-16-le"
    if odd and all(odd) and not any(even):
        return "utf-16-be"
    return None
