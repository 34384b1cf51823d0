"""One batch sampler for each path through the device code, and the batches that the CPU gives for it."""

import functools
import itertools

import numpy as np

import gpusampler as gs

N = 6000
RANK = {"rank": 1, "world_size": 2}
_RANDOM = np.random.default_rng(0)
LENGTHS = _RANDOM.integers(0, 64, N).astype(np.int16)
RARITY = _RANDOM.normal(size=N).astype(np.float32)
WEIGHTS = _RANDOM.lognormal(size=N)
FAINT = np.ldexp(WEIGHTS, 10 * LENGTHS.astype(np.int32) - 400)
RISING = gs.Linear(4, 63, 80, increment=6)
FALLING = gs.Discrete([20, 40, 10, 30, 63], [9, 20, 33, 50])


def feedback(step):
    return (8, 30, 12, 50)[min(step // 7, 3)]


def _random(given, weights=None, **options):
    weights = None if weights is None else given(weights)
    return gs.DistributedRandomSampler(N, weights=weights, seed=3, **RANK, **options).batched(32)


def _curriculum(given, schedule, weights=None, rarity=False, **options):
    metrics = {"length": gs.Metric(given(LENGTHS), schedule)}
    if rarity:
        metrics["rarity"] = gs.Metric(given(RARITY), gs.Linear(20, 100, 60, increment=10), by="percentile")
    weights = None if weights is None else given(weights)
    return gs.CurriculumSampler(metrics, weights=weights, batch_size=32, seed=3, **RANK, **options)


def _blend(given, batch_size=32, exclude=3, **options):
    metric = gs.Metric(given(RARITY), gs.Linear(20, 100, 60, increment=10), by="percentile")
    lengths = given(LENGTHS + 1)
    sources = [gs.Source(N, metrics=metric, exclude=given(np.arange(0, N, exclude)), lengths=lengths)]
    sources += (
        [gs.Source(N, lengths=lengths)] if batch_size != 32 else [gs.Source(500, shuffle=gs.Blocks(10, 3))]
    )
    weights = gs.Discrete([[1, 2], [3, 1]], [25])
    return gs.DataSampler(sources, weights, batch_size=batch_size, seed=3, **RANK, **options)


def _taken_over(given, **options):
    """The skip leaves seen samples to mark, though the step is still 0."""
    return _blend(given, exclude=5, **options).continue_from(_blend(given, **options), skip=9)


def _grouped(given, rule, **options):
    source = gs.Source(N, labels=given(LENGTHS))
    return gs.DataSampler([source, 300], batch_size=rule, seed=3, **RANK, **options)


def _measured(given, batch_size, **options):
    source = gs.Source(N, lengths=given(LENGTHS + 1))
    return gs.DataSampler(source, batch_size=batch_size, grad_accum_steps=2, seed=3, **RANK, **options)


_BUILDERS = {
    "in_order": lambda given, **options: gs.DistributedDeterministicSampler(N, **RANK, **options).batched(32),
    "shuffle": _random,
    "weighted": functools.partial(_random, weights=WEIGHTS),
    "weighted_shuffle": functools.partial(_random, weights=WEIGHTS, replacement=False),
    "rising": functools.partial(_curriculum, schedule=RISING, rarity=True),
    "unseen_first": functools.partial(_curriculum, schedule=RISING, unseen_first=True),
    "falling": functools.partial(_curriculum, schedule=FALLING, rarity=True),
    "rising_weighted": functools.partial(_curriculum, schedule=RISING, weights=WEIGHTS),
    "falling_weighted": functools.partial(_curriculum, schedule=FALLING, weights=WEIGHTS),
    "faint_weights": functools.partial(_curriculum, schedule=RISING, weights=FAINT),
    "mixture": lambda given, **options: gs.MixtureSampler(
        [10, 900, 5090], gs.Discrete([[1, 0, 2], [3, 3, 1]], [25]), batch_size=32, **RANK, **options
    ),
    "labels": lambda given, **options: gs.MixtureSampler.from_labels(
        given(LENGTHS), batch_size=32, **RANK, **options
    ),
    "blend": _blend,
    "taken_over": _taken_over,
    "packed": functools.partial(_blend, batch_size=gs.Packed(1024)),
    "distinct": functools.partial(_grouped, rule=gs.Grouped(2, 16, distinct=True)),
    "split": functools.partial(_grouped, rule=gs.Grouped(2, 32, distinct=True), split_batches=True),
    "balance": functools.partial(_measured, batch_size=32, balance=4),
    "balance_packed": functools.partial(_measured, batch_size=gs.Packed(512, rows=2), balance=4),
    "exact": functools.partial(_measured, batch_size=32, exact_epochs=True),
    "feedback": functools.partial(_curriculum, schedule=feedback),
    "rates": lambda given, **options: gs.RateSampler(
        N, rates=given(WEIGHTS / 4), batch_size=32, repeats=2, steps_per_epoch=200, **{**RANK, **options}
    ),
    "priority": lambda given, **options: gs.PrioritySampler(
        given(WEIGHTS), batch_size=32, steps_per_epoch=20, seed=3, **options
    ),
}
NAMES = list(_BUILDERS)
READ_AHEAD = [name for name in NAMES if name not in ("feedback", "priority", "rates")]
# Packed waits for its sizes, and rates for those of its laps.
NEVER_WAIT = [name for name in NAMES if name not in ("feedback", "packed", "balance_packed", "rates")]


def build(name, given=np.asarray, **options):
    """`given` turns each NumPy array into the input that the sampler gets."""
    return _BUILDERS[name](given, **options)


@functools.cache
def expected(name):
    return list(build(name, device="cpu"))


def lists(tensors, count=None):
    """Fetch all the tensors before reading any, so that each must outlast the later ones."""
    return [tensor.tolist() for tensor in list(itertools.islice(tensors, count))]
