"""The batches of `Grouped(distinct=True)`."""

import itertools

from tests.blend.model.jobs import MEETING, ONE, WALK, ceil, low
from tests.model import WORD, below, permute, words


class Distinct:
    """`labels` has the members of each label in turn, and `sizes` the size of its groups."""

    def __init__(self, rule, labels, sizes):
        self.labels, self.sizes, self.groups = labels, sizes, rule.groups
        wanted = [ceil(len(label), size) for label, size in zip(labels, sizes, strict=True)]
        if rule.equal_labels:
            wanted = [ceil(sum(wanted), len(wanted))] * len(wanted)

        def spare(batches):
            return sum(min(each, batches) for each in wanted) - rule.groups * batches

        most = max(batches for batches in range(sum(wanted) + 1) if spare(batches) >= 0)
        self.count = most + (spare(most) > 0)
        self.strides = [min(each, self.count) for each in wanted]
        self.listed = sorted(range(len(labels)), key=lambda label: -self.strides[label])

    def _cells(self, meeting):
        """Return each cell as (its seat's first cell, the seat's cells, its label)."""
        seats, classes = [], []
        for stride, same in itertools.groupby(self.listed, self.strides.__getitem__):
            labels, a = list(same), len(seats)
            seats += [labels[permute(i, len(labels), meeting(3, a))] for i in range(len(labels))]
            classes += [range(a, len(seats))] if stride < self.count else []
        missing = self.groups * self.count - sum(self.strides)
        longer = list(itertools.chain(*sorted(classes, key=len, reverse=True)))[:missing]
        cells = []
        for seat, label in enumerate(seats):
            count = self.strides[label] + (seat in longer)
            cells += [(len(cells), count, label)] * count
        return cells

    def _set(self, r, cells, meeting):
        """Return a set's batches, as lists of cells."""
        sets = ceil(self.count, 8)
        h, taken = ceil(self.count - r, sets), []
        for j, t in itertools.product(range(self.groups), range(h)):
            x, n = j * self.count + t * sets, min(sets, self.count - t * sets)
            large = cells[x][1] > max((self.count // sets - 3) * sets, 1)
            taken.append(x + (r + (0 if large else below(n, *meeting(0, x)[:2]))) % n)
        w0 = {cell: meeting(1, sets * cells[cell][0] + r)[0] for cell in taken}
        taken.sort(key=w0.get)
        columns = []
        for j in range(self.groups):
            column = taken[j * h : j * h + h]
            around = [w0[taken[k]] for k in (j * h - 1, j * h + h) if 0 <= k < len(taken)]
            free = [i for i in range(h) if w0[column[i]] not in around]
            u = below(len(free), *meeting(2, r * self.groups + j)[:2])
            moved = dict(zip(free, free[u:] + free[:u], strict=True))
            columns.append([column[moved.get(i, i)] for i in range(h)])
        return list(zip(*columns, strict=True))

    def lap(self, seed, name_number, shuffle, key):
        """Return the samples of each item."""

        def meeting(use, x):
            return words(seed, MEETING, use, (low(key) + x) % ONE)

        def group(cell):
            first, _, label = cells[cell]
            members, size = self.labels[label], self.sizes[label]
            walk, q = divmod(shuffle * self.strides[label] + cell - first, ceil(len(members), size))
            order = words(seed, WALK, name_number, sum(map(len, self.labels[:label])) * WORD + walk)
            return [members[permute((q * size + j) % len(members), len(members), order)] for j in range(size)]

        cells = self._cells(meeting)
        sets = [self._set(r, cells, meeting) for r in range(ceil(self.count, 8))]
        batches = (sets[b % len(sets)][b // len(sets)] for b in range(self.count))
        return [[i for cell in batch for i in group(cell)] for batch in batches]
