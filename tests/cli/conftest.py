import sys
from typing import NamedTuple

import pytest

from gpusampler.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command line in this process, in an empty folder, and forget the modules that it imports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("GPUSAMPLER_BACKEND", raising=False)

    def run(*argv):
        try:
            code = main([str(each) for each in argv])
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    yield run
    for path in tmp_path.rglob("*.py"):
        if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
            del sys.modules[path.stem]


@pytest.fixture
def refused(cli):
    """Check that a command fails with an exit code, and with one line that holds some text."""

    def check(code, text, *argv):
        outcome = cli(*argv)
        assert outcome.code == code, outcome
        assert outcome.err.startswith("gpusampler")
        assert outcome.err.count("\n") == 1, outcome.err
        assert text in outcome.err

    return check
