"""`prepare_trainer` with Hugging Face's `Trainer` and TRL's `SFTTrainer`, on two ranks."""

import functools
import json
import shutil
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.data import ChainDataset, DataLoader

from gpusampler import (
    CurriculumSampler,
    DataSampler,
    DistributedRandomSampler,
    Linear,
    Metric,
    PrioritySampler,
    prepare_loader,
    prepare_trainer,
)
from tests.samplers.support import flat
from tests.trainers.runs import (
    ACCUMULATION,
    BATCH,
    BATCHES,
    EACH_SETUP,
    EPOCHS,
    KINDS,
    SAVED,
    SAVED_AFTER,
    STEPS,
    N,
    Run,
    bare,
    check_resumes,
    check_takeover,
    expected,
    needs,
    on_two_ranks,
    refused,
    saved_run,
    state_by_recipe,
)

pytestmark = needs("accelerate", "transformers", "trl", "datasets")

RECORDS = [{"ids": i, "unused": "text"} for i in range(N)]
WORKERS = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}


class Model(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.layer, self.run = torch.nn.Linear(1, 1), run
        torch.nn.init.ones_(self.layer.weight)

    def forward(self, ids):
        self.run.train_step(ids)
        return {"loss": self.layer(torch.dropout(ids.float()[:, None], 0.5, True)).mean()}


def settings(run, **changes):
    return {
        "output_dir": str(run.folder),
        "use_cpu": True,
        "ddp_backend": "gloo",
        "num_train_epochs": EPOCHS,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "save_strategy": "steps" if run.folder.name == "whole" else "no",
        "save_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
        **changes,
    }


def with_hooks(trainer, run, **hooks):
    """Note the trainer's checkpoints in the run, and call `hooks[name](loader)` at each event so named."""
    from transformers import TrainerCallback

    callback = TrainerCallback()
    callback.on_save = lambda args, state, *_, **__: (
        run.save(f"{args.output_dir}/checkpoint-{state.global_step}") and None
    )
    for name, hook in hooks.items():
        setattr(callback, name, lambda *_, train_dataloader, hook=hook, **__: hook(train_dataloader) and None)
    trainer.add_callback(callback)
    return trainer


def new_trainer(run, kind=None, dataset=RECORDS, hooks=None, **changes):
    from transformers import Trainer, TrainingArguments

    args = TrainingArguments(**settings(run, **changes))
    return with_hooks((kind or Trainer)(Model(run), args, train_dataset=dataset), run, **hooks or {})


def train(run, checkpoint, trainer=None, make_sampler=None, **changes):
    trainer = trainer or new_trainer(run, **changes)
    run.follow(
        "Hugging Face Trainer", checkpoint, trainer=trainer, make_sampler=make_sampler or run.make_sampler
    )
    dist.barrier()
    return trainer


def unbroken(kind, folder, **changes):
    train(run := Run(kind, folder / "whole"), None, **changes)
    return run


@on_two_ranks(*EACH_SETUP)
def test_a_run_resumes_from_any_step(folder, kind, workers):
    weights = []

    def train_and_weigh(run, checkpoint):
        weights.append(train(run, checkpoint, **WORKERS if workers else {}).model.layer.weight.item())

    check_resumes(train_and_weigh, kind, folder, 3 if workers else 1, finished=False)
    assert len(set(weights)) == 1  # So dropout's generator was restored as usual.


@on_two_ranks()
def test_the_files_of_a_released_checkpoint_go_on_with_the_same_batches(folder):
    def priorities(dataset, batch_size, grad_accum_steps):
        return PrioritySampler(torch.ones(N), batch_size=batch_size, grad_accum_steps=grad_accum_steps)

    earlier, rank = unbroken("shuffle", folder, max_steps=1).saved[0][1], dist.get_rank()
    for kind in ("shuffle", "feedback", "packed", "priority"):
        checkpoint, batches = shutil.copytree(earlier, folder / f"{kind}{rank}"), saved_run(kind)["batches"]
        shutil.copytree(SAVED / kind, checkpoint, dirs_exist_ok=True)
        run = Run(kind, folder, batches[rank][:SAVED_AFTER])
        train(run, str(checkpoint), make_sampler=priorities if kind == "priority" else None, max_steps=5)
        assert run.seen == batches[rank], kind


@on_two_ranks()
def test_a_checkpoint_from_within_a_step_resumes_at_that_step(folder):
    def save_as_on_a_signal(_):
        if len(whole.seen) == 3:
            trainer._save_checkpoint(trainer.model, None)

    whole = Run("feedback", folder)
    trainer = new_trainer(whole, hooks={"on_substep_end": save_as_on_a_signal})
    train(whole, None, trainer)
    train(resumed := Run("feedback", folder, whole.seen[:2]), str(folder / "checkpoint-1"))
    assert resumed.seen == whole.seen


@on_two_ranks((False,), (True,))
def test_an_index_sampler_is_batched_by_the_trainers_arguments(folder, drop_last):
    def make_sampler(dataset, batch_size, grad_accum_steps):
        return DistributedRandomSampler(dataset)

    changes = {
        "per_device_train_batch_size": 5,
        "dataloader_drop_last": drop_last,
        "make_sampler": make_sampler,
    }
    whole = unbroken(None, folder, **changes)
    assert whole.seen == bare(DistributedRandomSampler(N).batched(5, drop_last=drop_last))
    for done, checkpoint in whole.saved[:-1]:
        train(resumed := Run(None, folder, whole.seen[:done]), checkpoint, **changes)
        assert resumed.seen == whole.seen


@on_two_ranks()
def test_epochs_of_one_batch_are_no_peeks_but_a_look_is(folder):
    run = Run("shuffle", folder)
    changes = {"per_device_train_batch_size": N // 2, "num_train_epochs": 5}
    trainer = new_trainer(run, hooks={"on_train_begin": lambda loader: next(iter(loader))}, **changes)
    prepare_trainer(trainer, run.make_sampler)
    first = next(iter(trainer.get_train_dataloader()))
    train(run, None, trainer)
    assert flat(run.seen) == flat(expected("shuffle", 5))
    assert {name: ids.tolist() for name, ids in first.items()} == {"ids": run.seen[0]}


@on_two_ranks()
def test_a_resume_with_another_global_batch_repeats_nothing_or_is_refused(folder):
    whole = unbroken("shuffle", folder)
    done, checkpoint = whole.saved[0]
    with refused(ValueError, "an epoch had 3 steps in .* and now has 2.*set max_steps"):
        train(Run("shuffle", folder), checkpoint, per_device_train_batch_size=4)
    for batch_size, steps in ((4, 9), (1, 5)):
        resumed = Run("shuffle", folder, whole.seen[:done])
        trainer = train(resumed, checkpoint, per_device_train_batch_size=batch_size, max_steps=steps)
        assert trainer.state.global_step == steps
        assert len(flat(resumed.seen)) >= N // 2
        assert flat(resumed.seen) == flat(expected("shuffle", 9))[: len(flat(resumed.seen))]

    whole = unbroken("curriculum", folder)
    done, checkpoint = whole.saved[0]
    with refused(ValueError, "global_batch is 8 in the state and 16 here"):
        train(Run("curriculum", folder), checkpoint, per_device_train_batch_size=4, max_steps=9)
    resumed = Run("curriculum", folder)
    train(resumed, checkpoint, per_device_train_batch_size=4, gradient_accumulation_steps=1)
    assert resumed.seen == bare(resumed.make_sampler(range(N), 4, 1))[1:]


@on_two_ranks()
def test_a_seek_past_bad_batches_holds_and_the_run_takes_all_its_steps(folder):
    done, checkpoint = unbroken("mixture", folder / "first").saved[0]
    truth, skipping = expected("mixture", 3), Run("mixture", folder / "whole")
    train(skipping, checkpoint, hooks={"on_train_begin": lambda loader: loader.sampler.seek(loader.step + 1)})
    assert skipping.seen == truth[done + ACCUMULATION : EPOCHS * BATCHES + ACCUMULATION]
    for done, checkpoint in skipping.saved[:-1]:
        train(resumed := Run("mixture", folder, skipping.seen[:done]), checkpoint)
        assert resumed.seen == skipping.seen


@on_two_ranks()
def test_a_checkpoint_keeps_the_latest_priorities(folder):
    def make_sampler(dataset, batch_size, grad_accum_steps):
        return PrioritySampler(torch.ones(N), batch_size=batch_size, grad_accum_steps=grad_accum_steps)

    def update(loader):
        loader.sampler.update(torch.arange(N), (torch.arange(N) == 7).float())

    whole = unbroken(
        None, folder, make_sampler=make_sampler, hooks={"on_step_end": update}, max_steps=1, **WORKERS
    )
    train(resumed := Run(None, folder), whole.saved[0][1], make_sampler=make_sampler, max_steps=2)
    assert resumed.seen == [[7, 7]] * ACCUMULATION


@on_two_ranks()
def test_auto_find_batch_size_shrinks_the_batch(folder):
    class Cramped(Run):
        def train_step(self, batch):
            if len(batch) > 3:
                raise RuntimeError("CUDA out of memory.")
            super().train_step(batch)

    changes = {"per_device_train_batch_size": 4, "auto_find_batch_size": True}
    train(whole := Cramped("curriculum", folder / "whole"), None, **changes)
    assert whole.seen == bare(whole.make_sampler(range(N), len(whole.seen[0])))
    done, checkpoint = whole.saved[0]
    train(resumed := Cramped("curriculum", folder, whole.seen[:done]), checkpoint, **changes)
    assert resumed.seen == whole.seen


@on_two_ranks()
def test_a_subclass_that_returns_a_prepared_loader_and_its_checkpoints(folder):
    from transformers import Trainer

    class Sampled(Trainer):
        def get_train_dataloader(self):
            loader = DataLoader(
                [{"ids": i} for i in range(N)], batch_sampler=Run("curriculum").make_sampler()
            )
            return prepare_loader(self.accelerator, loader)

    def train_subclass(run, checkpoint):
        new_trainer(run, Sampled).train(checkpoint)

    check_resumes(train_subclass, "curriculum", folder, every=3, finished=False)
    checkpoint, run = str(folder / "whole" / "checkpoint-1"), Run("curriculum", folder)
    with refused(FileNotFoundError, "has no loader_state.json"):
        train(run, checkpoint)
    (sampler := run.make_sampler()).seek(1)
    train(run, checkpoint, make_sampler=lambda *_: sampler)
    assert run.seen == expected("curriculum")[ACCUMULATION:]
    train(run := Run("curriculum", folder), checkpoint, ignore_data_skip=True)
    assert run.seen == expected("curriculum")[:-ACCUMULATION]


@on_two_ranks()
def test_what_would_go_wrong_is_refused(folder):
    from transformers import Trainer

    class Own(Trainer):
        def _get_train_sampler(self, *_):
            return DistributedRandomSampler(N)

    run = Run("curriculum", folder)
    with refused(ValueError, "only 1/2 of the data.*prepare_trainer"):
        new_trainer(run, Own).train()
    with refused(TypeError, "Own has sampling of its own, in _get_train_sampler"):
        train(run, None, kind=Own)
    with refused(ValueError, r"trainer's gradient_accumulation_steps \(2\).*found 1"):
        train(run, None, make_sampler=lambda dataset, size, _: run.make_sampler(dataset, size, 1))
    with refused(TypeError, "must be map-style"):
        train(run, None, dataset=ChainDataset([]))
    with refused(ValueError, "train_sampling_strategy must be 'random'.*found 'sequential'"):
        train(run, None, train_sampling_strategy="sequential")
    with refused(TypeError, "make_sampler must be a function .* found CurriculumSampler"):
        train(run, None, make_sampler=run.make_sampler())
    with refused(TypeError, "trainer must be a transformers.Trainer; found Model"):
        prepare_trainer(Model(run), run.make_sampler)
    with (
        mock.patch("transformers.__version__", "4.51.3"),
        refused(ImportError, "transformers must be 4.52 or"),
    ):
        train(run, None)
    assert run.seen == []
    checkpoint = unbroken("curriculum", folder, max_steps=1).saved[0][1]
    (folder / "whole" / "checkpoint-1" / "loader_state.json").write_text(json.dumps([]))
    dist.barrier()
    with refused(ValueError, "loader_state.json is not as prepare_trainer wrote it"):
        train(run, checkpoint)


def new_sft_trainer(run, **changes):
    """Return an `SFTTrainer` over texts that begin with their own ids, which notes those of each batch."""
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    class Noting(SFTTrainer):
        def training_step(self, model, inputs, *args):
            run.train_step(inputs["input_ids"].flatten()[inputs["input_ids"].flatten() < N])
            return super().training_step(model, inputs, *args)

    words = Tokenizer(models.WordLevel({str(i): i for i in range(N + 2)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=str(N), pad_token=str(N))
    model = GPT2LMHeadModel(GPT2Config(vocab_size=N + 2, n_positions=32, n_embd=4, n_layer=1, n_head=1))
    dataset = Dataset.from_dict({"input_ids": [[i] + [N + 1] * (1 + i % 3) for i in range(N)]})
    args = SFTConfig(**settings(run, bf16=False, gradient_checkpointing=False, **changes))
    return with_hooks(Noting(model, args, train_dataset=dataset, processing_class=tokenizer), run)


@on_two_ranks(*[(kind, 2 * (kind == "feedback")) for kind in KINDS])
def test_sft_resumes(folder, kind, workers):
    def train_sft(run, checkpoint):
        train(run, checkpoint, new_sft_trainer(run, **WORKERS if workers else {}))

    check_resumes(train_sft, kind, folder, every=3, finished=False)


@on_two_ranks(("Trainer",), ("SFTTrainer",))
def test_a_run_goes_on_through_continue_from_and_reaches_max_steps(folder, name):
    def train_steps(run, checkpoint, steps, epochs):
        trainer = (new_trainer if name == "Trainer" else new_sft_trainer)(run, max_steps=steps)
        assert train(run, checkpoint, trainer).state.global_step == steps

    check_takeover(train_steps, functools.partial(state_by_recipe, "From a Trainer checkpoint"), folder)


@on_two_ranks()
def test_exact_epochs_after_a_takeover_are_not_cut_short(folder):
    def make_sampler(dataset, batch_size, grad_accum_steps, exact=True):
        sampler = DataSampler(N, batch_size=batch_size, grad_accum_steps=grad_accum_steps, exact_epochs=exact)
        return sampler.continue_from(state) if exact else sampler

    first = unbroken(None, folder, make_sampler=functools.partial(make_sampler, exact=False), max_steps=1)
    state = state_by_recipe("From a Trainer checkpoint", checkpoint := first.saved[0][1])
    with refused(ValueError, "set max_steps to 4, where this epoch ends, plus 3 for each"):
        train(Run(None, folder), checkpoint, make_sampler=make_sampler)
    train(run := Run(None, folder), checkpoint, make_sampler=make_sampler, max_steps=4)
    dist.all_gather_object(seen := [None, None], flat(run.seen))
    assert sorted(flat(seen)) == list(range(N))


@on_two_ranks()
def test_sft_hands_over_the_dataset_that_it_has_packed(folder):
    def make_sampler(dataset, batch_size, grad_accum_steps):
        rows.extend(dataset["input_ids"])
        lengths = Metric([len(row) for row in rows], Linear(50, 100, 2), by="percentile")
        return CurriculumSampler(lengths, batch_size=batch_size, grad_accum_steps=grad_accum_steps)

    rows, run = [], Run("curriculum", folder)
    packing = functools.partial(new_sft_trainer, run, packing=True, max_length=7, max_steps=STEPS)
    with refused(ValueError, "the 24 samples that the sampler was built for.*filtering or packing"):
        train(run, None, packing(), lambda dataset, *sizes: run.make_sampler(range(N), *sizes))
    train(run, None, packing(), make_sampler)
    packed, rows = rows, []
    truth = bare(make_sampler({"input_ids": packed}, BATCH, ACCUMULATION))[:BATCHES]
    assert len(packed) < N
    assert run.seen == [[token for i in batch for token in packed[i] if token < N] for batch in truth]
