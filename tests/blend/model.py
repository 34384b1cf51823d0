"""The DataSampler stream of docs/streams.md, item by item, in lists and Python ints.

Of ours it uses only schedules, the arguments of rules, and the plan of `Packed`, which is its own definition.
"""

import collections
import dataclasses
import decimal
import hashlib
import itertools
import math
from fractions import Fraction

import numpy as np

from gpusampler import Blocks, Discrete, Grouped, Packed, Padded
from tests.model import WORD, admitted, below, permute, words

TURN, ITEM, MEMBER = 9, 10, 11
ONE = 2**64
HORIZON = 64
"""The model takes every metric's schedule to be constant from this step on."""


@dataclasses.dataclass(frozen=True)
class Data:
    """The arguments of a `Source`. A metric is (values, schedule, by)."""

    size: int
    ids: list | None = None
    exclude: list | None = None
    metrics: tuple = ()
    lengths: list | None = None
    labels: list | None = None
    shuffle: object = True


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of a `DataSampler`. `batches` is `world_size * grad_accum_steps`."""

    sources: dict
    weights: object = None
    batch_size: object = 1
    batches: int = 1
    repeats: int = 1
    temperature: float = 1.0
    seed: int = 0

    @property
    def rule(self):
        return self.batch_size if isinstance(self.batch_size, Packed | Padded | Grouped) else None

    @property
    def budget(self):
        return self.batch_size if isinstance(self.batch_size, Packed | Padded) else None

    def items_a_batch(self, step):
        if self.rule:
            return 1 if self.budget else self.rule.groups
        return at(self.batch_size, step)

    def items_a_step(self, step):
        return self.items_a_batch(step) * self.batches // self.repeats


def at(value, step):
    return value(step) if isinstance(value, Discrete) else value


def low(key):
    return key[0] + key[1] * WORD


# Members and pools


def longest(budget):
    return budget.max_tokens - budget.max_tokens % getattr(budget, "multiple_of", 1)


def kept(data, budget):
    ids = range(data.size) if data.ids is None else data.ids
    ids = [i for i in ids if i not in (data.exclude or ())]
    if budget and budget.too_long == "drop":
        ids = [i for i in ids if data.lengths[i] <= longest(budget)]
    return ids if data.shuffle is False else sorted(ids)


def first_steps(data, budget):
    """Return {kept sample: the step that admits it}, in the kept order. Some may never be admitted."""
    ids, first, last_levels = kept(data, budget), {}, None
    for step in range(HORIZON + 1):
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
        return self.data.labels[sample] if self.job.rule and self.data.labels else 0

    def plan(self, samples, start):
        """Return items. A row is a list of (the number of a group's first member, the group, a place)."""
        if not self.job.rule:
            return samples
        return [
            [
                (start + h, tuple(samples[h : h + g]), (e + r * c + j) % g)
                for h, g, e, c in entries
                for j in range(c)
            ]
            for rows, entries in patterns(self.job.rule, [self.value(i) for i in samples])
            for r in range(rows)
        ]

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
            return rule.size, [list(each.values()) for each in histograms]
        replanned = bool(self.replanned) and count == len(self.arrivals)
        limits = dataclasses.replace(budget, too_long="error")
        return limits, histograms, replanned


def patterns(rule, values):
    """Return a list of (rows, entries) for ascending values. An entry is (h, g, e, c)."""
    if isinstance(rule, Grouped):
        counts = collections.Counter(values)
        return [(-(-g // rule.size), [(values.index(label), g, 0, rule.size)]) for label, g in counts.items()]
    if isinstance(rule, Padded):
        return list(_buckets(rule, values))
    plan = rule._rows(1).patterns(np.unique(values, return_counts=True))
    groups = plan.bounds[plan.group], np.diff(plan.bounds)[plan.group]
    entries = zip(*(each.tolist() for each in (*groups, plan.first, plan.count)), strict=True)
    return [
        (rows, list(itertools.islice(entries, count)))
        for rows, count in zip(plan.rows.tolist(), plan.entries.tolist(), strict=True)
    ]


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


# Interleaves


def fraction(a, b):
    return min(-(-a * ONE // (a + b)), ONE - 1)


class Interleave:
    def __init__(self, left, right, f, u=ONE // 2):
        self.left, self.right, self.f, self.u, self.given = left, right, f, u, 0
        self.runs = getattr(left, "runs", 0) + getattr(right, "runs", 0)

    def pop(self):
        before, self.given = (self.given * self.f + self.u) // ONE, self.given + 1
        return (self.left if (self.given * self.f + self.u) // ONE > before else self.right).pop()

    def remaining(self):
        return self.left.remaining() + self.right.remaining()

    def __len__(self):
        return len(self.left) + len(self.right)


class Run:
    runs = 1

    def __init__(self, items):
        self.items = collections.deque(items)

    def pop(self):
        return self.items.popleft()

    def remaining(self):
        return list(self.items)

    def __len__(self):
        return len(self.items)


def _mixed(left, right):
    if not left or not right:
        return left or right
    return Interleave(left, right, fraction(len(left), len(right)))


def joined(lap, run):
    if isinstance(lap, Interleave) and lap.right.runs < lap.left.runs:
        return _mixed(lap.left, joined(lap.right, run))
    return _mixed(lap, run)


def block_order(m, blocks, key, seed):
    b, v = blocks.size, blocks.window
    q = (m - 1) // b
    last_place = min((below(q + 1, *key[2:]) // v + 1) * v - 1, q)
    places = [permute(i, q, key) for i in range(q)]
    places.insert(last_place, q)
    order = []
    for j, first in enumerate(range(0, q + 1, v)):
        window = [k for block in places[first : first + v] for k in range(block * b, min(block * b + b, m))]
        window_key = words(seed, MEMBER, 0, (low(key) + j) % ONE)
        order += [window[permute(k, len(window), window_key)] for k in range(len(window))]
    return order


# Laps


class Laps:
    """One source's place. The `lap` under way, if any, has `admitted` the first of its `own` members."""

    def __init__(self, name, seed):
        self.name, self.seed = name, seed
        self.number = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "little")
        self.shuffles = self.laps = self.drawn = self.debt = 0
        self.lap = None

    def run(self, items):
        """Return the next shuffle of some items, each as a list of samples."""
        key, shuffle, m = (
            words(self.seed, ITEM, self.number, self.shuffles),
            self.own.data.shuffle,
            len(items),
        )
        self.shuffles += 1
        if isinstance(shuffle, Blocks):
            order = block_order(m, shuffle, key, self.seed)
        else:
            order = [permute(k, m, key) if shuffle else k for k in range(m)]
        if not self.own.job.rule:
            return Run([items[k]] for k in order)
        return Run(
            [
                group[permute(place, len(group), words(self.seed, MEMBER, 0, (low(key) + h) % ONE))]
                for h, group, place in items[k]
            ]
            for k in order
        )

    def enter(self, step):
        """Let what a step admits join the lap under way."""
        self.step = step
        if self.lap is None:
            return
        if len(pool := self.own.pool(step)) > len(self.admitted):
            run = self.run(self.own.rows(step)[self.rows :])
            in_order = self.own.data.shuffle is False
            self.lap = Run(self.lap.remaining() + run.remaining()) if in_order else joined(self.lap, run)
            self.admitted, self.rows = pool, len(self.own.rows(step))
        if not self.lap and self.members.pool(step):
            self.lap, self.laps = None, self.laps + 1

    def pop(self):
        if self.lap is None:
            self.own, self.marked, self.apart = self.members, None, []
            self.admitted, self.rows = self.own.pool(self.step), len(self.own.rows(self.step))
            self.lap = self.run(self.own.new_lap(self.step))
        samples = self.lap.pop()
        self.drawn += len(samples)
        if not self.lap:
            self.lap, self.laps = None, self.laps + 1
        return self.name, samples

    def take_over(self, members, step, entered):
        """Go on with other members, and return whether that took new marks."""
        self.members = members
        if self.lap is None:
            return False
        ways = [self.apart]
        if members.data.size > self.own.data.size and members.data.shuffle is not False:
            ways.append([*self.apart, (self.own.data.size, step if entered else step - 1)])
        for apart in ways:
            own, count = self._own(apart), len(self.admitted)
            if own.pool(step)[:count] == self.admitted and own.grouping(count) == self.own.grouping(count):
                self.own, self.apart = own, apart
                return False
        unseen = {i for item in self.lap.remaining() for i in item}
        self.marked = (self.marked or set()) | (set(self.admitted) - unseen)
        self.own, self.apart, self.lap, self.admitted, self.rows = self._own([]), [], Run([]), [], 0
        return True

    def _own(self, apart):
        if self.marked is None and not apart:
            return self.members
        arrivals = {i: time for i, time in self.members.arrivals.items() if i not in (self.marked or ())}
        for number, (size, step) in enumerate(apart, 1):
            arrivals.update({i: (step, number) for i, at in arrivals.items() if i >= size and at[0] <= step})
        return Members(self.members.data, self.members.job, arrivals, for_one_lap=True)


# Which source gives an item, and steps


def shares(weights, temperature):
    if temperature == 1:
        exact = [Fraction(weight) for weight in weights]
        scale = math.lcm(*(each.denominator for each in exact))
        return [int(each * scale) for each in exact]
    with decimal.localcontext(decimal.Context(prec=30)):
        ratios = [decimal.Decimal(weight) / decimal.Decimal(max(weights)) for weight in weights]
        return [
            max(1, int((each.ln() / decimal.Decimal(temperature)).exp() * 10**30)) if each else 0
            for each in ratios
        ]


def reduced(ints):
    return [each // math.gcd(*ints) for each in ints]


class Model:
    """A run, which `draw` moves on by a step and `continue_as` changes."""

    def __init__(self, job):
        self.seed, self.step, self.items, self.sources = job.seed, 0, 0, {}
        self.ints, self.given, self.entered = None, collections.Counter(), False
        self.continue_as(job)

    def continue_as(self, job, skip=0):
        """Go on under other arguments, and return whether that takes the old sampler, for new marks."""
        if skip:
            self._items(skip * self.job.items_a_step(self.step))
        if list(self.sources) != [name for name in job.sources if name in self.sources]:
            self._end_phase()
        self.job = job
        self.sources = {name: self.sources.get(name) or Laps(name, self.seed) for name in job.sources}
        marks = False
        for name, data in job.sources.items():
            arrivals = {i: (step, 0) for i, step in first_steps(data, job.budget).items()}
            marks |= self.sources[name].take_over(Members(data, job, arrivals), self.step, self.entered)
        return marks

    def weights(self):
        job, all_members = self.job, [source.members for source in self.sources.values()]
        if job.weights is not None:
            given = at(job.weights, self.step)
            weights = [given[name] for name in job.sources] if isinstance(given, dict) else given
        elif job.budget:
            weights = [sum(map(each.value, each.arrivals)) for each in all_members]
        else:
            weights = [len(each.whole if job.rule else each.arrivals) for each in all_members]
        ints = reduced(shares(weights, job.temperature))
        if job.budget:
            ints = reduced(
                [
                    w and w * len(each.new_lap(self.step)) * ONE // sum(map(each.value, each.pool(self.step)))
                    for w, each in zip(ints, all_members, strict=True)
                ]
            )
        return {name: w for name, w in zip(job.sources, ints, strict=True) if w}

    def _end_phase(self):
        for name, w in (self.ints or {}).items():
            due = self.given.total() * w * ONE // sum(self.ints.values())
            self.sources[name].debt += due - self.given[name] * ONE
        self.ints, self.given = None, collections.Counter()

    def _tree(self, names):
        if len(names) == 1:
            return self.sources[names[0]]
        left, right = names[: -(-len(names) // 2)], names[-(-len(names) // 2) :]
        f = fraction(*(sum(self.ints[name] for name in side) for side in (left, right)))
        debt_left, debt = (sum(self.sources[name].debt for name in side) for side in (left, names))
        u = min(max(ONE // 2 + debt_left - f * debt // ONE, 0), ONE - 1)
        return Interleave(self._tree(left), self._tree(right), f, u)

    def _items(self, count):
        for source in self.sources.values():
            source.enter(self.step)
        if (ints := self.weights()) != self.ints:
            self._end_phase()
            self.ints = ints
            self.root = self._tree(list(ints))
        items = [self.root.pop() for _ in range(count)]
        self.given.update(name for name, _ in items)
        self.items, self.entered = self.items + count, True
        return items

    def draw(self):
        """Return a step's batches: each micro-batch in turn, in rank order."""
        job, size = self.job, self.job.items_a_step(self.step)
        turn = below(size, *words(self.seed, TURN, 0, self.items)[:2])
        items = self._items(size)
        places = items[turn:] + items[:turn]
        for name, data in job.sources.items():
            if data.shuffle is False:
                in_order = (item for item in items if item[0] == name)
                places = [next(in_order) if item[0] == name else item for item in places]
        sizes = (data.size for data in job.sources.values())
        starts = dict(zip(job.sources, itertools.accumulate(sizes, initial=0), strict=False))
        rows = [[starts[name] + i for i in samples] for name, samples in places for _ in range(job.repeats)]
        each = job.items_a_batch(self.step)
        self.step, self.entered = self.step + 1, False
        return [[i for row in rows[k : k + each] for i in row] for k in range(0, len(rows), each)]
