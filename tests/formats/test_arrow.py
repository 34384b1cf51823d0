from decimal import Decimal

import numpy as np
import pytest
import torch

from gpusampler.formats import load_metric
from tests.formats.helpers import refusal

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.filterwarnings("error")


def save(path, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=2)
    return path


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32", "int64", "uint64", "float32", "float64"])
def test_a_column_keeps_its_dtype(tmp_path, dtype):
    values = np.array([0.5 if "float" in dtype else np.iinfo(dtype).max, 0, 1], dtype)
    result = load_metric(save(tmp_path / "a.parquet", text=["a", "b", "c"], n=values))
    assert (result.dtype, result.tolist()) == (getattr(torch, dtype), values.tolist())


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ([Decimal("1.234"), Decimal("2")], [1.234, 2.0]),
        ([Decimal(2**53 + 1)], [2**53 + 1]),
        (pa.array(["3", "4", "3"]).dictionary_encode(), [3, 4, 3]),
        ([True, False], [True, False]),
    ],
)
def test_other_types_that_hold_numbers(tmp_path, cells, values):
    assert load_metric(save(tmp_path / "a.parquet", n=cells)).tolist() == values


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("kind", ["file", "stream"])
def test_arrow_files_and_folders_of_them(tmp_path, kind, compression):
    table = pa.table({"text": ["a", "b", "c"], "n": np.array([5, 1, 3], "u2"), "loss": [0.5, 2.5, 1.0]})
    options = pa.ipc.IpcWriteOptions(compression=compression)
    for path in (tmp_path / "part-0.arrow", tmp_path / "part-1.feather"):
        with getattr(pa.ipc, f"new_{kind}")(path, table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=2)
    assert (load_metric(path, "n").dtype, load_metric(path, "n").tolist()) == (torch.uint16, [5, 1, 3])
    assert load_metric(tmp_path, "loss").tolist() == [0.5, 2.5, 1.0] * 2
    assert "one of 'n', 'loss'" in refusal(path)
    path.write_bytes(path.read_bytes()[:-30])
    assert "truncated" in refusal(path, "loss")


@pytest.mark.slow
def test_folders_of_save_to_disk(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"idx": range(12), "text": ["a"] * 12, "n": [7, 2, 5] * 4})
    rows.save_to_disk(tmp_path / "shards", num_shards=11)
    assert load_metric(tmp_path / "shards", "n").tolist() == [7, 2, 5] * 4
    rows.select([1, 2, 9]).remove_columns("idx").save_to_disk(tmp_path / "selected")
    assert load_metric(tmp_path / "selected").tolist() == [2, 5, 7]
    rows.select(np.argsort(rows["n"][:])).save_to_disk(tmp_path / "sorted")
    assert "'idx' shows that the rows were sorted" in refusal(tmp_path / "sorted", "n")

    datasets.DatasetDict(train=rows).save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(tmp_path / "two")
    assert load_metric(tmp_path / "one", "n").tolist() == [7, 2, 5] * 4
    assert load_metric(tmp_path / "two" / "test", "n").tolist() == [2]
    assert "the splits 'train', 'test'" in refusal(tmp_path / "two", "n")
    (tmp_path / "shards" / "data-00003-of-00011.arrow").unlink()
    assert "damaged" in refusal(tmp_path / "shards", "n")


def test_choosing_a_column(tmp_path):
    path = save(tmp_path / "a.parquet", **{"id": [0], "text": ["a"], "eval.Loss": [0.5]})
    assert "one of 'id', 'eval.Loss'" in refusal(path)
    assert load_metric(path, "eval.loss").tolist() == [0.5]
    assert load_metric(save(path, n=[5, 6], __index_level_0__=[2, 9])).tolist() == [5, 6]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([1, 2, 3, None], "row 3, column 'n': the cell is empty"),
        ([1, 2, np.nan], "row 2, column 'n': the value is missing"),
        (["1", "oops"], "row 1, column 'n': 'oops' is not a number"),
        ([[1, 2]], "one number a row"),
        (pa.array([], pa.int64()), "no values"),
    ],
)
def test_broken_columns(tmp_path, cells, cause):
    assert cause in refusal(save(tmp_path / "a.parquet", n=cells))


def test_shards_are_read_in_numeric_order(write, tmp_path):
    for i in range(12):
        save(tmp_path / f"part-{i}.parquet", n=pa.array([i] * (i % 3), pa.int8() if i < 5 else pa.int32()))
    for name in ("_SUCCESS", "._part-0.parquet", "README.md"):
        write(name, "not data")
    with pytest.warns(UserWarning, match="'part-9.parquet' before 'part-10.parquet'.*Pad the numbers"):
        values = load_metric(tmp_path)
    assert (values.dtype, values.tolist()) == (torch.int32, [i for i in range(12) for _ in range(i % 3)])
    write("part-4.parquet", (tmp_path / "part-4.parquet").read_bytes()[:-5])
    assert "part-4.parquet: truncated" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train-00000-of-00003", "train-00002-of-00003"], "there are 3 shards, each once; found 2"),
        (["train-00000-of-00001", "test-00000-of-00001"], "several datasets or splits"),
        (["part-2", "part-0", "part-1", "part-4"], "missing between 'part-2.parquet' and 'part-4.parquet'"),
        (["v2_001_0", "v2_003_0", "extra"], "missing between 'v2_001_0.parquet' and 'v2_003_0.parquet'"),
        (["train", "validation"], "several datasets or splits"),
        (["train-eval_loss-0", "test-eval_loss-0"], "several datasets or splits"),
        (["train-eval_loss-0", "eval-eval_loss-0"], "several datasets or splits"),
        (["a", "more/b"], "more shards in 'more'"),
    ],
)
def test_folders_that_are_not_one_whole_dataset(tmp_path, names, cause):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        save(tmp_path / f"{name}.parquet", n=[1])
    assert cause in refusal(tmp_path)


def test_shards_must_agree(tmp_path):
    first, second = tmp_path / "train-00000-of-00002.parquet", tmp_path / "train-00001-of-00002.parquet"
    save(first, n=[1])
    save(second, n=[0.5])
    assert load_metric(tmp_path).tolist() == [1, 0.5]
    save(first, n=[2**53 + 1])
    assert "would round" in refusal(tmp_path)
    save(first, other=[1])
    assert "unlike those of the shards before it" in refusal(tmp_path)


SPARK = "part-{:05}-3f2b8c1e-9a4d-4e07-b512-0c6d7e8f9a10-c{:03}.snappy"


def save_shards(folder, names):
    for i, name in enumerate(names):
        save(folder / f"{name}.parquet", n=[i])
    return list(range(len(names)))


@pytest.mark.parametrize(
    "names",
    [
        [f"part-{i:02}" for i in range(12)],
        ["part-1", "part-2"],
        ["rows-0000", "rows-1000", "rows-2000"],
        ["2023", "2024"],
        ["train-eval_loss-00000-of-00002", "train-eval_loss-00001-of-00002"],
        ["dev_set_val_0", "dev_set_val_1"],
        ["test-suite-train-0", "test-suite-train-1"],
        ["best_1_of_8-00000-of-00002", "best_1_of_8-00001-of-00002"],
        ["2023-12", "2024-01"],
        [SPARK.format(0, 0), SPARK.format(0, 1), SPARK.format(1, 0)],
    ],
)
def test_whole_folders_load_silently_in_the_order_of_pyarrow(tmp_path, names):
    rows = save_shards(tmp_path, names)
    assert load_metric(tmp_path).tolist() == pq.read_table(tmp_path)["n"].to_pylist() == rows


@pytest.mark.parametrize(
    ("names", "doubt"),
    [
        ([SPARK.format(0, 0), SPARK.format(0, 1), SPARK.format(2, 0)], "Spark skips"),
        (["rows-0000", "rows-1000", "rows-3000"], "skip a number between 'rows-1000"),
        (["20240131", "20240201"], "skip a number"),
        (["part-2", "part-3"], "start at 'part-2.parquet'"),
    ],
)
def test_gaps_that_a_writer_may_have_left_warn(tmp_path, names, doubt):
    rows = save_shards(tmp_path, names)
    with pytest.warns(UserWarning, match=doubt):
        assert load_metric(tmp_path).tolist() == rows
