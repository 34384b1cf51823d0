"""The trainer of sentence-transformers, with one dataset and with several."""

import pytest
import torch.distributed as dist

from gpusampler import DataSampler, Grouped, Source, prepare_trainer
from tests.trainers.hugging_face.jobs import job, kill, killed_job, note, notes, on, settings, tokenizer
from tests.trainers.runs import needs, refused

pytestmark = needs("accelerate", "transformers", "datasets", "sentence_transformers")

SIZE, BATCH, STEPS = 24, 3, 10
FIRST = {"pairs": 40, "triplets": 70}
"""A sample's positive is the word of its id plus this. Every three samples share an anchor."""


def datasets(several):
    from datasets import Dataset, DatasetDict

    found = DatasetDict()
    for name, first in FIRST.items():
        columns = {"anchor": [3 + i // 3 for i in range(SIZE)], "positive": range(first, first + SIZE)}
        columns |= {"negative": range(100, 100 + SIZE)} if name == "triplets" else {}
        found[name] = Dataset.from_dict({key: [f"w{i}" for i in ids] for key, ids in columns.items()})
    return found if several else found["pairs"]


def make_sampler(dataset, batch_size, grad_accum_steps):
    parts = dataset if isinstance(dataset, dict) else {"pairs": dataset}
    return DataSampler(
        {name: Source(part, labels=part["anchor"]) for name, part in parts.items()},
        batch_size=Grouped(1, groups=batch_size * dist.get_world_size(), distinct=True),
        split_batches=True,
        grad_accum_steps=grad_accum_steps,
    )


def new_trainer(folder, several, log=None, **changes):
    import torch
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    def loss(name):
        def noted(_, args):
            if log:
                note(log, [name, *(column["input_ids"].tolist() for column in args[0][:2])])

        function = MultipleNegativesRankingLoss(model, gather_across_devices=True)
        function.register_forward_pre_hook(noted)
        return function

    torch.manual_seed(0)
    model = SentenceTransformer(modules=[StaticEmbedding(tokenizer(), embedding_dim=4)], device="cpu")
    args = Arguments(**settings(folder, per_device_train_batch_size=BATCH, max_steps=STEPS, **changes))
    functions = {name: loss(name) for name in FIRST} if several else loss("pairs")
    return SentenceTransformerTrainer(model, args, datasets(several), loss=functions)


def train(folder, several, log, checkpoint=None, kill_at=None):
    trainer = new_trainer(
        folder, several, folder / log, save_strategy="steps" if kill_at else "no", save_steps=3
    )
    on(trainer, "on_step_end", lambda: trainer.state.global_step == kill_at and kill())
    prepare_trainer(trainer, make_sampler).train(checkpoint)
    return next(trainer.model.parameters()).tolist()


def unbroken_and_resumed(folder, several):
    return train(folder, several, "whole"), train(folder, several, "after", str(folder / "checkpoint-3"))


@pytest.mark.parametrize("several", [False, True])
def test_a_global_batch_has_one_dataset_and_no_anchor_twice_through_a_kill(tmp_path, several):
    killed_job(2, train, tmp_path, several, "before", None, 5)
    (unbroken, resumed), _ = job(2, unbroken_and_resumed, tmp_path, several)
    whole, shown = notes(tmp_path / "whole"), {}
    assert len(whole) == STEPS
    for (name, anchors, positives), (other_name, other_anchors, other_positives) in whole:
        assert name == other_name
        assert len(anchors) == len(other_anchors) == BATCH
        assert len({*anchors, *other_anchors}) == 2 * BATCH
        shown.setdefault(name, []).extend(word - FIRST[name] for word in positives + other_positives)
    assert len(shown) == 1 + several
    assert all(sorted(ids[:SIZE]) == list(range(SIZE)) for ids in shown.values())
    assert notes(tmp_path / "before") == whole[:5]
    assert notes(tmp_path / "after") == whole[3:]
    assert resumed == unbroken


def refusals(folder):
    trainer = new_trainer(folder, True)
    for make, pattern in (
        (
            lambda data, *_: DataSampler(data, batch_size=SIZE, split_batches=True),
            "a batch must come from one",
        ),
        (lambda data, size, _: DataSampler(data, batch_size=Grouped(size)), "give the sampler split_batches"),
        (lambda data, *sizes: make_sampler(dict(reversed(data.items())), *sizes), "in the datasets' order"),
        (
            lambda data, size, _: DataSampler(data, batch_size=5, exact_epochs=True),
            "needs batches of one size",
        ),
    ):
        with refused(ValueError, pattern):
            prepare_trainer(trainer, make).train()
    with refused(TypeError, "SentenceTransformerTrainer evaluates in a way of its own"):
        prepare_trainer(trainer, make_sampler, eval_batch_size=8)
    for name, value in (("batch_sampler", "no_duplicates"), ("multi_dataset_batch_sampler", "round_robin")):
        with refused(ValueError, f"^{name} must be .* found '{value}'"):
            prepare_trainer(new_trainer(folder, True, **{name: value}), make_sampler)


def test_what_would_mix_datasets_or_be_ignored_is_refused(tmp_path):
    job(2, refusals, tmp_path)
