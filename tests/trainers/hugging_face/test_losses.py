"""Under `loss_mean_over`, a step of unequal batches has the gradient and the loss of one large batch."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from gpusampler import DataSampler, Packed, Padded, Source, prepare_trainer
from tests.trainers.hugging_face.jobs import WORDS, job, model, on, settings, tokenizer
from tests.trainers.recipes import recipe
from tests.trainers.runs import needs, refused

pytestmark = needs("accelerate", "transformers", "trl", "datasets")

LENGTHS = [3] * 24 + [7] * 12 + [20] * 6
UNITS = dict.fromkeys(["DPO", "Reward", "classifier"], "samples") | dict.fromkeys(
    ["tagger", "causal", "SFT"], "tokens"
)


def new_trainer(name, folder, ids=None, **changes):
    import transformers
    import trl
    from datasets import Dataset

    random, options = np.random.default_rng(0), settings(folder, max_steps=1, max_grad_norm=0, **changes)
    tokens = [random.integers(3, WORDS, (2, length)).tolist() for length in LENGTHS]
    tokens = [tokens[i] for i in ids] if ids else tokens
    if name in ("DPO", "Reward"):
        texts = [["".join(f" w{word}" for word in each) + " " for each in pair] for pair in tokens]
        pairs = Dataset.from_list([{"prompt": "w5 w6", "chosen": a, "rejected": b} for a, b in texts])
        data = {"train_dataset": pairs, "processing_class": tokenizer()}
        if name == "DPO":
            return trl.DPOTrainer(model(), model(seed=1), trl.DPOConfig(**options), **data)
        scorer = model("LlamaForSequenceClassification", num_labels=1)
        return trl.RewardTrainer(scorer, trl.RewardConfig(**options), **data)
    if name == "SFT":  # Trainer counts tokens within each rank.
        args = trl.SFTConfig(**options, average_tokens_across_devices=False)
        texts = Dataset.from_dict({"input_ids": [a for a, _ in tokens]})
        return trl.SFTTrainer(model(), args, train_dataset=texts, processing_class=tokenizer())
    collate = transformers.DataCollatorForTokenClassification(tokenizer())
    if name == "classifier":
        network, collate = (
            model("BertForSequenceClassification"),
            transformers.DataCollatorWithPadding(tokenizer()),
        )
        rows = [{"input_ids": a, "labels": b[0] % 2} for a, b in tokens]
    elif name == "tagger":  # Its longest texts, and so some whole batches, have no label.
        network = model("BertForTokenClassification")
        rows = [{"input_ids": a, "labels": [i % 2 if len(a) < 20 else -100 for i in b]} for a, b in tokens]
    else:
        network, rows = model(), [{"input_ids": a, "labels": a} for a, _ in tokens]
    return transformers.Trainer(
        network, transformers.TrainingArguments(**options), collate, train_dataset=rows
    )


def make_sampler(dataset, batch_size, grad_accum_steps, **ranks):
    source = Source(len(LENGTHS), lengths=LENGTHS)
    return DataSampler(source, batch_size=Padded(24), grad_accum_steps=grad_accum_steps, **ranks)


def first_step(trainer):
    found = []
    on(
        trainer,
        "on_pre_optimizer_step",
        lambda: found.extend(p.grad.flatten() + 0 for p in trainer.model.parameters()),
    )
    loss = trainer.train().training_loss
    return torch.cat(found), loss


def weighted(folder):
    steps = {}
    for name in UNITS:
        trainer = new_trainer(name, folder, gradient_accumulation_steps=6 // dist.get_world_size())
        steps[name] = first_step(prepare_trainer(trainer, make_sampler, loss_mean_over=UNITS[name]))
    return steps


def in_one_batch(folder):
    ids = make_sampler(None, 0, 6).batch_at(0).tolist()
    assert {LENGTHS[i] for i in ids} == {3, 7, 20}
    steps = {
        name: first_step(new_trainer(name, folder, ids, per_device_train_batch_size=len(ids)))
        for name in UNITS
    }
    return steps, weighted(folder)


def test_unequal_batches_have_the_gradient_of_one_large_batch(tmp_path):
    [(truth, alone)] = job(1, in_one_batch, tmp_path)
    for steps in (alone, *job(2, weighted, tmp_path)):
        for name in UNITS:
            (gradient, loss), (right_gradient, right_loss) = steps[name], truth[name]
            assert (gradient - right_gradient).norm() < 1e-4 * right_gradient.norm(), name
            assert loss == pytest.approx(right_loss, rel=1e-5), name


def at_the_last_step(dataset, batch_size, grad_accum_steps):
    sampler = DataSampler(
        len(LENGTHS), batch_size=batch_size, grad_accum_steps=grad_accum_steps, exact_epochs=True
    )
    sampler.seek(sampler.steps_per_epoch - 1)
    return sampler


def short_step(folder, ids=None):
    if ids:
        return first_step(new_trainer("DPO", folder, ids, per_device_train_batch_size=len(ids)))
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    with refused(UserWarning, "from 3 to 4 samples"):
        prepare_trainer(new_trainer("DPO", folder, **sizes), at_the_last_step).train()
    trainer = prepare_trainer(new_trainer("DPO", folder, **sizes), at_the_last_step, loss_mean_over="samples")
    sampler = at_the_last_step(None, 4, 2)
    return sampler.batch_at(sampler.step).tolist(), first_step(trainer)[0]


def test_so_has_the_short_step_of_an_exact_epoch(tmp_path):
    (ids, gradient), _ = job(2, short_step, tmp_path)
    [(right_gradient, _)] = job(1, short_step, tmp_path, ids)
    assert (gradient - right_gradient).norm() < 1e-4 * right_gradient.norm()


def dpo_by_the_guide(folder):
    def note(batch):
        sizes.append((batch := collate(batch))["input_ids"].numel())
        return batch

    trainer, sizes = new_trainer("DPO", folder, gradient_accumulation_steps=6), []
    collate, trainer.data_collator, trainer.eval_dataset = trainer.data_collator, note, trainer.train_dataset
    exec(recipe("Preference pairs"), {"trainer": trainer, "max_tokens": 96})
    assert 80 < max(sizes) <= 96
    loss = trainer.evaluate()["eval_loss"]
    assert loss == pytest.approx(
        prepare_trainer(trainer, make_sampler, eval_batch_size=1).evaluate()["eval_loss"]
    )
    with refused(ValueError, "the pairs of DPOTrainer and RewardTrainer, pass an int"):
        prepare_trainer(trainer, make_sampler, eval_batch_size=Padded(96))


def test_the_guides_lengths_of_pairs_keep_dpo_within_its_budget(tmp_path):
    job(1, dpo_by_the_guide, tmp_path)


def gather_in_a_step(folder):
    def gather(*_):
        found.append(trainer.accelerator.gather({"rows": torch.full((2 * rank + 1, 1), rank + 5)})["rows"])

    trainer, rank, found = new_trainer("causal", folder), dist.get_rank(), []
    trainer.model.register_forward_hook(gather)
    prepare_trainer(trainer, make_sampler).train()
    assert found[0].tolist() == [[5], [6], [6], [6]]


def test_a_step_gathers_unequal_rows_without_padding(tmp_path):
    job(2, gather_in_a_step, tmp_path)


def warnings_and_refusals(folder):
    for name, unit in UNITS.items():
        trainer = prepare_trainer(new_trainer(name, folder, gradient_accumulation_steps=3), make_sampler)
        if name == "causal":
            trainer.train()
        else:
            with refused(UserWarning, f'from .* to .* {unit}, .* pass loss_mean_over="{unit}"'):
                trainer.train()

    def equal(dataset, batch_size, grad_accum_steps):
        return DataSampler(Source(dataset), batch_size=batch_size, grad_accum_steps=grad_accum_steps)

    prepare_trainer(new_trainer("tagger", folder, gradient_accumulation_steps=2), equal).train()

    for name, unit, pattern in (
        ("DPO", "tokens", 'counts a batch\'s labels.*pass "samples"'),
        ("causal", "samples", 'must be "tokens" for a language model'),
        ("causal", "pairs", 'must be "samples" or "tokens"; found \'pairs\''),
    ):
        with refused(ValueError, pattern):
            prepare_trainer(new_trainer(name, folder), make_sampler, loss_mean_over=unit).train()
    trainer = new_trainer("causal", folder)
    with refused(ValueError, "rate_fn must be left out.*found Trainer"):
        prepare_trainer(trainer, make_sampler, rate_fn=max)
    with refused(ValueError, "samplers of processes 0 and 1 differ: seed"):
        prepare_trainer(trainer, lambda *sizes: make_sampler(*sizes, seed=dist.get_rank())).train()
    trainer.compute_loss_func = max
    with refused(ValueError, "scales its loss for the whole step itself"):
        prepare_trainer(trainer, make_sampler, loss_mean_over="tokens")


def test_a_trainer_that_averages_each_batch_is_warned_of_and_what_cannot_apply_is_refused(tmp_path):
    job(2, warnings_and_refusals, tmp_path)


def on_batches_that_are_lists(folder):
    import transformers

    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs[0]).mean()

    def new(**changes):
        args = transformers.TrainingArguments(**settings(folder, max_steps=1, **changes))
        trainer = Own(torch.nn.Linear(1, 1, False), args, lambda ids: [torch.tensor(ids)[:, None] / 100])
        trainer.train_dataset = list(range(len(LENGTHS)))
        return trainer

    with refused(UserWarning, 'pass loss_mean_over="samples"'):
        prepare_trainer(new(gradient_accumulation_steps=6), make_sampler).train()
    trainer = prepare_trainer(new(gradient_accumulation_steps=6), make_sampler, loss_mean_over="samples")
    mean = make_sampler(None, 0, 6).batch_at(0).float().mean().item() / 100
    assert first_step(trainer)[0].item() == pytest.approx(mean)


def test_a_batch_need_not_be_a_dict(tmp_path):
    job(1, on_batches_that_are_lists, tmp_path)


def out_of_memory(folder):
    def train(budget):
        def forward(_, args, inputs):
            tried.append(int(inputs["attention_mask"].sum()))
            if tried[-1] > 60:
                raise RuntimeError("CUDA out of memory.")

        def packed(dataset, batch_size, grad_accum_steps):
            return DataSampler(Source(len(LENGTHS), lengths=LENGTHS), batch_size=Packed(budget(batch_size)))

        trainer, tried = new_trainer("causal", folder, auto_find_batch_size=True), []
        trainer.model.register_forward_pre_hook(forward, with_kwargs=True)
        prepare_trainer(trainer, packed).train()
        return tried

    with refused(ValueError, "from 8 to 4, but make_sampler returns the same batches"):
        train(lambda batch_size: 160)
    tried = train(lambda batch_size: batch_size * 20)
    assert tried[0] > 60 >= tried[-1]


def test_auto_find_batch_size_shrinks_a_budget_or_says_why_it_cannot(tmp_path):
    job(1, out_of_memory, tmp_path)
