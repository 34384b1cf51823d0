"""The real peers, set up as their users would. One that is not installed skips its benchmarks by name."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.deepspeed.real import start_deepspeed
from tests.processes import LOOPBACK


def torchrl_data(*, compile_if_needed):
    """Return `torchrl.data` with its C++ segment trees, which its prioritised sampler needs.

    Its wheel is compiled for one torch release. For any other, the sources that the wheel ships are
    compiled here, once; torch caches the result.
    """
    spec = importlib.util.find_spec("torchrl")
    if spec is None:
        pytest.skip("torchrl is not installed")
    folder = Path(spec.origin).parent
    if "torchrl._torchrl" not in sys.modules:
        try:
            binary = importlib.util.spec_from_file_location(
                "torchrl._torchrl", next(folder.glob("_torchrl.*"))
            )
            importlib.util.module_from_spec(binary)
        except ImportError:
            if not compile_if_needed:
                pytest.skip("torchrl is compiled for another torch")
            from torch.utils import cpp_extension

            sources = [str(folder / "csrc" / name) for name in ("pybind.cpp", "utils.cpp")]
            sys.modules["torchrl._torchrl"] = cpp_extension.load("_torchrl", sources, extra_cflags=["-O3"])
    return importlib.import_module("torchrl.data")


def deepspeed_sampling(folder):
    """Return DeepSpeed's sampler and analyzer classes, and the one-rank group that they need."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    pytest.importorskip("deepspeed")
    from deepspeed.runtime.data_pipeline.data_sampling import data_analyzer, data_sampler

    if not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
        dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=0, world_size=1)
        start_deepspeed()
    return data_sampler.DeepSpeedDataSampler, data_analyzer.DataAnalyzer, dist.group.WORLD
