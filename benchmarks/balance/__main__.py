"""Time a small transformer on each rank's batches, and train a tiny one, with `balance` and without."""

import argparse
import math

import numpy as np
import torch

from benchmarks.balance import loss, speed
from benchmarks.report import table


def spread(values, form):
    """Return the mean over the seeds, and their standard deviation."""
    return f"{np.mean(values):{form}} ± {np.std(values, ddof=1):{form.lstrip('+')}}"


def speed_table(rows=20, rounds=6, seeds=3):
    runs, fits = zip(*[speed.figures(rows, rounds, seed) for seed in range(seeds)], strict=True)
    lines = []
    for accumulation, way in runs[0]:
        *speeds, slowest, largest = np.transpose([run[accumulation, way] for run in runs])
        cells = [*(spread(each, ".2f") for each in speeds), f"{slowest.mean():.2f}", f"{largest.max():.1f}"]
        lines.append([str(accumulation), way, *cells])
    header = "Accumulation | Way | Speed | In the cost model | Slowest over mean | Largest batch, in budgets"
    return table(f"Time, which fits a cost of ({spread(fits, ',.0f')}) L + L²", header, lines)


def loss_table(steps=500, seeds=6):
    """A gap in loss is worth the steps that would close it, if loss falls with their logarithm."""
    plain, shorter, *balanced = np.transpose(list(loss.losses(steps, seeds)))
    slope = np.mean(shorter - plain) / -math.log(loss.SHORTER)
    runs = {"None": plain, f"None, {loss.SHORTER:.0%} of the steps": shorter}
    runs |= {str(k): each for k, each in zip(loss.STRETCHES, balanced, strict=True)}
    lines = [
        [
            name,
            spread(each, ".3f"),
            spread(each - plain, "+.3f"),
            spread(np.expm1((each - plain) / slope), "+.1%"),
        ]
        for name, each in runs.items()
    ]
    return table("Loss", "`balance` | Held-out loss | Gap to none | Steps to close it", lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["time", "loss"])
    part = parser.parse_args().part
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    print(speed_table() if part == "time" else loss_table())


if __name__ == "__main__":
    main()
