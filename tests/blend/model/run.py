"""Which source gives an item, and steps."""

import collections
import decimal
import itertools
import math
from fractions import Fraction

from tests.blend.model import deals
from tests.blend.model.jobs import ONE, STRETCH, TURN, at, ceil
from tests.blend.model.laps import Interleave, Laps, fraction
from tests.blend.model.members import Members, first_steps
from tests.model import below, permute, words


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
        self.ahead = []  # the items of the stretch's later steps
        self.continue_as(job)

    def continue_as(self, job, skip=0):
        """Go on under other arguments, and return whether that takes the old sampler, for new marks."""
        if skip:
            self._items(skip * self.job.items_a_step(self.step))
        if job.exact_epochs or list(self.sources) != [name for name in job.sources if name in self.sources]:
            self._end_phase()
        self.job = job = job.in_ints
        self.origin = self.step
        self.sources = {name: self.sources.get(name) or Laps(name, self.seed) for name in job.sources}
        marks = False
        for name, data in job.sources.items():
            arrivals = {i: (step, 0) for i, step in first_steps(data, job.budget, job.balance).items()}
            marks |= self.sources[name].take_over(Members(data, job, arrivals), self.step, self.entered)
            if job.exact_epochs:
                self.sources[name].debt = 0
        return marks

    def weights(self):
        job, all_members = self.job, [source.members for source in self.sources.values()]
        if job.weights is not None:
            given = at(job.weights, self.step)
            weights = [given[name] for name in job.sources] if isinstance(given, dict) else given
        elif job.budget and not job.exact_epochs:
            weights = [sum(map(each.value, each.arrivals)) for each in all_members]
        else:
            weights = [len(each.whole if job.rule else each.arrivals) for each in all_members]
        ints = reduced(shares(weights, job.temperature))
        if job.budget and not job.exact_epochs:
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
        self.given.update(item.source for item in items)
        self.items, self.entered = self.items + count, True
        return items

    def epoch(self):
        """Return the items of each step of an exact epoch, and how many steps are not short."""
        items = sum(len(each.members.rows(0)) for each in self.sources.values())
        size = self.job.items_a_step(0)
        steps = ceil(items, size)
        if items % size == 0 or steps == 1:
            return [min(size, items)] * steps, items // size
        left = items - (steps - 2) * size
        return [size] * (steps - 2) + [left - left // 2, left // 2], steps - 2

    def span(self):
        """Return the steps that belong with this one: its exact epoch, or else its stretch."""
        steps, origin = (
            (len(self.epoch()[0]), self.origin) if self.job.exact_epochs else (self.job.balance or 1, 0)
        )
        first = self.step - (self.step - origin) % steps
        return range(first, first + steps)

    def _places(self, size):
        turn = below(size, *words(self.seed, TURN, 0, self.items)[:2])
        items = self._items(size)
        places = items[turn:] + items[:turn]
        for name, data in self.job.sources.items():
            if data.shuffle is False:
                in_order = (item for item in items if item.source == name)
                places = [next(in_order) if item.source == name else item for item in places]
        return places

    def _stretch(self, steps, size):
        key = words(self.seed, STRETCH, 0, self.items)
        places = [item for _ in range(steps) for item in self._places(size)]
        places.sort(key=lambda item: self.sources[item.source].members.cost(item.planned))
        return [places[size * permute(i, steps, key) :][:size] for i in range(steps)]

    def drawn(self, name):
        """Return how many samples a source gave before this step."""
        ahead = [item for items in self.ahead for item in items if item.source == name]
        return self.sources[name].drawn - sum(len(item.samples) for item in ahead)

    def draw(self, ranks=1):
        """Return a step's batches: each micro-batch in turn, in rank order."""
        job, size, to_short_steps = self.job, self.job.items_a_step(self.step), math.inf
        if job.exact_epochs:
            sizes, whole = self.epoch()
            within = (self.step - self.origin) % len(sizes)
            size, to_short_steps = sizes[within], whole - within
        if job.balance and to_short_steps > 0:
            items, *self.ahead = self.ahead or self._stretch(min(job.balance, to_short_steps), size)
        else:
            items = self._places(size)
        sizes = (data.size for data in job.sources.values())
        starts = dict(zip(job.sources, itertools.accumulate(sizes, initial=0), strict=False))
        places = [
            [starts[item.source] + i for i in item.samples] for item in items for _ in range(job.repeats)
        ]
        self.step, self.entered = self.step + 1, False
        if to_short_steps <= 0:
            return deals.spread(places, job.batches)
        if job.balance:
            return deals.in_rounds(places, job.accumulation(ranks), ranks)
        return (
            deals.split(places, job.batches, ranks) if job.split_batches else deals.cut(places, job.batches)
        )
