"""Runs every example in the README and the docs, none of which may warn, and checks links and names.

A page's `python` blocks share one namespace, and its `console` blocks the same empty folder. A block
that follows a line `<!-- tested in FILE -->` is run by that file instead. `sh` blocks install things
or run the tests and benchmarks themselves, as `.ci/run` does.
"""

import os
import re
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest

import gpusampler
import gpusampler.deepspeed

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- tested in (\S+) -->\n+)?```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.slow
@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    ours, warn = [], warnings.warn

    def noting(message, *args, stacklevel=1, **options):
        if sys._getframe(1).f_globals["__name__"].startswith("gpusampler."):
            ours.append(message)
        warn(message, *args[:1], stacklevel=(args[1:] or [stacklevel])[0] + 1, **options)

    monkeypatch.setattr(warnings, "warn", noting)
    for tested_in, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if tested_in:
            assert (ROOT / tested_in).exists()
        elif language == "python":
            exec(compile(code, page.name, "exec"), vars(module))
        elif language == "console":
            for command in re.findall(r"^\$ ((?:.*\\\n)*.*)", code, re.MULTILINE):
                done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=300)
                assert done.returncode == 0, f"{command}\n{done.stderr}"
        else:
            assert language in ("sh", "text", "json", "diff"), f"nothing runs a {language} block"
    # A longer context is the one thing that a guide does although it always warns.
    assert [each for each in ours if "within a lap, so about" not in each] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for module in (gpusampler, gpusampler.deepspeed):
        assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", page)] == []
