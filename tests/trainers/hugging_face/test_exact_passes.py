"""`eval_batch_size` and `exact_epochs` in `Trainer` and `SFTTrainer`: each sample once, on any ranks."""

import collections

import numpy as np
import pytest
import torch
import torch.distributed as dist

from gpusampler import DataSampler, Packed, Padded, Pieces, Source, collate_packed, prepare_trainer
from tests.trainers.hugging_face.jobs import (
    WORDS,
    job,
    kill,
    killed_job,
    model,
    note,
    notes,
    on,
    settings,
    tokenizer,
)
from tests.trainers.runs import needs, refused

pytestmark = needs("accelerate", "transformers", "trl", "datasets")

N = 41
_random = np.random.default_rng(0)
TEXTS = [[3 + i, *_random.integers(50, WORDS, 1 + 7 * i % 17).tolist()] for i in range(N)]
"""Each begins with a word of its own."""


def one_by_one(texts):
    """Return the loss, the entropy and the most likely words, from one unpadded text at a time."""
    network, losses, entropies, words = model().eval(), [], [], []
    for text in map(torch.tensor, texts):
        with torch.no_grad():
            scores = network(text[None]).logits[0].log_softmax(1)
        losses += (-scores[range(len(text) - 1), text[1:]]).tolist()
        entropies += (-scores.exp() * scores).sum(1)[:-1].tolist()
        words.append(scores.argmax(1).tolist())
    return np.mean(losses), np.mean(entropies), words


def make_sampler(dataset, batch_size, grad_accum_steps):
    source = Source(dataset, lengths=dataset["input_ids"])
    return DataSampler(source, batch_size=Packed(19), grad_accum_steps=grad_accum_steps, exact_epochs=True)


def new_trainer(name, folder, texts=TEXTS, *, joined=False, sharded=False, **changes):
    import transformers
    import trl
    from datasets import Dataset
    from torch.distributed.fsdp import fully_shard

    network = model()
    if sharded:
        fully_shard(
            network,
            mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)),
            reshard_after_forward=True,
        )
    dataset = Dataset.from_dict({"input_ids": texts, "labels": texts})
    if name == "SFTTrainer":
        args = trl.SFTConfig(**settings(folder, padding_free=joined, max_length=None, **changes))
        return trl.SFTTrainer(network, args, None, dataset, dataset, processing_class=tokenizer())
    pad = transformers.DataCollatorForTokenClassification(tokenizer())
    collate = transformers.DataCollatorWithFlattening() if joined else pad
    args = transformers.TrainingArguments(**settings(folder, **changes))
    return transformers.Trainer(network, args, collate, dataset, dataset.to_list())


def evaluate(folder):
    for name in ("Trainer", "SFTTrainer"):
        for texts, batch_size, sharded in (
            (TEXTS, 4, False),
            (TEXTS, Padded(40), True),
            (TEXTS[1:3], 1, True),
            (TEXTS, Packed(50), False),
        ):
            joined, (loss, entropy, words), given = isinstance(batch_size, Packed), one_by_one(texts), []
            trainer = new_trainer(
                name, folder, texts, joined=joined, sharded=sharded, include_for_metrics=["inputs"]
            )
            metrics = prepare_trainer(trainer, make_sampler, eval_batch_size=batch_size).evaluate()
            assert metrics["eval_loss"] == pytest.approx(loss, rel=1e-5)
            assert hasattr(trainer.model.lm_head.weight, "placements") == sharded
            assert name == "Trainer" or metrics["eval_entropy"] == pytest.approx(entropy, rel=1e-5)

            trainer.preprocess_logits_for_metrics = lambda logits, labels: logits.argmax(-1)
            trainer.compute_metrics = lambda found, given=given: (
                given.append(found) or {"rows": len(found.inputs)}
            )
            if joined:
                with refused(ValueError, "a row for each sample, which a collator that joins samples"):
                    trainer.evaluate()
                continue
            output = trainer.predict(trainer.eval_dataset)
            assert output.metrics["test_rows"] == len(texts)
            assert output.metrics["test_loss"] == pytest.approx(loss, rel=1e-5)
            for found in (output, *given):
                assert [row[row != -100].tolist() for row in found.label_ids] == texts
                assert [
                    row[: len(text)].tolist() for row, text in zip(found.predictions, texts, strict=True)
                ] == words


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_evaluation_equals_that_of_one_sample_at_a_time(tmp_path, ranks):
    job(ranks, evaluate, tmp_path)


def classify_while_training(folder):
    import transformers

    rows = [{"input_ids": text, "labels": i % 2} for i, text in enumerate(TEXTS)]
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    args = settings(
        folder, max_steps=2, eval_strategy="steps", eval_steps=1, eval_do_concat_batches=False, **workers
    )
    trainer = transformers.Trainer(
        model("BertForSequenceClassification"),
        transformers.TrainingArguments(**args),
        transformers.DataCollatorWithPadding(tokenizer()),
        rows,
        {"all": rows, "one": rows[:1]},
    )
    prepare_trainer(trainer, lambda *_: DataSampler(N, batch_size=2), eval_batch_size=Padded(40)).train()
    with torch.no_grad():
        outputs = [
            trainer.model.eval()(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]]))
            for row in rows
        ]
    logged = {key: value for entry in trainer.state.log_history for key, value in entry.items()}
    assert logged["eval_all_loss"] == pytest.approx(np.mean([each.loss for each in outputs]), rel=1e-5)
    assert logged["eval_one_loss"] == pytest.approx(outputs[0].loss.item(), rel=1e-5)
    for row, output in zip(rows[:2], outputs, strict=False):  # Persistent workers serve no other dataset.
        assert trainer.evaluate([row])["eval_loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    unlabelled = trainer.predict([{"input_ids": text} for text in TEXTS])
    assert unlabelled.label_ids is None
    np.testing.assert_allclose(unlabelled.predictions, [each.logits.numpy() for each in outputs], atol=1e-5)

    with refused(ValueError, "eval_batch_size=Padded needs samples with input_ids"):
        trainer.evaluate([{"text": "w5"}])
    for changes, batch_size, pattern in (
        ({}, 0, "eval_batch_size, unless it is Packed or Padded, must be"),
        ({}, Padded(17), "eval_batch_size cannot serve the evaluation data: .* at most 17 to fit a batch"),
        ({"include_for_metrics": ["loss"]}, 8, 'include_for_metrics must not have "loss"'),
    ):
        with refused(ValueError, pattern):
            prepare_trainer(
                new_trainer("Trainer", folder, **changes), make_sampler, eval_batch_size=batch_size
            )


def test_a_classifier_is_evaluated_on_several_datasets_while_it_trains(tmp_path):
    job(2, classify_while_training, tmp_path)


def evaluate_with_a_loss_function(folder):
    def loss(outputs, labels, num_items_in_batch):
        scores = outputs.logits[:, :-1].transpose(1, 2)
        return torch.nn.functional.cross_entropy(scores, labels[:, 1:], reduction="sum") / num_items_in_batch

    trainer = prepare_trainer(new_trainer("Trainer", folder), make_sampler, eval_batch_size=1)
    trainer.compute_loss_func = loss
    rows = [{"input_ids": t, "labels": t if i % 3 else [-100] * len(t)} for i, t in enumerate(TEXTS[:9])]
    truth = one_by_one([text for i, text in enumerate(TEXTS[:9]) if i % 3])[0]
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(truth, rel=1e-5)


def test_a_loss_function_divides_by_its_own_batchs_labels_and_a_batch_may_have_none(tmp_path):
    job(2, evaluate_with_a_loss_function, tmp_path)


def evaluate_other_datasets(folder):
    import transformers
    from datasets import Dataset

    class Own(list):
        _lengths = "a private name that ours have too"

    own, trainer = Own({"input_ids": text, "labels": text} for text in TEXTS), new_trainer("Trainer", folder)
    prepare_trainer(trainer, make_sampler, eval_batch_size=Padded(40))
    assert trainer.evaluate(own)["eval_loss"] == pytest.approx(one_by_one(TEXTS)[0], rel=1e-5)
    assert max(batch["input_ids"].numel() for batch in trainer.get_eval_dataloader(own)) <= 40
    with refused(ValueError, "needs samples with input_ids, each one flat list"):
        trainer.evaluate([{"input_ids": torch.tensor([text])} for text in TEXTS])

    trainer.data_collator = collate_packed
    prepare_trainer(trainer, make_sampler, eval_batch_size=Packed(40))
    loss = one_by_one(
        [text[i : i + 9] for text in TEXTS if len(text) in (9, 18) for i in range(0, len(text), 9)]
    )
    pieces = Pieces([text for text in TEXTS if len(text) in (9, 18)], 9)
    assert trainer.evaluate(pieces)["eval_loss"] == pytest.approx(loss[0], rel=1e-5)

    rows = [{"input_ids": [text, text[::-1]], "labels": i % 2} for i, text in enumerate(TEXTS[:9])]
    network = model("BertForMultipleChoice").eval()
    each = [network(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])) for row in rows]
    trainer = transformers.Trainer(
        network, trainer.args, transformers.DataCollatorForMultipleChoice(tokenizer())
    )
    found = prepare_trainer(trainer, make_sampler, eval_batch_size=4).evaluate(Dataset.from_list(rows))
    assert found["eval_loss"] == pytest.approx(np.mean([one.loss.item() for one in each]), rel=1e-5)


def test_lengths_come_only_from_flat_input_ids_or_from_our_own_datasets(tmp_path):
    job(1, evaluate_other_datasets, tmp_path)


def fine_tune(folder, log, checkpoint=None, kill_at=None):
    def noted(_, args, inputs):
        note(
            folder / log,
            [trainer.state.global_step, inputs["input_ids"][inputs["position_ids"] == 0].tolist()],
        )

    changes = {"gradient_accumulation_steps": 6 // dist.get_world_size(), "num_train_epochs": 2}
    saves = {"save_strategy": "steps" if kill_at else "no", "save_steps": 1}
    trainer = new_trainer("SFTTrainer", folder, joined=True, **changes, **saves)
    trainer.model.register_forward_pre_hook(noted, with_kwargs=True)
    on(trainer, "on_substep_end", lambda: trainer.state.global_step == kill_at and kill())
    prepare_trainer(trainer, make_sampler).train(checkpoint)


def test_two_exact_epochs_show_each_sample_twice_through_kills_and_resumes_on_other_ranks(tmp_path):
    sampler = DataSampler(
        Source(N, lengths=TEXTS), batch_size=Packed(19), grad_accum_steps=6, exact_epochs=True
    )
    steps = sampler.steps_per_epoch
    assert steps >= 4
    # Killed in the first of an epoch's two short steps, and then in the last step of all.
    legs = [(2, 0, steps - 2), (3, steps - 2, 2 * steps - 1), (1, 2 * steps - 1, None)]
    shown = collections.defaultdict(list)
    for ranks, start, stop in legs:
        checkpoint = str(tmp_path / f"checkpoint-{start}") if start else None
        (killed_job if stop else job)(ranks, fine_tune, tmp_path, f"on{ranks}", checkpoint, stop)
        for step, words in (batch for batches in notes(tmp_path / f"on{ranks}") for batch in batches):
            if step != stop:  # The kill came before that step's update.
                shown[step].append([word - 3 for word in words])
    assert sorted(shown) == list(range(2 * steps))
    assert all(len(batches) == 6 and all(batches) for batches in shown.values())
    for first in (0, steps):
        assert sorted(
            i for step in range(first, first + steps) for batch in shown[step] for i in batch
        ) == list(range(N))
