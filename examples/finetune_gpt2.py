"""Score text by its loss under GPT-2, preview a curriculum, and fine-tune from easy to hard.

    torchrun --nproc-per-node 2 examples/finetune_gpt2.py

Kill it at any time, and run it again on any number of ranks that divides the global batch: the scores
are reused, and training goes on with the same batches. It needs transformers, and downloads the model.
"""

import argparse
import importlib.util
from pathlib import Path

import common
import torch
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpusampler import CurriculumSampler, Linear, Metric, analyze, preview

HELD_OUT = 20


def losses(model, batch):
    """Return each sample's mean loss a token."""
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    logits = model(input_ids=tokens, attention_mask=mask, use_cache=False).logits[:, :-1]
    each = cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
    return (each.view(len(tokens), -1) * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)


def train(args, rank, world_size, device):
    say = print if rank == 0 else lambda *_, **__: None
    if args.global_batch % world_size:
        raise SystemExit(f"the number of ranks must divide {args.global_batch}; found {world_size}")
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    # Left without dropout, so that the number of ranks changes nothing but rounding.
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device).eval()
    texts = common.sentences(args.sentences)
    held_out, texts = texts[::HELD_OUT], [text for i, text in enumerate(texts) if i % HELD_OUT]

    def collate(batch):
        return tokenizer([tokenizer.bos_token + text for text in batch], padding=True, return_tensors="pt")

    def score(dataset, **options):
        metrics = {"loss": lambda batch: losses(model, batch)}
        return analyze(dataset, metrics, batch_size=16, collate_fn=collate, device=device, **options)["loss"]

    # Before any checkpoint is loaded: these scores are the pretrained model's.
    scores = score(texts, out=args.out / "scores")
    say(f"Held-out loss of the pretrained model: {score(held_out, progress=False).mean():.3f}")

    metrics = {"loss": Metric(scores, Linear(20, 100, max(1, args.steps * 3 // 4)), by="percentile")}
    options = {"batch_size": args.global_batch // world_size, "unseen_first": True}
    if rank == 0:
        plan = preview(metrics, steps=args.steps, **options)
        print(f"\n{plan}\n")
        if importlib.util.find_spec("matplotlib"):
            plan.plot(args.out / "preview.png")

    sampler = CurriculumSampler(metrics, **options)
    loader = DataLoader(texts, batch_sampler=sampler, collate_fn=collate)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    parts = {"sampler": sampler, "model": model, "optimizer": optimizer}
    if step := common.resume(args.out / "checkpoint.pt", **parts):
        say(f"Resuming after step {step} on {world_size} rank(s); remove {args.out} to start again")
    sampler.check_ranks_agree()
    parallel = DistributedDataParallel(model) if world_size > 1 else model

    while step < args.steps:
        for batch in loader:
            loss = losses(parallel, batch.to(device)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            pool = sampler.pool_size(step)
            step += 1
            say(f"step {step:4}: pool {pool:5,}, loss {common.mean_over_ranks(loss):.4f}", flush=True)
            if rank == 0 and (step % args.save_every == 0 or step == args.steps):
                common.save(args.out / "checkpoint.pt", step, **parts)
            if step == args.steps:
                break
    say(f"Held-out loss after fine-tuning: {score(held_out, progress=False).mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder; default: %(default)s")
    parser.add_argument("--sentences", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--global-batch", type=int, default=24, help="default: %(default)s")
    parser.add_argument("--save-every", type=int, default=10, help="steps; default: %(default)s")
    parser.add_argument("--out", type=Path, default="checkpoints/finetune_gpt2", help="default: %(default)s")
    arguments = parser.parse_args()
    with common.job() as place:
        train(arguments, *place)
