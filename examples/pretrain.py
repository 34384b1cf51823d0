"""Pretrain a small model on two corpora of token files, with a curriculum, a warm-up and a longer context.

    python examples/pretrain.py
    torchrun --nproc-per-node 2 examples/pretrain.py

Kill it at any time, and run it again on 1, 2 or 4 ranks. It reads the standard library, a byte to a token.
"""

import argparse
import contextlib
import itertools
import zlib
from pathlib import Path

import common
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import ConcatDataset

from gpusampler import (
    DataSampler,
    Discrete,
    EvalLoader,
    Linear,
    Loader,
    Metric,
    Packed,
    Pieces,
    Source,
    TokenFiles,
    collate_packed,
)

EOS, BATCHES_A_STEP, SHORT, LONG = 256, 4, 128, 512
TEXTS, WEIGHTS = {"prose": common.docstrings, "code": common.definitions}, {"prose": 4, "code": 6}


def tokenise(folder, count):
    """Write each corpus as raw shards, as nanoGPT does, with a score for each training document."""
    draft = folder.with_suffix(".tmp")
    draft.mkdir(parents=True, exist_ok=True)
    for name, read in TEXTS.items():
        texts = [text.encode() for text in read(count)]
        held_out = texts[::50]
        del texts[::50]
        shards = {f"train_{i // 500}": texts[i : i + 500] for i in range(0, len(texts), 500)}
        for shard, documents in {**shards, "val": held_out}.items():
            tokens = [token for document in documents for token in (*document, EOS)]
            np.array(tokens, np.uint16).tofile(draft / f"{name}_{shard}.bin")
        # Text that compresses well counts as easy.
        np.save(draft / f"{name}_scores.npy", [len(zlib.compress(text)) / len(text) for text in texts])
    draft.replace(folder)


def make_loader(folder, context, steps, world_size):
    sources, corpora = {}, []
    for name in TEXTS:
        pieces = Pieces(TokenFiles(folder / f"{name}_train_*.bin", dtype="uint16", eos=EOS), context)
        scores = np.load(folder / f"{name}_scores.npy")[pieces.document_ids()]
        easy_first = Metric(scores, Linear(40, 100, steps // 3, increment=20), by="percentile")
        sources[name] = Source(pieces, metrics=easy_first)
        corpora.append(pieces)
    # A batch grows to `LONG` tokens, and keeps that size when its rows get longer.
    rows = Discrete([1, 2, 4], until=[steps // 12, steps // 6]) if context == SHORT else 1
    sampler = DataSampler(
        sources,
        WEIGHTS,
        batch_size=Packed(context, rows=rows),
        grad_accum_steps=BATCHES_A_STEP // world_size,
        balance=1,
    )
    return Loader(ConcatDataset(corpora), sampler, collate_fn=collate_packed)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, turns, lengths):
        queries, keys, values = self.project(x).view(1, len(x), 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        parts = (each.split(lengths, 2) for each in (rotate(queries, turns), rotate(keys, turns), values))
        # Each document attends only to itself. FlashAttention does this in one call, from `cu_seq_lens_q`.
        seen = [F.scaled_dot_product_attention(*part, is_causal=True) for part in zip(*parts, strict=True)]
        x = x + self.merge(torch.cat(seen, 2)[0].transpose(0, 1).flatten(1))
        return x + self.mix(x)


def rotate(x, turns):
    first, second = x.chunk(2, -1)
    return torch.cat([first * turns[0] - second * turns[1], first * turns[1] + second * turns[0]], -1)


class Model(nn.Module):
    """A Transformer with rotary positions. It returns the summed loss of each document of a packed batch."""

    def __init__(self, width=96, heads=3, layers=2):
        super().__init__()
        self.embed = nn.Embedding(EOS + 1, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, EOS + 1))
        self.speeds = nn.Parameter(torch.logspace(0, -3, width // heads // 2), requires_grad=False)

    def forward(self, batch):
        lengths = batch["cu_seq_lens_q"].diff().tolist()
        keys = "input_ids", "labels", "position_ids"
        tokens, labels, positions = (batch[key][0].to(self.speeds.device) for key in keys)
        x, angles = self.embed(tokens), positions[:, None] * self.speeds
        for block in self.blocks:
            x = block(x, (angles.cos(), angles.sin()), lengths)
        # A document's last token meets the next one's first label, which is -100.
        losses = F.cross_entropy(self.predict(x), labels.roll(-1), reduction="none")
        return torch.stack([each.sum() for each in losses.split(lengths)])


@torch.no_grad()
def held_out_loss(model, folder, name, context):
    """Return the mean loss of a predicted token. Each piece counts once, on any number of ranks."""
    pieces = Pieces(TokenFiles(folder / f"{name}_val.bin", dtype="uint16", eos=EOS), context)
    loader = EvalLoader(pieces, Packed(LONG), collate_fn=collate_packed)
    outputs = [torch.stack([model(batch).cpu(), batch["cu_seq_lens_q"].diff() - 1], 1) for batch in loader]
    loss, predicted = loader.gather(outputs).sum(0).tolist()
    return loss / predicted


def train_step(model, optimizer, sampler, batches, step):
    """Train on one step's batches, and return its tokens and their mean loss."""
    stats, count, total = sampler.stats(step), BATCHES_A_STEP // sampler.world_size, 0
    predicted = stats["tokens"] - stats["samples"]  # over all ranks; nothing predicts a piece's first token
    for number in range(1, count + 1):
        with model.no_sync() if sampler.world_size > 1 and number < count else contextlib.nullcontext():
            loss = model(next(batches)).sum() * sampler.world_size / predicted  # DDP divides by the ranks
            loss.backward()
        total += loss.detach()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return stats["tokens"], total


def run(args, rank, world_size, device):
    say = print if rank == 0 else lambda *_, **__: None
    if BATCHES_A_STEP % world_size:
        raise SystemExit(f"the number of ranks must divide {BATCHES_A_STEP}; found {world_size}")
    folder, path = args.out / "tokens", args.out / "checkpoint.pt"
    if rank == 0 and not folder.exists():
        tokenise(folder, args.documents)
    if world_size > 1:
        dist.barrier()

    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    done = common.resume(path, model=model, optimizer=optimizer)
    if done:
        say(f"Going on from step {done} on {world_size} rank(s); remove {args.out} to start again")
    trained = DistributedDataParallel(model) if world_size > 1 else model

    loader = None
    for context, stop in [(SHORT, args.steps // 2), (LONG, args.steps)]:
        if done > stop:
            continue
        old, loader = loader, make_loader(folder, context, args.steps, world_size)
        if old is None:
            common.resume(path, loader=loader)
        else:
            loader.sampler.continue_from(old)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))  # one epoch after another
        for step in range(loader.step, stop):
            optimizer.param_groups[0]["lr"] = 6e-3 * min((step + 1) / 20, 1, 3 * (1 - step / args.steps))
            tokens, loss = train_step(trained, optimizer, loader.sampler, batches, step)
            if (done := step + 1) % args.save_every and done < stop:
                continue
            held_out = [f"{name} {held_out_loss(model, folder, name, context):.3f}" for name in TEXTS]
            say(
                f"step {done:3}: context {context}, {tokens:5,.0f} tokens, "
                f"loss {common.mean_over_ranks(loss):.3f}, held out {', '.join(held_out)}",
                flush=True,
            )
            if rank == 0:
                common.save(path, done, model=model, optimizer=optimizer, loader=loader)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=600, help="at least 12; default: %(default)s")
    parser.add_argument("--documents", type=int, metavar="N", help="take only so many for each corpus")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS", help="default: %(default)s")
    parser.add_argument("--out", type=Path, default="checkpoints/pretrain", help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.steps < 12:
        parser.error("--steps must be at least 12, to hold the warm-up")
    torch.set_num_threads(1)  # on a model this small, threads mostly wait for each other
    with common.job() as place:
        run(arguments, *place)
