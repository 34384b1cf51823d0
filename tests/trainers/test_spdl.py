import functools
import inspect
import math
import warnings

import pytest
import torch

import gpusampler
from gpusampler import DistributedRandomSampler, embed_shuffle
from tests.trainers.recipes import DATASET, EPOCHS, KINDS, STEPS, N, check_unbroken, of_two, run_recipe

pipelines = pytest.importorskip("spdl.pipeline")
theirs = pytest.importorskip("spdl.source")
their_utils = pytest.importorskip("spdl.source.utils")

RANDOM, DETERMINISTIC = "DistributedRandomSampler", "DistributedDeterministicSampler"


def order(seed, rank):
    return list(DistributedRandomSampler(N, seed=seed, **of_two(rank)))


def check_passes(passes, start=0):
    """`passes[rank][i]` must be epoch `start + i` of `embed_shuffle`."""
    assert passes == [[order(epoch, rank) for epoch in range(start, EPOCHS)] for rank in range(2)]
    assert all(sorted(a + b) == list(DATASET) for a, b in zip(*passes, strict=True))
    assert len(set(map(tuple, passes[0]))) == EPOCHS - start


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_pipeline_resumes_from_a_step(backend, kind):
    def run(rank, step):
        return run_recipe("SPDL", kind, ranks=of_two(rank), step=step, load_batch=torch.tensor)

    whole = [run(rank, 0) for rank in range(2)]
    check_unbroken(kind, whole)
    for step in (STEPS + 2, 2 * STEPS):
        assert run(1, step) == whole[1][step:]


@pytest.mark.slow
@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("embed", [embed_shuffle, their_utils.embed_shuffle], ids=["ours", "theirs"])
def test_either_embed_shuffle_reshuffles_each_pipeline(backend, embed, start):
    def through_pipeline(source):
        pipeline = pipelines.PipelineBuilder().add_source(source).add_sink(2).build(num_threads=1)
        with pipeline.auto_stop():
            return list(pipeline)

    sources = [embed(DistributedRandomSampler(N, **of_two(rank)), epoch=start) for rank in range(2)]
    assert len(sources[0]) == N // 2
    check_passes([[through_pipeline(source) for _ in range(start, EPOCHS)] for source in sources], start)


@pytest.mark.parametrize("embed", [embed_shuffle, their_utils.embed_shuffle], ids=["ours", "theirs"])
@pytest.mark.parametrize("stop", [5, N // 2])
def test_either_embed_shuffle_resumes_from_a_state(backend, embed, stop):
    source = embed(sampler := DistributedRandomSampler(N, **of_two(0)), epoch=1)
    iterator = iter(source)
    seen = [next(iterator) for _ in range(stop)]
    resumed = DistributedRandomSampler(N, **of_two(0))
    resumed.load_state_dict(sampler.state_dict())
    start = 1 + stop // len(sampler)
    source = embed(resumed, epoch=start)
    assert seen + [index for _ in range(start, EPOCHS) for index in source] == order(1, 0) + order(2, 0)


def test_our_embed_shuffle_drives_their_sampler_as_theirs_does():
    for shuffle_last in (False, True):
        ours, reference = (
            embed(theirs.DistributedRandomSampler(N, **of_two(0)), shuffle_last=shuffle_last, epoch=3)
            for embed in (embed_shuffle, their_utils.embed_shuffle)
        )
        assert [list(ours) for _ in range(3)] == [list(reference) for _ in range(3)]


def test_our_sampler_meets_their_protocols():
    assert isinstance(DistributedRandomSampler(N), theirs.IterableWithShuffle)
    repeated = their_utils.repeat_source(DistributedRandomSampler(N, **of_two(0)))
    assert [next(repeated) for _ in range(N)] == order(0, 0) + order(1, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("start", "methods"), [(0, ["fork", "fork"]), (1, ["fork", "spawn"])])
def test_a_subprocess_reshuffles_and_resumes_at_an_epoch(monkeypatch, start, methods):
    passes = []
    for rank, method in enumerate(methods):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        seen, options = [], {"mp_context": method, "timeout": 100}
        run_recipe("In a subprocess", None, start=start, options=options, train_step=seen.append)
        passes.append([seen[i : i + N // 2] for i in range(0, len(seen), N // 2)])
    check_passes(passes, start)


def test_a_subprocess_takes_their_embed_shuffle():
    passes = []
    for rank in range(2):
        factory = functools.partial(their_utils.embed_shuffle, DistributedRandomSampler(N, **of_two(rank)))
        source = pipelines.iterate_in_subprocess(factory, mp_context="fork", timeout=100)
        passes.append([list(source) for _ in range(EPOCHS)])
    check_passes(passes)


def test_a_curriculum_in_a_subprocess_resumes_from_a_step():
    def run(rank, step):
        names = {"ranks": of_two(rank), "step": step, "options": {"mp_context": "fork", "timeout": 100}}
        run_recipe("A curriculum in a subprocess", "curriculum", train_step=(seen := []).append, **names)
        return seen

    whole = [run(rank, 0) for rank in range(2)]
    check_unbroken("curriculum", whole)
    for step in (STEPS + 2, 2 * STEPS):
        assert run(1, step) == whole[1][step:]


@pytest.mark.parametrize("name", [RANDOM, DETERMINISTIC])
def test_every_argument_of_theirs_is_ours(name):
    ours = inspect.signature(getattr(gpusampler, name)).parameters
    for key, parameter in inspect.signature(getattr(theirs, name)).parameters.items():
        assert ours[key].kind == parameter.kind
        assert parameter.default in (inspect.Parameter.empty, ours[key].default)


def outcome(library, name, n, arguments):
    """Return the sampler's length and its kinds of warning, or None if it is refused."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return len(getattr(library, name)(n, **arguments)), [each.category for each in caught]
        except ValueError:
            return None


@pytest.mark.parametrize("drop", [True, False])
@pytest.mark.parametrize("name", [RANDOM, DETERMINISTIC])
def test_we_refuse_warn_and_count_as_they_do(backend, name, drop):
    extras = [{}]
    if name == RANDOM:
        bad = [[1, 2], [], [1, -1, 1], [1, math.nan, 1], [1, math.inf, 1], [0, 0, 0]]
        extras = [
            {"num_draws": d, "weights": w} for d in (None, -1, 0, 1, 3, 4) for w in (None, [1, 0, 2], *bad)
        ]
    outcomes = set()
    for n in (-1, 0, 1, 3):
        for rank, world_size in [(0, 1), (1, 2), (3, 4), (0, 0), (0, -1), (-1, 2), (2, 2)]:
            for extra in extras:
                arguments = {
                    "rank": rank,
                    "world_size": world_size,
                    "ddp_drop_last_distributed_round": drop,
                    **extra,
                }
                reference = outcome(theirs, name, n, arguments)
                assert outcome(gpusampler, name, n, arguments) == reference, (n, arguments)
                outcomes.add(reference is None)
    assert outcomes == {True, False}
