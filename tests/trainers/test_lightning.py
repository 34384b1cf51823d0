import logging
import warnings
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from gpusampler import DistributedRandomSampler, PrioritySampler
from tests.processes import run_ranks
from tests.trainers.recipes import DATASET, EPOCHS, KINDS, STEPS, N, check_unbroken, make_sampler, run_recipe

L = pytest.importorskip("lightning")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

WORKERS = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)
STOPS = ["within", "last batch", "validation", "epoch end"]
SETUPS = {
    "random": ("Lightning", "random", {}, 1),
    "random, workers": ("Lightning", "random", WORKERS, 1),
    "random, workers, stateful": ("Lightning", "random", WORKERS, 1),
    "curriculum, stateful": ("Lightning", "curriculum", {}, 1),
    "curriculum, workers, accumulation": ("Lightning", "curriculum", WORKERS, 2),
    "curriculum, from its state": ("Lightning with feedback or priorities", "curriculum", {}, 1),
    "priority": ("Lightning with feedback or priorities", "priority", {}, 1),
}


class Model(L.LightningModule):
    """Notes its batches and, given a folder, saves at each of `STOPS` in the second epoch."""

    def __init__(self, folder, accumulation):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.folder, self.accumulation, self.seen, self.saved = folder, accumulation, [], {}

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        if isinstance(sampler := self.trainer.train_dataloader.batch_sampler, PrioritySampler):
            sampler.update(batch, (batch + self.global_step) % 7)
        return self.layer(batch.float()[:, None]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def setup(self, stage):
        if (
            data := self.trainer.datamodule
        ):  # Lightning asks only the data module, and the recipes' have none.
            type(data).val_dataloader = lambda _: [0]

    def validation_step(self, batch):
        pass

    def save(self, stop):
        if self.folder and self.current_epoch == 1:
            self.saved[stop] = len(self.seen), self.folder / f"{stop}.ckpt"
            self.trainer.save_checkpoint(self.saved[stop][1])

    def on_train_batch_end(self, outputs, batch, index):
        if stop := {2: "within", STEPS: "last batch"}.get((index + 1) / self.accumulation):
            self.save(stop)

    def on_validation_end(self):
        self.save("validation")

    def on_train_epoch_end(self):
        self.save("epoch end")


def trainer_options(accumulation=1):
    ddp = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "num_sanity_val_steps": 0}
    return {**ddp, **QUIET, "accumulate_grad_batches": accumulation}


def fit(name, folder=None, checkpoint=None):
    heading, kind, options, accumulation = SETUPS[name]
    model = Model(folder, accumulation)
    names = {"model": model, "options": options, "trainer_options": trainer_options(accumulation)}
    if kind == "priority":
        names["make_sampler"] = lambda batch_size: PrioritySampler(torch.ones(N), batch_size=batch_size)
    loader = StatefulDataLoader if "stateful" in name else DataLoader
    with mock.patch("torch.utils.data.DataLoader", loader):  # As if the recipe imported the other one.
        run_recipe(heading, kind, accumulation=accumulation, checkpoint=checkpoint, **names)
    return model


def with_default_sharding(loader):
    model = Model(None, 1)
    try:
        L.Trainer(max_epochs=EPOCHS, limit_val_batches=0, **trainer_options()).fit(model, loader)
    except (TypeError, RuntimeError):
        return "failed", model.seen
    return "finished", model.seen


def everything(folder):
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "epoch . is being replayed")
    logging.disable(logging.INFO)
    results = {}
    for name in SETUPS:
        whole = fit(name, folder / name)
        results[name] = whole.seen
        for stop, (done, path) in whole.saved.items():
            results[name, stop] = done, fit(name, checkpoint=path).seen
    index_loader = DataLoader(DATASET, 6, sampler=DistributedRandomSampler(DATASET, seed=5))
    results["index sampler"] = with_default_sharding(index_loader)
    for kind in KINDS:
        results["sharded", kind] = with_default_sharding(
            DataLoader(DATASET, batch_sampler=make_sampler(kind, 6))
        )
    return results


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_ranks(2, everything, tmp_path_factory.mktemp("lightning"), timeout=240)


@pytest.mark.parametrize("name", [name for name in SETUPS if name != "priority"])
def test_ranks_share_each_epoch(job, name):
    _, kind, _, accumulation = SETUPS[name]
    check_unbroken(kind, [results[name] for results in job], accumulation)


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("name", SETUPS)
def test_a_resumed_run_equals_an_unbroken_one(job, name, stop):
    for results in job:
        done, rest = results[name, stop]
        assert rest == results[name][done:] != []


def test_an_index_sampler_is_not_sharded_again(job):
    check_unbroken("random", [results["index sampler"][1] for results in job])


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_sampler_without_the_flag_fails_rather_than_lose_data(job, kind):
    for results in job:
        assert results["sharded", kind] == ("failed", [])
