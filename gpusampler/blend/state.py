"""Ledgers as the text in a `DataSampler`'s state, and back.

What varies in shape is JSON text under fixed keys, since distributed checkpoints take a new sampler's state
as the template for an old one. Reading checks every number that could lead a kernel astray, though the
checksum has already refused all accidental damage.
"""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpusampler import checks
from gpusampler.blend.laps import Carried, LapPlace, Marks, Merge, Pool, Remainder, Run
from gpusampler.blend.ledger import Ledger, Setting
from gpusampler.blend.shares import SharePlace
from gpusampler.runtime import state as states
from gpusampler.streams.base import MAX_POSITION

_CHECKED = (
    *("seed", "epoch", "position", "finished", "step", "batches_done", "grad_accum_steps", "earliest_step"),
    *("sources", "rule", "repeats", "start", "ledger", "setting"),
)


class Dealt(NamedTuple):
    """How a step is dealt, beside what its ledger says. The default is the rotation of each step alone.

    `order` is what decides the step's batches. It is one of the steps from `first` to before `stop`, which
    belong together as an epoch or a stretch, if `span` names one.
    """

    order: str = ""
    span: str = ""
    first: int = 0
    stop: int = 0


class Saved(NamedTuple):
    """What a state holds. `start` is the earliest ledger of its run, and `ledger` the one at its step.

    `sources` has each one's name, size and digest. Of the step's batches, `done` of `accumulation` are done.
    """

    seed: int
    sources: Sequence[tuple[str, int, str]]
    start: Ledger
    ledger: Ledger
    setting: Setting
    dealt: Dealt
    epoch: int
    done: int
    accumulation: int


def text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def write(common: Mapping[str, Any], saved: Saved) -> dict[str, Any]:
    """Return a state, given the keys that all samplers have and the configuration."""
    start, setting = saved.start, saved.setting
    own_pools = [
        None if own == usual else own for own, usual in zip(setting.lap_pools, setting.pools, strict=True)
    ]
    described = [setting.items, setting.weights, setting.pools, own_pools, setting.in_order]
    state = {
        **common,
        "step": saved.ledger.step,
        "batches_done": saved.done,
        "grad_accum_steps": saved.accumulation,
        "earliest_step": start.step,
        "start": ledger_text(start) if start.position or start.step else "",
        "ledger": ledger_text(saved.ledger),
        "setting": text(described if saved.dealt == Dealt() else [*described, *saved.dealt]),
        "marks": [laps.carried.marks.text if laps.carried else "" for laps in start.laps],
    }
    return {**state, "checksum": checksum(state)}


def checksum(state: Mapping[str, Any]) -> str:
    """Return a hash of all that decides the indices. The ledgers' text has the digests of the marks."""
    return hashlib.sha256(repr([states.field(state, key) for key in _CHECKED]).encode()).hexdigest()[:32]


def ledger_text(ledger: Ledger) -> str:
    return text(ledger._replace(laps=[_plain(laps) for laps in ledger.laps]))


def _plain(laps: LapPlace) -> Any:
    if laps.remainder is None:
        return laps[:3]
    return (
        *laps[:3],
        _tree(laps.remainder),
        laps.admitted,
        laps.carried and (laps.carried.marks.digest, laps.carried.growths),
    )


def _tree(remainder: Remainder) -> Any:
    whole = remainder.whole
    return remainder.done, *((_tree(whole.left), _tree(whole.right)) if isinstance(whole, Merge) else whole)


def read(state: Mapping[str, Any]) -> Saved:
    states.check_origin(state, "data")
    if states.field(state, "checksum") != checksum(state):
        raise ValueError("state is damaged, or has been edited: its checksum does not match")
    marks = states.field(state, "marks")
    try:
        sources = [
            (str(name), _count(size), str(digest)) for name, size, digest in json.loads(state["sources"])
        ]
        ledger = _ledger(state["ledger"], marks, len(sources))
        start = _ledger(state["start"], marks, len(sources)) if state["start"] else Ledger.fresh(len(sources))
        items, weights, pools, own, in_order, *dealt = json.loads(state["setting"])
        pools = [_pool(each) for each in pools]
        own = [usual if each is None else _pool(each) for each, usual in zip(own, pools, strict=True)]
        setting = Setting(_count(items), _weights(weights, len(sources)), pools, own, in_order)
        if not len({name for name, _, _ in sources}) == len(sources) == len(pools) == len(in_order):
            raise ValueError("its sources do not match")
        if (
            start.step > ledger.step
            or not any(weights)
            or any(w and not p.lap_items for w, p in zip(weights, pools, strict=True))
        ):
            raise ValueError("its ledgers do not match")
        accumulation = checks.integer("grad_accum_steps", state["grad_accum_steps"], 1)
        done = checks.integer("batches_done", state["batches_done"], 0, accumulation - 1)
        return Saved(
            seed=checks.integer("seed", state["seed"], 0, 2**64 - 1),
            sources=sources,
            start=start,
            ledger=ledger,
            setting=setting,
            dealt=Dealt(*map(str, dealt[:2]), *map(_count, dealt[2:])),  # type: ignore[arg-type]
            epoch=_count(state["epoch"]) + checks.flag("finished", state["finished"]),
            done=done,
            accumulation=accumulation,
        )
    except (TypeError, ValueError, LookupError, RecursionError) as error:
        raise ValueError(f"state is damaged: {error}") from None


def _ledger(saved: str, marks: Sequence[str], sources: int) -> Ledger:
    step, position, (weights, debts, done), laps, entered = json.loads(saved)
    debts = tuple(checks.integer("a debt", each, -(2**100), 2**100) for each in debts)
    if not len(debts) == len(laps) == len(marks) == sources or (done and not any(weights)):
        raise ValueError("its sources do not match")
    shares = SharePlace(_weights(weights, sources), debts, _count(done))
    return Ledger(_count(step), _count(position), shares, list(map(_laps, laps, marks)), bool(entered))


def _laps(saved: list[Any], marks: str) -> LapPlace:
    finished, shuffles, shown = (
        checks.integer("a count", each, 0, 2**63 if i < 2 else None) for i, each in enumerate(saved[:3])
    )
    if len(saved) == 3:
        return LapPlace(finished, shuffles, shown)
    tree, admitted, own = saved[3:]
    carried = None
    if own is not None:
        growths = tuple((_count(step), _count(size)) for step, size in own[1])
        carried = Carried(Marks(base64.b64decode(marks, validate=True)), growths)
        if carried.marks.digest != own[0]:
            raise ValueError("its marks are not those that were saved")
    return LapPlace(finished, shuffles, shown, _remainder(tree), _pool(admitted), carried)


def _remainder(saved: list[Any]) -> Remainder:
    done, *parts = saved
    whole: Run | Merge
    if len(parts) == 3:
        whole = Run(*map(_count, parts))
    else:
        left, right = map(_remainder, parts)
        if not left.size or not right.size:
            raise ValueError("a lap has an empty part")
        whole = Merge.of(left, right).whole
    return Remainder(whole, checks.integer("a lap's place", done, 0, _count(whole.size)))


def _pool(saved: list[Any]) -> Pool:
    *counts, digest = saved
    samples, items, shown, tokens, first, size = (checks.integer("a count", each, 0) for each in counts)
    return Pool(_count(samples), _count(items), shown, tokens, _count(first), _count(size), str(digest))


def _weights(saved: list[Any], sources: int) -> tuple[int, ...]:
    if len(saved) != sources:
        raise ValueError("its weights do not match its sources")
    return tuple(checks.integer("a weight", each, 0) for each in saved)


def _count(value: Any) -> int:
    return checks.integer("a count", value, 0, MAX_POSITION)
