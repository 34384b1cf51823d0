"""Small samplers of every kind, and ways to read them."""

import itertools
import warnings

import numpy as np

from gpusampler import (
    CurriculumSampler,
    DataSampler,
    Discrete,
    DistributedDeterministicSampler,
    DistributedRandomSampler,
    Linear,
    Metric,
    MixtureSampler,
    Packed,
    PrioritySampler,
    Source,
)

N = 120
VALUES = np.arange(N) * 37 % 50
WEIGHTS = np.arange(N) % 7 + 0.5


def rising(step):
    return 5 + 11 * (step // 4)


def _stepped(make):
    """Keep the global batch at 12, so that an epoch has 10 steps on any world size."""
    return lambda world_size=1, rank=0, **options: make(
        **{"batch_size": 12 // world_size, "rank": rank, "world_size": world_size, **options}
    )


def _index(make):
    return lambda world_size=1, rank=0, **options: make(rank=rank, world_size=world_size, **options)


INDEX = {
    "shuffle": _index(lambda **options: DistributedRandomSampler(N, **options)),
    "weighted": _index(lambda **options: DistributedRandomSampler(N, weights=WEIGHTS, **options)),
    "in order": _index(lambda **options: DistributedDeterministicSampler(N, **options)),
}
SCHEDULED = {
    "curriculum": _stepped(lambda **options: CurriculumSampler(Metric(VALUES, Linear(5, 49, 14)), **options)),
    "falling": _stepped(
        lambda **options: CurriculumSampler(
            Metric(VALUES, Linear(100, 20, 14, increment=20), by="percentile"), weights=WEIGHTS, **options
        )
    ),
    "feedback": _stepped(lambda **options: CurriculumSampler(Metric(VALUES, rising), **options)),
    "mixture": _stepped(lambda **options: MixtureSampler([10, 80, 30], [2, 1, 1], **options)),
    "labels": _stepped(lambda **options: MixtureSampler.from_labels(VALUES // 20, **options)),
}
STEPPED = {**SCHEDULED, "priority": _stepped(lambda **options: PrioritySampler(WEIGHTS, **options))}
ALL = {**INDEX, **STEPPED}


def _blend(exclude=(), **options):
    first = Source(
        90, lengths=VALUES[:90] + 1, exclude=exclude, metrics=Metric(VALUES[:90], Linear(9, 49, 4))
    )
    sources = [first, Source(30, lengths=VALUES[90:] + 1)]
    return DataSampler(sources, Discrete([[2, 1], [1, 1]], [13]), **{"steps_per_epoch": 10, **options})


def _packed(world_size=1, rank=0):
    options = {"rank": rank, "world_size": world_size, "grad_accum_steps": 6 // world_size}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "batches fill only")
        return _blend(batch_size=Packed(100), **options)


BLENDS = {
    "blend": _stepped(_blend),
    "packed": _packed,
    "marked": _stepped(lambda **options: _blend([0, 2], **options).continue_from(_blend(**options), skip=1)),
}
"""Their states differ from those of `ALL`, and have tests of their own."""
WITH_BLENDS = {**ALL, **BLENDS}


def take(iterable, count):
    return list(itertools.islice(iterable, count))


def flat(batches):
    return [index for batch in batches for index in (batch if isinstance(batch, list) else [batch])]


def epochs(sampler, count):
    """Return all items of the next few passes."""
    return [item for _ in range(count) for item in sampler]


def interleave(by_rank):
    """Return the global stream, given each rank's items."""
    return flat(item for items in itertools.zip_longest(*by_rank) for item in items if item is not None)
