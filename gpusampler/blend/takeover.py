"""Going on from the ledger of another sampler, or of a saved state.

A ledger counts items among a source's members, so it means the same here only if the members that its lap
has admitted are the same, which digests tell. Otherwise the old sampler marks the samples that the lap has
seen, and the unmarked among the new members are the rest of the lap.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gpusampler.blend import cuts, marks
from gpusampler.blend.laps import NOTHING, Carried, LapPlace, Merge, Pool, Remainder
from gpusampler.blend.ledger import Ledger, Setting
from gpusampler.blend.members import Arranged, Members
from gpusampler.blend.reports import shown_samples
from gpusampler.blend.shares import SharePlace
from gpusampler.blend.stream import BlendStream

Described = Sequence[tuple[str, int, str]]
"""Each source's name, size and digest."""


class Old(NamedTuple):
    """The stream that a ledger came from, which can tell what its laps have seen under this seed."""

    stream: BlendStream
    seed: int


class MembersDiffer(ValueError):
    """The lap of the source with this name cannot go on here without marks."""


def going_on(stream: BlendStream, ledger: Ledger, sources: Described, old: Old | None = None) -> BlendStream:
    """Return a stream like this one that goes on from the ledger of some sources."""
    places = {name: place for place, (name, _, _) in enumerate(sources)}
    if missing := places.keys() - set(stream.names):
        raise ValueError(
            f"sources must include every source of the run that goes on; {min(missing)!r} is missing. To "
            "stop drawing from it, give it weight 0"
        )
    all_laps, carried, warnings = [LapPlace()] * len(stream.names), {}, list[str]()
    for source, name in enumerate(stream.names):
        if (place := places.get(name)) is None:
            continue
        laps, (_, old_size, old_digest) = ledger.laps[place], sources[place]
        recut = cuts.is_recut(name, old_digest, stream.sources[source].cut)
        if stream.sizes[source] < old_size and not recut:
            raise ValueError(
                f"source {name!r} must keep its {old_size:,} samples, so that their ids mean the same; found "
                f"{stream.sizes[source]:,}. To drop samples, keep them in the data and list them in exclude"
            )
        own = None
        if laps.remainder:
            found = None if recut else _unmarked(stream, source, laps, ledger, old_size)
            laps, own = found or _marked(stream, source, laps, old, place, warnings)
        all_laps[source] = laps
        if own:
            carried[source] = own
            warnings += [f"in the rest of the lap that was taken over, {each}" for each in own.warnings]
    shares = _renamed(ledger.shares, places, stream.names)
    return stream.starting_from(ledger._replace(shares=shares, laps=all_laps), carried, warnings)


def _unmarked(
    stream: BlendStream, source: int, laps: LapPlace, ledger: Ledger, old_size: int
) -> tuple[LapPlace, Arranged | None] | None:
    """Return the lap, and its own members if it needs any, if it can go on without new marks."""
    items, admitted, ways = stream.sources[source].items, laps.admitted, [laps.carried]
    if stream.sizes[source] > old_size and not stream.in_order[source]:
        before, growth = laps.carried or Carried(), (ledger.step - (not ledger.entered), old_size)
        ways.append(before._replace(growths=(*before.growths, growth)))
    for carried in ways if items.joins_laps else [way for way in ways if not way]:
        own = marks.rearranged(stream, source, carried) if carried else None
        members = own.members if own else stream.schedule.members[source]
        if admitted.samples > members.pool_at(ledger.step).samples:
            continue
        ids = own.ids if own else stream.store.ids(members)
        if _digest(stream, source, members, ids, admitted.samples) == admitted.digest:
            pool = Pool.of_samples(admitted.samples)
            if members.identities and admitted.samples:
                pool = next(each for each in members.pools if each.samples == admitted.samples)
            assert laps.remainder
            if not _inside(laps.remainder, pool):
                raise ValueError(
                    f"state is damaged: the lap of source {stream.names[source]!r} lies outside its pool"
                )
            return laps._replace(admitted=pool._replace(digest=admitted.digest), carried=carried), own
    return None


def _marked(
    stream: BlendStream, source: int, laps: LapPlace, old: Old | None, place: int, warnings: list[str]
) -> tuple[LapPlace, Arranged | None]:
    """Return a lap of the samples that `old`, where this is source number `place`, has not seen."""
    name, new = stream.names[source], stream.sources[source]
    if not new.items.joins_laps:
        warnings.append(
            f"under distinct, source {name!r} begins a new lap at the takeover, since its samples or its "
            "batches differ, so what the lap under way had shown comes again. To avoid that, take over as "
            "a lap ends"
        )
        return ended(laps, old, place), None
    if old is None:
        raise MembersDiffer(name)
    seen, cut = marks.seen(*old, place, laps), old.stream.sources[place].cut
    if cut and new.cut and cut.text != new.cut.text:
        seen, repeats = cuts.recut(seen, cut, new.cut, marks.markable(stream, source))
        if repeats:
            warnings.append(
                f"source {name!r} goes from {cut.text} to {new.cut.text} within a lap, so about "
                f"{repeats:.1%} of the tokens in the rest of it are repeats, and about as many are skipped. "
                "To avoid that, change the cut as a lap ends"
            )
    carried, shown = Carried(seen), shown_samples(*old, place, laps)
    laps = LapPlace(laps.finished, laps.shuffles, shown, NOTHING, Pool(), carried)
    return laps, marks.rearranged(stream, source, carried)


def ended(laps: LapPlace, old: Old | None, place: int) -> LapPlace:
    """End any lap under way early. Without `old`, the items that remain count as of the mean size."""
    if not laps.remainder:
        return laps
    pool, left, closed = laps.admitted, laps.remainder.size, laps.closed()
    about = closed.shown - left * pool.shown // max(pool.items, pool.lap_items, left, 1)
    return closed._replace(shown=shown_samples(*old, place, laps) if old else about)


def _renamed(shares: SharePlace, places: dict[str, int], names: Sequence[str]) -> SharePlace:
    """Put the shares in the order of other names. If that moves a source, their tree ends here."""
    if list(places) != [name for name in names if name in places]:
        shares = shares.with_weights((0,) * len(places))
    weights, debts = (
        tuple(each[places[name]] if name in places else 0 for name in names) for each in shares[:2]
    )
    return SharePlace(weights, debts, shares.done)


def _inside(remainder: Remainder, pool: Pool) -> bool:
    whole, end = remainder.whole, max(pool.items, pool.lap_first + pool.lap_items)
    if not 0 <= remainder.done <= whole.size <= end:
        return False
    if isinstance(whole, Merge):
        return _inside(whole.left, pool) and _inside(whole.right, pool)
    return whole.first + whole.size <= end


def signed_ledger(stream: BlendStream, step: int) -> Ledger:
    """Return the ledger at a step, with the digests that let it leave its stream."""
    history = stream.history
    ledger = history.ledger(step)
    laps = [
        laps._replace(admitted=_signed(stream, source, history.members_of(source, laps), laps.admitted))
        if laps.remainder
        else laps
        for source, laps in enumerate(ledger.laps)
    ]
    return ledger._replace(laps=laps)


def signed_setting(stream: BlendStream, ledger: Ledger) -> Setting:
    history = stream.history
    setting, members = history.setting(ledger), stream.schedule.members
    pools = [_signed(stream, source, members[source], pool) for source, pool in enumerate(setting.pools)]
    lap_pools = [
        _signed(stream, source, history.carried[source], pool) if laps.carried else pools[source]
        for source, (laps, pool) in enumerate(zip(ledger.laps, setting.lap_pools, strict=True))
    ]
    return setting._replace(pools=pools, lap_pools=lap_pools)


def _signed(stream: BlendStream, source: int, members: Members, pool: Pool) -> Pool:
    return pool._replace(digest=_digest(stream, source, members, stream.store.ids(members), pool.samples))


def _digest(stream: BlendStream, source: int, members: Members, ids: Tensor | None, samples: int) -> str:
    """Return what recognises a source's first members and the way that laps go through them."""
    if not samples:
        return ""
    listed = (
        members.digests.of_first(stream.backend, ids, samples) if members.digests and ids is not None else 0
    )
    plan = members.identities.get(samples, "none") if members.identities else ""
    return hashlib.sha256(f"{stream.sources[source].items.order} {listed} {plan}".encode()).hexdigest()[:16]
