"""How a step's places, each a list of indices, become its batches."""

import itertools
from fractions import Fraction


def _joined(places):
    return list(itertools.chain(*places))


def _parts(values, count):
    return [values[i * len(values) // count : (i + 1) * len(values) // count] for i in range(count)]


def cut(places, batches):
    return [_joined(part) for part in _parts(places, batches)]


def split(places, micro_batches, ranks):
    return [part for micro_batch in cut(places, micro_batches) for part in _parts(micro_batch, ranks)]


def in_rounds(places, micro_batches, ranks):
    hands = [[] for _ in range(ranks)]
    for number, place in enumerate(places):
        t, i = divmod(number, ranks)
        hands[ranks - 1 - i if t % 2 else i].append(place)
    return _joined(zip(*(cut(hand, micro_batches) for hand in hands), strict=True))


def spread(places, batches):
    if len(samples := _joined(places)) < batches:
        return [[samples[b % len(samples)]] for b in range(batches)]
    if len(places) >= batches:
        return cut(places, batches)
    counts = [1] * len(places)
    while sum(counts) < batches:
        counts[max(range(len(places)), key=lambda i: Fraction(len(places[i]), counts[i]))] += 1
    return _joined(map(_parts, places, counts))
