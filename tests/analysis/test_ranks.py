"""`analyze` on real gloo ranks, and under torchrun."""

import contextlib
import io
import json
import logging
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import Subset, random_split

from gpusampler.analysis import Total, analyze, rank_group
from gpusampler.formats.folder import metric_file
from tests.analysis.examples import Texts, Watched, as_lists, default_device, expected, metrics
from tests.ladder import standin
from tests.processes import run_ranks, torchrun

N = 203
SIZES = [(1, 4, 2), (2, 1, 0), (23, 5, 2), (N, 3, 0)]  # samples, batch size, loader workers


def run(n=N, watched=None, **options):
    return as_lists(analyze(Texts(n), metrics(watched), **{"batch_size": 3, "progress": False, **options}))


def float_total():
    values = torch.randn(5000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return analyze(values, {"t": Total(torch.sum)}, batch_size=7, progress=False)["t"].item()


def everything():
    for n, batch_size, workers in SIZES:
        options = {"batch_size": batch_size, "progress": False}
        order = [Texts(n, order=5).id_at(p) for p in range(n)]
        for results in (
            analyze(Texts(n), metrics(), **options),
            analyze(Texts(n, order=5), metrics(), sample_indices=order, **options),
            analyze(
                Texts(n, order=5, index_shape=(1,)),
                metrics(),
                num_workers=workers,
                index_key="index",
                **options,
            ),
        ):
            assert as_lists(results) == expected(n)
    watched = Watched()
    with contextlib.redirect_stderr(io.StringIO()) as bar:
        run(watched=watched, progress=True)
    return watched.seen, bar.getvalue(), float_total()


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.slow
def test_ranks_share_the_work_and_all_get_one_process_result(ranks):
    seen, bars, totals = zip(*run_ranks(ranks, everything), strict=True)
    assert [share[:3] for share in seen] == [[0, 1, 2]] * ranks  # The batch that they compare.
    seen = [share[3:] for share in seen]
    assert sorted(sample for share in seen for sample in share) == list(range(N))
    assert max(map(len, seen)) - min(map(len, seen)) <= 2 * 3
    assert f"{N}/{N}" in bars[0]
    assert not any(bars[1:])
    assert set(totals) == {float_total()}


def in_a_subgroup_with_small_messages(folder):
    rank_group._PIECE_BYTES = 1000
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(TypeError, match="that this rank belongs to"):
            run(group=group)
        return None
    return [run(group=group), run(group=group, out=folder), run(group=group, out=folder)]


@pytest.mark.slow
def test_a_group_without_rank_0_and_messages_in_pieces(tmp_path):
    assert run_ranks(3, in_a_subgroup_with_small_messages, tmp_path) == [None, *[[expected(N)] * 3] * 2]


def failures(folder):
    rank = dist.get_rank()
    watched = Watched(fail_at=70)
    with pytest.raises(RuntimeError, match="metric 'sum' failed on samples 64 to 127: ZeroDivisionError"):
        run(10**5, watched, batch_size=64, out=folder / "failed")
    assert len(watched.seen) <= 64 * 64  # Nobody goes on past the round.
    for error, message, fn in [
        (ValueError, "NaN for sample 8", lambda batch: (batch - 8) / (batch - 8)),
        (ValueError, r"shape \[2\] for samples 6 to 8", lambda batch: batch[: 2 if rank == 2 else 3]),
        (TypeError, "real numbers", lambda batch: None if rank == 1 else batch),
        (ValueError, "one shape", Total(lambda batch: torch.zeros(rank + 1))),
    ]:
        with pytest.raises(error, match=f"'m'.*{message}"):
            analyze(range(9), {"m": fn}, batch_size=3, progress=False)
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        run(batch_size=rank)
    with pytest.raises(ValueError, match=r"len\(dataset\) is 9 on rank 0 and 10 on rank 1"):
        run(9 + rank)
    with pytest.raises(ValueError, match="out is a folder on rank 0 and None on rank 1"):
        run(out=None if rank else folder)
    with pytest.raises(NotADirectoryError):
        run(out=__file__ if rank == 2 else folder / "unused")
    with pytest.raises(ValueError, match="gives 0 at position 3, which came before"):
        analyze([{"index": i % 3} for i in range(9)], {"m": lambda batch: batch["index"]}, batch_size=3)
    return run()


@pytest.mark.slow
def test_a_failure_on_one_rank_is_raised_on_all_and_the_group_stays_usable(tmp_path):
    assert run_ranks(3, failures, tmp_path) == [expected(N)] * 3


class Files:
    """Stands for a dataset of files, which each host keeps in a place of its own."""

    def __init__(self, names, shift=0, fingerprint=False):
        self.names, self.shift = names, shift
        if fingerprint:
            self._fingerprint = f"host{dist.get_rank()}"

    def __len__(self):
        return 8

    def __getitem__(self, i):
        return i + self.shift


def different_data(folder):
    rank = dist.get_rank()
    logging.getLogger("gpusampler").addHandler(logging.StreamHandler(log := io.StringIO()))

    def one(dataset, fn=lambda batch: batch, **options):
        return analyze(dataset, {"m": fn}, batch_size=2, progress=False, **options)["m"].tolist()

    generator = torch.Generator().manual_seed(rank)
    late = torch.tensor([0, 1, 2, 3, 4, 5, 6, rank])
    for dataset in (
        random_split(torch.arange(10), [8, 2], generator)[0],
        late,
        late.numpy() if rank else late,
        [str(value) for value in late],
    ):
        with pytest.raises(ValueError, match=r"the data in .* differs between rank 0 and rank 1"):
            one(dataset, out=folder / "refused")
    assert not (folder / "refused").exists()
    assert one(late, verify=False) == [0, 1, 2, 3, 4, 5, 6, 1]
    with pytest.raises(ValueError, match="verify is True on rank 0 and False on rank 1"):
        one(late, verify=not rank)

    paths = [f"/host{rank}/{i}.jpg" for i in range(8)]
    for names in (None, paths, np.array(paths), [(folder / path[1:], 0) for path in paths]):
        assert one(Files(names)) == one(Files(names, fingerprint=True)) == list(range(8))
        for dataset in (Files(names, rank), Files(names, rank, True), Subset(Files(names, rank), range(8))):
            with pytest.raises(
                ValueError, match="rank 0 and rank 1 get different results for samples 0 to 1"
            ):
                one(dataset)
    one(Files(None), lambda batch: batch * (1 + rank * 1e-6))
    assert not log.getvalue()
    one(Files(None), lambda batch: batch * (1 + rank * 1e-3))
    one(Files(None), lambda batch: torch.rand(len(batch), generator=generator))
    one(Files(None), collate_fn=lambda items: torch.rand(len(items), generator=generator), num_workers=2)
    warnings = log.getvalue().splitlines()

    for _ in range(2):  # A device of its own is no reason for a rank to refuse the folder.
        assert one(range(8), lambda b, device=rank, to=f"cuda:{rank}": b, out=folder / "a") == list(range(8))
    return warnings


@pytest.mark.slow
def test_ranks_with_different_data_are_refused_and_harmless_differences_are_not(tmp_path):
    warnings, silent = run_ranks(2, different_data, tmp_path)
    causes = [line.rpartition(", but ")[2] for line in warnings]
    assert causes == ["rounding may explain that", *["the results change on every call"] * 2]
    assert not silent


def with_folders(folders, fail_at=None, kill=False):
    logging.disable()
    watched = Watched(fail_at, kill)
    return run(watched=watched, out=folders[dist.get_rank()]), watched.seen


def assert_finished(folder):
    assert {name: np.load(metric_file(folder, name)).tolist() for name in expected(N)} == expected(N)


@pytest.mark.parametrize(
    ("before", "after"),
    [("aa", "aaa"), ("aaa", "a"), ("a", "aa"), ("abc", "cb"), ("ab", "cdb"), ("aab", "bca")],
)
@pytest.mark.slow
def test_a_killed_run_resumes_on_other_ranks_with_or_without_a_shared_disk(tmp_path, before, after):
    with pytest.raises((ChildProcessError, RuntimeError)):  # The killed rank, or a peer that lost it.
        run_ranks(len(before), with_folders, [tmp_path / disk for disk in before], 170, True)
    for disk in before:
        with pytest.raises(ValueError, match="unfinished"):
            metric_file(tmp_path / disk, "sum")
    results, seen = zip(
        *run_ranks(len(after), with_folders, [tmp_path / disk for disk in after]), strict=True
    )
    assert list(results) == [expected(N)] * len(after)
    assert len({sample for share in seen for sample in share}) <= N // 2
    for disk in after:
        assert_finished(tmp_path / disk)


@pytest.mark.slow
def test_a_finished_folder_on_one_disk_reaches_the_others(tmp_path):
    run(out=tmp_path / "b")
    with pytest.raises(RuntimeError, match="on purpose"):
        run(watched=Watched(fail_at=50), out=tmp_path / "c")
    results, seen = zip(*run_ranks(3, with_folders, [tmp_path / disk for disk in "abc"]), strict=True)
    assert list(results) == [expected(N)] * 3
    assert seen[0] == [0, 1, 2]
    for disk in "abc":
        assert_finished(tmp_path / disk)
    shutil.rmtree(tmp_path / "b")
    analyze(Texts(N, shift=1), metrics(), out=tmp_path / "b", progress=False)
    with pytest.raises(ValueError, match="does not match this call"):
        run_ranks(2, with_folders, [tmp_path / disk for disk in "ab"])


@pytest.mark.parametrize(
    ("backends", "preferred", "device"),
    [
        ("cpu:gloo,cuda:gloo", ("cuda:1", None), "cpu"),
        ("cuda:nccl,cpu:gloo", ("cuda:1", None), "cpu"),
        ("cuda:nccl", ("cuda:1", torch.device("cuda:2")), "cuda:1"),
        ("cuda:nccl", (3, None), "cuda:3"),
        ("cuda:nccl", ("cpu", torch.device("cuda:2")), "cuda:2"),
        ("cuda:nccl", (None, None), "cuda"),
    ],
)
def test_collectives_use_a_device_that_the_backend_takes(backends, preferred, device):
    assert rank_group.collective_device(backends, *preferred) == torch.device(device)


def with_a_gpu(folder):
    """Analyse data on the CPU in a group that takes only GPU tensors, and data on a GPU in a gloo group."""
    rank, gloo, used = dist.get_rank(), dist.group.WORLD, set()
    rows = [torch.tensor(i) for i in range(9)]
    with default_device("meta"):
        for _ in range(2):
            assert analyze(rows, {"m": torch.neg}, out=folder / "meta")["m"].tolist() == list(
                range(0, -9, -1)
            )

    gpu_only = dist.new_group(backend="cuda:gloo")
    patch, real_gather, real_broadcast = pytest.MonkeyPatch(), gloo.allgather, gloo.broadcast
    patch.setattr(standin.cupy, "module", lambda *args: None)  # No kernel runs, so none is compiled.
    standin.install(patch, library=None)
    patch.setattr(
        torch.Tensor, "pin_memory", lambda x: torch.zeros(x.shape, dtype=x.dtype, pin_memory=True).copy_(x)
    )

    def allgather(group, outputs, inputs):
        used.update((group is gpu_only, str(tensor.device)) for tensor in (*outputs[0], *inputs))
        gathered = [tensor.cpu() for tensor in outputs[0]]
        work = real_gather([gathered], [inputs[0].cpu()])
        work.wait()
        for tensor, value in zip(outputs[0], gathered, strict=True):
            tensor.copy_(value)
        return work

    def broadcast(group, tensor, root):
        used.add((group is gpu_only, str(tensor.device)))
        work = real_broadcast(value := tensor.cpu(), root)
        work.wait()
        tensor.copy_(value)
        return work

    # The stand-in's tensors are really on the host, so the gloo group carries them for the other.
    patch.setattr(dist.ProcessGroup, "allgather", allgather)
    patch.setattr(dist.ProcessGroup, "broadcast", broadcast)

    def twice(name, dataset, **options):
        used.clear()
        functions = {"m": lambda batch: batch + 1, "t": Total(torch.sum)}
        for _ in range(2):
            results = analyze(dataset, functions, out=folder / name, batch_size=2, progress=False, **options)
            assert as_lists(results) == {"m": list(range(1, 10)), "t": 36}
        return used

    own = f"cuda:{rank}"
    assert twice("gloo", torch.arange(9, device=own), device=own) == {(False, "cpu")}
    assert twice("named", rows, group=gpu_only, device=own) == {(True, own)}
    with torch.cuda.device(rank):
        assert twice("current", rows, group=gpu_only) == {(True, own)}
    gpu_only.bound_device_id = torch.device(own)  # As `init_process_group(device_id=...)` does.
    assert twice("bound", rows, group=gpu_only, device="cuda") == {(True, own)}


@pytest.mark.slow
def test_messages_go_through_the_groups_device_wherever_the_data_is(tmp_path):
    run_ranks(2, with_a_gpu, tmp_path)


SCRIPT = """
import json, os, pathlib
import torch.distributed as dist
from gpusampler.analysis import analyze
from tests.analysis.examples import Texts, Watched, as_lists, metrics

def run(out):
    watched = Watched()
    return as_lists(analyze(Texts(40), metrics(watched), batch_size=5, out=out)), len(watched.seen)

runs = [run(None), run("before")]
assert not dist.is_initialized()
dist.init_process_group("gloo")
runs.append(run("after"))
pathlib.Path(os.environ["RANK"]).write_text(json.dumps(runs))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_torchrun_shards_the_work_before_and_after_the_script_makes_its_group(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun(2, "script.py", cwd=tmp_path)
    for rank in "01":
        assert json.loads((tmp_path / rank).read_text()) == [[expected(40), 5 + 20]] * 3
