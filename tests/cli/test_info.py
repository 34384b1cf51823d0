"""`gpusampler info`, and what all commands share."""

import os
import subprocess
import sys

import pytest
import torch

import gpusampler
from gpusampler import backends, selfcheck
from gpusampler.backends.cuda import CudaBackend
from gpusampler.backends.native import NativeBackend
from tests.processes import ROOT


@pytest.fixture
def one_case(monkeypatch):
    monkeypatch.setattr(selfcheck, "CASES", {"shuffle_1000": selfcheck.CASES["shuffle_1000"]})


def line(outcome, start):
    return next(each for each in outcome.out.splitlines() if each.strip().startswith(start))


@pytest.mark.slow
def test_info_checks_every_usable_backend_and_names_the_one_in_use(cli):
    outcome = cli("info")
    assert outcome.code == 0
    assert gpusampler.__version__ in line(outcome, "gpusampler")
    assert torch.__version__ in line(outcome, "torch")
    assert outcome.out.count(f"self-check passed, {len(selfcheck.CASES)} ") == (
        2 if backends.cuda_obstacle() else 3
    )
    assert f"In use: {gpusampler.DistributedRandomSampler(3).backend}, because" in outcome.out
    assert "GPUSAMPLER_BACKEND" not in os.environ


@pytest.mark.usefixtures("one_case")
def test_a_forced_backend_is_the_reason(cli, refused, monkeypatch):
    monkeypatch.setenv("GPUSAMPLER_BACKEND", "numpy")
    outcome = cli("info")
    assert "In use: numpy, because GPUSAMPLER_BACKEND asks for it" in outcome.out
    assert "passed" in line(outcome, "native")
    assert os.environ["GPUSAMPLER_BACKEND"] == "numpy"
    monkeypatch.setenv("GPUSAMPLER_BACKEND", "fast")
    refused(1, "must be cuda, native, numpy or unset; found 'fast'", "info")


@pytest.mark.usefixtures("one_case")
def test_a_fallback_says_why(cli, refused, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(backends.sources, "host_source_hash", lambda: 0)
    monkeypatch.setattr(backends, "native_backend", backends.native_backend.__wrapped__)
    outcome = cli("info")
    assert outcome.code == 0
    assert line(outcome, "In use: numpy").endswith("compiled from other kernel sources; reinstall gpusampler")
    monkeypatch.setenv("GPUSAMPLER_BACKEND", "native")
    refused(1, "GPUSAMPLER_BACKEND is native, but", "info")


@pytest.mark.usefixtures("one_case")
def test_a_backend_that_draws_wrongly_fails(cli, monkeypatch):
    monkeypatch.setattr(NativeBackend, "launch", lambda self, kernel, count, work=None: kernel[0].zero_())
    outcome = cli("info")
    assert outcome.code == 1
    assert line(outcome, "native").endswith("FAILED: wrong indices in shuffle_1000")
    assert "  numpy       self-check passed" in outcome.out


@pytest.mark.usefixtures("one_case")
def test_a_gpu_that_fails_its_start_up_check_fails(cli, stand_in, monkeypatch):
    stand_in(startup_check=True)
    monkeypatch.setattr(CudaBackend, "search", lambda self, ascending, targets: targets)
    outcome = cli("info")
    assert outcome.code == 1
    assert "FAILED: cuda:0 failed its start-up check (wrong results from" in line(outcome, "cuda ")
    assert "In use: native, because cuda is unavailable: cuda:0 failed" in outcome.out


@pytest.mark.usefixtures("one_case")
@pytest.mark.parametrize(
    ("cuda", "hip", "advice"),
    [
        ("12.1", None, "CuPy is missing; install the extra gpusampler[cuda12]"),
        ("13.0", None, "CuPy is missing; install the extra gpusampler[cuda13]"),
        ("11.8", None, "no extra for this torch's CUDA 11.8; install a torch built for CUDA 12 or 13"),
        (None, "6.4", "built for ROCm, and the GPU kernels run only on NVIDIA's CUDA"),
    ],
)
def test_advice_suits_the_build_of_torch(cli, stand_in, monkeypatch, cuda, hip, advice):
    stand_in()
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    outcome = cli("info")
    assert outcome.code == 0
    assert line(outcome, "torch").endswith(f"for CUDA {cuda}" if cuda else f"for ROCm {hip}")
    assert advice in line(outcome, "cuda ")
    assert "[cuda11]" not in outcome.out
    assert ("gpusampler[" in outcome.out) == (hip is None)


@pytest.mark.usefixtures("one_case")
@pytest.mark.parametrize("writable", [False, True])
def test_a_cache_folder_that_cannot_be_written(cli, stand_in, monkeypatch, tmp_path, writable):
    """CuPy makes the folder when it is imported or first compiles. No user can make one inside a file."""
    stand_in()
    (tmp_path / "file").touch()
    folder = tmp_path / ("folder" if writable else "file") / "cache"
    monkeypatch.setenv("CUPY_CACHE_DIR", str(folder))

    def build(**options):
        folder.mkdir(parents=True)
        raise OSError("another fault")

    monkeypatch.setattr(sys.modules["cupy"], "RawModule", build)
    remedy = f"its cache folder {folder} cannot be written, so set CUPY_CACHE_DIR to one that can"
    assert line(cli("info"), "cuda ").endswith("another fault)" if writable else remedy)


@pytest.mark.parametrize("command", [[], ["info"], ["analyze"], ["preview"]])
def test_help(cli, command):
    outcome = cli(*command, "--help")
    assert outcome.code == 0
    assert outcome.out.startswith(" ".join(["usage: gpusampler", *command]))


def test_version_and_wrong_usage(cli, refused):
    assert cli("--version") == (0, f"gpusampler {gpusampler.__version__}\n", "")
    refused(2, "required: command")
    refused(2, "invalid choice: 'analyse'", "analyse")
    refused(2, "unrecognized arguments: --fast", "info", "--fast")


@pytest.mark.slow
def test_a_reader_that_leaves_early_causes_no_error():
    command = [sys.executable, "-m", "gpusampler", "info"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
