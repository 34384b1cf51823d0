"""The streams of docs/streams.md by brute force: sets, loops and Python ints, and nothing of ours."""

import bisect
import functools
import itertools
import math
from fractions import Fraction

SHUFFLE, WEIGHTED, WINDOW, LAP, QUOTA, TIE, PRIORITY, WAIT = range(1, 9)
WORD = 2**32


@functools.lru_cache(maxsize=4096)
def words(seed, purpose, number, position):
    counter = [position % WORD, position // WORD, number % WORD, number // WORD + purpose * 2**24]
    key = [seed % WORD, seed // WORD]
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * counter[0], WORD)
        high1, low1 = divmod(0xCD9E8D57 * counter[2], WORD)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % WORD, (key[1] + 0xBB67AE85) % WORD]
    return counter


def below(total, low_word, high_word):
    return (low_word + high_word * WORD) * total // WORD**2


def permute(x, n, key):
    bits = max(1, (n - 1).bit_length() // 2)
    columns = 2**bits
    rows = 2 * -(-n // (2 * columns))

    def hashed(value, i, modulus):
        h = (value + key[0] + i * key[2]) * 0x7FEB352D % WORD
        h = (h ^ h >> 16 ^ (key[1] + i * key[3]) % WORD) * 0x846CA68B % WORD
        return h * modulus // WORD

    while True:
        row, column = divmod(x, columns)
        for r in range(max(4, math.ceil(32 / max(1, bits - 1)))):
            row = (row + hashed(column, 2 * r, rows)) % rows
            column = (column + hashed(row, 2 * r + 1, columns)) % columns
        x = row * columns + column
        if x < n:
            return x


def shuffled(n, seed, epoch, positions):
    return [permute(position, n, words(seed, SHUFFLE, epoch, 0)) for position in positions]


def scaled(weights, power):
    return [math.ceil(Fraction(float(weight)) * Fraction(2) ** power) for weight in weights]


def power_for(weights):
    power = 62 - len(weights).bit_length() - math.frexp(max(weights))[1]
    while (bits := sum(scaled(weights, power)).bit_length()) < 62:
        power += 62 - bits
    return power


def weighted(ints, seed, epoch, positions):
    sums = list(itertools.accumulate(ints))
    return [
        bisect.bisect_right(sums, below(sums[-1], *words(seed, WEIGHTED, epoch, p)[:2])) for p in positions
    ]


def weighted_shuffle(weights, seed, epoch):
    """Real logarithms stand in for the series, whose error is far below the gaps between a few samples."""

    def log_of_time(i):
        w0, w1, w2, w3 = words(seed, WAIT, epoch, i)
        halvings = 64 - (w2 + w3 * WORD | 1).bit_length()
        exponential = halvings * math.log(2) - math.log1p(-(w0 + w1 * WORD) / 2**65)
        return math.log(exponential) - math.log(weights[i]) if weights[i] else math.inf

    return sorted(range(len(weights)), key=log_of_time)


def admitted(values, difficulty, by):
    """`values` are Python numbers, and a float difficulty is already rounded to their dtype."""
    n = len(values)
    if by == "value":
        return {i for i in range(n) if values[i] <= difficulty}
    easiest_first = sorted(range(n), key=lambda i: (values[i], _ties(n)[i]))
    return set(easiest_first[: math.ceil(n * Fraction(str(difficulty)) / 100)])


@functools.cache
def _ties(n):
    return [permute(i, n, words(0, TIE, 0, 0)) for i in range(n)]


def bit_reversed(number):
    return int(format(number % WORD, "032b")[::-1], 2)


class Clusters:
    """Draws piece by piece, keeping a count for each cluster. An epoch is `seats` periods."""

    def __init__(self, seed, seats, first_number=0):
        self.seed, self.seats, self.first_number = seed, seats, first_number
        self.members, self.drawn, self.unseen = [], [], []

    def add(self, ids):
        self.members.append(sorted(ids))
        self.drawn.append(0)
        self.unseen.append(len(ids))

    @property
    def order(self):
        return [i for members in self.members for i in members]

    def quotas(self, shares, length, stage_start, period):
        key, (epoch, turn) = words(self.seed, QUOTA, 0, stage_start), divmod(period, self.seats)
        offset = (key[0] + bit_reversed(epoch)) % WORD
        sums = [0, *itertools.accumulate(shares)]
        ends = [(each * length * self.seats * WORD // sums[-1] + offset) // WORD for each in sums]
        seat, dealer = sorted(range(self.seats), key=bit_reversed)[turn], below(self.seats, *key[:2])
        return [
            sum((dealer + x) % self.seats == seat for x in range(a, b)) for a, b in itertools.pairwise(ends)
        ]

    def window(self, start, slots):
        return [slots[permute(i, len(slots), words(self.seed, WINDOW, 0, start))] for i in range(len(slots))]

    def take(self, start, quotas, drawn):
        slots = []
        for c, members in enumerate(self.members):
            for k in range(drawn[c], drawn[c] + quotas[c]):
                key = words(self.seed, LAP, self.first_number + c, k // len(members))
                slots.append(members[permute(k % len(members), len(members), key)])
        return self.window(start, slots)

    def advance(self, start, quotas):
        ids = self.take(start, quotas, self.drawn)
        self.drawn = [a + b for a, b in zip(self.drawn, quotas, strict=True)]
        return ids

    def piece(self, start, length, stage_start, period, unseen_first):
        sizes, ids = [len(members) for members in self.members], []
        if unseen_first and any(self.unseen):
            if length >= sum(sizes):
                ids += self.take(start, self.unseen, self.drawn)
                seen = [a - b for a, b in zip(sizes, self.unseen, strict=True)]
                ids += self.take(start + len(ids), seen, [0] * len(sizes))
                self.unseen = [0] * len(sizes)
            else:
                quotas = self.quotas(self.unseen, min(length, sum(self.unseen)), stage_start, period)
                ids += self.advance(start, quotas)
                self.unseen = [a - b for a, b in zip(self.unseen, quotas, strict=True)]
        while length - len(ids) >= sum(sizes):
            ids += self.window(start + len(ids), self.order)
        return ids + self.advance(
            start + len(ids), self.quotas(sizes, length - len(ids), stage_start, period)
        )


def pieces(by_step, period):
    """Yield (first step, steps, first step of the stage) between changes and ends of periods."""
    for _, stage in itertools.groupby(range(len(by_step)), by_step.__getitem__):
        stage = list(stage)
        for _, steps in itertools.groupby(stage, lambda step: step // period):
            steps = list(steps)
            yield steps[0], len(steps), stage[0]


def curriculum(pools, step_size, steps_per_epoch, seed, *, feedback, unseen_first=False, weights=None):
    """Return the global stream for one pool (a set) a step, which must fill whole epochs."""
    period = 1 if feedback else steps_per_epoch
    stream, pool, stages = [], None, 0
    for step, steps, stage_step in pieces(pools, period):
        if pools[step] != pool:
            if pool is None or pool - pools[step]:
                clusters, pool = Clusters(seed, steps_per_epoch // period, stages), set()
            clusters.add(pools[step] - pool)
            pool, stages = pools[step], stages + 1
        start, length = step * step_size, steps * step_size
        if weights is None:
            stream += clusters.piece(start, length, stage_step * step_size, step // period, unseen_first)
            continue
        order = clusters.order
        own = [weights[i] for i in order]
        ints = scaled(own, power_for(weights))
        if sum(ints) < len(own) * 2**20:
            ints = scaled(own, power_for(own))
        stream += [order[slot] for slot in weighted(ints, seed, 0, range(start, start + length))]
    return stream


def mixture(sources, weights_by_step, step_size, steps_per_epoch, seed, *, feedback=False):
    period = 1 if feedback else steps_per_epoch
    clusters, stream = Clusters(seed, steps_per_epoch // period), []
    for ids in sources:
        clusters.add(ids)
    for step, steps, stage_step in pieces(weights_by_step, period):
        shares = [Fraction(weight) for weight in weights_by_step[step]]
        quotas = clusters.quotas(shares, steps * step_size, stage_step * step_size, step // period)
        wanted = max(
            math.ceil(Fraction(16 * q, len(ids))) for q, ids in zip(quotas, sources, strict=True) if q
        )
        blocks = max(1, min(wanted, sum(quotas) // (16 * max(step_size, len(sources), 256))))
        key = words(seed, QUOTA, 1, len(stream))[0]
        offsets = [(key + c * 0x9E3779B1) % blocks for c in range(len(sources))]
        taken = [
            [(j * q + u) // blocks for q, u in zip(quotas, offsets, strict=True)] for j in range(blocks + 1)
        ]
        for before, after in itertools.pairwise(taken):
            stream += clusters.advance(len(stream), [b - a for a, b in zip(before, after, strict=True)])
    return stream


def priority(weights, seed, positions):
    def parts(children):
        unit = Fraction(2) ** (_exponent(max(children)) - 53 - 6)
        return [child // unit for child in children], unit

    def total(children):
        ints, unit = parts(children)
        last_place = Fraction(2) ** (_exponent(sum(ints) * unit) - 53)
        return sum(ints) * unit // last_place * last_place

    levels = [[Fraction(weight) for weight in weights]]
    while len(levels[-1]) > 16:
        levels.append([total(levels[-1][i : i + 16]) for i in range(0, len(levels[-1]), 16)])
    ids = []
    for position in positions:
        node = 0
        for depth, level in enumerate(reversed(levels)):
            sums = list(itertools.accumulate(parts(level[16 * node : 16 * node + 16])[0]))
            bits = words(seed, PRIORITY, depth // 2, position)[2 * (depth % 2) :][:2]
            node = 16 * node + bisect.bisect_right(sums, below(sums[-1], *bits))
        ids.append(node)
    return ids


def _exponent(x):
    """Return the least e, from -1021 up, with x < 2^e."""
    return max(-1021, math.floor(x * 2**1100).bit_length() - 1100)
