"""Runs the code blocks of the pages on trainers, on a small dataset whose samples are their own ids."""

import functools
import re

from gpusampler import CurriculumSampler, DistributedRandomSampler, Linear, Metric
from tests.processes import ROOT

N, GLOBAL_BATCH, EPOCHS = 72, 12, 3
STEPS = N // GLOBAL_BATCH
DATASET = range(N)
LENGTHS = [1 + 7 * i % N for i in DATASET]
RAMP = Linear(24, N, STEPS)  # Every sample is eligible from the second epoch on.
KINDS = ["random", "curriculum"]
PAGES = [ROOT / "docs" / name for name in ("trainers.md", "hugging-face.md")]


def make_sampler(kind, batch_size, accumulation=1, **ranks):
    if kind == "random":
        return DistributedRandomSampler(N, seed=5, **ranks).batched(batch_size)
    metric = Metric(LENGTHS, RAMP)
    return CurriculumSampler(metric, batch_size=batch_size, grad_accum_steps=accumulation, seed=5, **ranks)


@functools.cache
def recipe(heading):
    """Compile the first block under a heading, so that a traceback shows the page's own lines."""
    for page in PAGES:
        text = page.read_text()
        if found := re.search(rf"^#+ {re.escape(heading)}\n.*?^```python\n(.*?)^```", text, re.M | re.S):
            return compile("\n" * text.count("\n", 0, found.start(1)) + found[1], page, "exec")
    raise LookupError(heading)


def run_recipe(heading, kind, *, ranks=None, accumulation=1, **names):
    """Run a recipe with the names that it leaves to the reader, and return the batches it trained on."""
    seen = []
    namespace = {
        "dataset": DATASET,
        "epochs": EPOCHS,
        "batch_size": GLOBAL_BATCH // 2 // accumulation,
        "options": {},
        "checkpoint": None,
        "make_sampler": lambda _, *sizes: make_sampler(kind, *sizes, **(ranks or {})),
        "grad_accum_steps": accumulation,
        "train_step": lambda batch: seen.append(batch.tolist()),
        **names,
    }
    exec(recipe(heading), namespace)
    namespace.clear()  # Workers that are left to the garbage collector take seconds to stop.
    return seen


def of_two(rank):
    return {"rank": rank, "world_size": 2}


def flat(batches):
    return [index for batch in batches for index in batch]


def expected(kind, rank=0, world_size=2, accumulation=1):
    """Return a rank's batches of all epochs, from a sampler that no framework has touched."""
    batch_size = GLOBAL_BATCH // world_size // accumulation
    sampler, batches = make_sampler(kind, batch_size, accumulation, rank=rank, world_size=world_size), []
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        batches += sampler
    return batches


def check_unbroken(kind, runs, accumulation=1):
    """Check the batches that each rank trained on in a whole run."""
    length = STEPS * accumulation
    assert [len(run) for run in runs] == [EPOCHS * length] * len(runs)
    together = [flat(batches) for batches in zip(*runs, strict=True)]
    epochs = [flat(together[e * length : (e + 1) * length]) for e in range(EPOCHS)]
    assert len({tuple(epoch) for epoch in epochs}) == EPOCHS
    for epoch in epochs[kind == "curriculum" :]:
        assert sorted(epoch) == list(DATASET)
    if kind == "curriculum":
        for i, batch in enumerate(together):
            assert max(LENGTHS[index] for index in batch) <= RAMP(i // accumulation)
    assert runs == [expected(kind, rank, len(runs), accumulation) for rank in range(len(runs))]
