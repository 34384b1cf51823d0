"""`RateSampler`: its costs, and what it saves a simulated learner and a real classifier."""

import collections
import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.conftest import lognormal, memory_of
from benchmarks.figures import note, once
from gpusampler import RateSampler
from gpusampler.trainers.transformers.generations import _rest_the_settled

BATCH = 1024


def endless(sampler):
    return itertools.chain.from_iterable(sampler.tensors() for _ in itertools.count())


def next_lap(sampler):
    """Plan the lap after the last, as the draw that first reaches it does."""
    with sampler._placement.using() as stream:
        return stream.lap_at(stream.planned)


@pytest.mark.parametrize("power", [4, 6, 8])
def test_update(benchmark, scaled, rounds, power):
    """Each step has one update, and once `lag` steps have passed, each also writes an earlier one."""
    sampler = RateSampler(scaled(10**power), batch_size=BATCH, device="cpu")
    batches, rates = endless(sampler), torch.rand(BATCH) + 0.5
    row = f"Update 1,024 rates, n = 10^{power}"
    benchmark.extra_info.update(row=row, side="native", budget=100e-6)
    benchmark.pedantic(
        sampler.update,
        setup=lambda: ((next(batches), rates), {}),
        rounds=rounds(500),
        warmup_rounds=rounds(20),
    )
    assert sampler.state_dict()["pending"]


def test_lap(benchmark, scaled, rounds):
    """The memory is that of a run of two laps, with an update for every batch."""
    n = scaled(10**7)
    rates = lognormal(n)

    def build():
        return RateSampler(n, rates=rates, batch_size=BATCH, device="cpu")

    def run():
        sampler, new = RateSampler(n, batch_size=BATCH, device="cpu"), torch.rand(BATCH) + 0.5
        for batch in itertools.takewhile(lambda _: sampler.stats()["lap"] < 2, endless(sampler)):
            sampler.update(batch, new)
        return sampler

    benchmark.extra_info.update(row="Plan a lap of rates, n = 10^7", side="native", budget=0.3)
    lap = benchmark.pedantic(next_lap, setup=lambda: ((build(),), {}), rounds=rounds(5))
    assert lap.size == pytest.approx(rates.sum(), rel=0.02)
    note(benchmark, "Rates, n = 10^7: peak bytes a sample in two laps", memory_of(run)[1] / n, at_most=20)


@pytest.mark.parametrize(
    ("side", "target"), [("native", None), ("torch, as detectron2", 10), ("torch, no loop", None)]
)
def test_repeat_factors(measure, scaled, side, target):
    """detectron2 rounds each factor up or down at random, lists the copies in a Python loop, and shuffles."""
    factors = torch.from_numpy(lognormal(scaled(10**6))).float().sqrt().clamp(min=1)

    def ours():
        return list(RateSampler(len(factors), rates=factors, batch_size=64, device="cpu"))

    def plain():
        copies = (factors + torch.rand(len(factors))).long()
        if side == "torch, no loop":
            ids = torch.repeat_interleave(copies)
        else:
            ids = torch.tensor([id_ for id_, count in enumerate(copies) for _ in range(count.item())])
        order = ids[torch.randperm(len(ids))].tolist()
        return [order[first : first + 64] for first in range(0, len(order), 64)]

    row, work = "An epoch of repeat factors, n = 10^6", ours if side == "native" else plain
    batches = measure(row, side, work, rounds=3, target=target, each_peer=True)
    assert sum(map(len, batches)) == pytest.approx(float(factors.sum()), rel=0.1)


class Learner:
    """A quarter of its prompts are solved, and a quarter hopeless. It gets better at one that teaches it."""

    def __init__(self, n, spread):
        self.random = np.random.default_rng(0)
        self.skill = self.random.uniform(-spread, spread, n)  # the log-odds of a right answer
        self.skill[0::4], self.skill[1::4] = math.inf, -math.inf

    def groups(self, sampler, feedback):
        """Yield each step's lap, its prompts, and whether their 8 answers' rewards differ."""
        for batch in endless(sampler):
            prompts = batch[::8].numpy()
            right = self.random.binomial(8, 1 / (1 + np.exp(-self.skill[prompts])))
            teach = (right > 0) & (right < 8)
            self.skill[prompts] += 0.1 * teach
            if feedback:  # as prepare_trainer does by default
                rewards = torch.from_numpy(np.arange(8) < right[:, None]).float()
                sampler.update(prompts, _rest_the_settled(rewards, sampler.rates(prompts)))
            yield int(sampler.stats()["lap"]), prompts, teach


@pytest.mark.parametrize(("spread", "chances"), [(1, "27% to 73%"), (1.5, "18% to 82%")])
def test_a_simulated_learner(benchmark, scaled, spread, chances):
    """Learnable prompts waste some groups by chance. After lap 3, the hopeless ones become learnable too."""
    n = max(scaled(20_000), 1000)

    def run(feedback, laps):
        learner, sampler = Learner(n, spread), RateSampler(n, batch_size=32 * 8, repeats=8, device="cpu")
        wasted, seen = [], collections.defaultdict(set)
        for lap, prompts, teach in itertools.takewhile(
            lambda step: step[0] < laps, learner.groups(sampler, feedback)
        ):
            if 1 <= lap <= 3:
                wasted += list(~teach)
            elif lap > 3:
                learner.skill[np.isneginf(learner.skill)] = 0
                seen[lap].update(prompts[prompts % 4 == 1].tolist())
        return np.mean(wasted), [seen[lap] for lap in sorted(seen)]

    (uniform, _), (rated, laps) = once(benchmark, lambda: (run(False, 4), run(True, 38)))
    note(
        benchmark,
        f"Simulated RL, learnable prompts right {chances}: groups wasted in laps 1 to 3",
        uniform,
        "%",
    )
    note(benchmark, "The same, with rates", rated, "%", at_most=uniform / 3)
    for count, least in [(8, None), (34, 1)]:
        back = len(set().union(*laps[:count])) / (n // 4)
        note(
            benchmark,
            f"Prompts that became learnable and are back within {count} laps",
            back,
            "%",
            at_least=least,
        )


def train_on_digits(images, labels, seed, laps, low_rate=1.0, steps=None):
    """Train for so many laps, or else steps, and return the test accuracy and the steps taken.

    As in docs/rates.md, a loss below its batch's mean gives the `low_rate`, except for the last laps.
    """
    torch.manual_seed(seed)
    order = torch.randperm(len(labels))
    (test_x, x), (test_y, y) = (each[order].tensor_split([500]) for each in (images, labels))
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    sampler, since = RateSampler(len(y), batch_size=32, lag=1, seed=seed, device="cpu"), {}
    for step, ids in enumerate(endless(sampler)):
        stats = sampler.stats()
        within = (step - since.setdefault(stats["lap"], step)) * 32 / stats["lap_size"]
        if (done := step / steps if steps else (stats["lap"] + within) / laps) >= 1:
            break
        optimizer.param_groups[0]["lr"] = 0.05 * (1 + math.cos(math.pi * done))
        losses = nn.functional.cross_entropy(model(x[ids]), y[ids], reduction="none")
        optimizer.zero_grad()
        (losses / sampler.rates(ids)).mean().backward()
        optimizer.step()
        sampler.update(ids, torch.where(losses < losses.mean(), low_rate if done < 0.8 else 1.0, 1.0))
    return (model(test_x).argmax(1) == test_y).float().mean().item(), step


def test_pruning_by_loss(benchmark, request):
    """A shorter run without pruning, of as many steps as the pruned one, shows what the choice is worth."""
    images, labels = map(
        torch.as_tensor, pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    )
    seeds, laps = (2, 2) if request.config.getoption("--small") else (20, 20)

    def runs(seed):
        data = images.float() / 16, labels, seed, laps
        full, pruned = train_on_digits(*data), train_on_digits(*data, low_rate=0.5)
        return full, pruned, train_on_digits(*data, steps=pruned[1])

    accuracy, steps = np.array(once(benchmark, lambda: [runs(seed) for seed in range(seeds)])).T
    note(
        benchmark,
        f"Digits, {laps} laps, mean of {seeds} seeds: accuracy of a full run",
        accuracy[0].mean(),
        "%",
    )
    note(benchmark, "Samples saved by pruning by loss", 1 - steps[1].sum() / steps[0].sum(), "%")
    for name, own in [("pruned by loss", accuracy[1]), ("of a plain run as short", accuracy[2])]:
        error = 100 * np.std(own - accuracy[0], ddof=1) / math.sqrt(seeds)
        note(benchmark, f"Accuracy {name} (its gap to the full run is ±{error:.2f} points)", own.mean(), "%")
