"""Going on from the ledger of another sampler, or of a saved state.

A ledger counts items among a source's members, so it means the same here only if the members that its lap
has admitted are the same, which digests tell. Otherwise the old sampler marks the samples that the lap has
seen, and the unmarked among the new members are the rest of the lap.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import signatures as sig
from gpusampler.blend.history import History
from gpusampler.blend.laps import NOTHING, Carried, Laps, Merge, Pool, Remainder
from gpusampler.blend.ledger import Handover, Ledger, Setting
from gpusampler.blend.members import Arranged, arrange
from gpusampler.blend.reports import shown_samples
from gpusampler.blend.shares import Shares
from gpusampler.blend.source import IN_ORDER
from gpusampler.blend.store import Store
from gpusampler.blend.stream import BlendStream, Start
from gpusampler.streams.sorting import flag_all_but, keep_unflagged

_SAMPLES_AT_ONCE = 1 << 24
MAX_MARKED = 2**34


class MembersDiffer(ValueError):
    """A source's lap cannot go on here without marks."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


def with_digests(stream: BlendStream, ledger: Ledger, carried: Store) -> Ledger:
    laps = [
        laps._replace(
            admitted=_signed(stream, carried if laps.carried else stream.usual, source, laps.admitted)
        )
        if laps.remainder
        else laps
        for source, laps in enumerate(ledger.laps)
    ]
    return ledger._replace(laps=laps)


def setting_with_digests(stream: BlendStream, history: History, ledger: Ledger, carried: Store) -> Setting:
    setting = history.setting(ledger)
    pools = [_signed(stream, stream.usual, *each) for each in enumerate(setting.pools)]
    lap_pools = [
        _signed(stream, carried, source, pool) if laps.carried else pools[source]
        for source, (laps, pool) in enumerate(zip(ledger.laps, setting.lap_pools, strict=True))
    ]
    return setting._replace(pools=pools, lap_pools=lap_pools)


def _signed(stream: BlendStream, store: Store, source: int, pool: Pool) -> Pool:
    return pool._replace(digest=_digest(stream, store, source, pool.samples))


def _digest(stream: BlendStream, store: Store, source: int, samples: int) -> str:
    """Return what recognises a source's first members and the way that laps go through them."""
    if not samples:
        return ""
    identities = store.members[source].identities
    plan = identities.get(samples, "none") if identities else ""
    text = f"{stream.styles[source]} {store.digest(source, samples)} {plan}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def adopt(stream: BlendStream, handover: Handover, old: tuple[BlendStream, int] | None = None) -> Start:
    """Fit a ledger to a stream, which is not changed. `old` is the stream that it came from, and its seed."""
    ledger, places = handover.ledger, {name: place for place, name in enumerate(handover.names)}
    if missing := places.keys() - set(stream.names):
        raise ValueError(
            f"sources must include every source of the run that goes on; {min(missing)!r} is missing. To "
            "stop drawing from it, give it weight 0"
        )
    all_laps, arranged = [], {}
    for source, (name, size) in enumerate(zip(stream.names, stream.sizes, strict=True)):
        place = places.get(name)
        laps, old_size = (Laps(), 0) if place is None else (ledger.laps[place], handover.sizes[place])
        if size < old_size:
            raise ValueError(
                f"source {name!r} must keep its {old_size:,} samples, so that their ids mean the same; found "
                f"{size:,}. To drop samples, keep them in the data and list them in exclude"
            )
        if laps.remainder:
            assert place is not None
            found = next(_fitting(stream, source, laps, ledger, old_size), None)
            if found is None:
                if old is None:
                    raise MembersDiffer(name)
                carried = Carried.of(_marks(*old, place, laps))
                laps = Laps(
                    laps.finished, laps.shuffles, shown_samples(*old, place, laps), NOTHING, Pool(), carried
                )
                found = laps, _rearranged(stream, source, carried)
            laps, own = found
            if own:
                arranged[source] = own
        all_laps.append(laps)
    store = stream.store(arranged)
    start = ledger._replace(shares=_renamed(ledger.shares, places, stream.names), laps=all_laps)
    origin = Handover(stream.names, stream.sizes, with_digests(stream, start, store))
    return Start(origin, stream.history_from(start, store), store)


def _renamed(shares: Shares, places: dict[str, int], names: Sequence[str]) -> Shares:
    """Put the shares in the order of other names. If that moves a source, their tree ends here."""
    if list(places) != [name for name in names if name in places]:
        shares = shares.with_weights((0,) * len(places))
    weights, debts = (
        tuple(each[places[name]] if name in places else 0 for name in names) for each in shares[:2]
    )
    return Shares(weights, debts, shares.done)


def _fitting(
    stream: BlendStream, source: int, laps: Laps, ledger: Ledger, old_size: int
) -> Iterator[tuple[Laps, Arranged | None]]:
    """Yield the lap, and its own members if it needs any, for each way in which it can go on unmarked."""
    ways = [laps.carried]
    if stream.sizes[source] > old_size and stream.styles[source] != IN_ORDER:
        before, growth = laps.carried or Carried(), (ledger.step - (not ledger.entered), old_size)
        ways.append(before._replace(growths=(*before.growths, growth)))
    for carried in ways:
        own = _rearranged(stream, source, carried) if carried else None
        store = stream.store({source: own._replace(plans=())}) if own else stream.usual
        members, admitted = store.members[source], laps.admitted
        if admitted.samples > members.pool_at(ledger.step).samples:
            continue
        if _digest(stream, store, source, admitted.samples) == admitted.digest:
            pool = Pool.of_samples(admitted.samples)
            if members.identities and admitted.samples:
                pool = members.pools[members.bounds.index(admitted.samples)]
            assert laps.remainder
            if not _inside(laps.remainder, pool):
                raise ValueError(
                    f"state is damaged: the lap of source {stream.names[source]!r} lies outside its pool"
                )
            yield laps._replace(admitted=pool, carried=carried), own


def _inside(remainder: Remainder, pool: Pool) -> bool:
    whole, end = remainder.whole, max(pool.items, pool.lap_first + pool.lap_items)
    if not 0 <= remainder.done <= whole.size <= end:
        return False
    if isinstance(whole, Merge):
        return _inside(whole.left, pool) and _inside(whole.right, pool)
    return whole.first + whole.size <= end


def _rearranged(stream: BlendStream, source: int, carried: Carried) -> Arranged:
    """Return the members of a lap that was carried over: the unmarked ones, with new samples last."""
    backend, size = stream.backend, stream.sizes[source]
    ids, members = stream.usual.ids(source), stream.usual.members[source]
    count, kept = members.everything.samples, None
    if size > MAX_MARKED:
        raise ValueError(_too_large(stream.names[source], size))
    if ids is not None or carried.marks or not count:
        dropped = flag_all_but(backend, size, ids, count)
        _unpack(stream, carried.marks, dropped)
        kept = keep_unflagged(backend, dropped, ids if stream.styles[source] == IN_ORDER else None)
        del dropped

    events = sorted(
        [(step, 0, i) for i, step in enumerate(members.steps)]
        + [(step, 1, i) for i, (step, _) in enumerate(carried.growths)]
    )
    if len(events) >= 2**16:
        raise ValueError(f"source {stream.names[source]!r} must change its pool fewer than 65,536 times")
    stages = None
    if events != [(0, 0, 0)]:
        stages = backend.zeros(size, torch.int16), [step for step, _, _ in events]
        for stage, (_, grew, i) in enumerate(events):
            start, stop = (
                (min(carried.growths[i][1], size), size) if grew else [0, *members.bounds[: i + 1]][-2:]
            )
            kernel = sig.SetFlags(
                stages[0], sig.Ids.of(None if grew else ids), start, value=stage, only_raise=True
            )
            backend.launch(kernel, stop - start)
    own = arrange(
        backend, size, kept, stages, stream.rule, stream.sources[source].sorted_by, later_laps=False
    )
    return own if kept is not None else own._replace(ids=None)  # all samples in order are still in order


def _marks(stream: BlendStream, seed: int, source: int, laps: Laps) -> str:
    """Mark all that a lap has seen: what it admitted, less what remains, and its earlier marks."""
    backend, size = stream.backend, stream.sizes[source]
    if size > MAX_MARKED:
        raise ValueError(_too_large(stream.names[source], size))
    with backend.aside():
        seen = backend.zeros(size, torch.int16)
        ids = (stream.carried if laps.carried else stream.usual).ids(source)
        backend.launch(sig.SetFlags(seen, sig.Ids.of(ids), value=1), laps.admitted.samples)
        assert laps.remainder
        left, at_once = (
            laps.remainder.size,
            max(1, _SAMPLES_AT_ONCE * laps.admitted.items // max(1, laps.admitted.shown)),
        )
        for first in range(0, left, at_once):
            unseen, _ = stream.indices(
                seed, stream.draw_remainder(seed, source, laps, first, min(at_once, left - first))
            )
            backend.launch(
                sig.SetFlags(seen, sig.Ids.of(unseen), base=stream.bases[source], value=0), len(unseen)
            )
        _unpack(stream, laps.carried.marks if laps.carried else "", seen)
        packed = backend.zeros(-(-size // 64))
        backend.launch(sig.PackMarks(packed.view(torch.uint8), seen, size), -(-size // 8))
        return base64.b64encode(backend.send_to_host(packed)().tobytes()[: -(-size // 8)]).decode()


def _unpack(stream: BlendStream, marks: str, flags: Tensor) -> None:
    if marks:
        bits = np.frombuffer(bytearray(base64.b64decode(marks, validate=True)), np.uint8)
        kernel = sig.UnpackMarks(flags, stream.backend.copy(torch.from_numpy(bits)))
        stream.backend.launch(kernel, min(len(flags), 8 * len(bits)))


def _too_large(name: str, size: int) -> str:
    return (
        f"source {name!r} must have at most 2^34 samples for its members to change within a lap, which takes "
        f"a mark for each; found {size:,}. Split it into several sources"
    )
