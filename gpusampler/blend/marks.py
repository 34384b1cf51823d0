"""Which samples a lap has seen, and the members that are left for the rest of it."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.blend.laps import Carried, LapPlace, Marks
from gpusampler.blend.members import Arranged, arrange
from gpusampler.blend.stream import BlendStream
from gpusampler.streams.sorting import flag_all_but, keep_unflagged

_SAMPLES_AT_ONCE = 1 << 24
MAX_MARKED = 2**34


class _Cluster(NamedTuple):
    """A range of a source's members or, if it `grew` by them, of its ids."""

    step: int
    grew: bool
    start: int
    stop: int


def seen(stream: BlendStream, seed: int, source: int, laps: LapPlace) -> Marks:
    """Mark all that a lap has seen: what it admitted, less what remains, and its earlier marks."""
    assert laps.remainder
    backend, size, left = stream.backend, markable(stream, source), laps.remainder.size
    with backend.aside():
        flags = backend.zeros(size, torch.int16)
        ids = stream.store.ids(stream.history.members_of(source, laps))
        backend.launch(sig.SetFlags(flags, sig.Ids.of(ids), value=1), laps.admitted.samples)
        at_once = max(1, _SAMPLES_AT_ONCE * laps.admitted.items // max(1, laps.admitted.shown))
        for first in range(0, left, at_once):
            drawn = stream.draw_remainder(seed, source, laps, first, min(at_once, left - first))
            unseen, _ = stream.expand(seed, drawn)
            backend.launch(
                sig.SetFlags(flags, sig.Ids.of(unseen), base=stream.bases[source], value=0), len(unseen)
            )
        _unpack(backend, (laps.carried or Carried()).marks, flags)
        packed = backend.zeros(-(-size // 64))
        backend.launch(sig.PackMarks(packed.view(torch.uint8), flags, size), -(-size // 8))
        return Marks(backend.send_to_host(packed)().view(np.uint8)[: -(-size // 8)].tobytes())


def rearranged(stream: BlendStream, source: int, carried: Carried) -> Arranged:
    """Return the members of a lap that was carried over: the unmarked ones, with new samples last."""
    backend, size, bound = stream.backend, markable(stream, source), stream.sources[source]
    members = stream.schedule.members[source]
    ids, count, kept = stream.store.ids(members), members.everything.samples, None
    if ids is not None or carried.marks.bits or not count:
        dropped = flag_all_but(backend, size, ids, count)
        _unpack(backend, carried.marks, dropped)
        kept = keep_unflagged(backend, dropped, ids if bound.items.style == sig.IN_ORDER else None)
        del dropped

    bounds = itertools.pairwise([0, *(pool.samples for pool in members.pools)])
    clusters = [_Cluster(step, False, *each) for step, each in zip(members.steps, bounds, strict=True)]
    clusters += [_Cluster(step, True, min(first, size), size) for step, first in carried.growths]
    clusters.sort(key=lambda cluster: (cluster.step, cluster.grew))
    if len(clusters) >= 2**16:
        raise ValueError(f"source {stream.names[source]!r} must change its pool fewer than 65,536 times")
    stages = None
    if len(clusters) > 1 or clusters[0].step:
        stages = backend.zeros(size, torch.int16), [cluster.step for cluster in clusters]
        for stage, (_, grew, start, stop) in enumerate(clusters):
            kernel = sig.SetFlags(
                stages[0], sig.Ids.of(None if grew else ids), start, value=stage, only_raise=True
            )
            backend.launch(kernel, stop - start)
    keys = stream.lengths.of_source(source) if bound.items.reads == "lengths" else bound.labels
    own = arrange(backend, size, kept, stages, bound.items, keys, later_laps=False)
    return own if kept is not None else own._replace(ids=None)  # all samples in order are still in order


def markable(stream: BlendStream, source: int) -> int:
    """Return a source's size, or refuse it."""
    if (size := stream.sizes[source]) > MAX_MARKED:
        raise ValueError(
            f"source {stream.names[source]!r} must have at most 2^34 samples for its members to change "
            f"within a lap, which takes a mark for each; found {size:,}. Split it into several sources"
        )
    return size


def _unpack(backend: Backend, marks: Marks, flags: Tensor) -> None:
    if marks.bits:
        bits = backend.copy(torch.from_numpy(np.frombuffer(bytearray(marks.bits), np.uint8)))
        backend.launch(sig.UnpackMarks(flags, bits), min(len(flags), 8 * len(bits)))
