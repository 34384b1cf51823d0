"""`RateSampler`'s stream as docs/streams.md specifies it, one sample at a time."""

import math
from typing import NamedTuple

import numpy as np

from tests.model import WORD, permute, words

CREDIT, RATED_LAP = 16, 17


class Slot(NamedTuple):
    id: int
    rate: float
    lap: int


class RateModel:
    def __init__(self, rates, step_slots, lag=10, seed=0):
        self.first = [float(np.float32(rate)) for rate in rates]
        self.step_slots, self.lag, self.seed = step_slots, lag, seed
        self.credits = [words(seed, CREDIT, 0, id_)[0] for id_ in range(len(rates))]
        self.given = [{} for _ in rates]  # for each sample, the rates of each step
        self.slots, self.laps = [], []

    def update(self, step, ids, rates):
        for id_, rate in zip(ids, rates, strict=True):
            if not math.isnan(rate):
                self.given[id_].setdefault(step, []).append(float(np.float32(rate)))

    def step(self, step):
        while len(self.slots) < (step + 1) * self.step_slots:
            self._lap()
        return self.slots[step * self.step_slots :][: self.step_slots]

    def _lap(self):
        number, begins, entries = len(self.laps), len(self.slots) // self.step_slots, []
        for id_, given in enumerate(self.given):
            due = [step for step in given if step <= begins - self.lag and number]
            rate = max(given[max(due)]) if due else self.first[id_]
            count, self.credits[id_] = divmod(self.credits[id_] + math.floor(rate * WORD), WORD)
            entries += [Slot(id_, rate, number)] * count
        key = words(self.seed, RATED_LAP, 0, number)
        self.laps.append([entries[permute(x, len(entries), key)] for x in range(len(entries))])
        self.slots += self.laps[-1]
