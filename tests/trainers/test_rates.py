"""A `RateSampler` that training updates, killed and resumed in each framework, against the plain model."""

import logging

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

from gpusampler import Loader, prepare_loader, prepare_trainer
from tests.samplers.test_rates import N, build, endless, modelled, pairs, train

pytestmark = pytest.mark.slow

STEPS, LAG, KILLS = 14, 3, (3, 5, 10)


class Run:
    """A step has two batches. With one worker and a framework's own batch ahead, `LAG` is just enough."""

    def __init__(self, steps_done=0):
        self.sampler = build(batch_size=6, grad_accum_steps=2, lag=LAG, steps_per_epoch=5)
        self.done, self.seen = 2 * steps_done, []
        self.expected = pairs(modelled(STEPS, lag=LAG)[1][12 * steps_done :])

    def loader(self):
        return Loader(range(N), self.sampler, num_workers=1)

    def train_on(self, batch):
        self.seen += train(self.sampler, [batch], 1, self.done)
        self.done += 1

    def loop(self, loader, save):
        batches = endless(loader)
        while self.done < 2 * STEPS:
            self.train_on(next(batches))
            if self.done / 2 in KILLS:
                save(self.done // 2)
        assert self.seen == self.expected


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint(tmp_path):
    loader = (run := Run()).loader()
    run.loop(loader, lambda step: dcp.save({"loader": loader}, checkpoint_id=tmp_path / str(step)))
    for step in KILLS:
        loader = (run := Run(step)).loader()
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / str(step))
        run.loop(loader, id)


@pytest.mark.parametrize("ours", [True, False], ids=["Loader", "prepare_loader"])
def test_accelerate(tmp_path, ours):
    accelerate = pytest.importorskip("accelerate")

    def start(run):
        accelerator = accelerate.Accelerator(cpu=True)
        if ours:
            return accelerator, accelerator.prepare(run.loader())
        return accelerator, prepare_loader(
            accelerator, DataLoader(range(N), batch_sampler=run.sampler, num_workers=1)
        )

    accelerator, loader = start(run := Run())
    run.loop(loader, lambda step: accelerator.save_state(tmp_path / str(step)))
    for step in KILLS:
        accelerator, loader = start(run := Run(step))
        accelerator.load_state(tmp_path / str(step))
        run.loop(loader, id)
    if not ours:
        with pytest.raises(ValueError, match="Pass lag=4"):
            prepare_loader(accelerator, DataLoader(range(N), batch_sampler=build(lag=3), num_workers=1))


def test_lightning(tmp_path, caplog):
    """Each checkpoint is from within the first batch of a step, after its update, as on an exception."""
    lightning = pytest.importorskip("lightning")
    from gpusampler.lightning import LoaderCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self, run):
            super().__init__()
            self.layer, self.run = torch.nn.Linear(1, 1), run

        def training_step(self, batch):
            self.run.train_on(batch)
            if (step := (self.run.done - 1) / 2) in KILLS and not self.trainer.ckpt_path:
                self.trainer.save_checkpoint(tmp_path / f"{step:.0f}.ckpt")
            return self.layer(batch.float()[:, None]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    caplog.set_level(logging.ERROR, "lightning.pytorch")
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    for step in (0, *KILLS):
        run, checkpoint = Run(step), tmp_path / f"{step}.ckpt" if step else None
        options = {"max_steps": STEPS, "accumulate_grad_batches": 2, "callbacks": [LoaderCheckpoint()]}
        lightning.Trainer(accelerator="cpu", **options, **quiet).fit(
            Model(run), run.loader(), ckpt_path=checkpoint
        )
        assert run.seen == run.expected


def test_trainer(tmp_path):
    """`Trainer` takes all of a step's batches first, and `rates` must answer for each."""
    transformers = pytest.importorskip("transformers")

    class Model(torch.nn.Linear):
        def forward(self, ids):
            run.train_on(ids)
            return {"loss": super().forward(ids.float()[:, None]).mean()}

    sizes = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "dataloader_num_workers": 1}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(tmp_path, max_steps=STEPS, save_steps=1, **sizes, **quiet)
    for step in (0, *KILLS):
        run = Run(step)
        trainer = transformers.Trainer(
            Model(1, 1), arguments, lambda ids: {"ids": torch.tensor(ids)}, range(N)
        )
        prepare_trainer(trainer, lambda *_, run=run: run.sampler)
        trainer.train(str(tmp_path / f"checkpoint-{step}") if step else None)
        assert run.seen == run.expected
