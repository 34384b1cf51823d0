"""The drop-in analyzer after a kill, a full disk or an older run, with and without hooks."""

import builtins
import errno
import itertools
import multiprocessing
import os
import select
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from gpusampler import load_metric
from gpusampler.deepspeed import DataAnalyzer
from tests.deepspeed.analyzer_examples import PER_SAMPLE, TOTAL, all_rows, arguments, expected_rows, rows
from tests.deepspeed.sampler_examples import build, discrete, files, section

pytestmark = pytest.mark.filterwarnings("error:.*cannot be checked")

VALUES = [i * i % 17 for i in range(20)]


def analyzer(save_path, fn=torch.clone, kind=PER_SAMPLE, cls=DataAnalyzer, dataset=VALUES, **changes):
    metric = {"metric_names": ["m"], "metric_functions": [fn], "metric_types": [kind]}
    return cls(dataset, **arguments(save_path, **metric, **changes))


class Finalizing(DataAnalyzer):
    def finalize_metric_results(self, *args):
        super().finalize_metric_results(*args)


class Updating(DataAnalyzer):
    def update_metric_results(self, data, *args):
        super().update_metric_results(2 * data, *args)


class Scaled:
    """A dataset whose values no checksum can see."""

    def __init__(self, scale):
        self.scale = scale

    def __len__(self):
        return len(VALUES)

    def __getitem__(self, i):
        return VALUES[i] * self.scale


def test_what_version_0_1_stored_is_read_reduced_and_checked(tmp_path):
    """The folder has two workers' shards and their reduce, with digests of the example metrics' code."""
    folder = shutil.copytree(Path(__file__).with_name("analyzer_pinned"), tmp_path / "index")
    stored, options = all_rows(folder), arguments(folder, num_workers=2, sample_indices=range(19, -1, -1))
    assert load_metric(folder).tolist() == VALUES[::-1]
    for index in list(folder.glob("*/*.idx")):
        index.unlink()
    DataAnalyzer(VALUES, **options).run_reduce()
    assert all_rows(folder) == stored
    with pytest.raises(ValueError, match="the data in list has changed"):
        DataAnalyzer([*VALUES[:-1], 0], **options).run_reduce()


@pytest.mark.parametrize("kind", [PER_SAMPLE, TOTAL])
def test_a_stale_shard_from_a_map_with_hooks_is_refused(tmp_path, kind):
    def worker(worker_id, scale):
        fn = torch.sum if kind == TOTAL else torch.clone
        return analyzer(tmp_path, fn, kind, Finalizing, Scaled(scale), num_workers=2, worker_id=worker_id)

    worker(1, 1).run_map()
    worker(0, 9).run_map()
    with pytest.raises(ValueError, match=r"missing 1 of .*\n  worker1_thread0 .*stale: metric 'm'"):
        worker(0, 9).run_reduce()
    worker(1, 9).run_map()
    worker(0, 9).run_reduce()
    if kind == TOTAL:
        assert rows(tmp_path / "m/m_metric_value") == [[9 * sum(VALUES)]]
    else:
        assert load_metric(tmp_path).tolist() == [9 * value for value in VALUES]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"cls": Updating}, "a hook computed it"),
        ({"fn": lambda batch: torch.randint(10**6, batch.shape)}, "changes on every call"),
        ({"cls": Finalizing, "custom_reduce": lambda *args: None}, "only custom_reduce"),
    ],
)
def test_a_warning_names_other_jobs_shards_that_cannot_be_checked(tmp_path, options, why):
    first, second = (analyzer(tmp_path, num_workers=2, worker_id=i, **options) for i in range(2))
    first.run_map()
    second.run_map()
    with pytest.warns(UserWarning, match=rf"checked:\n  worker1_thread0 \(samples 10 to 19\): .*{why}.*\nIf"):
        first.run_reduce()
    analyzer(tmp_path, num_workers=2, verify=False, **options).run_reduce()


@pytest.mark.parametrize("mapper", [DataAnalyzer, Finalizing])
def test_custom_reduce_gets_whole_files_after_a_full_disk(tmp_path, monkeypatch, mapper):
    folder, seen = tmp_path / "m/worker0_thread0", []

    def reduce(*args):
        ids = [int(i) for file in folder.glob("*.csv") for i in file.read_text().replace(",", " ").split()]
        seen.append((sorted(ids), rows(folder / "m_sample_to_metric")))

    def full(file, *args, real=open, **options):
        if str(file).endswith("_8.csv"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(file, *args, **options)

    analyzer(tmp_path, cls=mapper).run_map()
    if mapper is DataAnalyzer:  # The other's files are its map's own, and are not exported.
        with monkeypatch.context() as patch:
            patch.setattr(builtins, "open", full)
            with pytest.raises(OSError, match="No space left"):
                analyzer(tmp_path, custom_reduce=reduce).run_reduce()
    for _ in range(2):
        analyzer(tmp_path, custom_reduce=reduce).run_reduce()
    assert seen == [(list(range(20)), [[value] for value in VALUES])] * 2


def test_a_hooks_total_must_be_whole(tmp_path):
    def run(total):
        def update(data, types, dtypes, functions, results, start):
            results[0]["metric_value"] = torch.tensor(total)

        analyzer(tmp_path, kind=TOTAL, custom_map_update=update).run_map_reduce()

    run([1.0, 2.0])
    with pytest.raises(ValueError, match=r"'m' must give whole numbers.*found 0\.5 for a row from a hook"):
        run([0.5, 1.75])
    assert rows(tmp_path / "m/m_metric_value") == [[1, 2]]


@pytest.mark.slow
def test_a_reduce_killed_at_any_point_leaves_the_old_index_or_the_new(tmp_path, monkeypatch):
    old, new = VALUES, [value // 2 + 1 for value in VALUES[::-1]]
    live, moments = tmp_path / "live", []
    analyzer(live, dataset=old).run_map_reduce()
    job = analyzer(live, dataset=new)
    job.run_map()

    def copying(real):
        def call(*args, **options):  # The folder as it is now is what a kill would leave.
            moments.append(shutil.copytree(live, tmp_path / str(len(moments))))
            return real(*args, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        job.run_reduce()

    pools = [{i for i, value in enumerate(values) if value <= 4} for values in (old, new)]
    expected = expected_rows(new)
    del expected["t_metric_value"]
    metric, found = files(tmp_path, "m", old) | discrete([4], []), []
    for moment in moments:
        assert load_metric(moment).tolist() in (old, new)
        paths = {f"index_to_{to}_path": str(moment / f"m/m_index_to_{to}") for to in ("sample", "metric")}
        found.append(pools.index(set(next(iter(build(section({"m": metric | paths}), 20, 20))))))
        analyzer(moment, dataset=new).run_reduce()
        assert all_rows(moment) == expected
        assert sorted(os.listdir(moment / "m")) == sorted(os.listdir(live / "m"))
    assert [which for which, _ in itertools.groupby(found)] == [0, 1]
    assert [path.name for path in (live / "m").glob(".*")] == [".reduced"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_map_processes_exit_with_a_killed_parent(tmp_path):
    if multiprocessing.get_start_method() != "fork":
        pytest.skip("the map processes must inherit a pipe")
    reading, writing = os.pipe()

    def stuck(batch):
        os.write(writing, b"x")
        time.sleep(60)
        os._exit(1)

    parent = multiprocessing.Process(target=analyzer(tmp_path, stuck, num_threads=2).run_map)
    parent.start()
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe:
        assert pipe.read(1) + pipe.read(1) == b"xx"
        os.kill(parent.pid, signal.SIGKILL)
        assert select.select([pipe], [], [], 20)[0], "a map process still holds the pipe"
        assert pipe.read(1) == b""
    parent.join()
