"""What unlike steps cost: a tiny model's held-out loss, on text whose length goes with its kind."""

import functools
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from benchmarks.balance.layers import Layer
from benchmarks.balance.waits import ours
from gpusampler import Packed

BUDGET, RANKS, WIDTH, BYTES = 256, 8, 48, 128
SCALE = 192  # of the lengths that the sampler gets
STRETCHES, SHORTER = (1, 10, 20), 0.8


def corpus(tokens):
    """Return about so many bytes of torch's own files, as shuffled texts: docstrings, Python and C++.

    A text is an excerpt that is shorter than its paragraph or file by a fixed factor, so lengths keep their
    shape. Each kind has a third of the bytes.
    """
    root, random = Path(torch.__file__).parent, np.random.default_rng(0)
    parts = [path.read_bytes().split(b'"""') for path in sorted(root.rglob("*.py"))]
    documents = [
        (6, [paragraph for each in parts for text in each[1::2] for paragraph in text.split(b"\n\n")]),
        (8, [paragraph for each in parts for code in each[::2] for paragraph in code.split(b"\n\n")]),
        (8, [path.read_bytes() for path in sorted(root.rglob("*.h")) if path.parent.name != "ops"]),
    ]
    texts = []
    for factor, own in documents:
        left = tokens // len(documents)
        for i in random.permutation(len(own)):
            text = b" ".join(own[i].split())
            if (length := min(len(text) // factor, BUDGET)) >= 4:
                texts.append(
                    np.frombuffer(text, np.uint8, length, random.integers(len(text) - length)) % BYTES
                )
                if (left := left - length) <= 0:
                    break
    return [texts[i] for i in random.permutation(len(texts))]


class Model(nn.Module):
    """Attention stays inside documents, and falls with distance at another rate in each head."""

    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(BYTES, WIDTH), Layer(WIDTH, heads=2)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))
        back = torch.arange(BUDGET)[:, None] - torch.arange(BUDGET)
        self.bias = (torch.tensor([-1.0, -0.2])[:, None, None] * back).masked_fill(back < 0, -torch.inf)

    def forward(self, rows):
        """Return the mean loss of some rows, each a list of texts."""
        tokens, owners = torch.zeros(2, len(rows), BUDGET + 1, dtype=torch.int64)
        for i, row in enumerate(rows):
            joined = np.concatenate(row)
            tokens.numpy()[i, : len(joined)] = joined
            owners.numpy()[i, : len(joined)] = np.repeat(np.arange(len(row)) + 1, list(map(len, row)))
        labels = tokens[:, 1:].masked_fill((owners[:, 1:] != owners[:, :-1]) | (owners[:, 1:] == 0), -100)
        mask = self.bias + torch.where(
            owners[:, None, :-1, None] == owners[:, None, None, :-1], 0, -torch.inf
        )
        x = self.layer(
            self.embed(tokens[:, :-1]), functools.partial(scaled_dot_product_attention, attn_mask=mask)
        )
        return cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def train(texts, steps, held_out, seed, rate=0.03):
    """Train on steps, each a list of rows of ids, and return the loss on the held-out rows of texts."""
    torch.manual_seed(seed)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    for done, rows in enumerate(steps):
        optimizer.param_groups[0]["lr"] = rate * min((done + 1) / 20, 1 - done / len(steps))
        optimizer.zero_grad()
        model([[texts[i] for i in row] for row in rows]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    with torch.no_grad():
        return np.mean([float(model(rows)) for rows in held_out])


def packed(texts, count, **options):
    """Return steps, each a list of rows of ids. The sampler gets lengths as long as its cost is meant for."""
    steps = ours(SCALE * np.array(list(map(len, texts))), Packed(SCALE * BUDGET), RANKS, count, **options)
    return [[batch for (batch,) in step] for step in steps]


def losses(count, seeds):
    """Yield for each seed the losses of a plain run, of a `SHORTER` one, and with each of `STRETCHES`."""
    texts = corpus(1_320_000)
    held, texts = texts[: len(texts) // 15], texts[len(texts) // 15 :]
    held_out = [[[held[i] for i in row] for row in step] for step in packed(held, min(count, 40))]
    for seed in range(seeds):
        plain = packed(texts, count, seed=seed)
        balanced = [packed(texts, count, seed=seed, balance=k) for k in STRETCHES]
        runs = [plain, plain[: round(SHORTER * count)], *balanced]
        yield [train(texts, steps, held_out, seed) for steps in runs]
