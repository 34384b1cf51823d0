"""The plan of `Packed`."""

import collections
import dataclasses
import itertools
import math

from tests.blend.model.jobs import ceil

MOST_GROUPS = 16_384


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Rows that are alike. An entry is (the number of a group, a count)."""

    rows: int
    tokens: int = 0
    samples: int = 0
    entries: tuple = ()

    def gain(self, rows, group, count, length):
        entries = (*self.entries, (group, count))
        return Pattern(rows, self.tokens + count * length, self.samples + count, entries)


class Level:
    """Ascending lengths in groups, the longest first. `bits` is None at level 0."""

    def __init__(self, rule, lengths, bits):
        def leading(length):
            cleared = max((length - 1).bit_length() - bits, 0) if bits else 0
            return (length - 1) >> cleared << cleared

        self.groups = [list(group) for _, group in itertools.groupby(lengths, leading)][::-1]
        self.samples = [number for number, group in enumerate(self.groups) for _ in group]
        self.lengths, self.n = [group[-1] for group in self.groups], len(lengths)
        self.budget, self.most = rule.max_tokens, min(rule.max_samples or math.inf, rule.max_tokens)

    def rows(self, fill):
        tokens = sum(self.lengths[group] for group in self.samples)
        return max(ceil(1000 * tokens, fill * self.budget), ceil(self.n, self.most))

    def deal(self, rows):
        """Return the patterns, or None if dealing fails."""
        if rows > self.n:
            return None
        patterns, left = [Pattern(rows)], self.samples
        while left:
            patterns.sort(key=lambda each: (each.samples == self.most, each.tokens))
            served, w = [], 0
            for pattern in patterns:
                meant = self.lengths[left[min(w, len(left) - 1)]]
                if pattern.samples == self.most or pattern.tokens - patterns[0].tokens >= meant:
                    break
                served, w = [*served, pattern], w + pattern.rows
            waiting = patterns[len(served) :]
            limits = [left.count(left[0]) // w, self.most - max(each.samples for each in served)]
            if waiting and waiting[0].samples < self.most:
                limits.append((waiting[0].tokens - patterns[0].tokens) // self.lengths[left[0]])
            c, pieces, meant = max(min(limits), 1), [], itertools.chain(left, itertools.repeat(None))
            for pattern in served:
                for group, same in itertools.groupby(itertools.islice(meant, pattern.rows)):
                    piece = dataclasses.replace(pattern, rows=len(list(same)))
                    pieces.append(
                        piece if group is None else piece.gain(piece.rows, group, c, self.lengths[group])
                    )
            if any(each.tokens > self.budget for each in pieces):
                return None
            patterns, left = pieces + waiting, left[w * c :]
        return patterns

    def best_fit(self):
        def room(pattern):
            return 0 if pattern.samples == self.most else self.budget - pattern.tokens

        patterns = [Pattern(math.inf)]  # the oldest first
        for group, length in enumerate(self.lengths):
            left = len(self.groups[group])
            while left:
                old = min((each for each in patterns if each.rows and room(each) >= length), key=room)
                c = min(room(old) // length, self.most - old.samples, left)
                rows = min(old.rows, left // c)
                patterns[patterns.index(old)] = dataclasses.replace(old, rows=old.rows - rows)
                patterns.append(old.gain(rows, group, c, length))
                left -= rows * c
        return sorted((each for each in patterns[1:] if each.rows), key=room)

    def plan(self, mix_lengths):
        """Return the name of the way that did not fail, and its patterns."""
        for fill in (998, 995):
            if patterns := self.deal(failed := max(self.rows(1000), self.rows(fill) - 1)):
                return "dealt", patterns
        if mix_lengths:
            more = failed // 250 + 1
            while not self.deal(enough := min(failed + more, self.n)):
                failed, more = enough, 2 * more
            while enough - failed > failed // 250 + 1:
                middle = (failed + enough) // 2
                failed, enough = (failed, middle) if self.deal(middle) else (middle, enough)
            return "searched", self.deal(enough)
        r = sum(each.rows for each in self.best_fit())
        for rows in (r, r + r // 250):
            if rows > failed and (patterns := self.deal(rows)):
                return "dealt again", patterns
        return "best fit", self.best_fit()


def plan(rule, lengths):
    """Return how the plan was made, its level and its patterns."""
    later = range((lengths[-1] - 1).bit_length() - 1, 1, -1)
    level, *later = (
        each for bits in [None, *later] if len((each := Level(rule, lengths, bits)).groups) <= MOST_GROUPS
    )
    way, patterns = level.plan(rule.mix_lengths)
    rows = sum(each.rows for each in patterns)
    if level.n < 8 * len(level.groups):
        for other in [each for each in later if each.rows(998) <= rows][::-1][:2]:
            if 2 * len(other.groups) <= len(level.groups) and (dealt := other.deal(rows)):
                return "coarser", other, dealt
    return way, level, patterns


def patterns(rule, lengths):
    """Yield (rows, entries) for ascending lengths. An entry is (h, g, e, c)."""
    _, level, planned = plan(rule, lengths)
    sizes, taken = [len(group) for group in level.groups], collections.Counter()
    for pattern in planned:
        entries = []
        for group, c in pattern.entries:
            entries.append((sum(sizes[group + 1 :]), sizes[group], taken[group], c))
            taken[group] += pattern.rows * c
        yield pattern.rows, entries
