import io
import os
import re
import sys
import zipfile

import numpy as np
import pytest
import torch

from gpusampler.formats import load_metric
from tests.formats.helpers import refusal

pytestmark = pytest.mark.filterwarnings("error")


def npy(array, **options):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, np.asarray(array), **options)
    return buffer.getvalue()


def claiming(shape, descr="<i8"):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": descr, "fortran_order": False, "shape": shape})
    return buffer.getvalue() + bytes(24)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("code", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_every_dtype_byte_order_and_shape(write, tmp_path, code, order):
    dtype = np.dtype(code)
    top = np.iinfo(dtype).max if dtype.kind in "iu" else 0.5
    values = np.array([top, 0, 1], dtype.newbyteorder(order))
    np.savez_compressed(tmp_path / "a.npz", values)
    column = np.asfortranarray(values[:, None])
    for path in (
        write("a.npy", npy(values)),
        write("b.NPY", npy(column, version=(3, 0))),
        tmp_path / "a.npz",
    ):
        result = load_metric(path)
        assert (result.dtype, result.tolist()) == (getattr(torch, dtype.name), values.tolist())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows later writes in a private mapping")
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_an_npy_is_mapped_and_cannot_be_changed_through_the_tensor(write, shape):
    path = write("a.npy", npy(np.arange(3).reshape(shape)))
    with open(path, "r+b") as file:
        path.chmod(0o444)
        values = load_metric(path)
        file.seek(-8, os.SEEK_END)
        file.write(np.int64(9).tobytes())
    assert values.tolist() == [0, 1, 9]
    values += 1
    assert values.tolist() == [1, 2, 10]
    assert np.load(path).ravel().tolist() == [0, 1, 9]


def test_a_field_of_a_structured_array(write):
    path = write("a.npy", npy(np.array([("a", 1, 0.5), ("b", 2, 1.5)], "U1,u1,>f8")))
    assert load_metric(path, "f2").tolist() == [0.5, 1.5]
    assert "one of 'f1', 'f2'" in refusal(path)


@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npy(np.arange(5))[:-9], "truncated"),
        (claiming((10**15,)), "truncated"),
        (claiming((-3,)), "negative dimensions"),
        (claiming((10**15,), "V0")[:-24], "ints or floats"),
        (npy([1, 2]) + npy([3]), "several arrays"),
        (npy(np.zeros((3, 2))), "found [3, 2]"),
        (npy(np.zeros((1, 3))), "found [1, 3]"),
        (npy(3), "found []"),
        (npy([]), "no values"),
        (npy(["a"]), "ints or floats"),
        (npy([1j]), "ints or floats"),
        (npy(np.array([{}])), "not a NumPy array of numbers"),
        (npy([True])[:-1] + b"\2", "neither 0 nor 1"),
        (npy([1])[:40], "truncated"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff{", "truncated"),
        (b"1\n2\n3\n4\n5\n", "not a NumPy array"),
        (b"", "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_arrays(write, content, cause, archived):
    path = write("a.npz" if archived else "a.npy", content)
    if archived:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a.npy", content)
    assert cause in refusal(path)


@pytest.mark.parametrize("suffix", [".npz", ".pt", ".bin", ".safetensors"])
def test_choosing_among_named_arrays(tmp_path, suffix):
    def save(**arrays):
        if suffix == ".npz":
            np.savez(path, note=np.array({}), **arrays)
        elif suffix == ".safetensors":
            tensors = {name: torch.tensor(v) for name, v in (arrays | {"note": 1}).items()}
            pytest.importorskip("safetensors.torch").save_file(tensors, path)
        else:
            torch.save({"note": "hello"} | {name: torch.tensor(v) for name, v in arrays.items()}, path)

    path = tmp_path / f"a{suffix}"
    save(loss=[0.5, 1.5], embeddings=[[1, 2], [3, 4]], step=7)
    assert load_metric(path).tolist() == [0.5, 1.5]
    for loss in ([[0.5, 1.5, 1.0]], [[0.5, 1.0], [1.5, 1.0], [1.0, 1.0]]):
        save(mean=[1.0], loss=loss)
        assert "'mean' is shorter than 'loss' and may be a summary" in refusal(path)
    save(loss=[0.5, 1.5], seq_len=[3, 4])
    assert load_metric(path, "Seq Len").tolist() == [3, 4]
    assert "column= with one of 'loss', 'seq_len'" in refusal(path)
    assert re.search("no column 'size'; found .*'loss', .*'seq_len'", refusal(path, "size"))
    path.write_bytes(path.read_bytes()[:-30])
    assert "truncated" in refusal(path, "loss")


@pytest.mark.parametrize(
    ("content", "dtype", "values"),
    [
        (torch.tensor([[1.5], [2.5]], dtype=torch.bfloat16), torch.bfloat16, [1.5, 2.5]),
        (torch.nn.Parameter(torch.tensor([1.5, 2.5])), torch.float32, [1.5, 2.5]),
        (torch.arange(6)[1::2], torch.int64, [1, 3, 5]),
        (torch.tensor([2**64 - 1], dtype=torch.uint64), torch.uint64, [2**64 - 1]),
        ([torch.tensor(1.5), torch.tensor([2.5])], torch.float32, [1.5, 2.5]),
        ([2**53 + 1, -1], torch.int64, [2**53 + 1, -1]),
        ((2**63, 1), torch.uint64, [2**63, 1]),
        ([0.1, 2], torch.float64, [0.1, 2.0]),
        ([0.5, 2**70], torch.float64, [0.5, 2.0**70]),
        ([2**63], torch.uint64, [2**63]),
    ],
)
def test_what_people_pass_to_torch_save(tmp_path, content, dtype, values):
    if getattr(content, "dtype", None) == torch.uint64 and torch.__version__ < "2.5":
        pytest.skip("this torch cannot save uint64")
    torch.save(content, tmp_path / "a.pt")
    result = load_metric(tmp_path / "a.pt")
    assert (result.dtype, result.tolist(), result.requires_grad) == (dtype, values, False)


class Calls:
    """Pickles as a call."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (torch.zeros(2, 2), "found [2, 2]"),
        (torch.zeros(1).expand(10**12), f"claims {10**12} values"),
        (torch.ones(2).to_sparse(), "dense"),
        (torch.ones(2, device="meta"), "dense"),
        (torch.tensor([1j]), "ints or floats"),
        ([1, None], "row 1 must be a number"),
        ([torch.ones(2)], "torch.cat"),
        ([0.5, 2**53 + 1], "row 1: no 64-bit type"),
        ([0.5, 2**70 + 1], "row 1: no 64-bit type"),
        ([-1, 2**63 + 1], "row 1: no 64-bit type"),
        ([], "no values"),
        ("text", "found str"),
        (np.arange(3), "never unpickled"),
        (Calls(bytearray, 2**50), "never unpickled"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_tensor_files(tmp_path, content, cause):
    torch.save(content, tmp_path / "a.pt")
    assert cause in refusal(tmp_path / "a.pt")


def test_no_code_in_a_file_is_run(write, tmp_path):
    call = Calls(os.mkdir, str(tmp_path / "ran"))
    torch.save(call, tmp_path / "a.pt")
    refusal(tmp_path / "a.pt")
    refusal(write("a.npy", npy(np.array([call]))))
    assert not (tmp_path / "ran").exists()
