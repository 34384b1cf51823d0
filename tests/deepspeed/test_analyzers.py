"""The drop-in analyzers on their own, above all where DeepSpeed's go wrong."""

import contextlib
import errno
import os
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist

from gpusampler.deepspeed import DataAnalyzer, DistributedDataAnalyzer
from gpusampler.formats.indexed import IndexedFile
from tests.analysis.examples import default_device, snapshot
from tests.deepspeed.analyzer_examples import (
    PER_SAMPLE,
    TOTAL,
    all_rows,
    arguments,
    expected_rows,
    rows,
    total_of,
    value_of,
)
from tests.processes import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
both = pytest.mark.parametrize("analyzer", [DataAnalyzer, DistributedDataAnalyzer])

VALUES = [i * i % 17 for i in range(41)]


class OnDemand:
    """A dataset whose values no checksum can see."""

    def __init__(self, shift=0, die_at=None):
        self.shift, self.die_at = shift, die_at

    def __len__(self):
        return len(VALUES)

    def __getitem__(self, i):
        if i == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return VALUES[i] + self.shift


def only(save_path, fn, kind=PER_SAMPLE, **changes):
    return arguments(save_path, metric_names=["m"], metric_functions=[fn], metric_types=[kind], **changes)


@both
@pytest.mark.parametrize("sample", [lambda x: {"x": x}, lambda x: (x, 0)], ids=["dict", "tuple"])
def test_ids_of_dict_and_tuple_batches_are_their_positions(tmp_path, analyzer, sample):
    analyzer([sample(x) for x in range(8)], **arguments(tmp_path)).run_map_reduce()
    assert rows(tmp_path / "m/m_index_to_sample") == [[i] for i in range(8)]


@both
@pytest.mark.parametrize("source", ["sample_indices", "index [B, 1]", "index [B]"])
def test_sample_to_metric_is_in_order_of_id(tmp_path, analyzer, source):
    ids = torch.tensor([3, 2, 1, 0])
    dataset = [{"x": x} for x in (10, 20, 30, 40)]
    if source != "sample_indices":
        for sample, index in zip(dataset, ids if source == "index [B]" else ids[:, None], strict=True):
            sample["index"] = index
    listed = ids.tolist() if source == "sample_indices" else None
    with contextlib.nullcontext() if listed else pytest.warns(UserWarning, match="the id 3 at position 0"):
        analyzer(dataset, **arguments(tmp_path, sample_indices=listed)).run_map_reduce()
    assert all_rows(tmp_path) == expected_rows([40, 30, 20, 10])


class Finalizing(DataAnalyzer):
    def finalize_metric_results(self, types, dtypes, results):
        results[1]["metric_value"] = results[1]["metric_value"].tolist()
        super().finalize_metric_results(types, dtypes, results)


@pytest.mark.parametrize("analyzer", [DataAnalyzer, Finalizing, DistributedDataAnalyzer])
def test_under_another_default_device(tmp_path, analyzer):
    dataset = list(torch.tensor(VALUES))
    with default_device("meta"):
        analyzer(dataset, **arguments(tmp_path)).run_map_reduce()
    assert all_rows(tmp_path) == expected_rows(VALUES)


@both
def test_a_dataset_that_grows_during_the_map(tmp_path, analyzer):
    dataset = [5, 3]
    job = analyzer(dataset, **only(tmp_path, lambda batch: dataset.append(0) or batch))
    with pytest.warns(UserWarning, match="had 2 samples when the analysis began, and now has 3"):
        getattr(job, "run_map", job.run_map_reduce)()


@both
def test_a_task_of_mpi_with_no_process_group(tmp_path, monkeypatch, analyzer):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="OMPI_COMM_WORLD_SIZE is 2, but there is no process group"):
        analyzer(VALUES, **arguments(tmp_path)).run_map_reduce()
    assert all_rows(tmp_path) == expected_rows(VALUES)


def test_a_map_and_reduce_without_worker_0_says_that_it_reduced_nothing(tmp_path):
    with pytest.warns(UserWarning, match=r"worker_ids are \[1\], so nothing was reduced"):
        DataAnalyzer(VALUES, **arguments(tmp_path, num_workers=2, worker_id=1)).run_map_reduce()
    assert not all_rows(tmp_path)


@both
def test_bad_ids_are_refused_and_the_field_can_be_ignored(tmp_path, analyzer):
    dataset = [{"x": x, "index": x % 4} for x in range(8)]
    with pytest.raises(ValueError, match=r"gives 0 at position 4.*index_key=None"):
        analyzer(dataset, **arguments(tmp_path, num_threads=2)).run_map_reduce()
    analyzer(dataset, **arguments(tmp_path, index_key=None)).run_map_reduce()
    assert all_rows(tmp_path) == expected_rows(list(range(8)))


@pytest.mark.parametrize("declared", [np.int64, torch.int64, np.dtype("uint8"), torch.float32])
@pytest.mark.parametrize(
    "convert", [torch.clone, lambda b: b.numpy(), lambda b: b.float(), lambda b: b.tolist()]
)
def test_the_declared_dtype_need_not_be_the_returned_one(tmp_path, declared, convert):
    DataAnalyzer([300, -1], **only(tmp_path, convert, metric_dtypes=[declared])).run_map_reduce()
    assert rows(tmp_path / "m/m_sample_to_metric") == [[300], [-1]]


@pytest.mark.parametrize(
    ("analyzer", "extra"),
    [(DataAnalyzer, {"metric_dtypes": [torch.uint8], "num_threads": 2}), (DistributedDataAnalyzer, {})],
)
def test_a_uint8_total_of_400(tmp_path, analyzer, extra):
    options = only(tmp_path, lambda b: b.sum().to(torch.uint8), TOTAL, batch_size=1, **extra)
    analyzer([100] * 4, **options).run_map_reduce()
    assert rows(tmp_path / "m/m_metric_value") == [[400]]


@both
@pytest.mark.parametrize(
    ("fn", "kind", "found"),
    [
        (lambda b: b / 2, PER_SAMPLE, "0.5 for sample 1"),
        (lambda b: 1 / b, PER_SAMPLE, "inf for sample 0"),
        (lambda b: b.sum() / 4, TOTAL, "0.75 for samples 0 to 2"),
    ],
)
def test_fractions_point_to_the_native_api(tmp_path, analyzer, fn, kind, found):
    with pytest.raises(ValueError, match=rf"'m' must give whole numbers.*{found}.*gpusampler\.analyze"):
        analyzer(range(3), **only(tmp_path, fn, kind)).run_map_reduce()


@both
def test_more_threads_than_samples(tmp_path, analyzer):
    analyzer([5, 3], **arguments(tmp_path, num_threads=4)).run_map_reduce()
    assert all_rows(tmp_path) == expected_rows([5, 3])


def map_as_rank(save_path):
    layout = {"num_workers": 3, "worker_id": dist.get_rank(), "num_threads": 2}
    DataAnalyzer(VALUES, **arguments(save_path, **layout)).run_map()


@pytest.mark.slow
def test_map_workers_as_separate_processes_and_a_reduce_that_has_no_functions(tmp_path):
    run_ranks(3, map_as_rank, tmp_path)
    layout = {"num_workers": 3, "num_threads": 2, "num_threads_reduce": 50}
    for functions in ([], [value_of, total_of]):
        with contextlib.nullcontext() if functions else pytest.warns(UserWarning, match="has no function"):
            DataAnalyzer(VALUES, **arguments(tmp_path, metric_functions=functions, **layout)).run_reduce()
        assert all_rows(tmp_path) == expected_rows(VALUES)


def worker(save_path, worker_id, dataset, **changes):
    return DataAnalyzer(
        dataset, **arguments(save_path, **{"num_workers": 2, "worker_id": worker_id, **changes})
    )


def test_a_dead_thread_is_named_and_can_be_run_alone(tmp_path):
    DataAnalyzer(OnDemand(shift=1), **arguments(tmp_path, num_threads=2)).run_map_reduce()
    with pytest.raises(RuntimeError, match=r"a map process died.*worker0_thread1"):
        DataAnalyzer(OnDemand(die_at=30), **arguments(tmp_path, num_threads=2)).run_map()
    DataAnalyzer(OnDemand(), **arguments(tmp_path, num_threads=2, specific_threads=[0])).run_map()
    healthy = DataAnalyzer(OnDemand(), **arguments(tmp_path, num_threads=2, specific_threads=[1]))
    with pytest.raises(
        ValueError, match=r"missing 1 of its 2 shards.*\n  worker0_thread1 \(samples 20 to 40\)"
    ):
        healthy.run_reduce()
    assert all_rows(tmp_path) == expected_rows([x + 1 for x in VALUES])
    healthy.run_map_reduce()
    assert all_rows(tmp_path) == expected_rows(VALUES)


def test_a_thread_that_raises_is_raised(tmp_path):
    with pytest.raises(RuntimeError, match="'m' failed on samples 4 to 7: ZeroDivisionError"):
        DataAnalyzer(range(8), **only(tmp_path, lambda b: b + 1 // (4 - int(b[0])), num_threads=2)).run_map()


@pytest.mark.parametrize(
    ("old", "new", "was_reduced", "fault"),
    [
        (OnDemand(shift=1), OnDemand(), True, "left from before the last reduce"),
        (OnDemand(shift=1), OnDemand(), False, "stale: metric 'm' gave 10 for sample 20, and now gives 9"),
        ([*VALUES[:-1], 99], VALUES, False, "stale: the data in list has changed"),
        (VALUES[:-1], VALUES, False, "of other samples"),
    ],
)
def test_old_shards_never_stand_in_for_a_worker_that_did_not_run(tmp_path, old, new, was_reduced, fault):
    for worker_id in (0, 1):
        worker(tmp_path, worker_id, old).run_map()
    if was_reduced:
        worker(tmp_path, 0, old).run_reduce()
    worker(tmp_path, 0, new).run_map()
    with pytest.raises(
        ValueError, match=rf"missing 1 of .*\n  worker1_thread0 \(samples 20 to 40\): .*{fault}"
    ):
        worker(tmp_path, 0, new).run_reduce()
    worker(tmp_path, 1, new).run_map()
    worker(tmp_path, 0, new).run_reduce()
    assert all_rows(tmp_path) == expected_rows(VALUES)


def test_shards_can_be_trusted_but_not_if_damaged(tmp_path):
    for worker_id in (0, 1):
        worker(tmp_path, worker_id, OnDemand()).run_map()
    with pytest.raises(ValueError, match=r"(?s)missing 2 of its 2 shards.*verify=False"):
        worker(tmp_path, 0, OnDemand(shift=1)).run_reduce()
    worker(tmp_path, 0, OnDemand(shift=1), verify=False).run_reduce()
    assert all_rows(tmp_path) == expected_rows(VALUES)
    os.truncate(tmp_path / "t/worker1_thread0/shard.npz", 100)
    with pytest.raises(ValueError, match=r"'t' is missing.*\n  worker1_thread0 .*damaged"):
        worker(tmp_path, 0, OnDemand(), verify=False).run_reduce()


def test_a_random_metric_can_be_reduced_by_another_job(tmp_path):
    generator = torch.Generator().manual_seed(0)
    options = only(tmp_path, lambda b: torch.randint(1000, b.shape, generator=generator))
    DataAnalyzer(VALUES, **options).run_map()
    with pytest.warns(UserWarning, match=r"cannot be checked:\n  worker0_thread0 .*changes on every call"):
        DataAnalyzer(VALUES, **options).run_reduce()
    assert len(rows(tmp_path / "m/m_sample_to_metric")) == len(VALUES)


def test_a_full_disk_leaves_a_metrics_old_files(tmp_path, monkeypatch):
    DataAnalyzer(VALUES, **only(tmp_path, value_of)).run_map_reduce()
    analyzer = DataAnalyzer(VALUES[::-1], **only(tmp_path, value_of))
    analyzer.run_map()
    before, real = snapshot(tmp_path), os.replace

    def replace(source, target):
        if "percentile_merged" in str(target):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        with pytest.raises(OSError, match="No space left"):
            analyzer.run_reduce()
    assert snapshot(tmp_path) == before
    analyzer.run_reduce()
    assert rows(tmp_path / "m/m_sample_to_metric") == [[x] for x in VALUES[::-1]]


def on_two_ranks(folder):
    layout = {"num_workers": 2, "worker_id": dist.get_rank()}
    found = []
    for i, (analyzer, dataset, options) in enumerate(
        [
            (DataAnalyzer, VALUES, layout),
            (DataAnalyzer, VALUES[:1], layout),
            (DistributedDataAnalyzer, VALUES, layout),
            (DistributedDataAnalyzer, VALUES, {"comm_group": dist.group.WORLD, "num_threads": 2}),
            (DistributedDataAnalyzer, VALUES[:1], {}),
        ]
    ):
        analyzer(dataset, **arguments(folder / str(i), **options)).run_map_reduce()
        found.append(all_rows(folder / str(i)) == expected_rows(dataset))
    for analyzer in (DataAnalyzer, DistributedDataAnalyzer):
        with pytest.raises(RuntimeError, match="'m' failed on samples 4 to 7"):
            analyzer(range(8), **only(folder, lambda b: b + 1 // (4 - int(b[0])), **layout)).run_map_reduce()
    alone = dist.new_group([1])
    if dist.get_rank() == 1:
        DistributedDataAnalyzer(VALUES, **arguments(folder / "alone", comm_group=alone)).run_map_reduce()
    return found


@pytest.mark.slow
def test_two_ranks(tmp_path):
    assert run_ranks(2, on_two_ranks, tmp_path) == [[True] * 5] * 2
    assert all_rows(tmp_path / "alone") == expected_rows(VALUES)


def test_attributes_assigned_later_are_used_and_checked(tmp_path):
    analyzer = DataAnalyzer(VALUES, **arguments(tmp_path, custom_reduce=lambda *args: None))
    analyzer.metric_dtypes = [np.int16, np.int16]
    analyzer.run_map_reduce()
    assert IndexedFile(tmp_path / "m/worker0_thread0/m_sample_to_metric").values.dtype == np.int16
    analyzer.worker_id = 1
    with pytest.raises(ValueError, match="worker_id must be from 0 to 0"):
        analyzer.run_map()


def test_distributed_workers_must_be_ranks(tmp_path):
    with pytest.raises(ValueError, match="num_workers must be the number of ranks, 1; found 2"):
        DistributedDataAnalyzer(VALUES, **arguments(tmp_path, num_workers=2)).run_map_reduce()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"metric_names": []}, ValueError, "metric_names must have at least 1"),
        ({"metric_names": "mt"}, TypeError, "metric_names must be a list"),
        ({"metric_names": ["m", "m"]}, ValueError, "found 'm' twice"),
        ({"metric_names": ["m", "../t"]}, ValueError, r"metric_names\[1\] must be the name of a folder"),
        ({"metric_names": ["m", ".."]}, ValueError, r"metric_names\[1\] must be the name of a folder"),
        ({"metric_types": [PER_SAMPLE]}, ValueError, "metric_types must have one entry for each of 2"),
        ({"metric_types": [PER_SAMPLE, "sum"]}, ValueError, rf"metric_types\[1\] must be .*{TOTAL}.*'sum'"),
        ({"metric_functions": [len, 1]}, TypeError, r"metric_functions\[1\] must be a function"),
        ({"metric_dtypes": [np.int64, "text"]}, TypeError, r"metric_dtypes\[1\] must be a NumPy or torch"),
        ({"worker_id": 1}, ValueError, "worker_id must be from 0 to 0"),
        ({"specific_threads": [1]}, ValueError, "specific_threads must be from 0 to 0"),
        ({"num_threads": 0}, ValueError, "num_threads must be at least 1"),
        ({"custom_reduce": "merge"}, TypeError, "custom_reduce must be a function"),
        ({"save_path": None}, TypeError, "save_path must be the path"),
    ],
)
def test_bad_arguments_fail_at_construction(tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        DataAnalyzer(VALUES, **arguments(tmp_path) | changes)
