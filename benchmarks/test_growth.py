"""How the costs of mixtures and curricula grow with the job, on the native backend."""

import collections
import itertools
import math

import numpy as np

from benchmarks.figures import note, once, seconds
from gpusampler import CurriculumSampler, Linear, Metric, MixtureSampler

BATCH = 1024
SOURCES = 8


def moving_weights(step):
    return [1 + 0.1 * math.sin(step + source) for source in range(SOURCES)]


def feedback_mixture():
    return MixtureSampler([1000] * SOURCES, moving_weights, batch_size=8, steps_per_epoch=10**6, device="cpu")


def resumer(step):
    """Return a function that resumes that mixture from its state at a step, and draws a batch."""
    history = [weight for each in range(step) for weight in moving_weights(each)]
    state = feedback_mixture().state_dict() | {"position": 8 * step, "feedback_known": step}
    state |= {"feedback_steps": list(range(step)), "feedback_values": history}

    def resume():
        sampler = feedback_mixture()
        sampler.load_state_dict(state)
        next(batches := iter(sampler))
        return batches

    return resume


def test_a_mixture_with_feedback(benchmark, measure, scaled, rounds):
    row = "Resume a mixture whose weights changed at each of 100,000 steps"
    late = measure(row, "native", resumer(scaled(100_000)), rounds=3, budget=2)
    works = [
        lambda batches=batches: collections.deque(itertools.islice(batches, scaled(200)), 0)
        for batches in (resumer(scaled(1000))(), late)
    ]
    first, last = seconds(works, rounds(5))
    note(benchmark, "A step of such a mixture, at step 100,000 over 1,000", last / first, "x", at_most=1.3)


def test_many_classes(measure, scaled):
    classes = scaled(60_000)
    labels = np.random.default_rng(0).permutation(scaled(10**6)) % classes

    def first_batch():
        return next(iter(MixtureSampler.from_labels(labels, batch_size=BATCH)))

    row = "One class of `from_labels`, to the first batch, with 10^6 labels in 60,000 classes"
    assert len(measure(row, "native", first_batch, budget=4e-6, per=classes)) == BATCH


def test_a_seek_through_many_stages(benchmark, scaled, rounds):
    """Each step is a stage that admits 16 more samples."""

    def builder(stages):
        metric = Metric(np.arange(16 * stages), Linear(15, 16 * stages - 1, stages, increment=1))
        return lambda: (CurriculumSampler(metric, batch_size=BATCH, device="cpu"), stages)

    def seek(built):
        sampler, stages = built
        sampler.seek(stages - 1)
        next(iter(sampler))

    setups = [builder(scaled(stages)) for stages in (6000, 60_000)]
    few, many = once(benchmark, lambda: seconds([seek, seek], rounds(2), setups))
    note(benchmark, "A `CurriculumSampler` seeks through 60,000 stages", many, " s")
    note(benchmark, "Growth of that seek, from 6,000 stages", many / few, "x", at_most=13)
