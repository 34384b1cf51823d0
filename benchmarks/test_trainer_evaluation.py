"""`Trainer`'s evaluation of a small language model, as it comes and through `eval_batch_size`."""

import numpy as np
import pytest
import torch

from benchmarks.figures import note, once, seconds
from gpusampler import DataSampler, Padded, prepare_trainer

TEXTS, LONGEST, WORDS = 2048, 1024, 4096


def test_evaluation_under_a_budget(benchmark, scaled, tmp_path):
    transformers, datasets = pytest.importorskip("transformers"), pytest.importorskip("datasets")
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(100), 1, 2 * scaled(TEXTS // 2)).astype(int).clip(2, LONGEST)
    texts = datasets.Dataset.from_dict({"input_ids": [random.integers(1, WORDS, n) for n in lengths]})
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=WORDS, use_cache=False, **sizes)
    )

    def collate(samples):
        labels = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(each["input_ids"]) for each in samples], True, -100
        )
        return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}

    def new_trainer():
        args = transformers.TrainingArguments(
            str(tmp_path), use_cpu=True, report_to="none", disable_tqdm=True
        )
        return transformers.Trainer(model, args, collate, eval_dataset=texts)

    def batch_tokens(trainer):
        return [batch["input_ids"].numel() for batch in trainer.get_eval_dataloader()]

    default = new_trainer()
    budget = Padded(max(batch_tokens(default)))
    ours = prepare_trainer(
        new_trainer(), lambda dataset, size, _: DataSampler(dataset, batch_size=size), eval_batch_size=budget
    )
    assert max(batch_tokens(ours)) <= budget.max_tokens
    theirs, own = once(benchmark, lambda: seconds([default.evaluate, ours.evaluate], 1))
    row = f"`Trainer.evaluate` of a small Llama on {len(texts):,} texts of lognormal length"
    note(
        benchmark,
        f"{row}: speed-up with `Padded`, at the same largest batch",
        theirs / own,
        "x",
        at_least=1.8,
    )
    note(
        benchmark,
        f"{row}: the default's padded tokens over ours",
        sum(batch_tokens(default)) / sum(batch_tokens(ours)),
        "x",
    )
