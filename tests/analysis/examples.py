"""Small datasets and metrics, with answers worked out sample by sample.

The folders in `pinned/` hold digests of the code of these metrics, so that code must stay as it is.
"""

import contextlib
import os
import signal

import torch
from torch.utils.data import Dataset

from gpusampler.analysis import Total

VOCABULARY = 7


def tokens_of(sample):
    return [(sample * sample + 3 * k + sample * k) % VOCABULARY for k in range(5)]


class Texts(Dataset):
    """Makes its samples on demand, so that no checksum can see them. Position p holds sample `order(p)`."""

    def __init__(self, n, order=None, index_shape=None, shift=0):
        self.n, self.index_shape, self.shift = n, index_shape, shift
        self.step = order or 1

    def __len__(self):
        return self.n

    def id_at(self, position):
        return position * self.step % self.n

    def __getitem__(self, position):
        sample = self.id_at(position)
        item = {"tokens": torch.tensor(tokens_of(sample + self.shift)), "sample": sample}
        if self.index_shape is not None:
            item["index"] = torch.tensor(sample).reshape(self.index_shape)
        return item


class Watched:
    """A metric that records the samples it sees, and can fail on reaching one."""

    def __init__(self, fail_at=None, kill=False):
        self.fail_at, self.kill, self.seen = fail_at, kill, []

    def __call__(self, batch):
        samples = batch["sample"].tolist()
        if self.fail_at in samples:
            if self.kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ZeroDivisionError("on purpose")
        self.seen += samples
        return batch["tokens"].sum(1)


def metrics(watched=None):
    return {
        "sum": watched or Watched(),
        "quarter": lambda batch: batch["sample"].double() / 4,
        "counts": Total(lambda batch: torch.bincount(batch["tokens"].flatten(), minlength=VOCABULARY)),
    }


def expected(n):
    everything = [token for sample in range(n) for token in tokens_of(sample)]
    return {
        "sum": [sum(tokens_of(sample)) for sample in range(n)],
        "quarter": [sample / 4 for sample in range(n)],
        "counts": [everything.count(token) for token in range(VOCABULARY)],
    }


def as_lists(results):
    return {name: values.tolist() for name, values in results.items()}


@contextlib.contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


def snapshot(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
