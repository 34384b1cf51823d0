"""The sdist and its wheel, with and without a compiler, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def python(*arguments, cwd, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("backend_name", ["native", "numpy"])
def test_the_wheel_runs_the_example_and_info(tmp_path, backend_name):
    pytest.importorskip("build")
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("gpusampler", "kernels"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    no_compiler = {"CC": "false", "CXX": "false"} if backend_name == "numpy" else {}
    python("-m", "build", "--no-isolation", cwd=source, **no_compiler)  # the sdist, and a wheel from that
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"gpusampler"}
    assert (site / "gpusampler" / "py.typed").exists()

    installed = {
        "cwd": tmp_path,
        "PYTHONPATH": str(site),
        "CUDA_VISIBLE_DEVICES": "",
        "GPUSAMPLER_BACKEND": "",
    }
    script = "from gpusampler.backends import sources as s; print(s.kernel_folder(), s.inlined('cuda.cu'))"
    found = python("-c", script, **installed)
    assert found.startswith(str(site / "gpusampler" / "_kernels"))
    assert "__global__" in found
    example = [ROOT / "examples" / "curriculum_lm.py", "--steps", "3", "--sentences", "500"]
    assert f"from the {backend_name} backend" in python(*example, **installed)
    assert ("not compiled" in python("-m", "gpusampler", "info", **installed)) == (backend_name == "numpy")
