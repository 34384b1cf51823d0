"""Blend three corpora, get killed, and go on with other ranks, other weights, a new corpus and fewer samples.

    torchrun --nproc-per-node 2 examples/blend.py --kill-after 25
    torchrun --nproc-per-node 3 examples/blend.py --anneal

A token is a byte. In place of training, it keeps what the ranks received, and checks that nothing came twice.
"""

import argparse
import itertools
import json
import os
import signal
from pathlib import Path

import common
import torch.distributed as dist
from torch.utils.data import ConcatDataset

from gpusampler import DataSampler, Linear, Loader, Metric, Packed, Source

BATCHES_A_STEP, STEPS, SAVE_EVERY = 6, 40, 10


def is_bad(text):
    return "XXX" in text or "http" in text or any(map(str.isdigit, text))


def make_sampler(corpora, annealed, **ranks):
    lengths = {name: [len(text.encode()) for text in texts] for name, texts in corpora.items()}
    words = [max(map(len, text.split())) for text in corpora["prose"]]
    options = {name: {} for name in corpora}
    options["prose"]["metrics"] = {"word": Metric(words, Linear(50, 100, 30, increment=10), by="percentile")}
    if annealed:
        weights = {"prose": 3, "code": 4, "comments": 1, "messages": 2}
        options["comments"]["exclude"] = [is_bad(text) for text in corpora["comments"]]
    else:
        weights = {"prose": 6, "code": 2, "comments": 2}
    sources = {name: Source(corpora[name], lengths=lengths[name], **options[name]) for name in weights}
    accumulation = BATCHES_A_STEP // ranks["world_size"]
    rule = Packed(512, too_long="drop")
    return DataSampler(sources, weights, batch_size=rule, grad_accum_steps=accumulation, **ranks), list(
        sources
    )


def run(args, rank, world_size, _):
    say = print if rank == 0 else lambda *_, **__: None
    if BATCHES_A_STEP % world_size:
        raise SystemExit(f"the number of ranks must divide {BATCHES_A_STEP}; found {world_size}")
    readers = {"prose": common.sentences, "code": common.functions, "comments": common.comments}
    corpora = {name: read(2000) for name, read in {**readers, "messages": common.messages}.items()}
    sampler, names = make_sampler(corpora, args.anneal, rank=rank, world_size=world_size)

    path, seen = args.out / "checkpoint.json", []
    if path.exists():
        saved = json.loads(path.read_text())
        seen = saved["seen"]
        if args.anneal and not saved["annealed"]:
            # Samples were dropped, so the old sampler must say which of the others it has given.
            old, _ = make_sampler(corpora, False, rank=0, world_size=1)
            old.load_state_dict(saved["loader"])
            sampler.continue_from(old)
        else:
            sampler.load_state_dict(saved["loader"])
        say(f"Going on from step {sampler.step} on {world_size} rank(s); remove {args.out} to start again")
    dataset = ConcatDataset([[(name, text) for text in corpora[name]] for name in names])
    loader = Loader(dataset, sampler, collate_fn=list)

    batches = itertools.chain.from_iterable(itertools.repeat(loader))  # one epoch after another
    for step in range(loader.step + 1, STEPS + 1):
        parts = [
            [sample for _ in range(BATCHES_A_STEP // world_size) for sample in next(batches)]
        ] * world_size
        if world_size > 1:
            dist.all_gather_object(parts, parts[rank])
        received = [sample for part in parts for sample in part]
        assert not (args.anneal and any(name == "comments" and is_bad(text) for name, text in received))
        seen += received
        if rank == 0 and step % SAVE_EVERY == 0:
            stats = sampler.stats(step)
            figures = [
                f"{name} {stats[f'{name}/laps']:.2f} of {stats[f'{name}/pool']:,.0f}" for name in names
            ]
            say(f"next is step {step}: {stats['tokens']:,.0f} tokens; laps: {', '.join(figures)}", flush=True)
            args.out.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".tmp")
            draft.write_text(
                json.dumps({"loader": loader.state_dict(), "annealed": args.anneal, "seen": seen})
            )
            draft.replace(path)
        if rank == 0 and step == args.kill_after:
            os.kill(os.getpid(), signal.SIGKILL)

    twice = len(seen) - len(set(map(tuple, seen)))
    say(f"{len(seen):,} samples in {STEPS} steps, of which {twice} came twice")
    assert not twice


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--anneal", action="store_true", help="use the second blend")
    parser.add_argument("--kill-after", type=int, metavar="STEP", help="kill rank 0 after this step")
    parser.add_argument("--out", type=Path, default="checkpoints/blend", help="default: %(default)s")
    arguments = parser.parse_args()
    with common.job() as place:
        run(arguments, *place)
