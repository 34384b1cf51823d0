"""Interleaves, and one source's laps."""

import collections
import hashlib
from typing import NamedTuple

from gpusampler import Blocks
from tests.blend.model.jobs import ITEM, MEMBER, ONE, low
from tests.blend.model.members import Members
from tests.model import below, permute, words


class Item(NamedTuple):
    source: str
    samples: list
    planned: object  # as `Members.plan` gave it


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


class Laps:
    """One source's place. The `lap` under way, if any, has `admitted` the first of its `own` members."""

    def __init__(self, name, seed):
        self.name, self.seed = name, seed
        self.number = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "little")
        self.shuffles = self.laps = self.drawn = self.debt = 0
        self.lap = None

    def run(self, items):
        """Return the next shuffle of some items."""
        key, shuffle = words(self.seed, ITEM, self.number, self.shuffles), self.own.data.shuffle
        if isinstance(shuffle, Blocks):
            order = block_order(len(items), shuffle, key, self.seed)
        else:
            order = [permute(k, len(items), key) if shuffle else k for k in range(len(items))]
        if self.own.job.distinct:
            samples = self.own.distinct.lap(self.seed, self.number, self.shuffles, key)
        elif self.own.job.rule:
            samples = [
                [
                    group[permute(place, len(group), words(self.seed, MEMBER, 0, (low(key) + h) % ONE))]
                    for h, group, place in row
                ]
                for row in items
            ]
        else:
            samples = [[item] for item in items]
        self.shuffles += 1
        return Run(Item(self.name, samples[k], items[k]) for k in order)

    def end_lap(self):
        if self.lap is not None:
            self.lap, self.laps = None, self.laps + 1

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
            self.end_lap()

    def pop(self):
        if self.lap is None:
            self.own, self.marked, self.apart = self.members, None, []
            self.admitted, self.rows = self.own.pool(self.step), len(self.own.rows(self.step))
            self.lap = self.run(self.own.new_lap(self.step))
        item = self.lap.pop()
        self.drawn += len(item.samples)
        if not self.lap:
            self.end_lap()
        return item

    def take_over(self, members, step, entered):
        """Go on with other members, and return whether that took new marks."""
        self.members = members
        if members.job.exact_epochs:
            self.end_lap()
        if self.lap is None:
            return False
        old, new = self.own.data.cut, members.data.cut
        recut = old and new and (old.length, old.overlap) != (new.length, new.overlap)
        distinct = members.job.distinct
        ways = [self.apart]
        if members.data.size > self.own.data.size and members.data.shuffle is not False and not distinct:
            ways.append([*self.apart, (self.own.data.size, step if entered else step - 1)])
        if recut or (distinct and (self.apart or self.marked is not None)):
            ways = []
        for apart in ways:
            own, count = self._own(apart), len(self.admitted)
            if own.pool(step)[:count] == self.admitted and own.grouping(count) == self.own.grouping(count):
                self.own, self.apart = own, apart
                return False
        if distinct:
            self.end_lap()
            return False
        unseen = {i for item in self.lap.remaining() for i in item.samples}
        self.marked = (self.marked or set()) | (set(self.admitted) - unseen)
        if recut:
            own = old.length - (old.overlap or 0)
            holder = {token: i for i, span in enumerate(old.spans) for token in span[:own]}
            self.marked = {i for i, span in enumerate(new.spans) if holder.get(span[0]) in self.marked}
        self.own, self.apart, self.lap, self.admitted, self.rows = self._own([]), [], Run([]), [], 0
        return True

    def _own(self, apart):
        if self.marked is None and not apart:
            return self.members
        arrivals = {i: time for i, time in self.members.arrivals.items() if i not in (self.marked or ())}
        for number, (size, step) in enumerate(apart, 1):
            arrivals.update({i: (step, number) for i, at in arrivals.items() if i >= size and at[0] <= step})
        return Members(self.members.data, self.members.job, arrivals, for_one_lap=True)
