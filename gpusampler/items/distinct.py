"""Whole batches of different labels as items. `kernels/distinct.h` says who meets whom."""

from __future__ import annotations

import bisect

import numpy as np
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.items.base import Drawn, Histogram, Items, Plan, SourceOrder
from gpusampler.items.rows import running
from gpusampler.streams.base import Purpose


class DistinctLabels(Items):
    """A lap is a table with a row of `groups` cells for each batch, and a label fills one cell a group.

    Labels of 3, 2 and 1 groups make three batches of two. Labels that fill equally many cells are a *class*,
    and trade places from lap to lap.
    """

    reads, joins_laps = "labels", False

    def __init__(self, source: SourceOrder, size: int, groups: int, *, equal: bool) -> None:
        self.identity = f"Grouped({size}, {groups}, distinct{', equal_labels' * equal})"
        self._source, self._labelled = source.name, source.labels is not None
        self._size, self._groups, self._equal = size, groups, equal

    def plan(self, histogram: Histogram) -> Plan:
        counts = histogram.counts if self._labelled else np.ones(1, np.int64)
        labels = len(counts) if self._labelled else int(histogram.counts[0])
        if labels < self._groups:
            kind = "labels" if self._labelled else "samples, each its own label,"
            raise ValueError(
                f"under Grouped with distinct, source {self._source!r} must keep at least {self._groups} "
                f"{kind} for a batch; found {labels}. Lower groups, or join it to another source"
            )
        wanted = -(-counts // self._size)
        if self._equal:
            wanted = np.full_like(wanted, -(-int(wanted.sum()) // len(wanted)))
        alike = labels // len(counts)
        batches = self._batches(*np.unique(wanted, return_counts=True), alike)
        cells = np.minimum(wanted, batches)
        by_class = np.argsort(-cells, kind="stable")[: labels * self._labelled]
        kinds, sizes = (each[::-1] for each in np.unique(cells, return_counts=True))
        columns = *self._layout(batches, kinds, sizes * alike), running(counts)[by_class], counts[by_class]
        warnings = filler_warning(self._source, counts, self._size)
        if self._size > 1 and not self._labelled:
            warnings = [
                f"source {self._source!r} has no labels, so under distinct each group is {self._size} "
                "copies of one sample. Give it labels, or use a size of 1"
            ]
        if larger := int((wanted > batches).sum()):
            warnings.append(
                f"{larger:,} labels of source {self._source!r} have more groups than a lap has batches, and "
                f"give only one to each. So a lap shows {cells.sum() / wanted.sum():.0%} of the groups, and "
                "those labels go on in the next. For their samples to come as often as the others, lower "
                "groups"
            )
        return Plan(batches, batches * self._groups * self._size, columns, warnings)

    def _batches(self, wanted: Array, labels: Array, alike: int) -> int:
        """Return the batches of a lap: as many as the labels can fill, and one more for any groups left."""

        def spare(batches: int) -> int:
            return int(np.minimum(wanted, batches) @ labels) * alike - self._groups * batches

        most = int(wanted @ labels) * alike // self._groups
        full = bisect.bisect_left(range(1, most + 1), True, key=lambda batches: spare(batches) < 0)
        return full + (spare(full) > 0)

    def _layout(self, batches: int, cells: Array, labels: Array) -> list[Array]:
        """Return the first columns of `kernels/distinct.h`, for classes of `labels` with `cells` each.

        In 3 batches of 2, one label of 3 cells and two of 1 leave a cell over. So one of the two gives
        filler, and the segments are 1 label of 3 cells, 1 of 2 and 1 of 1.
        """
        # The largest classes give the filler, so that it falls on other labels in each lap.
        givers = np.argsort(-labels, kind="stable")
        room, extra = (labels * (cells < batches))[givers], np.empty_like(labels)
        extra[givers] = np.clip(batches * self._groups - cells @ labels - running(room)[:-1], 0, room)
        # A class is two segments: its labels that give filler, and the others.
        sizes, each = np.column_stack([extra, labels - extra]).ravel(), np.repeat(cells, 2)
        each[::2] += 1
        sets = -(-batches // sig.SET)
        large = each > max((batches // sets - 3) * sets, 1)
        numbers = np.array([batches, sets, sizes[large] @ each[large]])
        before = np.column_stack([0 * extra, extra]).ravel()
        classes = (np.repeat(column, 2) for column in (running(labels)[:-1], labels, cells))
        return [numbers, running(sizes * each), each, before, *classes]

    def recognise(self, values: Array) -> Array:
        return np.full_like(values, self._labelled)

    def empty(self, backend: Backend, count: int) -> Drawn:
        return Drawn(*(backend.empty(count) for _ in range(3)))

    def expand(self, backend: Backend, plans: sig.Plans, seed: int, drawn: Drawn) -> tuple[Tensor, Array]:
        assert drawn.keys is not None
        assert drawn.shuffles is not None
        count, size, cells = len(drawn.items), self._size * self._groups, sig.SET * self._groups
        out, at_once = backend.empty(count * size), max(backend.largest_block // cells, 1)
        for first in range(0, count, at_once):
            some, part = slice(first, first + at_once), out[first * size : (first + at_once) * size]
            groups, domain = sig.Divisor.of(self._groups), Purpose.MEETING.domain()
            batches = sig.Meetings(drawn.items[some], drawn.keys[some], plans, groups, seed, domain)
            keys = backend.empty(len(batches.rows) * cells)
            backend.launch(sig.KeyLabels(keys, batches), len(keys), work=8 * len(keys))
            order = backend.order(keys.view(-1, cells))
            kernel = sig.FillDistinct(
                part,
                batches,
                keys,
                order,
                drawn.shuffles[some],
                sig.Divisor.of(self._size),
                Purpose.WALK.domain(),
            )
            backend.launch(kernel, len(part), work=16 * len(part))
        return out, np.arange(1, count + 1) * size

    def samples(self, backend: Backend, plans: sig.Plans, drawn: Drawn) -> int:
        return len(drawn.items) * self._size * self._groups


def filler_warning(source: str, counts: Array, sizes: Array | int) -> list[str]:
    """Warn of labels whose groups hold a sample more than twice."""
    views = -(-sizes // counts)
    if views.max() <= 2:
        return []
    return [
        f"{int((views > 2).sum()):,} labels of source {source!r} have too few samples for a group, "
        f"so filler shows a sample up to {views.max()} times in one. Lower size, merge small labels, or "
        "exclude their samples"
    ]
