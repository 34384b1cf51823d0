"""`gpusampler preview`, of metric files and of DeepSpeed configs."""

import itertools
import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from gpusampler import Discrete, Linear, Metric, Root, preview
from gpusampler.cli.deepspeed_preview import preview_config
from gpusampler.deepspeed import DataAnalyzer, DeepSpeedDataSampler

LENGTH = np.arange(1000) * 37 % 61 + 4
LOSS = np.random.default_rng(0).random(1000)


@pytest.fixture(autouse=True)
def _files(cli):
    np.save("loss.npy", LOSS)
    np.savez("run:1.npz", **{"length": LENGTH, "a:b": LOSS})


def test_the_command_prints_what_python_does(cli):
    outcome = cli(
        *shlex.split(
            "preview --by-percentile loss.npy 'root(30, 100, 40, degree=1.5)' "
            "--by-value run:1.npz:length 'Linear(8, 64, steps=30, increment=8)' --batch-size 4 "
            "--world-size 2 --grad-accum-steps 3 --steps-per-epoch 20 --unseen-first --seed 7 --steps 45"
        )
    )
    metrics = {
        "loss": Metric(LOSS, Root(30, 100, 40, degree=1.5), by="percentile"),
        "length": Metric(LENGTH, Linear(8, 64, 30, increment=8)),
    }
    expected = preview(metrics, batch_size=24, steps_per_epoch=20, unseen_first=True, seed=7, steps=45)
    assert outcome == (0, f"{expected}\n", "")


def test_weights_a_schedule_from_a_module_and_one_file_twice(cli):
    Path("pace.py").write_text("import gpusampler\nslow = gpusampler.Discrete([0.5, 1.0], [9])")
    arguments = (
        "--by-value loss.npy pace:slow --by-percentile loss.npy Discrete([90],[]) --weights run:1.npz:a:b"
    )
    metrics = {
        "loss": Metric(LOSS, Discrete([0.5, 1.0], [9])),
        "loss #2": Metric(LOSS, Discrete([90], []), by="percentile"),
    }
    outcome = cli("preview", *arguments.split(), "--batch-size", 50)
    assert outcome == (0, f"{preview(metrics, batch_size=50, weights=LOSS)}\n", "")


@pytest.mark.parametrize(
    ("code", "text", "arguments"),
    [
        (2, "give either", ""),
        (2, "give either", "--by-value loss.npy Linear(1,2,3) --deepspeed ds.json"),
        (2, "expected 2 arguments", "--by-value loss.npy"),
        (2, "a schedule must be Linear(", "--by-value loss.npy Cosine(1,2,3)"),
        (2, "a schedule must be Linear(", "--by-value loss.npy Linear(1,2"),
        (2, "in plain numbers", "--by-value loss.npy Linear(1,2,open('ran','w'))"),
        (2, "'Linear(1,2)': missing a required argument: 'steps'", "--by-value loss.npy Linear(1,2)"),
        (2, "'Linear(1,2,0)': steps must be from 1", "--by-value loss.npy Linear(1,2,0)"),
        (1, "gone.npy: no such file", "--by-value gone.npy Linear(1,2,3)"),
        (1, "'length'", "--by-value run:1.npz Linear(1,2,3)"),
        (1, "pool is empty at step 0: metric 'length'", "--by-value run:1.npz:length Linear(1,9,3)"),
        (1, "feedback schedule", "--by-value loss.npy math:sqrt"),
        (1, "must end in .png", "--by-value loss.npy Linear(1,2,3) --plot loss.npy"),
        (1, "ds.json: no such file", "--deepspeed ds.json"),
        (2, "--unseen-first does not apply", "--deepspeed ds.json --unseen-first"),
    ],
)
def test_errors_take_one_line(refused, code, text, arguments):
    refused(code, text, "preview", "--batch-size", 8, *arguments.split())
    assert not Path("ran").exists()


def ramp(least, most, **keys):
    schedule = {"total_curriculum_step": 40, "difficulty_step": 4}
    own = {"min_difficulty": least, "max_difficulty": most, "schedule_config": schedule}
    return {"schedule_type": "fixed_linear", "clustering_type": "schedule_based", **own, **keys}


def files(name):
    return {f"index_to_{what}_path": f"index/{name}/{name}_index_to_{what}" for what in ("sample", "metric")}


BY_LENGTH = ramp(8, 64, difficulty_type="value", **files("length"))
BY_LOSS = ramp(
    20, 100, difficulty_type="percentile", index_to_sample_path=files("loss")["index_to_sample_path"]
)
TRUNCATION = ramp(16, 128, clustering_type="single_cluster")


@pytest.fixture
def config():
    """Write index files, and give a function that writes a config for them."""
    DataAnalyzer(
        np.stack([LENGTH, (LOSS * 1000).astype(np.int64)], 1),
        batch_size=1000,
        metric_names=["length", "loss"],
        metric_functions=[lambda batch: batch[:, 0], lambda batch: batch[:, 1]],
        metric_types=["single_value_per_sample"] * 2,
        metric_dtypes=[np.int64] * 2,
        save_path="index",
    ).run_map_reduce()

    def write(metrics, **top):
        curriculum = {"enabled": True, "curriculum_metrics": metrics}
        section = {"data_sampling": {"num_epochs": 2, "curriculum_learning": curriculum}}
        Path("ds.json").write_text(json.dumps({**top, "data_efficiency": section}))
        return "ds.json"

    return write


@pytest.mark.parametrize("metrics", [{"length": BY_LENGTH}, {"length": BY_LENGTH, "loss": BY_LOSS}])
@pytest.mark.parametrize(("steps", "covered"), [(None, 50), (100, 100)])
def test_a_config_is_previewed_as_the_drop_in_draws(config, metrics, steps, covered):
    path = config(metrics, train_batch_size=20)
    found = preview_config(path, steps=steps, batch_size=None, grad_accum_steps=None, world_size=None)
    sampler = DeepSpeedDataSampler(path, 1000, 20, 0, 1, None, 1, 0)
    counts = np.bincount(np.ravel(list(itertools.islice(sampler, covered))), minlength=1000)
    assert (found.steps, found.exact) == (covered, True)
    assert found.never.sum() == pytest.approx((counts == 0).sum())
    for band in found._run.curves[0].profile.bands:
        assert band.size == ((band.least <= LENGTH) & (band.most >= LENGTH)).sum()
    for views in found.views.unique():
        assert counts[(found.views == views).numpy()].mean() == pytest.approx(views)


@pytest.mark.slow
def test_a_config_is_reported_and_plotted_in_deepspeeds_steps(cli, config):
    pytest.importorskip("matplotlib")
    path = config({"seqlen": TRUNCATION, "length": BY_LENGTH, "loss": BY_LOSS}, train_batch_size=20)
    outcome = cli("preview", "--deepspeed", path, "--plot", "plan.svg")
    assert outcome.code == 0
    lines = [line.split() for line in outcome.out.splitlines()]
    first = lines.index(["step", "seqlen", "length", "loss", "pool", "of", "all"]) + 1
    sampler = DeepSpeedDataSampler(path, 1000, 20, 0, 1, None, 1, 0)
    drawn = [(dict(sampler.current_difficulties), sum(sampler.data_cluster_sizes)) for _ in sampler]
    table = lines[first : lines.index([], first)]
    assert (table[0][0], table[-1][0]) == ("1", "50")
    for step, *difficulties, pool, _ in table:
        assert [int(each.rstrip("%")) for each in difficulties] == list(drawn[int(step) - 1][0].values())
        assert pool == f"{drawn[int(step) - 1][1]:,}"
    assert "seqlen: filters no samples" in Path("plan.svg").read_text()
    assert "loss: no values in its files" in Path("plan.svg").read_text()


AUTO_MICRO = {"train_batch_size": 256, "train_micro_batch_size_per_gpu": "auto"}


@pytest.mark.parametrize(
    ("top", "arguments", "size"),
    [
        ({"train_batch_size": 48, "train_micro_batch_size_per_gpu": 4}, "", 48),
        ({"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3}, "--world-size 2", 24),
        ({"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}, "--batch-size 5", 5),
        ({"train_batch_size": 48, "gradient_accumulation_steps": 2}, "--batch-size 5 --world-size 3", 30),
        (AUTO_MICRO, "--batch-size 8 --world-size 4", 256),
        (AUTO_MICRO, "--grad-accum-steps 2 --world-size 4", 256),
        (AUTO_MICRO, "--batch-size 8 --grad-accum-steps 2", 256),
        (AUTO_MICRO | {"train_micro_batch_size_per_gpu": 4}, "--batch-size 8 --world-size 4", 256),
        (
            {"train_batch_size": 48, "gradient_accumulation_steps": 2},
            "--batch-size 5 --grad-accum-steps 3",
            15,
        ),
    ],
)
def test_the_global_batch_of_a_config(cli, config, top, arguments, size):
    outcome = cli("preview", "--deepspeed", config({"length": BY_LENGTH}, **top), *arguments.split())
    assert f" steps of {size}: " in outcome.out


def test_configs_that_cannot_be_previewed(refused, config):
    def check(code, text, metric, *arguments, **top):
        refused(code, text, "preview", "--deepspeed", config({"length": metric}, **top), *arguments)

    check(2, "--batch-size is required", BY_LENGTH)
    check(1, "found 10 and any * any * 4", BY_LENGTH, "--world-size", 4, train_batch_size=10)
    check(1, "found 256 and 5 * any * any", BY_LENGTH, "--batch-size", 5, **AUTO_MICRO)
    check(1, "at most 200, where num_epochs ends", BY_LENGTH, "--steps", 201, train_batch_size=10)
    check(1, "nothing to preview", TRUNCATION, train_batch_size=10)
    check(
        1,
        "length.schedule_type must be a fixed",
        {**BY_LENGTH, "schedule_type": "custom"},
        train_batch_size=10,
    )
    check(
        1,
        "length.difficulty_type must be one of",
        {**BY_LENGTH, "difficulty_type": "val"},
        train_batch_size=10,
    )
