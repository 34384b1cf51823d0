"""The start-up check keeps a GPU that computes wrongly from handing out indices."""

import concurrent.futures
import warnings

import pytest
import torch

from gpusampler import backends
from gpusampler.backends import cuda, signatures, startup
from tests.ladder import samplers
from tests.ladder.standin import STARTUP_CASES

KERNELS = {name: kernel for kernel, name in signatures.NAMES.items()}
LAUNCH = cuda.CudaBackend.launch


def tensors_of(fields):
    for each in fields:
        if isinstance(each, tuple):
            yield from tensors_of(each)
        elif isinstance(each, torch.Tensor):
            yield each.view(-1).view(torch.uint8)


def flip_one_bit(backend, kernel, count):
    """Launch, and then flip a bit in the last byte that changed."""
    before = [(tensor, tensor.cpu()) for tensor in tensors_of(kernel)]
    LAUNCH(backend, kernel, count)
    changed = [tensor[i:][:1] for tensor, old in before for i in (tensor.cpu() != old).nonzero()[-1:]]
    changed[-1].bitwise_xor_(1)


def skip_the_last_item(backend, kernel, count):
    LAUNCH(backend, kernel, count - 1)


def crash(backend, kernel, count):
    raise RuntimeError("an illegal instruction was encountered")


def plant(monkeypatch, name, fault):
    def launch(backend, kernel, count, work=None):
        (fault if type(kernel) is KERNELS[name] else LAUNCH)(backend, kernel, count)

    monkeypatch.setattr(cuda.CudaBackend, "launch", launch)


@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_has_a_case_that_launches_it_alone(stand_in, name):
    assert name in startup.CASES, f"add a case named {name} to {startup.__file__}"
    case, machine = startup.CASES[name], stand_in()
    assert list(case(startup.Trial(backends.cuda_backend())))
    assert set(machine.launched) == {KERNELS[name]}


@pytest.mark.parametrize("fault", [flip_one_bit, skip_the_last_item])
@pytest.mark.parametrize("name", KERNELS)
def test_a_fault_in_any_kernel_is_caught(stand_in, monkeypatch, name, fault):
    stand_in(startup_check=True)
    monkeypatch.setattr(startup, "CASES", {name: startup.CASES[name]})
    plant(monkeypatch, name, fault)
    assert backends.cuda_backend() == f"cuda:0 failed its start-up check (wrong results from {name})"


@pytest.mark.parametrize("operation", ["accumulate", "search", "sorted_ids"])
def test_a_fault_in_one_of_torchs_operations_is_caught(stand_in, monkeypatch, operation):
    stand_in(startup_check=True)
    monkeypatch.setattr(cuda.CudaBackend, operation, lambda backend, *tensors: tensors[-1])
    assert backends.cuda_backend().endswith("(wrong results from array_operations)")


@pytest.mark.parametrize(
    ("fault", "cause"), [(flip_one_bit, "wrong results from permute"), (crash, "illegal instruction")]
)
def test_an_automatic_device_falls_back_and_a_named_one_is_an_error(stand_in, monkeypatch, fault, cause):
    stand_in(startup_check=True)
    plant(monkeypatch, "permute", fault)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in ("shuffle", "rising"):
            sampler = samplers.build(name)
            assert (list(sampler), sampler.sampler.device.type) == (samplers.expected(name), "cpu")
    (warning,) = caught
    assert "on the CPU, because cuda:0 failed its start-up check" in str(warning.message)
    assert cause in str(warning.message)
    for device in ("cuda", "cuda:0", 0):
        with pytest.raises(ValueError, match=f"device must be usable.*{cause}"):
            list(samplers.build("shuffle", device=device))
    monkeypatch.setenv("GPUSAMPLER_BACKEND", "cuda")
    with pytest.raises(ValueError, match=f"GPUSAMPLER_BACKEND is cuda, but .*{cause}"):
        list(samplers.build("shuffle"))


def test_each_device_is_checked_once_and_on_its_own(stand_in):
    machine = stand_in(startup_check=True)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(backends.cuda_backend, [1, 1, 1]))) == 1
    assert (machine.launched[signatures.Philox], machine.contexts) == (1, {1})
    assert [backends.cuda_backend(index).name for index in (0, 1, 0)] == ["cuda"] * 3
    assert machine.launched[signatures.Philox] == 2


def test_the_check_leaves_the_training_stream_and_memory_alone(stand_in):
    stand_in(startup_check=True)
    torch.cuda._sleep(1)
    torch.cuda.set_sync_debug_mode("error")
    assert backends.default_backend().name == "cuda"
    assert not torch.cuda.current_stream().query()
    assert torch.cuda.memory_allocated() == 0


def test_a_check_that_could_not_run_is_tried_again(stand_in):
    machine = stand_in(startup_check=True, capacity=0)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        backends.default_backend()
    machine.capacity = 2**20
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="CUDA graph cannot"):
        backends.default_backend()
    assert backends.default_backend().name == "cuda"


def test_nothing_is_launched_after_a_wrong_result(stand_in, monkeypatch):
    machine = stand_in(startup_check=True)
    plant(monkeypatch, "positions", flip_one_bit)
    assert isinstance(backends.cuda_backend(), backends.FailedCheck)
    assert machine.launched == {signatures.Philox: 1, signatures.Positions: 1}


def test_every_backend_passes(backend, monkeypatch):
    monkeypatch.setattr(startup, "CASES", STARTUP_CASES)
    assert startup.first_wrong_case(backend) is None
