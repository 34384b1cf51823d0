"""The kernels that read a user's array, on every dtype and at awkward sizes."""

import math

import numpy as np
import pytest
import torch

from gpusampler import backends
from gpusampler.backends import signatures as sig
from gpusampler.streams import percentiles, weighted
from gpusampler.streams.columns import Column, UserArray
from gpusampler.streams.criteria import ByPlace
from tests import model

INTS = [
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    torch.uint64,
]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def random_bits(dtype, n):
    """Return values with any bit pattern but NaN's."""
    raw = np.random.default_rng(n).integers(0, 256, n * dtype.itemsize, np.uint8)
    values = torch.from_numpy(raw).view(dtype)
    return values.nan_to_num(0, math.inf, -math.inf) if dtype.is_floating_point else values


@pytest.mark.parametrize("dtype", INTS + FLOATS)
@pytest.mark.parametrize("n", [1, 255, 257, 140_001])
def test_summarize(backend, dtype, n):
    values = random_bits(dtype, n)
    column = Column.load(backend, UserArray("x", values))
    assert column.value_of(column.least) == min(values.tolist())
    assert column.value_of(column.most) == max(values.tolist())
    assert column.digest == Column.load(backends.NumpyBackend(), UserArray("x", values)).digest


def test_summarize_tells_data_apart_but_not_widths(backend):
    def digest(values, dtype=torch.int64):
        return Column.load(backend, UserArray("x", torch.tensor(values, dtype=dtype))).digest

    assert len({digest([3, 1, 2], dtype) for dtype in INTS}) == 1
    assert len({digest(each) for each in ([3, 1, 2], [1, 3, 2], [3, 1, 2, 0], [3, 1, 3], [0], [0, 0])}) == 6


@pytest.mark.parametrize("dtype", FLOATS)
def test_scale_weights_reads_every_float_exactly(backend, dtype):
    values = random_bits(dtype, 3000).abs().nan_to_num()
    tiny = torch.finfo(dtype).smallest_normal
    for limit in (torch.finfo(dtype).max, 1.0, tiny * 4):
        part = torch.cat([values[values <= limit], torch.tensor([-0.0, tiny / 4], dtype=dtype)])
        column = Column.load(backend, UserArray("w", part, weights=True))
        power, total = weighted.choose_scale(backend, column.values, column.n, column.most)
        out = backend.empty(column.n)
        weighted.scale_weights(backend, column.values, column.n, power, out)
        assert power == model.power_for(part.tolist())
        assert out.tolist() == model.scaled(part.tolist(), power)
        assert sum(out.tolist()) == total


def test_subnormals_survive_a_flushing_cpu(backend):
    values = torch.tensor([3, 1, 2], dtype=torch.int32).view(torch.float32)
    torch.set_flush_denormal(True)
    try:
        column = Column.load(backend, UserArray("x", values))
    finally:
        torch.set_flush_denormal(False)
    assert column.value_of(column.least) == 2.0**-149


@pytest.mark.parametrize("dtype", INTS + FLOATS)
def test_histogram_and_unlock_find_exact_counts(backend, dtype):
    n, counts = 150_001, [1, 2, 999, 75_000, 150_000, 150_001]
    values = random_bits(dtype, n)
    column = Column.load(backend, UserArray("x", values))
    found = percentiles.select(backend, column, counts)
    cutoffs = percentiles.upload_cutoffs(backend, [found[count] for count in counts], n, ties=True)
    stage = backend.zeros(n, torch.int16)
    backend.launch(sig.Unlock(stage, column.values, cutoffs, backend.upload(np.arange(7))), n)
    stage, plain = stage.cpu().numpy(), values.double().numpy() if dtype in FLOATS else values.numpy()
    assert np.bincount(stage).cumsum().tolist() == counts
    for i in range(1, len(counts)):
        assert plain[stage < i].max() <= plain[stage >= i].min()


@pytest.mark.parametrize("dtype", INTS)
def test_a_list_of_ids_unlocks_them_in_its_order(backend, dtype):
    ids, levels = np.random.default_rng(0).permutation(100), [3, 3, 40, 99]
    criterion = ByPlace(backend, Column.load(backend, UserArray("ids", torch.from_numpy(ids).to(dtype))))
    stage = backend.copy(torch.arange(100, dtype=torch.int16) % 4)
    criterion.unlock(backend, stage, levels)
    assert (
        stage.tolist()
        == np.maximum(np.searchsorted(levels, np.argsort(ids) + 1), np.arange(100) % 4).tolist()
    )


@pytest.mark.parametrize("ids", [[0, 1, 1], [0, 1, 3], [0, 1, -1], [0, 1, 2**40]])
def test_such_a_list_must_be_a_permutation(backend, ids):
    with pytest.raises(ValueError, match="each id from 0 to 2 once; 2 is missing"):
        ByPlace(backend, Column.load(backend, UserArray("ids", torch.tensor(ids))))


@pytest.mark.parametrize("bad", [torch.zeros(4, dtype=torch.int32), torch.zeros(8, dtype=torch.int64)[::2]])
def test_a_launch_refuses_a_wrong_tensor(bad):
    with pytest.raises(TypeError, match=r"Philox needs a contiguous torch\.int64 tensor"):
        sig.pack(sig.Philox(bad, 0, 0, 0), torch.device("cpu"))
