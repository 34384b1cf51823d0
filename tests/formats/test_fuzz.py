"""Damaged files give values or a clear error, with no crash, hang or large allocation."""

import io
import os
import random
import tracemalloc

import numpy as np
import pytest
import torch

from gpusampler.formats import load_metric
from tests.formats.helpers import index_bytes

ROUNDS = int(os.environ.get("GPUSAMPLER_FUZZ_ROUNDS", "250"))
VALUES = [3, 14, 15, 92, 65]
SPLICES = [
    *(bytes([byte]) for byte in b"\0\x7f\x80\xff\n\r\t ,;|\"'#.-+e0919{}[]()"),
    *(
        b"\xff" * 8,
        b"\xff\xff\xff\x7f",
        b"9" * 30,
        b"null",
        b"nan",
        b"\n\n",
        b"\xef\xbb\xbf",
        b"\xe2\x88\x92",
    ),
]

pytestmark = pytest.mark.filterwarnings("ignore:.*(as the header|was read as a value)")


def saved(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def parquet():
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    return saved(lambda file: pq.write_table(pa.table({"n": VALUES}), file))


def arrow():
    pa = pytest.importorskip("pyarrow")
    table, sink = pa.table({"id": list("abcde"), "n": VALUES}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


SEEDS = {
    "metric.idx": lambda: index_bytes(8, 2, [1] * 5),
    "array.npy": lambda: saved(lambda file: np.save(file, VALUES)),
    "stored.npz": lambda: saved(lambda file: np.savez(file, n=VALUES)),
    "deflated.npz": lambda: saved(lambda file: np.savez_compressed(file, n=VALUES, note="a")),
    "tensor.pt": lambda: saved(lambda file: torch.save({"n": torch.tensor(VALUES)}, file)),
    "table.parquet": parquet,
    "table.arrow": arrow,
    "tensors.safetensors": lambda: pytest.importorskip("safetensors.torch").save({"n": torch.tensor(VALUES)}),
    "lists.json": lambda: b'{"mean": 2, "n": [3, 14, 15, 92, 65]}',
    "bare.csv": lambda: b"3\n14\n15\n92\n65\n",
    "quoted.csv": lambda: b'Title\n\ntext,n\n"a,\nb",3\n"""",14\nc,15\nd,92\ne,"65"\n,\n',
    "semicolons.csv": lambda: b"n;text\r\n3,0;a\r\n14,0;b\r\n15;c\r\n92;d\r\n65;e\r\n",
    "tabs.tsv": lambda: b'# note\ntext\tn\n"a\t3\nb\t14\nc\t15\n\t92\ne\t65',
    "rows.jsonl": lambda: b"".join(b'{"text": "a", "n": %d}\n' % value for value in VALUES),
}


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, splice = rng.randrange(len(data) + 1), rng.choice([*SPLICES, rng.randbytes(1), rng.randbytes(4)])
        replaced = rng.choice([len(splice)] * 4 + [0, 0, 3, len(data)])
        data[at : at + replaced] = rng.choice([splice, splice, splice, b""])
    return data


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEDS)
def test_mutated_files(write, name):
    if name.endswith(("sv", "jsonl", "json")):
        pytest.importorskip("pyarrow")
        pytest.importorskip("charset_normalizer")
    write("metric.bin", np.array(VALUES, "<u2").tobytes())
    seed, rng, refused = SEEDS[name](), random.Random(name), 0
    assert load_metric(write(name, seed)).tolist() == VALUES
    tracemalloc.start()
    try:
        for _ in range(ROUNDS):
            path = write(name, data := mutate(seed, rng))
            try:
                values = load_metric(path, rng.choice([None, None, "n"]))
            except ValueError as error:
                message = str(error)
            else:
                assert values.ndim == 1, data
                assert 0 < len(values) <= len(data), data
                continue
            refused += 1
            assert message.startswith(str(path.with_suffix(""))), data
            assert "\n" not in message, data
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    assert 0 < refused < ROUNDS


@pytest.mark.parametrize("name", [name for name in SEEDS if name.endswith((".idx", ".npy", ".npz", ".pt"))])
def test_no_truncated_binary_file_loads(write, name):
    write("metric.bin", np.array(VALUES, "<u2").tobytes())
    seed = SEEDS[name]()
    for length in range(0, len(seed), 1 + len(seed) // 200):
        with pytest.raises(ValueError, match="truncated"):
            load_metric(write(name, seed[:length]))


@pytest.mark.slow
def test_one_spoilt_cell_never_moves_the_others(write):
    pytest.importorskip("pyarrow")
    pytest.importorskip("charset_normalizer")
    rng, loaded = random.Random(0), 0
    spoilt = [
        "",
        " ",
        "oops",
        "n/a",
        "NaN",
        "-",
        '"',
        '"7',
        '7"',
        "7x",
        "#7",
        "# 7",
        "1,2",
        "1;2",
        "7 8",
        "7.5",
    ]
    for _ in range(2 * ROUNDS):
        delimiter, width = rng.choice(",;\t"), rng.randint(1, 3)
        position, row = rng.randrange(width), rng.randrange(len(VALUES) - 1)
        cells = ["loss", *map(str, VALUES)]
        cells[row + 1] = rng.choice(spoilt)
        table = [[f"text{i}", f"note{i}"][: width - 1] for i in range(len(cells))]
        lines = [delimiter.join([*r[:position], c, *r[position:]]) for r, c in zip(table, cells, strict=True)]
        text = rng.choice(["", "My scores\n", "Scores\n\n"]) + "\n".join(lines) + "\n"
        try:
            values = load_metric(write("a.csv", text), rng.choice([None, "loss"])).tolist()
        except ValueError:
            continue
        loaded += 1
        assert values[:row] + values[row + 1 :] == VALUES[:row] + VALUES[row + 1 :], text
    assert loaded
