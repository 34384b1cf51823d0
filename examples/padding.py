"""Measure what padding costs in training GPT-2: a plain shuffle against the two token budgets.

    python examples/padding.py --text docstrings

It trains on one CPU thread and counts that thread's time. It needs transformers, and downloads the model.
"""

import argparse
import itertools
import time

import common
import numpy as np
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorWithFlattening,
)

from gpusampler import DataSampler, Packed, Padded, Source


def measure(args):
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    texts = getattr(common, args.text)(args.samples)
    tokens = tokenizer(texts, truncation=True, max_length=min(args.max_tokens, 512))["input_ids"]
    lengths = np.array([len(each) for each in tokens])
    print(f"{len(lengths):,} {args.text}; tokens: mean {lengths.mean():.0f}, most {lengths.max()}")

    pad = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    ways = {
        "plain shuffle": (round(args.max_tokens / lengths.mean()), pad),  # as many real tokens, on average
        "Padded": (Padded(args.max_tokens), pad),
        "Packed": (Packed(args.max_tokens), DataCollatorWithFlattening()),
    }
    timed = {}
    for name, (batch_size, collate) in ways.items():
        epoch = list(DataSampler(Source(len(tokens), lengths=lengths), batch_size=batch_size))
        real = sum(lengths[batch].sum() for batch in epoch)
        padded = sum(len(batch) * lengths[batch].max() for batch in epoch) if collate is pad else real
        print(f"{name:13}  fill {real / len(epoch) / args.max_tokens:6.1%}, padding {1 - real / padded:5.1%}")
        timed[name] = [
            (lengths[batch].sum(), collate([{"input_ids": tokens[i]} for i in batch]))
            for batch in itertools.islice(itertools.cycle(epoch), args.steps)
        ]
    if args.steps:
        train(AutoModelForCausalLM.from_pretrained(args.model).train(), timed)


def train(model, timed):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    def seconds_for(batch):
        start = time.process_time()
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.process_time() - start

    seconds_for(timed["Packed"][0][1])  # the first step allocates the optimizer's state
    totals = np.zeros((len(timed), 3))
    for turn in zip(
        *timed.values(), strict=True
    ):  # in turns, so that other load on the machine hits all alike
        totals += [(real, batch["input_ids"].numel(), seconds_for(batch)) for real, batch in turn]
    for name, (real, padded, seconds) in zip(timed, totals, strict=True):
        print(f"{name:13}  {real / seconds:6.1f} real tokens a second, with {1 - real / padded:.1%} padding")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder; default: %(default)s")
    parser.add_argument("--text", choices=["sentences", "docstrings"], default="sentences")
    parser.add_argument("--samples", type=int, help="default: all")
    parser.add_argument("--max-tokens", type=int, default=512, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=10, help="timed for each way; default: %(default)s")
    measure(parser.parse_args())
