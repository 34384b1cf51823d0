"""Rung 4: the real CUDA backend and the real `__global__` wrappers give the known answers on the host."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import gpusampler as gs
from gpusampler import backends
from gpusampler.backends import cuda
from gpusampler.streams import base
from tests.ladder import runs, samplers, standin
from tests.processes import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("grid", "order"),
    [
        ({}, "scattered"),
        (runs.ODD_GRID, "reversed"),
        ({"BLOCK": 1, "MAX_BLOCKS": 1, "MAX_WORKERS": 1}, "forward"),
    ],
    ids=["the real grid, scattered", "an odd grid, reversed", "one thread"],
)
def test_every_kernel_gives_the_known_answers(stand_in, monkeypatch, grid, order):
    for name, value in grid.items():
        monkeypatch.setattr(cuda, name, value)
    runs.check_every_kernel(stand_in(thread_order=order, startup_check=True))


@pytest.mark.slow
@pytest.mark.usefixtures("stand_in")
def test_every_kernel_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    find = ["g++", "-print-file-name=libasan.so"]
    runtime = subprocess.run(find, capture_output=True, text=True, check=True).stdout.strip()
    if not os.path.isabs(runtime):
        pytest.skip("needs libasan")
    flags = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    library = standin.cupy.build(tmp_path / "kernels.so", *flags)
    # The sanitizer wraps C++ exceptions, so it must find their library when it starts.
    added = {
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    command = [sys.executable, "-m", runs.__name__, library]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | added, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


def test_positions_across_2_to_the_32(stand_in):
    stand_in(thread_order="reversed")

    def draws(device):
        options = {"rank": 0, "world_size": 1, "device": device}
        for sampler in [
            gs.DistributedDeterministicSampler(2**33, **options),
            gs.DistributedRandomSampler(2**33, **options),
            gs.DistributedRandomSampler(samplers.N, weights=samplers.WEIGHTS, num_draws=2**33, **options),
        ]:
            yield sampler.indices(2**32 - 300, 2**32 + 300).tolist()
        for name in ["rising", "rising_weighted", "mixture"]:
            sampler = samplers.build(name, device=device)
            sampler.seek(2**32 // 64 - 2)
            yield list(sampler)
        priority = gs.PrioritySampler(samplers.WEIGHTS, batch_size=30, steps_per_epoch=3, device=device)
        priority.load_state_dict({**priority.state_dict(), "drawn": 2**32 // 30 * 30})
        yield list(priority)

    assert list(draws("cuda")) == list(draws("cpu"))


@pytest.mark.parametrize("name", ["falling", "rising_weighted", "labels"])
def test_ids_of_8_bytes(stand_in, monkeypatch, name):
    expected = samplers.expected(name)
    stand_in(thread_order="scattered")
    monkeypatch.setattr(base, "NARROW_IDS", 0)
    assert list(samplers.build(name, device="cuda")) == expected


def test_ids_of_4_bytes_sort_as_unsigned(stand_in):
    stand_in()
    ids = torch.from_numpy(np.array([2**32 - 1, 5, 2**31], np.uint32).view(np.int32)).cuda()
    assert backends.default_backend().sorted_ids(ids).tolist() == [5, 2**31, 2**32 - 1]


@pytest.mark.parametrize("order", standin.cupy.ORDERS)
def test_the_last_of_duplicate_updates_wins_whichever_thread_runs_first(stand_in, order):
    stand_in(thread_order=order)
    sampler = gs.PrioritySampler(np.ones(50), batch_size=4, device="cuda")
    sampler.update(np.arange(1000) % 50, np.arange(1000.0))
    assert sampler.state_dict()["weights"].tolist() == list(range(950, 1000))
