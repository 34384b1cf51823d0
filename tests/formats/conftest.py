import importlib.util
import runpy
import types
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def deepspeed_files():
    """DeepSpeed's own reader and writer. Only their module is run, since the whole package takes seconds."""
    spec = importlib.util.find_spec("deepspeed")
    if spec is None:
        pytest.skip("needs deepspeed")
    source = Path(spec.origin).parent / "runtime/data_pipeline/data_sampling/indexed_dataset.py"
    return types.SimpleNamespace(**runpy.run_path(str(source)))


@pytest.fixture
def write(tmp_path):
    """Write text or bytes to a file, exactly as given, and return its path."""

    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
