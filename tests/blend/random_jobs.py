"""Seeded random jobs with given options, and changes to them. Each function takes a `random.Random`."""

import itertools
import math
from dataclasses import replace

from gpusampler import Blocks, Discrete, Grouped, Linear, Packed, Padded
from tests.blend import model
from tests.blend.model import Cut, Data, Job
from tests.blend.options import OF_A_SOURCE, OPTIONS, options_of, random_options, refused

_TUPLES = list(itertools.product([-1, 2, 10], [3, 20]))


def _numbers(random, count, top):
    return [random.randint(1, top) for _ in range(count)]


def _until(random, count, stretch=1):
    return sorted(random.sample(range(stretch, 30, stretch), count))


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


def _cut(random, documents, windows):
    length = random.randint(2, min(12, sum(documents)))
    return Cut(documents, length, random.choice([0, 0, 1]) if windows else None)


def _data(random, options, cut=None):
    """Return a source with some of the options."""
    own = {name for name in OF_A_SOURCE if name in options and random.random() < 0.6}
    if not cut and (kinds := sorted(own & {"Pieces", "Windows"})):
        documents = (2, *_numbers(random, random.randint(2, 16), 25))
        cut = _cut(random, documents, random.choice(kinds) == "Windows")
    size = len(cut.spans) if cut else random.choice([1, 3, 10, 25, 40, 60])
    lengths = _numbers(random, size, random.choice([3, 12, 20]))
    if "lengths in seconds" in own:
        lengths = [length - random.choice([0, 0.5, 0.1, 0.0625, 0.0004]) for length in lengths]
    labels = _numbers(random, size, random.choice([4, 9])) if random.random() < 0.7 else None
    orders = {"shuffle=False": False, "Blocks": Blocks(random.randint(1, 7), random.randint(1, 4))}
    shuffle = random.choice([order for name, order in orders.items() if name in own] or [True])
    metrics = random.randint(1, 2) if "metrics" in own and shuffle is True else 0
    return Data(
        size,
        ids=_subset(random, size, 0.7) if "ids" in own else None,
        exclude=_subset(random, size, 0) if "exclude" in own else None,
        metrics=tuple(_metric(random, size) for _ in range(metrics)),
        lengths=[len(span) for span in cut.spans] if cut else lengths,
        labels=random.choices(_TUPLES, k=size) if "tuple labels" in own else labels,
        shuffle=shuffle,
        cut=cut,
    )


def _weights(random, names, options, stretch):
    def one():
        return {name: random.choice([0, 1, 1, 2, 3, 7, 0.25, 0.1]) for name in names}

    if "weights that change" in options:
        count = random.randint(1, 6)
        return Discrete([one() for _ in range(count + 1)], _until(random, count, stretch))
    return one() if "weights" in options else None


def _batch_size(random, options, stretch):
    even = random.choice([2, 2, 3, 4]) if "split_batches" in options else 1
    budget = random.choice([15, 24, 40]) + 0.5 * ("max_tokens in seconds" in options)
    limits = {
        "max_samples": random.randint(2, 4) if "max_samples" in options else None,
        "too_long": random.choice(["drop", "alone"]),
    }
    if "Packed" in options:
        rows = random.randint(2, 3) if "rows" in options else 1
        if "rows that warm up" in options:
            rows = Discrete(_numbers(random, 3, 3), _until(random, 2, stretch))
        return Packed(budget, rows=rows, mix_lengths="mix_lengths" in options, **limits)
    if "Padded" in options:
        return Padded(budget, multiple_of=4 if "multiple_of" in options else 1, **limits)
    flags = {name: name in options for name in ("distinct", "equal_labels")}
    if "size by label" in options:
        return Grouped({label: random.randint(1, 3) * even for label in [*range(1, 10), *_TUPLES]}, **flags)
    if "Grouped" in options:
        size, groups = random.choice([(even, 1), (1, even)])
        return Grouped(size * random.randint(1, 3), groups * random.randint(1, 3), **flags)
    sizes = [each * even * (1 + ("repeats" in options)) for each in _numbers(random, 3, 4)]
    return Discrete(sizes, _until(random, 2, stretch)) if "ramp" in options else sizes[0]


def _arguments(random, names, options):
    stretch = random.randint(2, 4) if "balance in stretches" in options else 1
    return {
        "weights": _weights(random, names, options, stretch),
        "batch_size": _batch_size(random, options, stretch),
        "batches": random.choice([1, 2, 3, 4, 4, 6]),
        "repeats": 1 + ("repeats" in options),
        "temperature": 2.5 if "temperature" in options else 1.0,
        "steps_per_epoch": random.choice([1, 5, 100]) if "steps_per_epoch" in options else None,
        "split_batches": "split_batches" in options,
        "exact_epochs": "exact_epochs" in options,
        "balance": stretch if options & {"balance", "balance in stretches"} else None,
    }


def _has_data(job):
    """Say whether the sources have what the other arguments ask of them, by docs/data-sampler.md."""
    job = job.in_ints
    for data in job.sources.values():
        kept = model.kept(data, job.budget)
        labels = {data.labels[i] for i in kept} if data.labels else kept
        if len(labels) < (job.rule.groups if job.distinct else 1):
            return False
        if data.metrics and data.shuffle is not True:
            return False
        if isinstance(getattr(job.rule, "size", None), dict) and not data.labels:
            return False
    firsts = {
        name: min(model.first_steps(data, job.budget, job.balance).values())
        for name, data in job.sources.items()
    }
    for step in range(34):
        weights = model.at(job.weights, step) or dict.fromkeys(firsts, 1)
        if not any(weights.values()) or any(w and firsts[name] > step for name, w in weights.items()):
            return False
    return max(firsts.values()) < math.inf


def random_job(random, options):
    """Return a job with just these options. Nothing but a pair of them can be wrong with it."""
    while True:
        sources = {name: _data(random, options) for name in ["web", "é", "c", "d"][: random.randint(1, 4)]}
        seed = random.choice([0, random.getrandbits(64)])
        job = Job(sources, seed=seed, **_arguments(random, sources, options))
        if options_of(job) == options and _has_data(job):
            return job


def _grown(random, data):
    more = random.randint(1, 15)
    lengths = data.lengths + _numbers(random, more, 12)
    if cut := data.cut and replace(data.cut, documents=(*data.cut.documents, *_numbers(random, 3, 25))):
        lengths = [len(span) for span in cut.spans]
        more = len(lengths) - data.size
    return replace(
        data,
        size=data.size + more,
        ids=data.ids and data.ids + random.sample(range(data.size, data.size + more), more),
        metrics=tuple((values + _numbers(random, more, 20), *rest) for values, *rest in data.metrics),
        lengths=lengths,
        labels=data.labels and data.labels + random.choices(data.labels, k=more),
        cut=cut,
    )


def _edited(random, data, options):
    edits = [
        lambda: _grown(random, data),
        lambda: _grown(random, data),
        lambda: replace(data, ids=_subset(random, data.size, 0.6)),
        lambda: replace(data, exclude=_subset(random, data.size, 0)),
        lambda: replace(data, metrics=(_metric(random, data.size),)),
        lambda: replace(data, metrics=tuple((v, _schedule(random, by), by) for v, _, by in data.metrics)),
        lambda: replace(data, metrics=()),
        lambda: replace(data, shuffle=random.choice([True, False, Blocks(3, 2)])),
        lambda: replace(data, labels=_numbers(random, data.size, 9)),
    ]
    if data.cut:
        cut = _cut(random, data.cut.documents, data.cut.overlap is not None)
        return random.choice([*edits, *[lambda: _data(random, options, cut)] * 8])()
    return random.choice([*edits, lambda: replace(data, lengths=_numbers(random, data.size, 12))])()


def _edit(random, job, among):
    options, names, kind = options_of(job), list(job.sources), random.random()
    if kind < 0.5:
        name = random.choice(names)
        return {"sources": {**job.sources, name: _edited(random, job.sources[name], options)}}
    if kind < 0.58:
        sources = list(job.sources.items())
        sources.insert(random.randint(0, len(names)), (f"s{len(names)}", _data(random, options)))
        return {
            "sources": dict(sources),
            "weights": _weights(random, dict(sources), options, job.balance or 1),
        }
    if kind < 0.65:
        return {"sources": {name: job.sources[name] for name in random.sample(names, len(names))}}
    of_sources = options & OF_A_SOURCE.keys() - {"tuple labels"}
    if kind < 0.8:
        return _arguments(random, names, random_options(random, of_sources, among))
    one = random.choice(["weights", "batch_size", "batches", "balance", "exact_epochs", "split_batches"])
    other = {
        "balance": random.choice([None, 1]),
        "exact_epochs": not job.exact_epochs,
        "split_batches": False,
    }
    if one == "weights":
        return {
            one: _weights(random, names, {random.choice([one, "weights that change", ""])}, job.balance or 1)
        }
    new = other[one] if one in other else _batch_size(random, options, job.balance or 1)
    return {one: random.randint(1, 4) if one == "batches" else new} if kind < 0.96 else {}


def changed(random, job, among=OPTIONS):
    """Return the job after one change."""
    while True:
        new = replace(job, **_edit(random, job, among))
        options = options_of(new)
        if options <= set(among) and not refused(options) and _has_data(new):
            return new
