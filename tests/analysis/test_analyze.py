"""`analyze` in one process: datasets, batches, ids, dtypes, totals and errors."""

import collections
import dataclasses
import math
import multiprocessing
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from gpusampler.analysis import Total, analyze
from tests.analysis.examples import Texts, Watched, as_lists, default_device, expected, metrics
from tests.ladder.standin.tensors import Mode

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "error::UserWarning:gpusampler")

GRID = torch.arange(33).reshape(11, 3)
ROW_SUMS = [9 * row + 3 for row in range(11)]
Pair = collections.namedtuple("Pair", ["x", "index"])


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    index: torch.Tensor


def one(dataset, fn, **options):
    return analyze(dataset, {"m": fn}, **{"batch_size": 4, "progress": False, **options})["m"]


@pytest.mark.parametrize(
    ("dataset", "fn"),
    [
        (GRID, lambda b: b.sum(1)),
        (GRID.numpy(), lambda b: b.sum(1)),
        (GRID.t().contiguous().t(), lambda b: b.view(-1, 3).sum(1)),
        (list(GRID), lambda b: b.sum(1, keepdim=True)),
        (dict(enumerate(GRID)), lambda b: b.sum(1)),
        (TensorDataset(GRID, GRID[:, 0]), lambda b: b[0][:, 1:].sum(1) + b[1]),
        (Subset(GRID.flip(0), range(10, -1, -1)), lambda b: b.sum(1)),
        ([(row, "label") for row in GRID], lambda b: b[0].sum(1).numpy()),
        ([{"x": row} for row in GRID], lambda b: [row.sum() for row in b["x"]]),
        (["x" * length for length in ROW_SUMS], lambda b: [len(text) for text in b]),
        (range(11), lambda b: 9 * b + 3),
    ],
)
def test_kinds_of_dataset_and_result(dataset, fn):
    result = one(dataset, fn)
    assert result.dtype == torch.int64
    assert result.tolist() == ROW_SUMS


@pytest.mark.slow
def test_hugging_face_dataset_with_an_index_column():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"text": ["x" * k for k in ROW_SUMS], "index": list(range(11))})
    shuffled = table.shuffle(seed=1)

    def length(batch):
        return [len(text) for text in batch["text"]]

    with pytest.warns(UserWarning, match=rf"the id {shuffled[0]['index']} at position 0.*index_key=None"):
        assert one(shuffled, length).tolist() == ROW_SUMS
    assert one(table, length).tolist() == one(shuffled, length, index_key="index").tolist() == ROW_SUMS
    assert one(shuffled, length, index_key=None).tolist() == [len(row["text"]) for row in shuffled]


def test_a_field_that_is_not_the_position_warns_once_and_again_on_reuse(tmp_path):
    for _ in range(2):
        with pytest.warns(UserWarning, match="id 5 at position 1, so the results follow the field") as seen:
            result = one(Texts(101, order=5, index_shape=()), Watched(), out=tmp_path)
        assert len(seen) == 1
        assert result.tolist() == expected(101)["sum"]


def test_a_chosen_index_key_that_no_batch_has():
    with pytest.warns(UserWarning, match="index_key is 'idx', but the batches have no such field"):
        assert one(Texts(5), Watched(), index_key="idx").tolist() == expected(5)["sum"]


def test_a_dataset_that_grows_during_the_analysis():
    data = [0, 1, 2]
    with pytest.warns(UserWarning, match="had 3 samples when the analysis began, and now has 4"):
        assert one(data, lambda b: data.append(3) or b).tolist() == [0, 1, 2]


def test_a_total_with_labels_warns_that_it_is_added_by_position():
    pandas = pytest.importorskip("pandas")

    def counts(batch):
        return pandas.Series(batch).value_counts()

    with pytest.warns(UserWarning, match=r"'m' is a Total that gives a Series.*by position"):
        one(list("aaabbbba"), Total(counts))
    assert one(list("aaabbbba"), Total(lambda b: counts(b).reindex(["a", "b"]).to_numpy())).tolist() == [4, 4]
    assert one(range(8), Total(lambda b: pandas.Series([len(b), 1]))).tolist() == [8, 2]


def test_a_task_of_slurm_with_no_process_group(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    with pytest.warns(UserWarning, match="SLURM_NTASKS is 4.*to share the analysis") as seen:
        assert one(range(9), lambda b: b).tolist() == list(range(9))
    assert [warning.filename for warning in seen] == [__file__]


def test_a_launchers_variables_with_no_way_to_meet(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.warns(UserWarning, match="WORLD_SIZE is 2, .* no MASTER_ADDR.* analyses alone"):
        assert one(range(9), lambda b: b).tolist() == list(range(9))


@pytest.mark.parametrize(("n", "batch_size", "workers"), [(1, 4, 3), (23, 1, 0), (23, 5, 2), (9001, 64, 0)])
@pytest.mark.parametrize("source", ["position", "sample_indices", "index [B]", "index [B, 1]"])
def test_every_source_of_ids(source, n, batch_size, workers):
    shape = {"index [B]": (), "index [B, 1]": (1,)}.get(source)
    dataset = Texts(n, order=1 if source == "position" else 5, index_shape=shape)
    listed = [dataset.id_at(p) for p in range(n)] if source == "sample_indices" else None
    options = {"batch_size": batch_size, "num_workers": workers, "sample_indices": listed}
    options |= {} if shape is None else {"index_key": "index"}
    results = analyze(dataset, metrics(), progress=False, **options)
    assert as_lists(results) == expected(n)
    assert list(results) == ["sum", "quarter", "counts"]


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        ([{"x": 10 * (i + 1), "index": [3 - i]} for i in range(4)], {}),
        ([{"x": 10 * (i + 1), "id": 3 - i, "index": "?"} for i in range(4)], {"index_key": "id"}),
        ([Pair(10 * (i + 1), 3 - i) for i in range(4)], {}),
        (range(4), {"collate_fn": lambda b: Record(10 * (torch.tensor(b) + 1), 3 - torch.tensor(b))}),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 3])
def test_forms_of_the_id_field(dataset, options, batch_size):
    def fn(batch):
        return batch["x"] if isinstance(batch, dict) else batch.x

    options = {"index_key": "index", **options}
    assert one(dataset, fn, batch_size=batch_size, device="cpu", **options).tolist() == [40, 30, 20, 10]


def test_the_field_wins_over_sample_indices_with_one_warning():
    dataset = Texts(9001, order=5, index_shape=())
    with pytest.warns(
        UserWarning, match="id 5 at position 1, and sample_indices gives 1. The field wins"
    ) as seen:
        result = one(dataset, Watched(), batch_size=64, sample_indices=np.arange(9001))
    assert len(seen) == 1
    assert result.tolist() == expected(9001)["sum"]


def test_sources_that_agree_do_not_warn_and_the_field_can_be_ignored():
    dataset = Texts(7, order=3, index_shape=())
    order = [dataset.id_at(p) for p in range(7)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert one(dataset, lambda b: b["sample"], sample_indices=order).tolist() == list(range(7))
        assert one(dataset, lambda b: b["sample"], index_key=None).tolist() == order


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([0, 1, 2, 3, 1], ValueError, "gives 1 at position 4, which came before"),
        ([*range(4999), 7], ValueError, "gives 7 at position 4999, which came before"),
        ([1, 2, 3], ValueError, "each of 0 to 2 exactly once.* gives 3 at position 2, which is out of range"),
        ([0, -1], ValueError, "gives -1 at position 1"),
        ([0.0, 1.0], TypeError, "integers; found torch.float"),
    ],
)
def test_bad_ids_show_an_example_and_the_way_out(ids, error, message):
    with pytest.raises(error, match=f"{message}.*index_key=None"):
        one([{"index": i} for i in ids], lambda b: b["index"])
    with pytest.raises(error, match=message):
        one(range(len(ids)), lambda b: b, sample_indices=ids)


def test_an_id_field_of_text_or_in_only_some_batches():
    with pytest.raises(TypeError, match=r"'index' field must give real numbers.*index_key=None"):
        one([{"index": "a"}, {"index": "b"}], lambda b: [0, 0])
    with pytest.raises(ValueError, match="there for samples 0 to 3 and not for sample 4"):
        one([*({"index": i, "x": 0} for i in range(4)), {"x": 0}], lambda b: b["x"])


def test_totals_alone_need_no_ids():
    assert one([{"index": 7}] * 5, Total(lambda b: b["index"].sum())) == 35


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        *[(d, d) for d in (torch.bool, torch.uint8, torch.int16, torch.float16, torch.float64)],
        (torch.bfloat16, torch.float32),
        (torch.uint16, torch.int32),
        (torch.uint64, torch.int64),
    ],
)
def test_dtypes(given, kept, tmp_path):
    values = torch.arange(9).to(given)
    result = one(range(9), lambda b: b.to(given), out=tmp_path)
    assert result.dtype == kept
    assert result.tolist() == values.tolist()
    assert torch.from_numpy(np.load(tmp_path / "m.npy")).dtype == kept


def test_values_stay_exact():
    assert one(range(5), lambda b: b + 2**62).tolist() == [2**62 + i for i in range(5)]
    assert one(range(5), lambda b: b.reshape(-1, 1).squeeze()).tolist() == list(range(5))
    assert one(range(2), lambda b: [math.inf, -math.inf]).tolist() == [math.inf, -math.inf]
    ints_then_floats = [2**30 + 1] * 4100 + [0.1]
    assert one(ints_then_floats, lambda b: b, collate_fn=list).tolist() == ints_then_floats


@pytest.mark.parametrize(
    "write",
    [lambda x: x.masked_fill_(x == 30, -100), lambda x: x[0].zero_(), lambda x: x.numpy().fill(0)],
)
@pytest.mark.parametrize(
    ("collate", "get"),
    [
        (torch.stack, lambda b: b),
        (lambda rows: {"a": [torch.stack(rows)]}, lambda b: b["a"][0]),
        (lambda rows: Record(torch.stack(rows), None), lambda b: b.x),
        (lambda rows: types.SimpleNamespace(x=torch.stack(rows)), lambda b: b.x),
    ],
)
def test_only_the_last_metric_may_write_to_tensors(write, collate, get):
    def writes(batch):
        write(get(batch))
        return get(batch)[:, 0]

    def reads(batch):
        return get(batch).sum(1)

    options = {"batch_size": 4, "collate_fn": collate, "progress": False}
    with pytest.raises(ValueError, match="metric 'writes' must not write"):
        analyze(GRID, {"writes": writes, "reads": reads}, **options)
    assert analyze(GRID, {"reads": reads, "writes": writes}, **options)["reads"].tolist() == ROW_SUMS


def test_edits_to_containers_arrays_and_inference_tensors_reach_no_other_metric():
    def collate(rows):
        x = torch.stack(rows)
        return {"tensor": x, "array": x.numpy().copy(), "lists": x.tolist(), "key": x}

    def edits(batch):
        batch["tensor"].zero_()
        batch["array"].fill(0)
        batch["lists"][0].clear()
        return batch.pop("key")[:, 0]

    readers = {key: lambda b, key=key: [int(sum(row)) for row in b[key]] for key in collate([GRID[0]])}
    with torch.inference_mode():
        results = analyze(GRID, {"edits": edits, **readers}, collate_fn=collate, progress=False)
    assert [results[key].tolist() for key in readers] == [ROW_SUMS] * 4


def test_a_function_may_write_to_its_batch_and_reuse_its_buffer():
    data, buffer = GRID.clone(), torch.empty(4, dtype=torch.int64)

    def fn(batch):
        buffer[: len(batch)] = batch.sum(1)
        batch.zero_()
        return buffer[: len(batch)]

    assert one(data, fn).tolist() == ROW_SUMS
    assert one(data.numpy(), fn).tolist() == ROW_SUMS
    assert torch.equal(data, GRID)
    assert one(data, Total(lambda b: buffer[0].copy_(b.sum()))) == sum(ROW_SUMS)


@pytest.mark.parametrize(
    "values",
    [
        torch.full((4,), 100, dtype=torch.uint8),
        torch.full((9000,), 2**31 - 1, dtype=torch.int32),
        torch.tensor([2**63 - 1, 2**63 - 1, -(2**63), -5]),
        torch.tensor([-(2**62), -(2**62)]),
        torch.tensor([True, True, False]),
        torch.full((3,), 60000.0, dtype=torch.float16),
        torch.tensor([1e16, 1.0, -1e16, 0.1, 0.2], dtype=torch.float64),
    ],
)
def test_totals_do_not_overflow_or_drift(values):
    total = one(values, Total(lambda b: b[0]), batch_size=1)
    assert total.shape == ()
    assert total.item() == (math.fsum if values.is_floating_point() else sum)(values.tolist())


def test_totals_of_python_numbers_and_matrices():
    assert one(range(10), Total(len)) == 10
    assert one(range(9), Total(lambda b: 2**40 if len(b) == 4 else 0.5)) == 2**41 + 0.5
    assert one(GRID, Total(lambda b: b.T @ b)).tolist() == (GRID.T @ GRID).tolist()


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda b: 1 // (8 - int(b[0])) + b, RuntimeError, "'m' failed on samples 8 to 9: ZeroDivisionError"),
        (lambda b: next(iter(())), RuntimeError, "'m' failed on samples 0 to 3: StopIteration"),
        (
            lambda b: torch.zeros(4),
            ValueError,
            r"'m' must give one value.*found shape \[4\] for samples 8 to 9",
        ),
        (lambda b: b.sum(), ValueError, r"'m'.*found shape \[\] for samples 0 to 3"),
        (lambda b: torch.zeros(len(b), 2), ValueError, r"'m'.*found shape \[4, 2\]"),
        (lambda b: (b - 6) / (b - 6), ValueError, "'m'.*NaN for sample 6, in the batch of samples 4 to 7"),
        (lambda b: None, TypeError, "'m' must give real numbers; found None.*samples 0 to 3"),
        (lambda b: ["1"] * len(b), TypeError, "'m' must give real numbers"),
        (lambda b: b * 1j, TypeError, "'m' must give real numbers"),
        (lambda b: [2**70] * len(b), TypeError, "'m' must give real numbers"),
        (lambda b: np.full(len(b), 2**63, np.uint64), ValueError, r"'m'.*2\^63 or more for sample 0"),
        (Total(lambda b: (b[0] - 4) / (b[0] - 4)), ValueError, "'m'.*NaN.*samples 4 to 7"),
        (Total(lambda b: np.uint64(2**63)), ValueError, r"'m'.*below 2\^63.*samples 0 to 3"),
        (Total(torch.bincount), ValueError, r"'m'.*one shape.*\[4\], then \[8\] for samples 4 to 7"),
        (Total(lambda b: 2**62), OverflowError, "'m' is beyond the range of int64"),
        (Total(lambda b: 1e308), OverflowError, "'m' is beyond the range of float64"),
    ],
)
def test_a_bad_function_is_named_with_its_samples(fn, error, message):
    with pytest.raises(error, match=message):
        one(range(10), fn)


def test_a_batch_that_cannot_be_loaded_is_named_and_no_worker_stays():
    ragged = [torch.zeros(1 + (i == 5)) for i in range(40)]
    before = set(multiprocessing.active_children())
    with pytest.raises(RuntimeError, match=r"(?s)could not load samples 4 to 7.*collate_fn") as loading:
        one(ragged, lambda b: b.sum(1), num_workers=2)
    with pytest.raises(RuntimeError, match="on purpose") as failing:
        one(Texts(40), Watched(fail_at=5), num_workers=2)
    assert loading.value.__cause__ is not None
    assert isinstance(failing.value.__cause__, ZeroDivisionError)
    assert set(multiprocessing.active_children()) <= before


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dataset": []}, ValueError, "dataset must have at least 1 sample"),
        ({"dataset": Stream()}, TypeError, "dataset must be map-style"),
        ({"dataset": iter([1])}, TypeError, "dataset must be map-style"),
        ({"dataset": "data.csv"}, TypeError, "dataset must be map-style"),
        ({"dataset": {"train": [1]}}, TypeError, r"keys \['train'\]. Pass one of its values"),
        ({"metrics": len}, TypeError, "metrics must be a dict"),
        ({"metrics": {}}, ValueError, "metrics must have at least 1"),
        ({"metrics": {1: len}}, TypeError, "name must be a str"),
        ({"metrics": {"": len}}, ValueError, "must not be empty"),
        ({"metrics": {"m": 3}}, TypeError, r"metrics\['m'\] must be a function"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"num_workers": -1}, ValueError, "num_workers must be at least 0"),
        ({"collate_fn": "pad"}, TypeError, "collate_fn must be a function"),
        ({"index_key": 0}, TypeError, "index_key must be a str"),
        ({"sample_indices": [0, 1]}, ValueError, "each of 3 samples; found 2"),
        ({"device": "cuda:99"}, ValueError, "device must be one that torch can use"),
        ({"device": "gpu"}, ValueError, "device must be one that torch can use"),
        ({"group": 0}, TypeError, "group must be a process group"),
        ({"out": 3}, TypeError, "out must be the path"),
        ({"out": ""}, ValueError, "out must be the path"),
        ({"out": __file__}, NotADirectoryError, "out must be a folder"),
        ({"verify": "no"}, TypeError, "verify must be True or False"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        analyze(**{"dataset": [1, 2, 3], "metrics": {"m": lambda b: b}, **arguments})


def test_total_needs_a_function():
    with pytest.raises(TypeError, match="Total needs a function"):
        Total(3)


def test_gradients_are_off_unless_the_function_turns_them_on():
    weight = torch.tensor(2.0, requires_grad=True)

    def gradient(batch):
        assert not (weight * batch).requires_grad
        with torch.enable_grad():
            x = batch.double().requires_grad_()
            return torch.autograd.grad((weight * x * x).sum(), x)[0]

    assert one(range(5), gradient).tolist() == [0, 4, 8, 12, 16]
    assert torch.is_grad_enabled()


class HostReads(Mode):
    """Counts reads of `meta` tensors by the host, and answers them with zeros."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            self.count += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        return func(*args, **kwargs)  # Any other read of a meta tensor raises.


@pytest.mark.slow
def test_batches_are_moved_and_the_host_does_not_wait_for_each():
    model = torch.nn.Linear(3, 1, device="meta")

    def loss(batch):
        assert batch["deep"][0].x.is_meta
        assert batch["deep"][1][0] == "text"
        return model(batch["x"])

    def reads(n):
        data = [{"x": torch.ones(3), "index": i, "deep": (Pair(1, 2), "text")} for i in range(n)]
        functions = {
            "loss": loss,
            "a": Total(lambda b: b["x"].sum(0)),
            "b": Total(lambda b: b["index"].sum()),
        }
        with HostReads() as mode:
            analyze(data, functions, batch_size=2, device="meta", progress=False)
        return mode.count

    assert 0 < reads(100) == reads(2)


@pytest.mark.parametrize("workers", [0, 1])
def test_under_another_default_device(tmp_path, workers):
    # A worker makes its tensors on the CPU, so with workers the samples may be Python numbers.
    dataset, rows = GRID.tolist() if workers else list(GRID), list(GRID)
    functions = {"m": lambda b: sum(b) if workers else b.sum(1), "t": Total(lambda b: 2)}
    with default_device("meta"):
        for _ in range(2):
            options = {"out": tmp_path, "batch_size": 4, "num_workers": workers, "progress": False}
            assert as_lists(analyze(dataset, functions, **options)) == {"m": ROW_SUMS, "t": 6}
        assert one(rows, lambda b: [torch.empty(0).is_meta] * len(b)).all()  # The functions still see it.


def test_global_generators_are_left_alone(tmp_path):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    for workers in (2, 0):
        analyze(Texts(20), metrics(), batch_size=3, num_workers=workers, out=tmp_path)
    assert states() == before


def test_progress_bar(capsys):
    analyze(Texts(20), metrics(), batch_size=3)
    assert "20/20" in capsys.readouterr().err
    analyze(Texts(20), metrics(), batch_size=3, progress=False)
    assert capsys.readouterr() == ("", "")
