"""Real samplers for the model's jobs, and seeded random jobs and changes."""

import dataclasses
import itertools
import json
import math

from gpusampler import Blocks, DataSampler, Discrete, Grouped, Linear, Metric, Packed, Padded, Source
from tests.blend import model
from tests.blend.model import Data, Job


def build(job, world_size=1, rank=0, **options):
    sources = {
        name: Source(
            data.size,
            ids=data.ids,
            exclude=data.exclude,
            metrics={f"m{i}": Metric(v, s, by=by) for i, (v, s, by) in enumerate(data.metrics)} or None,
            lengths=data.lengths,
            labels=data.labels,
            shuffle=data.shuffle,
        )
        for name, data in job.sources.items()
    }
    return DataSampler(
        sources,
        job.weights,
        batch_size=job.batch_size,
        temperature=job.temperature,
        repeats=job.repeats,
        grad_accum_steps=job.batches // world_size,
        rank=rank,
        world_size=world_size,
        **{"seed": job.seed, **options},
    )


def saved(holder):
    return json.loads(json.dumps(holder.state_dict()))


def endless(sampler):
    """Iterate over one pass after another."""
    return itertools.chain.from_iterable(itertools.repeat(sampler))


def steps(sampler, start, stop):
    return [sampler.batch_at(step).tolist() for step in range(start, stop)]


# Random jobs. Each function takes a `random.Random`.

KINDS = ["count", "count", "packed", "padded", "grouped"]


def _numbers(random, count, top):
    return [random.randint(1, top) for _ in range(count)]


def _until(random, count):
    return sorted(random.sample(range(1, 30), count))


def _schedule(random, by):
    top = 100 if by == "percentile" else 20
    end = random.choice([top, top, top * 4 // 5])
    if random.random() < 0.5:
        return Linear(top // 4, end, random.randint(2, 30), increment=top // 20)
    count = random.randint(1, 5)
    return Discrete([*sorted(random.randint(0, end) for _ in range(count)), end], _until(random, count))


def _metric(random, size):
    by = random.choice(["value", "percentile"])
    return _numbers(random, size, 20), _schedule(random, by), by


def _subset(random, size, least):
    return random.sample(range(size), random.randint(int(size * least), int(size * (least + 0.3))))


def random_data(random, kind):
    size = random.choice([1, 3, 10, 25, 40, 60])
    shuffle = True
    if kind == "count":
        shuffle = random.choice([True, True, True, False, Blocks(random.randint(1, 7), random.randint(1, 4))])
    metrics = random.choice([0, 1, 1, 2]) if shuffle is True and kind != "grouped" else 0
    return Data(
        size,
        ids=_subset(random, size, 0.7) if random.random() < 0.3 else None,
        exclude=_subset(random, size, 0) if random.random() < 0.3 else None,
        metrics=tuple(_metric(random, size) for _ in range(metrics)),
        lengths=_numbers(random, size, random.choice([3, 12, 20])),
        labels=_numbers(random, size, 4) if random.random() < 0.7 else None,
        shuffle=shuffle,
    )


def _weights(random, names):
    def one():
        return {name: random.choice([0, 1, 1, 2, 3, 7, 0.25, 0.1]) for name in names}

    count = random.randint(1, 6)
    return random.choice([None, one(), Discrete([one() for _ in range(count + 1)], _until(random, count))])


def _batching(random, kind):
    batches, repeats = random.choice([1, 2, 3, 4]), 1
    limits = {"max_samples": random.choice([None, None, 3]), "too_long": random.choice(["drop", "alone"])}
    if kind == "packed":
        size = Packed(random.choice([15, 24, 40]), **limits)
    elif kind == "padded":
        size = Padded(random.choice([15, 24, 40]), multiple_of=random.choice([1, 1, 4]), **limits)
    elif kind == "grouped":
        size = Grouped(random.randint(1, 4), random.randint(1, 2))
    else:
        repeats = random.choice([1, 1, 2])
        sizes = [each * repeats for each in _numbers(random, 3, 4)]
        size = random.choice([sizes[0], Discrete(sizes, _until(random, 2))])
    return {"batch_size": size, "batches": batches, "repeats": repeats}


def kind_of(job):
    return type(job.rule).__name__.lower() if job.rule else "count"


def is_valid(job, step=0):
    """Say whether a job may be built, by the rules of docs/data-sampler.md."""
    for data in job.sources.values():
        plain = data.shuffle is True
        if (data.metrics and (not plain or kind_of(job) == "grouped")) or (job.rule and not plain):
            return False
        if not model.kept(data, job.budget):
            return False
    firsts = {name: min(model.first_steps(data, job.budget).values()) for name, data in job.sources.items()}
    for step in range(31):
        weights = model.at(job.weights, step) or dict.fromkeys(firsts, 1)
        if not any(weights.values()) or any(w and firsts[name] > step for name, w in weights.items()):
            return False
    return max(firsts.values()) < math.inf


def random_job(random, kind):
    while True:
        sources = {name: random_data(random, kind) for name in ["web", "é", "c", "d"][: random.randint(1, 4)]}
        job = Job(
            sources,
            _weights(random, sources),
            temperature=random.choice([1.0, 1.0, 2.5]),
            seed=random.choice([0, random.getrandbits(64)]),
            **_batching(random, kind),
        )
        if is_valid(job):
            return job


def _grown(random, data):
    more = random.randint(1, 15)
    new = range(data.size, data.size + more)
    return dataclasses.replace(
        data,
        size=data.size + more,
        ids=data.ids and data.ids + random.sample(new, more),
        metrics=tuple((values + _numbers(random, more, 20), *rest) for values, *rest in data.metrics),
        lengths=data.lengths + _numbers(random, more, 12),
        labels=data.labels and data.labels + _numbers(random, more, 4),
    )


def _edit_source(random, job, change):
    name = random.choice(list(job.sources))
    data, replace = job.sources[name], dataclasses.replace
    edits = {
        "grow": lambda: _grown(random, data),
        "ids": lambda: replace(data, ids=_subset(random, data.size, 0.6)),
        "exclude": lambda: replace(data, exclude=_subset(random, data.size, 0)),
        "scores": lambda: replace(data, metrics=(_metric(random, data.size),)),
        "pace": lambda: replace(
            data, metrics=tuple((v, _schedule(random, by), by) for v, _, by in data.metrics)
        ),
        "no metrics": lambda: replace(data, metrics=()),
        "lengths": lambda: replace(data, lengths=_numbers(random, data.size, 12)),
        "shuffle": lambda: replace(data, shuffle=random.choice([True, False, Blocks(3, 2)])),
    }
    return {"sources": {**job.sources, name: edits[change]()}}


OF_A_SOURCE = ["grow", "grow", "ids", "exclude", "scores", "pace", "no metrics", "lengths", "shuffle"]
CHANGES = [*OF_A_SOURCE, "nothing", "weights", "batch", "rule", "new source", "order"]


def changed(random, job):
    """Return the job after one change."""
    while True:
        change, names = random.choice(CHANGES), list(job.sources)
        if change in OF_A_SOURCE:
            edit = _edit_source(random, job, change)
        elif change == "new source":
            sources = list(job.sources.items())
            sources.insert(
                random.randint(0, len(names)), (f"s{len(names)}", random_data(random, kind_of(job)))
            )
            edit = {"sources": dict(sources), "weights": _weights(random, dict(sources))}
        else:
            edit = {
                "nothing": {},
                "weights": {"weights": _weights(random, names)},
                "batch": _batching(random, kind_of(job)),
                "rule": _batching(random, random.choice(KINDS)),
                "order": {"sources": {name: job.sources[name] for name in random.sample(names, len(names))}},
            }[change]
        if is_valid(new := dataclasses.replace(job, **edit)):
            return new
