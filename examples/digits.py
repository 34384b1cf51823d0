"""Compare uniform, class-balanced and loss-driven sampling on imbalanced handwritten digits.

    python examples/digits.py

The data stays on the device, and so do the indices. It needs scikit-learn, which ships the digits.
"""

import argparse
import itertools

import torch
from sklearn.datasets import load_digits
from torch import nn

from gpusampler import DistributedRandomSampler, MixtureSampler, PrioritySampler

BATCH = 32
COMMON, RARE, TEST = 120, 6, 50  # samples of each digit: five digits are common in training, and five rare
FIRST_WEIGHT, FLOOR = 2.3, 0.01  # the loss of a guess, and what keeps every sample in play


def split(labels, seed):
    """Return the ids of an imbalanced training set and of a balanced test set. The seed picks rare digits."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(labels), generator=generator).to(labels.device)
    train, test = [], []
    for place, digit in enumerate(torch.randperm(10, generator=generator).tolist()):
        ids = order[labels[order] == digit]
        test.append(ids[:TEST])
        train.append(ids[TEST : TEST + (COMMON if place < 5 else RARE)])
    return torch.cat(train), torch.cat(test)


def uniform(labels, **options):
    return DistributedRandomSampler(len(labels), **options).batched(BATCH, drop_last=True)


def class_balanced(labels, **options):
    return MixtureSampler.from_labels(labels, batch_size=BATCH, **options)


def loss_driven(labels, **options):
    return PrioritySampler(
        torch.full_like(labels, FIRST_WEIGHT, dtype=torch.float), batch_size=BATCH, **options
    )


def batches(sampler):
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from sampler.tensors()


def accuracies(make_sampler, images, labels, seed, marks):
    """Train one model, and return its test accuracy in percent after each number of steps in `marks`."""
    train, test = split(labels, seed)
    x, y = images[train], labels[train]
    sampler = make_sampler(y, seed=seed)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(images.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    results = []
    for step, ids in enumerate(itertools.islice(batches(sampler), max(marks)), 1):
        losses = nn.functional.cross_entropy(model(x[ids]), y[ids], reduction="none")
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        if isinstance(sampler, PrioritySampler):
            sampler.update(ids, losses + FLOOR)
        if step in marks:
            results.append((model(images[test]).argmax(1) == labels[test]).float().mean() * 100)
    return torch.stack(results)


def show(name, runs):
    """Print the mean and its standard error over seeds."""
    means, errors = runs.mean(0).tolist(), (runs.std(0) / len(runs) ** 0.5).tolist()
    print(f"{name:32}" + "".join(f"{m:8.1f} +- {e:3.1f}" for m, e in zip(means, errors, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20, help="at least 2; default: %(default)s")
    parser.add_argument("--steps", type=int, nargs="+", default=[50, 200, 1000], help="default: %(default)s")
    args = parser.parse_args()
    if args.seeds < 2 or min(args.steps) < 1:
        parser.error("--seeds must be at least 2, and --steps at least 1")
    marks = sorted(set(args.steps))
    torch.set_num_threads(1)  # on a model this small, threads mostly wait for each other
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, labels = (torch.as_tensor(array, device=device) for array in load_digits(return_X_y=True))
    images = images.float() / 16

    print(f"Accuracy in % on a balanced test set: mean +- standard error over {args.seeds} seeds")
    print(f"{'steps':32}" + "".join(f"{mark:8}{'':7}" for mark in marks))
    runs = {}
    for sampling in (uniform, class_balanced, loss_driven):
        each = [accuracies(sampling, images, labels, seed, marks) for seed in range(args.seeds)]
        name = sampling.__name__.replace("_", "-")
        runs[name] = torch.stack(each)
        show(name, runs[name])
    print("Differences, seed by seed")
    for first, second in itertools.combinations(runs, 2):
        show(f"{second} - {first}", runs[second] - runs[first])


if __name__ == "__main__":
    main()
