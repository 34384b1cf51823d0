"""`analyze(out=...)`: what is resumed, what is reused, and what is refused."""

import errno
import functools
import itertools
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from gpusampler.analysis import Total, analyze
from gpusampler.formats.folder import is_analysis_folder, metric_file
from tests.analysis.examples import Texts, Watched, as_lists, expected, metrics, snapshot
from tests.processes import run_ranks

N = 200


def run(out, watched=None, dataset=None, **options):
    options = {"batch_size": 4, "progress": False, **options}
    return analyze(dataset or Texts(N), metrics(watched), out=out, **options)


def interrupt(out, at=150, **options):
    with pytest.raises(RuntimeError, match="on purpose"):
        run(out, Watched(fail_at=at), **options)


def one(dataset, fn, out, **options):
    return analyze(dataset, {"m": fn}, out=out, batch_size=4, progress=False, **options)["m"]


@pytest.fixture(params=["unfinished", "finished"])
def used(request, tmp_path):
    (interrupt if request.param == "unfinished" else run)(tmp_path)
    return tmp_path


def assert_refused(out, message, call):
    before = snapshot(out)
    with pytest.raises(ValueError, match=f"does not match this call: .*{message}.*Choose another out"):
        call()
    assert snapshot(out) == before


@pytest.mark.parametrize("batch_size", [4, 7])
def test_resume_does_only_the_rest_and_a_few_checks(tmp_path, batch_size, caplog):
    interrupt(tmp_path)
    watched = Watched()
    assert as_lists(run(tmp_path, watched, batch_size=batch_size)) == expected(N)
    assert watched.seen[-56:] == list(range(144, N))
    assert 0 < len(watched.seen) - 56 <= 144 // 4
    assert f"Reusing the results for 144 of {N} samples" in caplog.text
    assert sorted(os.listdir(tmp_path)) == [
        "checks.npz",
        "counts.npy",
        "manifest.json",
        "quarter.npy",
        "sum.npy",
    ]


def test_a_first_run_sees_each_sample_once_and_a_second_only_checks(tmp_path, caplog):
    first, second, trusting = Watched(), Watched(), Watched()
    run(tmp_path, first)
    assert first.seen == list(range(N))
    assert not caplog.text
    before = snapshot(tmp_path)
    assert as_lists(run(tmp_path, second)) == as_lists(run(tmp_path, trusting, verify=False)) == expected(N)
    assert 0 < len(second.seen) <= N // 4
    assert not trusting.seen
    assert snapshot(tmp_path) == before
    assert caplog.text.count(f"Reusing the results for {N} of {N} samples") == 2


def test_other_arguments_are_refused_even_unverified(used):
    for message, call in {
        "200 samples, and this dataset has 201": functools.partial(run, used, dataset=Texts(N + 1)),
        "this call's are 'm'": functools.partial(one, Texts(N), Watched(), used),
        "index_key is 'index', and this call's is 'sample'": functools.partial(run, used, index_key="sample"),
    }.items():
        assert_refused(used, message, functools.partial(call, verify=False))


def test_other_data_behind_the_same_code_is_refused(used):
    assert_refused(used, "'sum' gave .* for sample 0", lambda: run(used, dataset=Texts(N, shift=1)))
    assert_refused(
        used, "'index' field of samples 0 to 3", lambda: run(used, dataset=Texts(N, index_shape=()))
    )


def test_other_code_is_refused_until_vouched_for(used):
    def differs_once(batch):
        return batch["tokens"].sum(1) + (batch["sample"] == 21)

    assert_refused(used, "the code of metric 'sum'", lambda: run(used, differs_once))
    assert as_lists(run(used, differs_once, verify=False)) == expected(N)


def test_ids_may_change_until_the_folder_is_finished(tmp_path):
    dataset, backwards = Texts(N, order=3, index_shape=()), list(range(N))[::-1]
    interrupt(tmp_path, dataset=dataset, index_key="index")
    results = run(tmp_path, dataset=dataset, index_key=None, sample_indices=backwards)
    assert results["sum"].tolist() == [expected(N)["sum"][dataset.id_at(p)] for p in backwards]
    assert_refused(tmp_path, "other sample_indices", lambda: run(tmp_path, dataset=dataset, index_key=None))


class Holder(Dataset):
    def __init__(self, values):
        self.columns, self.reads = {"x": values.numpy()}, 0

    def __len__(self):
        return N

    def __getitem__(self, i):
        self.reads += 1
        return self.columns["x"][i]


class Framed(Dataset):
    def __init__(self, values, dtype="int64", series=False):
        frame = pytest.importorskip("pandas").DataFrame({"x": values.numpy(), "lists": [[1]] * N})
        frame["x"] = frame["x"].astype(dtype).where(frame.index > 0) if dtype != "int64" else frame["x"]
        self.table = frame["x"] if series else frame

    def __len__(self):
        return N

    def __getitem__(self, i):
        return self.table.iloc[i]


def hugging_face(values):
    return pytest.importorskip("datasets").Dataset.from_dict({"x": values.tolist()})


@pytest.mark.parametrize(
    "wrap",
    [
        torch.clone,
        lambda values: values.bfloat16(),
        lambda values: values.numpy(),
        lambda values: values.tolist(),
        lambda values: [str(v) for v in values.tolist()],
        lambda values: [{"x": v, "b": b"b"} for v in values],
        TensorDataset,
        lambda values: Subset(torch.arange(999), values.tolist()),
        lambda values: ConcatDataset([values[:10].tolist(), values[10:].tolist()]),
        Holder,
        Framed,
        functools.partial(Framed, series=True),
        *(functools.partial(Framed, dtype=dtype) for dtype in ("string", "Int64", "category", "object")),
        pytest.param(hugging_face, marks=pytest.mark.slow),
    ],
)
def test_one_changed_sample_in_memory_is_refused(tmp_path, wrap):
    def blind(batch):
        return [0] * len(batch)

    values, changed = torch.arange(N), torch.arange(N)
    changed[21] = 0
    dataset = wrap(values)
    for same in (dataset, dataset, wrap(values.clone())):
        assert one(same, blind, tmp_path, collate_fn=list).tolist() == [0] * N
    assert_refused(tmp_path, "the data in", lambda: one(wrap(changed), blind, tmp_path, collate_fn=list))


@pytest.mark.parametrize("wrap", [torch.Tensor.numpy, torch.Tensor.tolist, TensorDataset, Holder, Framed])
def test_changed_data_in_another_container_is_refused(tmp_path, wrap):
    def blind(batch):
        return [0] * len(batch)

    values = torch.arange(N)
    for same in (values, values.numpy(), Holder(values)):
        assert one(same, blind, tmp_path, collate_fn=list).tolist() == [0] * N
    values[21] = 0
    assert_refused(tmp_path, "the data in", lambda: one(wrap(values), blind, tmp_path, collate_fn=list))


def ignores(setting, batch=None, *, other=0):
    return setting if batch is None else batch


@pytest.mark.parametrize(
    "metric_of",
    [
        lambda value: functools.partial(ignores, value),
        lambda value: functools.partial(ignores, other=value),
        lambda value: functools.partial(lambda batch, **options: batch, cap=value),
        lambda value: lambda batch, cap=value: batch,
        lambda value: lambda batch, *, cap=value: batch,
        lambda value: eval("lambda batch: inner(batch)", {"inner": functools.partial(ignores, value)}),
    ],
)
def test_other_settings_are_refused_even_if_no_checked_sample_shows_them(tmp_path, metric_of):
    for i, (old, new) in enumerate([(9, 8), (0.5, 0.6), ("a", "b"), (True, False), (None, 1), ((1,), (2,))]):
        call = functools.partial(one, range(8), out=tmp_path / str(i))
        assert call(metric_of(old)).tolist() == call(metric_of(old)).tolist() == list(range(8))
        assert_refused(
            tmp_path, "an argument or default of metric 'm'", functools.partial(call, metric_of(new))
        )


def test_a_setting_of_a_built_in_function_is_checked(tmp_path):
    one(range(N), functools.partial(torch.clamp, max=999), tmp_path)
    assert_refused(
        tmp_path, "an argument", lambda: one(range(N), functools.partial(torch.clamp, max=198), tmp_path)
    )


def scored(model, batch):
    return model(batch).sum(1)


class Scorer:
    def __init__(self, model):
        self.parts = {"model": model}

    def __call__(self, batch):
        return self.parts["model"](batch).sum(1)


@pytest.mark.parametrize(
    "metric_of",
    [
        lambda model: model,
        lambda model: model.forward,
        lambda model: lambda batch: scored(model, batch),
        lambda model: lambda batch, model=model: scored(model, batch),
        lambda model: torch.no_grad()(lambda batch: scored(model, batch)),
        lambda model: functools.partial(scored, model),
        lambda model: eval("lambda batch: [model(row) for row in batch]", {"model": model}),
        Scorer,
    ],
)
def test_other_weights_are_refused_even_if_no_checked_sample_shows_them(tmp_path, metric_of):
    def build():
        return torch.nn.Embedding.from_pretrained(torch.arange(float(N))[:, None])

    one(range(N), metric_of(build()), tmp_path)
    assert one(range(N), metric_of(build()), tmp_path).tolist() == list(range(N))
    model = build()
    model.weight[21] += 0.001
    assert_refused(tmp_path, "the model of metric 'm'", lambda: one(range(N), metric_of(model), tmp_path))


@pytest.mark.parametrize("kind", [lambda fn: fn, lambda fn: Total(lambda batch: fn(batch).sum())])
def test_spot_checks_allow_rounding_but_not_a_changed_setting(tmp_path, kind):
    def scaled(factor):
        return one(range(N), kind(lambda batch: batch.double() * factor), tmp_path)

    assert torch.equal(scaled(1.0), scaled(1.000001))
    assert_refused(tmp_path, "metric 'm'", lambda: scaled(1.001))


def test_a_random_metric_says_why_it_cannot_be_checked(tmp_path):
    generator = torch.Generator().manual_seed(0)

    def noise(batch):
        return torch.rand(len(batch), generator=generator)

    first = one(range(N), noise, tmp_path)
    assert_refused(tmp_path, "changes on every call", lambda: one(range(N), noise, tmp_path))
    assert torch.equal(one(range(N), noise, tmp_path, verify=False), first)


def test_a_folder_with_no_results_yet_is_taken_over(tmp_path):
    interrupt(tmp_path, at=0)
    assert one(range(5), lambda batch: batch, tmp_path).tolist() == list(range(5))


@pytest.mark.slow
def test_damaged_and_foreign_shards_are_computed_again(tmp_path):
    interrupt(tmp_path / "other", dataset=Texts(N, shift=1))
    interrupt(tmp_path / "clean")
    good = (tmp_path / "clean/.shards/32.npz").read_bytes()
    foreign = (tmp_path / "other/.shards/32.npz").read_bytes()
    places = np.random.default_rng(0).choice(len(good), 25, replace=False)
    flipped = [good[:i] + bytes([good[i] ^ 0x10]) + good[i + 1 :] for i in places]
    for i, content in enumerate([b"", good[:-30], foreign, *flipped]):
        out = shutil.copytree(tmp_path / "clean", tmp_path / str(i))
        (out / ".shards/32.npz").write_bytes(content)
        assert as_lists(run(out)) == expected(N)


def test_a_finished_folder_that_was_tampered_with_is_refused(tmp_path):
    run(tmp_path)
    np.save(tmp_path / "sum.npy", np.load(tmp_path / "sum.npy")[::-1])
    with pytest.raises(ValueError, match=r"sum\.npy: damaged or replaced"):
        run(tmp_path)
    (tmp_path / "checks.npz").unlink()
    assert_refused(tmp_path, "checks.npz is missing", lambda: run(tmp_path))


@pytest.mark.parametrize(("name", "error"), [("sum.npy", FileExistsError), ("manifest.json", ValueError)])
def test_other_files_are_never_overwritten(tmp_path, name, error):
    (tmp_path / name).write_text("{}")
    with pytest.raises(error, match=name):
        run(tmp_path)
    assert os.listdir(tmp_path) == [name]
    (tmp_path / name).rename(tmp_path / ".notes.tmp")
    run(tmp_path)
    assert (tmp_path / ".notes.tmp").read_text() == "{}"


def test_other_files_among_the_shards_are_kept(tmp_path):
    (tmp_path / ".shards/more").mkdir(parents=True)
    for name in ("mine.tar", "mine.npz", "more/0.npz", "0.npz"):
        (tmp_path / ".shards" / name).write_text("x")
    with pytest.raises(FileExistsError, match=r"0\.npz is no part"):
        run(tmp_path)
    (tmp_path / ".shards/0.npz").unlink()
    mine = snapshot(tmp_path / ".shards")
    interrupt(tmp_path)
    for _ in range(2):
        assert as_lists(run(tmp_path)) == expected(N)
        assert snapshot(tmp_path / ".shards") == mine


def test_a_transposed_total_resumes(tmp_path):
    grid, fail = torch.arange(6).reshape(2, 3), [150]

    def total(batch):
        assert not any(sample in batch for sample in fail)
        return grid.T

    with pytest.raises(RuntimeError, match="AssertionError"):
        one(range(N), Total(total), tmp_path)
    fail.clear()
    for _ in range(2):
        assert torch.equal(one(range(N), Total(total), tmp_path), grid.T * (N // 4))


def test_two_jobs_with_one_out_do_not_mix(tmp_path):
    def lets_another_job_in(batch):
        if batch[0] == 0:
            one(range(N), lambda other: -other, tmp_path)
        return batch

    with pytest.raises(RuntimeError, match="each job needs its own out"):
        one(range(N), lets_another_job_in, tmp_path)
    assert np.load(metric_file(tmp_path, "m")).tolist() == [-i for i in range(N)]


def small(out, watched=None):
    return as_lists(run(out, watched, Texts(12)))


def assert_recovers(out):
    """The folder is either complete and right or says that it is unfinished, and no saved shard is lost."""
    saved = 4 * len(list(out.glob(".shards/*.npz")))
    assert is_analysis_folder(out)
    try:
        files = {name: metric_file(out, name) for name in expected(12)}
    except ValueError as error:
        assert "unfinished" in str(error)  # noqa: PT017
    else:
        assert {name: np.load(file).tolist() for name, file in files.items()} == expected(12)
        saved = 12
    watched = Watched()
    assert small(out, watched) == expected(12)
    assert len(watched.seen) == 12 - saved + (4 if saved else 0)
    assert len(os.listdir(out)) == 5


def kill_at_each_step(folder):
    """Fork a run for each call that changes the disk, and kill it just before that call."""
    del os.environ["WORLD_SIZE"]
    torch.distributed.destroy_process_group()
    for step in range(200):
        if (child := os.fork()) == 0:
            calls = itertools.count()

            def guarded(real, *args, calls=calls, step=step, **kwargs):
                if next(calls) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(*args, **kwargs)

            for name in ("fsync", "replace", "rmdir", "unlink"):
                setattr(os, name, functools.partial(guarded, getattr(os, name)))
            try:
                small(folder / str(step))
            finally:
                os._exit(0)
        if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
            return step
    raise AssertionError("the run never ended")


@pytest.mark.slow
def test_a_kill_at_any_step_of_any_write_loses_nothing(tmp_path):
    (steps,) = run_ranks(1, kill_at_each_step, tmp_path)
    assert steps > 25
    for step in range(steps):
        assert_recovers(tmp_path / str(step))


def test_a_full_disk_at_any_write_loses_nothing(tmp_path, monkeypatch):
    real = os.replace
    for step in range(9):  # The manifest, 3 shards, 3 metrics, the checks and the manifest again.

        def replace(source, target, calls=itertools.count(), step=step):  # noqa: B008
            if next(calls) >= step:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            real(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            with pytest.raises(OSError, match=f"No space left on device: .*{tmp_path.name}"):
                small(tmp_path / str(step))
        assert_recovers(tmp_path / str(step))


def write_with_a_size_limit(out, limit):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    one(range(4000), lambda batch: batch, out)


@pytest.mark.slow
def test_a_write_that_is_cut_short_is_an_error(tmp_path):
    with pytest.raises(OSError, match=r"File too large.*m\.npy"):
        run_ranks(1, write_with_a_size_limit, tmp_path, 32_100)
    assert not (tmp_path / "m.npy").exists()
    assert one(range(4000), lambda batch: batch, tmp_path).tolist() == list(range(4000))
