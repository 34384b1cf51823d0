"""Every kind of array gives the same batches, and is left as it was."""

import array

import numpy as np
import pyarrow as pa
import pytest
import torch

from gpusampler import (
    CurriculumSampler,
    DistributedRandomSampler,
    Linear,
    Metric,
    MixtureSampler,
    PrioritySampler,
)
from gpusampler.arrays import as_vector

VALUES = [i * 7 % 23 + 1 for i in range(40)]
pytestmark = pytest.mark.filterwarnings("error")


def pandas():
    return pytest.importorskip("pandas")


def saved(folder):
    np.save(folder / "values.npy", VALUES)
    return folder / "values.npy"


INPUTS = {
    "tuple": lambda _: tuple(VALUES),
    "floats": lambda _: [float(value) for value in VALUES],
    "array.array": lambda _: array.array("H", VALUES),
    **{
        code: lambda _, code=code: np.array(VALUES, code)
        for code in ("u1", "q", "Q", ">i4", ">f8", "f2", "O")
    },
    "column": lambda _: np.array(VALUES)[:, None],
    "reversed view": lambda _: np.array(VALUES[::-1])[::-1],
    "reversed column": lambda _: np.array(VALUES)[:, None][:, ::-1],
    "unaligned": lambda _: np.frombuffer(b"x" + np.array(VALUES).tobytes(), np.int64, offset=1),
    "masked": lambda _: np.ma.array(VALUES, mask=False),
    "memmap": lambda folder: np.load(saved(folder), mmap_mode="r"),
    "path": saved,
    "path as text": lambda folder: str(saved(folder)),
    "bfloat16": lambda _: torch.tensor(VALUES, dtype=torch.bfloat16),
    "requires_grad": lambda _: torch.tensor(VALUES, dtype=torch.float32, requires_grad=True) * 1,
    "strided tensor": lambda _: torch.tensor([VALUES, VALUES]).T.contiguous()[:, 1],
    "sparse": lambda _: torch.tensor(VALUES).to_sparse(),
    "list of tensors": lambda _: list(torch.tensor(VALUES)),
    "pandas": lambda _: pandas().Series(VALUES, index=range(40, 0, -1)),
    "pandas nullable": lambda _: pandas().Series(VALUES, dtype="Int64"),
    "arrow": lambda _: pa.array(VALUES),
    "arrow chunks": lambda _: pa.chunked_array([VALUES[:9], VALUES[9:]]),
}


def streams(values):
    return [
        list(CurriculumSampler(Metric(values, Linear(4, 23, 1)), weights=values, batch_size=20)),
        list(DistributedRandomSampler(40, weights=values)),
        list(MixtureSampler.from_labels(values, batch_size=40)),
        list(PrioritySampler(values, batch_size=40)),
    ]


@pytest.mark.parametrize("make", INPUTS.values(), ids=INPUTS)
def test_the_same_batches_from_any_array(backend, tmp_path, make):
    values = make(tmp_path)
    assert streams(values) == streams(VALUES)
    assert as_vector("values", values).tolist() == VALUES


def test_large_ints_and_bools_stay_exact():
    assert as_vector("x", [1, 2**64 - 1]).tolist() == [1, 2**64 - 1]
    assert as_vector("x", np.array([1, 2])[::-1][:1]).tolist() == [2]
    assert CurriculumSampler(Metric([True, False], Linear(0, 1, 1)), batch_size=1).pool(0).tolist() == [1]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (list, ValueError, "must not be empty"),
        (lambda: 5, TypeError, "must be an array, a list or a path; found int"),
        (lambda: (value for value in VALUES), TypeError, "found generator"),
        (lambda: {0: 1}, TypeError, "found dict"),
        (lambda: [[1, 2], [3, 4]], ValueError, r"shape \[n\] or \[n, 1\]; found \[2, 2\]"),
        (lambda: [[1], [3, 4]], ValueError, "one number a sample"),
        (lambda: ["1", "2"], TypeError, "found text"),
        (lambda: [1, None], ValueError, "1 missing or NaN, the first at index 1"),
        (lambda: [1j], TypeError, "found complex128"),
        (lambda: torch.ones(2, dtype=torch.complex64), TypeError, "found torch.complex64"),
        (lambda: [-1, 2**63], ValueError, "must fit int64 or uint64"),
        (lambda: [2**53, 2**53 + 1, np.inf], ValueError, "at index 1, which no float holds"),
        (lambda: [1, 2**64], ValueError, "must fit int64 or uint64"),
        (lambda: np.ma.array([1, 2], mask=[0, 1]), ValueError, "1 missing"),
        (lambda: pa.array([1, None]), ValueError, "1 missing"),
        (lambda: pandas().Series([1, None], dtype="Int64"), ValueError, "1 missing"),
        (lambda: "no such file.npy", FileNotFoundError, "no such file.npy"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        CurriculumSampler(Metric(make(), Linear(0, 1, 1)), batch_size=1)


def test_a_path_that_needs_a_column_says_how_to_name_it(tmp_path):
    np.savez(tmp_path / "two.npz", a=[1], b=[2])
    with pytest.raises(ValueError, match=r"'a', 'b'\. To name a column, give values as load_metric"):
        Metric(tmp_path / "two.npz", Linear(0, 1, 1))
