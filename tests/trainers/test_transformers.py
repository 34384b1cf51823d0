import gc
import os

import pytest
import torch
from torch.utils.data import DataLoader

from gpusampler import DistributedRandomSampler
from tests.processes import run_ranks
from tests.trainers.recipes import DATASET, EPOCHS, STEPS, N, check_unbroken, flat, run_recipe

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
SETUPS = {
    "random": ("random", {}, 1),
    "random, workers, accumulation": ("random", WORKERS, 2),
    "curriculum": ("curriculum", {}, 1),
    "curriculum, workers, accumulation": ("curriculum", WORKERS, 2),
}
STOPS = [STEPS + 2, 2 * STEPS]
RECORDS = [{"ids": i} for i in DATASET]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def forward(self, ids):
        self.seen.append(ids.tolist())
        return {"loss": self.layer(ids.float()[:, None]).mean()}


def arguments(folder, accumulation=1):
    return transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=6 // accumulation,
        gradient_accumulation_steps=accumulation,
        save_steps=4,
        report_to="none",
        disable_tqdm=True,
    )


def run(folder, kind, options, accumulation, checkpoint=None):
    names = {
        "model": Model(),
        "args": arguments(folder, accumulation),
        "dataset": RECORDS,
        "options": options,
    }
    run_recipe("Hugging Face Trainer", kind, accumulation=accumulation, checkpoint=checkpoint, **names)
    torch.distributed.barrier()
    return names["model"].seen


def without_prepare_loader(folder):
    class Naive(transformers.Trainer):
        def get_train_dataloader(self):
            sampler = DistributedRandomSampler(RECORDS)
            return self.accelerator.prepare(DataLoader(RECORDS, 6, sampler=sampler))

    Naive(model := Model(), arguments(folder)).train()
    return model.seen


def everything(folder):
    os.environ.update(HF_HUB_OFFLINE="1", LOCAL_WORLD_SIZE="2")
    gc.freeze()  # Each training collects garbage, which is slow after these imports.
    results = {"naive": without_prepare_loader(folder / "naive")}
    for name, setup in SETUPS.items():
        results[name] = run(folder / name, *setup)
        for stop in STOPS:
            results[name, stop] = run(folder / "again", *setup, str(folder / name / f"checkpoint-{stop}"))
    return results


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_ranks(2, everything, tmp_path_factory.mktemp("transformers"), timeout=240)


@pytest.mark.parametrize("name", SETUPS)
def test_ranks_share_each_epoch(job, name):
    kind, _, accumulation = SETUPS[name]
    check_unbroken(kind, [results[name] for results in job], accumulation)


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("name", SETUPS)
def test_a_resumed_run_equals_an_unbroken_one(job, name, stop):
    for results in job:
        assert results[name, stop] == results[name][stop * SETUPS[name][2] :]


def test_without_prepare_loader_half_the_data_is_dropped(job):
    assert sum(len(flat(results["naive"])) for results in job) == EPOCHS * N // 2
