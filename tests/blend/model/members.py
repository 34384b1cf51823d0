"""A source's members, pools and rows."""

import collections
import dataclasses
import itertools
import math

from gpusampler import Grouped, Padded
from tests.blend.model import packed
from tests.blend.model.distinct import Distinct
from tests.blend.model.jobs import ceil
from tests.model import admitted

HORIZON = 64
"""The model takes every metric's schedule to be constant from this step on."""


def longest(budget):
    return budget.max_tokens - budget.max_tokens % getattr(budget, "multiple_of", 1)


def kept(data, budget):
    ids = data.chosen
    if budget and budget.too_long == "drop":
        ids = [i for i in ids if data.lengths[i] <= longest(budget)]
    return ids if data.shuffle is False else sorted(ids)


def first_steps(data, budget, balance=None):
    """Return {kept sample: the step that admits it}, in the kept order. Some may never be admitted."""
    ids, first, last_levels = kept(data, budget), {}, None
    for step in range(0, HORIZON + 1, balance or 1):
        levels = [schedule(step) for _, schedule, _ in data.metrics]
        if levels != last_levels:
            pool = set(range(len(ids)))
            for (values, _, by), level in zip(data.metrics, levels, strict=True):
                pool &= admitted([values[i] for i in ids], level, by)
            first, last_levels = {**dict.fromkeys(pool, step), **first}, levels
    return {sample: first.get(number, math.inf) for number, sample in enumerate(ids)}


class Members:
    """A source's clusters and items. `arrivals` gives each sample (its step, the order within that step)."""

    def __init__(self, data, job, arrivals, for_one_lap=False):
        self.data, self.job, self.arrivals = data, job, arrivals
        self.times = sorted({time for time in arrivals.values() if time[0] < math.inf})
        self.clusters = [
            sorted((i for i in arrivals if arrivals[i] == time), key=self.value) for time in self.times
        ]
        self.order = [i for cluster in self.clusters for i in cluster]
        starts = itertools.accumulate(map(len, self.clusters), initial=0)
        self.plans = [self.plan(cluster, h) for cluster, h in zip(self.clusters, starts, strict=False)]
        self.replanned = job.budget and len(self.clusters) > 1 and not for_one_lap
        self.whole = self.plan(sorted(self.order, key=self.value), 0) if self.order else []

    def value(self, sample):
        if self.job.budget:
            return min(self.data.lengths[sample], longest(self.job.budget))
        if self.job.rule and self.data.labels:
            return self.data.labels[sample]
        return sample if self.job.distinct else 0

    def plan(self, samples, start):
        """Return items. A row is a list of (the number of a group's first member, the group, a place)."""
        if not self.job.rule:
            return samples
        if self.job.distinct:
            labels = {label: list(same) for label, same in itertools.groupby(samples, self.value)}
            sizes = [size_of(self.job.rule, label) for label in labels]
            self.distinct = Distinct(self.job.rule, list(labels.values()), sizes)
            return list(range(self.distinct.count))
        return [
            [
                (start + h, tuple(samples[h : h + g]), (e + r * c + j) % g)
                for h, g, e, c in entries
                for j in range(c)
            ]
            for rows, entries in patterns(self.job.rule, [self.value(i) for i in samples])
            for r in range(rows)
        ]

    def cost(self, item):
        if not self.job.budget:
            return self.data.lengths[item] if self.job.balance else 0
        multiple = getattr(self.job.budget, "multiple_of", 1)
        lengths = [ceil(self.value(group[-1]), multiple) * multiple for _, group, _ in item]
        return sum(each * (each + 24_576 * self.job.unit) for each in lengths)

    def count(self, step):
        """Return how many clusters a step admits."""
        return sum(time[0] <= step for time in self.times)

    def pool(self, step):
        return [i for cluster in self.clusters[: self.count(step)] for i in cluster]

    def rows(self, step):
        return [item for plan in self.plans[: self.count(step)] for item in plan]

    def new_lap(self, step):
        whole = self.replanned and len(self.pool(step)) == len(self.arrivals)
        return self.whole if whole else self.rows(step)

    def grouping(self, count):
        """Return what decides how a lap goes through the first members."""
        rule, budget = self.job.rule, self.job.budget
        if not count or not rule:
            return count and self.data.shuffle
        starts = itertools.accumulate(map(len, self.clusters), initial=0)
        histograms = [
            collections.Counter(map(self.value, cluster))
            for cluster, start in zip(self.clusters, starts, strict=False)
            if start < count
        ]
        if not budget:
            limits = rule if rule.distinct else dataclasses.replace(rule, groups=1)
            return limits, [[(n, size_of(rule, label)) for label, n in each.items()] for each in histograms]
        replanned = bool(self.replanned) and count == len(self.arrivals)
        limits = dataclasses.replace(
            budget, too_long="error", **({"rows": 1} if hasattr(budget, "rows") else {})
        )
        return limits, histograms, replanned


def size_of(rule, label):
    return rule.size if isinstance(rule.size, int) else rule.size[label]


def patterns(rule, values):
    """Return (rows, entries) for ascending values. An entry is (h, g, e, c)."""
    if isinstance(rule, Grouped):
        groups = [(values.index(x), g, 0, size_of(rule, x)) for x, g in collections.Counter(values).items()]
        return [(ceil(g, c), [(h, g, e, c)]) for h, g, e, c in groups]
    return _buckets(rule, values) if isinstance(rule, Padded) else packed.patterns(rule, values)


def _buckets(rule, left):
    def rounded(length):
        return -(-length // rule.multiple_of) * rule.multiple_of

    def holds(length):
        return min(rule.max_tokens // rounded(length), rule.max_samples or math.inf)

    while left:
        top, c = left[-1], holds(left[-1])
        count = sum((x >= top - top // 16 or rounded(x) == rounded(top)) and holds(x) <= c for x in left)
        g = min(max(-(-count // c) * c, 2 * c), len(left))
        h = len(left) - g
        yield g // c, [(h, g, 0, c)]
        if g % c:
            yield 1, [(h, g, g - g % c, g % c)]
        left = left[:h]
