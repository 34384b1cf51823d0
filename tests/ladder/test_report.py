"""The command that reports on a GPU has to work the first time that it meets one."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from benchmarks import gpu_report, journal
from gpusampler import backends, selfcheck
from tests.processes import ROOT

ONE_TEST = "tests/gpu/test_answers.py::test_a_bad_value_on_the_gpu_is_named"


def program(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def test_without_a_gpu_it_says_so_and_fails(monkeypatch, tmp_path, capsys):
    monkeypatch.delenv("GPUSAMPLER_BACKEND", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert gpu_report.main(["--out", str(tmp_path)]) == 2
    assert "no GPU to report on: torch finds no CUDA device" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_gpu_that_fails_its_start_up_check_is_a_failure(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(backends, "cuda_backend", lambda: backends.FailedCheck("cuda:0 failed its check"))
    assert gpu_report.main(["--out", str(tmp_path)]) == 1
    assert "FAILED: cuda:0 failed its check" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures("stand_in")
def test_a_rehearsal_in_a_checkout_that_has_no_native_library(tmp_path):
    ignore = shutil.ignore_patterns("*.so")
    for name in ("gpusampler", "kernels", "benchmarks", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=ignore)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--rehearse", "--tests", ONE_TEST]
    program(tmp_path, "compiler", 'exec g++ "$@" -O0')  # several times quicker than the real build
    quick = dict.fromkeys(["CC", "CXX"], str(tmp_path / "compiler"))
    quick |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_benchmark.plugin"}
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | quick, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "reports" / "rehearsal.md").read_text()
    assert "Nothing ran on a GPU" in report
    assert "| Native library | passed | built in place |" in report
    assert "| Tests | passed | `3 passed" in report
    assert report.count("not judged |") == len(gpu_report.TARGETS) - 1  # CuPy's time is missing
    rows = [line.split(" | ") for line in report.splitlines() if line.startswith("| `test_")]
    host_bytes = {row[0]: float(row[-1].strip(" |").replace(",", "")) for row in rows}
    assert 8 <= max(host_bytes.values()) < 150, host_bytes  # an object for each sample would take more


@pytest.mark.slow
def test_a_report_from_the_stand_in(stand_in, monkeypatch, tmp_path):
    """The steps take their branches for a GPU, and a program that finds an error plays the sanitizer."""
    stand_in()
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a stand-in")
    program(tmp_path, "compute-sanitizer", 'echo "$GPUSAMPLER_BACKEND $1 $2: 1 error"; exit 1')
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTEST_PLUGINS", "tests.ladder.rehearsal")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that the sizes are small even beside a real GPU
    assert gpu_report.main(["--out", str(tmp_path), "--only", "sanitizer", "benchmarks"]) == 1
    report = (tmp_path / "gpu.md").read_text()
    assert "on a stand-in" in report
    assert "| compute-sanitizer | FAILED | `cuda --tool memcheck: 1 error` |" in report
    assert "| Benchmarks | passed | `17 passed" in report, (tmp_path / "gpu-benchmarks.log").read_text()
    assert "| 0 stalls | met |" in report
    assert report.count("| met |") + report.count("| MISSED |") == len(gpu_report.TARGETS)
    times = journal.read(tmp_path / "gpu-benchmarks.jsonl").values()
    assert {each["extra_info"]["device"] for each in times} == {"cuda"}


FAULTY = """
import os, signal, pytest

@pytest.mark.parametrize("kind", ["first", "killed", "wrong", "wasteful"])
def test(benchmark, kind):
    benchmark.extra_info["n"] = 10**5
    benchmark.pedantic(lambda: [b"x" * (500 + i % 2) for i in range(10**5 if kind == "wasteful" else 1)])
    if kind == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    assert kind != "wrong"
"""


@pytest.mark.slow
def test_a_benchmark_that_is_killed_or_wrong_loses_only_its_own_figures(tmp_path):
    (tmp_path / "test_faulty.py").write_text(FAULTY)
    quick = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_benchmark.plugin"}
    times, tests = tmp_path / "times", str(tmp_path / "test_faulty.py")
    check = gpu_report.run_benchmarks(times, tmp_path / "log", 100, tests, **quick)
    assert check[1:] == ("FAILED", "no figures from `test[killed]`, `test[wrong]`")
    peaks = {name: entry["peak"] / 10**5 for name, entry in journal.read(times).items() if "stats" in entry}
    assert peaks == {"test[first]": pytest.approx(0, abs=20), "test[wasteful]": pytest.approx(550, rel=0.1)}


def test_the_sanitizers_program_fails_on_a_wrong_answer(monkeypatch):
    monkeypatch.setattr(selfcheck, "answer", lambda name: "wrong")
    with pytest.raises(AssertionError, match="priority"):
        exec(gpu_report.KNOWN_ANSWERS, {})


def test_a_step_that_hangs_is_stopped(tmp_path):
    assert gpu_report.run("Step", ["sleep", "60"], tmp_path / "log", 0.1).outcome == "TIMED OUT"
