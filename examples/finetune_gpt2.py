"""Score text by its loss under GPT-2, and fine-tune from easy to hard, on batches with a token budget.

    torchrun --nproc-per-node 2 examples/finetune_gpt2.py

Kill it at any time, and run it again on any number of ranks that divides the batches of a step: the scores
are reused, and training goes on with the same batches. It needs transformers and accelerate, and downloads
the model.
"""

import argparse
import importlib.util
from pathlib import Path

import common
from torch.nn.functional import cross_entropy
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

from gpusampler import DataSampler, Linear, Metric, Padded, Source, analyze, prepare_trainer, preview

HELD_OUT = 20


def losses(model, batch):
    """Return each sample's mean loss a token."""
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    logits = model(input_ids=tokens, attention_mask=mask, use_cache=False).logits[:, :-1]
    each = cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
    return (each.view(len(tokens), -1) * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)


def last_checkpoint(folder):
    """Return the latest checkpoint that a kill has not cut short. `Trainer` writes this file last."""
    whole = [path.parent for path in folder.glob("checkpoint-*/trainer_state.json")]
    return max(map(str, whole), key=lambda name: int(name.rpartition("-")[2]), default=None)


def train(args, rank, world_size, device):
    say = print if rank == 0 else lambda *_, **__: None
    if args.batches % world_size:
        raise SystemExit(f"the number of ranks must divide {args.batches}; found {world_size}")
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    # Without dropout, the number of ranks changes nothing but rounding.
    model = AutoModelForCausalLM.from_pretrained(args.model, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    model.to(device)
    texts = [tokenizer(tokenizer.bos_token + text) for text in common.sentences(args.sentences)]
    held_out, texts = texts[::HELD_OUT], [text for i, text in enumerate(texts) if i % HELD_OUT]
    pad = DataCollatorWithPadding(tokenizer)

    def collate(samples):
        batch = pad(samples)
        # The token that begins a text also pads it. Neither is predicted, so neither may count in the mean.
        tokens = batch["input_ids"]
        return {**batch, "labels": tokens.masked_fill(tokens == tokenizer.eos_token_id, -100)}

    def score(dataset, **options):
        metrics = {"loss": lambda batch: losses(model, batch)}
        return analyze(dataset, metrics, batch_size=16, collate_fn=collate, device=device, **options)["loss"]

    # Before any checkpoint is loaded: these scores are the pretrained model's.
    scores = score(texts, out=args.out / "scores")
    say(f"Held-out loss of the pretrained model: {score(held_out, progress=False).mean():.3f}")

    def make_sampler(dataset, batch_size, grad_accum_steps):
        schedule = Linear(25, 100, max(1, args.steps * 3 // 4), increment=25)
        lengths = [len(text["input_ids"]) for text in dataset]
        source = Source(dataset, lengths=lengths, metrics=Metric(scores, schedule, by="percentile"))
        sampler = DataSampler(source, batch_size=Padded(args.max_tokens), grad_accum_steps=grad_accum_steps)
        if rank == 0:
            plan = preview(sampler, args.steps)
            print(f"\n{plan}\n", flush=True)
            if importlib.util.find_spec("matplotlib"):
                plan.plot(args.out / "preview.png")
        return sampler

    settings = TrainingArguments(
        str(args.out),
        max_steps=args.steps,
        gradient_accumulation_steps=args.batches // world_size,
        save_steps=args.save_every,
        save_total_limit=1,
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=device.type == "cpu",
        ddp_find_unused_parameters=False,
    )
    trainer = prepare_trainer(Trainer(model, settings, collate, train_dataset=texts), make_sampler)
    if checkpoint := last_checkpoint(args.out):
        say(f"Resuming from {checkpoint} on {world_size} rank(s); remove {args.out} to start again")
    trainer.train(resume_from_checkpoint=checkpoint)
    say(f"Held-out loss after fine-tuning: {score(held_out, progress=False).mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder; default: %(default)s")
    parser.add_argument("--sentences", type=int, default=2000, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--max-tokens", type=int, default=128, help="in a batch; default: %(default)s")
    parser.add_argument(
        "--batches", type=int, default=6, help="in a step, over all ranks; default: %(default)s"
    )
    parser.add_argument("--save-every", type=int, default=10, help="steps; default: %(default)s")
    parser.add_argument("--out", type=Path, default="checkpoints/finetune_gpt2", help="default: %(default)s")
    arguments = parser.parse_args()
    with common.job() as place:
        train(arguments, *place)
