"""Train a tiny language model on Python's docstrings, from short and plain sentences to long and rare ones.

    python examples/curriculum_lm.py
    torchrun --nproc-per-node 2 examples/curriculum_lm.py

Stop it at any time. The same command, on any number of ranks that divides 64, resumes with the same batches.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

import common
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from gpusampler import CurriculumSampler, Linear, Metric, Root, analyze

PAD, START, UNKNOWN = range(3)
WORDS, LONGEST, GLOBAL_BATCH, HELD_OUT = 3000, 32, 64, 20


def tokenize(sentences):
    """Return a row of word ids for each sentence: START, its words, and then padding."""
    split = [re.findall(r"\w+|\S", sentence.lower())[:LONGEST] for sentence in sentences]
    frequent = Counter(word for words in split for word in words).most_common(WORDS - 3)
    ids = {word: i for i, (word, _) in enumerate(frequent, 3)}
    rows = [torch.tensor([START, *(ids.get(word, UNKNOWN) for word in words)]) for words in split]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def score(tokens, folder):
    """Return each sentence's length, and the rarity of its words: their mean surprisal in the corpus."""
    counts = tokens.flatten().bincount()
    surprisal = (counts[UNKNOWN:].sum() / counts.clamp(min=1)).log()
    surprisal[:UNKNOWN], surprisal[UNKNOWN] = 0, surprisal.max()

    def length(batch):
        return (batch > START).sum(1)

    def rarity(batch):
        return surprisal[batch].sum(1) / length(batch)

    return analyze(tokens, {"length": length, "rarity": rarity}, out=folder)


class LanguageModel(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.embed = nn.Embedding(WORDS, width)
        self.recur = nn.GRU(width, width, batch_first=True)
        self.predict = nn.Linear(width, WORDS)

    def forward(self, tokens):
        """Return the mean loss of predicting each next word."""
        states, _ = self.recur(self.embed(tokens[:, :-1]))
        real = tokens[:, 1:] != PAD
        return nn.functional.cross_entropy(self.predict(states[real]), tokens[:, 1:][real])


def train(args, rank, world_size, device):
    say = print if rank == 0 else lambda *_, **__: None
    if GLOBAL_BATCH % world_size:
        raise SystemExit(f"the number of ranks must divide {GLOBAL_BATCH}; found {world_size}")
    tokens = tokenize(common.sentences(args.sentences))
    kept = torch.arange(len(tokens)) % HELD_OUT > 0
    tokens, held_out = tokens[kept], tokens[~kept].to(device)

    scores, ramp = score(tokens, args.out / "scores"), max(1, args.steps * 3 // 4)
    metrics = {
        "length": Metric(scores["length"], Linear(10, LONGEST, ramp)),
        "rarity": Metric(scores["rarity"], Root(30, 100, ramp), by="percentile"),
    }
    sampler = CurriculumSampler(metrics, batch_size=GLOBAL_BATCH // world_size)
    loader = DataLoader(tokens, batch_sampler=sampler)
    say(f"{len(tokens):,} sentences, {world_size} rank(s), batches from the {sampler.backend} backend")

    torch.manual_seed(0)
    model = LanguageModel().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.3)
    parts = {"sampler": sampler, "model": model, "optimizer": optimizer}
    if step := common.resume(args.out / "checkpoint.pt", **parts):
        say(f"Resuming after step {step}; remove {args.out} to start again")
    parallel = DistributedDataParallel(model) if world_size > 1 else model

    while step < args.steps:
        for batch in loader:  # one epoch; the curriculum carries on from each to the next
            difficulty, pool = sampler.difficulties(step), sampler.pool_size(step)
            loss = parallel(batch[:, : difficulty["length"] + 1].to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % args.save_every == 0 or step == args.steps:
                with torch.no_grad():
                    losses = f"loss {common.mean_over_ranks(loss):.3f}, held out {model(held_out):.3f}"
                limits = f"length <= {difficulty['length']:2}, rarity <= {difficulty['rarity']:3}%"
                say(f"step {step:4}: {limits}, pool {pool:5,}, {losses}", flush=True)
                if rank == 0:
                    common.save(args.out / "checkpoint.pt", step, **parts)
            if step == args.steps:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--sentences", type=int, help="default: all")
    parser.add_argument("--save-every", type=int, default=100, help="steps; default: %(default)s")
    parser.add_argument("--out", type=Path, default="checkpoints/curriculum_lm", help="default: %(default)s")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # on a model this small, threads mostly wait for each other
    with common.job() as place:
        train(arguments, *place)
