"""The drop-in sampler and scheduler beside DeepSpeed's own, on generated configs."""

import importlib.util
import inspect
import pickle
import random
import types

import numpy as np
import pytest
import torch.distributed as dist

from gpusampler.deepspeed import CurriculumScheduler, DeepSpeedDataSampler
from tests.deepspeed.real import start_deepspeed
from tests.deepspeed.sampler_examples import (
    N,
    build,
    custom,
    discrete,
    files,
    flat,
    ramp,
    rich,
    section,
    take,
    truncation,
)
from tests.processes import run_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")

CASES, STEPS, LONG_RUN = 40, 30, 4000
SLICES = [(size, rank, length) for size in (1, 2, 3, 8) for rank in range(size) for length in range(30)]


def schedule(rng, least, most):
    """Return a schedule that never falls, and the table of its function if it is a custom one."""
    kind = rng.choice(["linear", "root", "discrete", "custom"])
    rising = sorted(rng.randint(least, most) for _ in range(5))
    if kind == "custom":
        return custom(least, most), [least, *sorted(rng.choice([*rising, most]) for _ in range(200))][::6]
    if kind == "discrete":
        return discrete([*rising, most], sorted(rng.sample(range(1, STEPS), 5)), most), None
    degree = rng.choice([2, 3, 1.5]) if kind == "root" else None
    return ramp(least, most, rng.randint(1, STEPS), rng.choice([1, 1, 2, 7, 8]), degree), None


def generate(folder, seed):
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    n, metrics, tables = rng.randint(100, 400), {}, {}
    for name in rng.sample("abcd", rng.randint(1, 3)):
        kind, low = (
            rng.choice(["value", "value", "percentile", "percentile", "cut"]),
            rng.choice([0, -30, 900]),
        )
        span = rng.choice([6, 60, 1000])
        values = generator.integers(low, low + span, n)
        values[:2] = low  # so that the first pool is not empty
        if kind == "value":
            keys, ends = (
                files(folder, f"{seed}{name}", values),
                (low + span // 5, low + span - rng.randint(0, 2)),
            )
        elif kind == "percentile":
            keys = files(folder, f"{seed}{name}", values, kind, merge=rng.choice([1, 4]))
            ends = rng.choice([(25, 100), (3, 10), (9, 37)])
        else:
            keys, ends = truncation(), (8, 64)
        pacing, table = schedule(rng, *ends)
        metrics[name] = keys | pacing
        if table:
            tables[name] = table.__getitem__
    return section(metrics, seed=seed, clusters=folder / f"clusters{seed}"), n, tables


def long_run(folder):
    metric = files(folder, "long", np.arange(LONG_RUN), "percentile") | ramp(5, 100, 100, 5)
    return section({"m": metric}, epochs=1, clusters=folder / "clusters")


def observe(cases, long_config, resumed_config):
    """Run DeepSpeed's sampler and scheduler, and return what they did."""
    start_deepspeed()
    from deepspeed.runtime.data_pipeline.curriculum_scheduler import CurriculumScheduler as Scheduler
    from deepspeed.runtime.dataloader import DeepSpeedDataSampler as Sampler

    def make(config, n, batch, accumulation=1):
        return Sampler(config, n, batch, 0, 1, dist.group.WORLD, accumulation, 0)

    seen = types.SimpleNamespace(steps=[], ranges=[], signature=parameters(Sampler))
    seen.methods = {name: parameters(f) for name, f in vars(Sampler).items() if inspect.isfunction(f)}
    for config, n, functions in cases:
        sampler, steps = make(config, n, 8), []
        sampler.set_custom_curriculum_learning_schedule(functions)
        for _ in range(STEPS):
            sampler.get_next_global_batch()
            clusters = [cluster[0].tolist() for cluster in sampler.data_clusters]
            steps.append((dict(sampler.current_difficulties), clusters, sampler.batch))
        seen.steps.append(steps)
        seen.ranges.append(ranges(sampler, config))
    seen.schedules = [difficulties(Scheduler, seed) for seed in range(400)]
    seen.long_run = flat(take(make(long_config, LONG_RUN, 20), LONG_RUN // 20))

    sampler = make(resumed_config, N, 4, 2)
    batches = iter(sampler)
    take(batches, 13)
    seen.state = pickle.dumps(sampler.state_dict())
    seen.after = [
        (batch, sampler.curriculum_step, dict(sampler.current_difficulties))
        for _, batch in zip(range(40), batches, strict=False)
    ]

    seen.slices = []
    for size, sampler.data_parallel_rank, length in SLICES:
        sampler.data_parallel_group = types.SimpleNamespace(size=lambda size=size: size)
        sampler.micro_batch_times_data_parallel_size = 4 * size
        seen.slices.append(sampler.get_start_end_idx(length))
    return seen


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.default) for each in found if each.kind != each.KEYWORD_ONLY]


def ranges(sampler, config):
    found = []
    for name, metric in config["data_sampling"]["curriculum_learning"]["curriculum_metrics"].items():
        if metric["clustering_type"] == "schedule_based":
            least, most = metric["min_difficulty"], metric["max_difficulty"]
            get = getattr(sampler, f"get_sample_based_on_metric_{metric['difficulty_type']}")
            for ids in (get(name, 0, least), get(name, least, most), get(name, least, least + 1)):
                found.append(None if ids is None else (ids.dtype, ids.tolist()))
    return found


def difficulties(kind, seed):
    rng = random.Random(seed)
    least = rng.choice([0, 1, 8, 80, 2.5, -7])
    most, steps = least + rng.choice([0, 10, 99, 100, 2040, 0.7]), rng.choice([1, 7, 50, 100, 10**5])
    config = ramp(least, most, steps, rng.choice([1, 1, 3, 8, 16, 0.5]), rng.choice([None, None, 2, 3, 0.6]))
    scheduler = kind(config)
    chosen = sorted(rng.randint(1, 2 * steps) for _ in range(100))
    return [
        (scheduler.get_difficulty(step), scheduler.update_difficulty(step)) for step in chosen
    ], scheduler.state


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="module")
def cases(folder):
    return [generate(folder, seed) for seed in range(CASES)]


@pytest.fixture(scope="module")
def theirs(folder, cases):
    return run_ranks(1, observe, cases, long_run(folder), rich(folder, clusters=folder / "resumed"))[0]


@pytest.mark.slow
def test_every_method_takes_the_same_arguments(theirs):
    assert parameters(DeepSpeedDataSampler) == theirs.signature
    assert {
        name: parameters(getattr(DeepSpeedDataSampler, name)) for name in theirs.methods
    } == theirs.methods


def test_schedulers_agree_to_the_last_bit(theirs):
    assert [difficulties(CurriculumScheduler, seed) for seed in range(400)] == theirs.schedules


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(CASES))
def test_each_step_draws_from_deepspeeds_pool_and_all_of_it(cases, theirs, backend, seed):
    config, n, functions = cases[seed]
    narrow, wide = (build(config, n, batch, functions=functions) for batch in (8, 3 * n))
    for (expected, clusters, their_batch), few, many in zip(theirs.steps[seed], narrow, wide, strict=False):
        assert list(narrow.current_difficulties.items()) == list(expected.items())
        assert set(many) == set(flat(clusters)) >= {*few, *their_batch}
    assert narrow.curriculum_step == STEPS
    # DeepSpeed can add the hardest few of a percentile again, as a cluster of repeats.
    distinct = [set(ids) for i, ids in enumerate(clusters) if not set(ids) <= set(flat(clusters[:i]))]
    sizes = narrow.data_cluster_sizes
    assert [set(narrow.get_sample_from_cluster(i, size)) for i, size in enumerate(sizes)] == distinct
    assert ranges(narrow, config) == theirs.ranges[seed]


def test_coverage_and_exposure_over_an_epoch_are_deepspeeds(folder, theirs, backend):
    ours = flat(build(long_run(folder), LONG_RUN, 20))
    assert len(set(ours)) == pytest.approx(len(set(theirs.long_run)), rel=0.03)
    quarters = [np.bincount(np.array(ids) * 4 // LONG_RUN) for ids in (ours, theirs.long_run)]
    assert quarters[0] == pytest.approx(quarters[1], abs=100)  # three standard deviations


def test_slices_of_whole_and_partial_micro_batches(theirs):
    ours = [build({}, 9, 4, rank=rank, ranks=size).get_start_end_idx(length) for size, rank, length in SLICES]
    assert ours == theirs.slices


def test_deepspeeds_state_loads_and_carries_on(folder, theirs, backend):
    sampler = build(rich(folder), N, 4, accumulation=2)
    with pytest.warns(UserWarning, match="may come again$"):
        sampler.load_state_dict(pickle.loads(theirs.state))
    assert sampler.batch == theirs.after[0][0]
    for (_, step, expected), _ in zip(theirs.after, sampler, strict=False):
        assert (sampler.curriculum_step, sampler.current_difficulties) == (step, expected)
