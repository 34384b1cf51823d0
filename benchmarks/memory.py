"""This process's memory, as Linux reports it."""

import ctypes
import gc
import re
from pathlib import Path


def read():
    """Return the bytes of each kind, once what is free has been given back."""
    status = Path("/proc/self/status")
    if not status.exists():
        raise FileNotFoundError(status)
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return {key: 1024 * int(size) for key, size in re.findall(r"(\w+):\s+(\d+) kB", status.read_text())}


def start():
    """Return the present figures, and begin a new peak."""
    found = read()
    Path("/proc/self/clear_refs").write_text("5")
    return {key: found[key] for key in ("VmRSS", "VmHWM", "RssFile")}


def peak_since(before):
    """Return how far memory rose after `start`, apart from the libraries' code that was read meanwhile."""
    now = read()
    return max(0, now["VmHWM"] - before["VmRSS"] - (now["RssFile"] - before["RssFile"]))
