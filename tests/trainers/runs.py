"""Tiny runs for killing and resuming in every framework, and a way to test them on one pair of ranks."""

import contextlib
import functools
import gc
import importlib.util
import json
import os
import traceback
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist

from gpusampler import (
    CurriculumSampler,
    DataSampler,
    DistributedRandomSampler,
    Linear,
    Metric,
    MixtureSampler,
    Packed,
    Source,
)
from tests.processes import run_ranks
from tests.trainers.recipes import recipe

N, BATCH, ACCUMULATION, EPOCHS = 24, 2, 2, 2
STEPS = N // (2 * BATCH * ACCUMULATION)
"""In an epoch on two ranks."""
BATCHES = STEPS * ACCUMULATION
LENGTHS = [1 + 7 * i % N for i in range(N)]
WORKERS = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
KINDS = ["shuffle", "curriculum", "mixture", "feedback", "blend", "packed"]
EACH_SETUP = [(kind, workers) for kind in KINDS for workers in (0, 2)]
SAVED, SAVED_AFTER = Path(__file__).parent / "saved", 4
"""What release 0.2.0 wrote on two ranks after so many batches, and its runs' batches. Never re-pin it."""


def saved_run(kind):
    return json.loads((SAVED / "runs.json").read_text())[kind]


def blend(weights, **options):
    return DataSampler([Source(15, metrics=Metric(LENGTHS[:15], Linear(8, N, 4))), 9], weights, **options)


class Run:
    """The batches that one rank has trained on, those before the resume included, and its checkpoints."""

    def __init__(self, kind, folder=None, seen=(), **ranks):
        self.kind, self.folder, self.seen, self._ranks = kind, folder, list(seen), ranks
        self.saved = []
        """Pairs of a number of batches and the checkpoint after them."""

    def make_sampler(self, dataset=range(N), batch_size=BATCH, grad_accum_steps=ACCUMULATION):
        if self.kind == "shuffle":
            return DistributedRandomSampler(len(dataset), seed=5, **self._ranks).batched(batch_size)
        sizes = {"batch_size": batch_size, "grad_accum_steps": grad_accum_steps, "seed": 5, **self._ranks}
        if self.kind == "mixture":
            return MixtureSampler([len(dataset) - 9, 9], [1, 2], **sizes)
        if self.kind == "blend":
            return blend([1, 2], **sizes)
        if self.kind == "packed":
            source = Source(N, lengths=[2 + length % 5 for length in LENGTHS])
            return DataSampler(
                source, steps_per_epoch=STEPS, **{**sizes, "batch_size": Packed(6 * batch_size)}
            )
        schedule = self._feedback if self.kind == "feedback" else Linear(8, N, 4)
        return CurriculumSampler(Metric(LENGTHS[: len(dataset)], schedule), **sizes)

    def _feedback(self, step):
        """Like a loss, the answer depends on when it is asked for, so only a saved history repeats it."""
        return 8 + (5 * len(self.seen) + step) % 16

    def train_step(self, batch):
        self.seen.append(batch.tolist())

    def save(self, checkpoint):
        self.saved.append((len(self.seen), checkpoint))
        return checkpoint

    def new_path(self):
        return self.save(self.folder / f"{len(self.saved)}.ckpt")

    def follow(self, heading, checkpoint=None, **names):
        """Run a recipe of docs/trainers.md."""
        own = {name: getattr(self, name) for name in ("make_sampler", "train_step", "save", "new_path")}
        sizes = {"epochs": EPOCHS, "batch_size": BATCH, "grad_accum_steps": ACCUMULATION}
        namespace = {"dataset": range(N), "options": {}, "checkpoint": checkpoint, **own, **sizes, **names}
        exec(recipe(heading), namespace)
        namespace.clear()  # Workers that are left to the garbage collector take seconds to stop.
        return self


def bare(sampler, epochs=EPOCHS):
    """Return the batches of a sampler that no loader and no framework has touched."""
    return [batch for epoch in range(epochs) for batch in (sampler.set_epoch(epoch) or sampler)]


def expected(kind, epochs=EPOCHS, **ranks):
    return bare(Run(kind, **ranks).make_sampler(), epochs)


def check_resumes(train, kind, folder, every=1, finished=True, **ranks):
    """Check an unbroken `train(run, checkpoint)`, and that resumes from its checkpoints see the same.

    `every` thins the checkpoints out, to other ones for each kind. `finished` keeps that of the run's end.
    """
    whole = Run(kind, folder / "whole", **ranks)
    train(whole, None)
    assert len(whole.seen) == EPOCHS * BATCHES
    assert kind == "feedback" or whole.seen == expected(kind, **ranks)
    assert len(whole.saved) >= EPOCHS * STEPS
    for done, checkpoint in whole.saved[KINDS.index(kind) % every : None if finished else -1 : every]:
        if dist.is_initialized():
            dist.barrier()
        resumed = Run(kind, folder / "resumed", whole.seen[:done], **ranks)
        train(resumed, checkpoint)
        assert resumed.seen == whole.seen, f"resumed from {checkpoint}, after {done} batches"


def check_takeover(train, state_in, folder, **ranks):
    """Check that a run goes on through `continue_from` with epochs of another length, and resumes again.

    `train(run, checkpoint, steps, epochs)` stops at either limit, and `state_in` reads a checkpoint.
    """

    def changed(steps_per_epoch, *_):
        sizes = {"batch_size": BATCH, "grad_accum_steps": ACCUMULATION, "steps_per_epoch": steps_per_epoch}
        return blend([3, 1], **sizes, **ranks)

    train(first := Run("blend", folder / "whole", **ranks), None, 2 * STEPS, 2)
    for step, steps_per_epoch in ((2, 2), (2, 8), (STEPS, 4)):
        checkpoint = dict(first.saved)[step * ACCUMULATION]
        new = changed(steps_per_epoch).continue_from(first.make_sampler(), step)
        truth = [batch for _ in range(new.epoch, 8 // steps_per_epoch) for batch in new]
        assert len(truth) == (8 - step) * ACCUMULATION
        assert truth[:2] != first.seen[step * ACCUMULATION :][:2]

        second, state = Run(None, folder / str(steps_per_epoch) / "whole"), state_in(checkpoint)
        second.make_sampler = lambda *_, n=steps_per_epoch, state=state: changed(n).continue_from(state)
        train(second, checkpoint, 8, 8 // steps_per_epoch)
        assert second.seen == truth

        done, checkpoint = second.saved[1]
        third = Run(None, folder / "resumed", truth[:done])
        third.make_sampler = (
            second.make_sampler if step == STEPS else functools.partial(changed, steps_per_epoch)
        )
        train(third, checkpoint, 8, 8 // steps_per_epoch)
        assert third.seen == truth


def state_by_recipe(heading, checkpoint):
    exec(recipe(heading), names := {"checkpoint": checkpoint})
    return names["state"]


def needs(*packages):
    """Return the marks of a module whose ranks import these packages. This process need not."""
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return [pytest.mark.slow, pytest.mark.skipif(bool(missing), reason=f"needs {missing}")]


@contextlib.contextmanager
def refused(kind, pattern):
    """Do what `pytest.raises` does, and keep no traceback, which would keep loaders alive."""
    with pytest.raises(kind, match=pattern) as caught:
        yield
    traceback.clear_frames(caught.tb)


def on_two_ranks(*cases):
    """Make a test of `body(folder, *case)`, which the fixture `outcomes` runs on both of two gloo ranks.

    Frameworks take seconds to import, so all such tests of a module share one pair of processes.
    """

    def decorate(body):
        @pytest.mark.parametrize("case", cases or [()], ids=lambda case: "-".join(map(str, case)) or "ranks")
        def test(request, outcomes, case):
            for rank, failure in enumerate(each[request.node.name] for each in outcomes):
                assert failure is None, f"on rank {rank}:\n{failure}"

        test.body = body
        return test

    return decorate


def run_module(request, folder):
    """Run the chosen tests `on_two_ranks` of a module, and return each rank's failures by test."""
    chosen = [
        (item.name, item.originalname, item.callspec.params["case"])
        for item in request.session.items
        if item.module is request.module and hasattr(item.function, "body")
    ]
    return run_ranks(2, _run_all, request.module.__name__, chosen, folder, timeout=400)


def _run_all(module_name, chosen, folder):
    os.environ.update(HF_HUB_OFFLINE="1", LOCAL_WORLD_SIZE="2")
    module, found = importlib.import_module(module_name), {}
    for number, (name, function, case) in enumerate(chosen):
        (folder / str(number)).mkdir(exist_ok=True)

        gc.freeze()  # Frameworks collect garbage in every run, which is slow after their imports.
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.filterwarnings("error", "set_epoch|the last . passes|.* is being replayed")
                getattr(module, function).body(folder / str(number), *case)
            found[name] = None
        except (Exception, pytest.fail.Exception):
            found[name] = traceback.format_exc()
        dist.barrier()
    return found
