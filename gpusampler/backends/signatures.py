"""The table of kernel signatures: each class mirrors the struct of the same name in `kernels/`.

Every field is 8 bytes: an int, taken modulo 2^64, or the address of a tensor. The headers say what
each kernel does.
"""

from __future__ import annotations

import array
import functools
import re
import typing
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

Longs = Annotated[Tensor, torch.int64]
MaybeLongs = Annotated[Tensor | None, torch.int64]
Bytes = Annotated[Tensor, torch.uint8]
Shorts = Annotated[Tensor, torch.int16]
Ints = Annotated[Tensor, torch.int32]
MaybeInts = Annotated[Tensor | None, torch.int32]
Doubles = Annotated[Tensor, torch.float64]

MASK = 2**64 - 1
UNSIGNED, SIGNED, FLOAT, BFLOAT = range(4)
POSITION, SEED, BAD_ENTRIES, UNIFORM_DRAWS = range(4)
FAN_BITS = 4
FAN = 1 << FAN_BITS
BUCKET_WORDS, BUCKET_DIGITS = 4, 26
INFINITE_KEY = 0x7FF << 52
SHUFFLED, IN_ORDER = range(2)
STORED = 2**62
SOURCE_WORDS, SET = 4, 8
STRIPE, FAULTS, LARGEST_RATE = 16, 2, 2**20


class Divisor(NamedTuple):
    value: int
    inverse: int

    @classmethod
    def of(cls, value: int) -> Divisor:
        return cls(value, MASK // value)


class Ids(NamedTuple):
    data: Tensor | None = None
    wide: int = 0

    @classmethod
    def of(cls, data: Tensor | None) -> Ids:
        return cls(data, data is not None and data.element_size() == 8)


class RankSlice(NamedTuple):
    skip: int
    origin: int
    run: Divisor
    stride: int


class Permutation(NamedTuple):
    size: int
    key_low: int
    key_high: int


class Values(NamedTuple):
    data: Tensor
    width: int
    kind: int
    real: int
    ids: Ids

    @classmethod
    def of(cls, data: Tensor, *, real: bool = False, ids: Tensor | None = None) -> Values:
        if data.dtype.is_floating_point:
            kind = BFLOAT if data.dtype == torch.bfloat16 else FLOAT
        else:
            kind = SIGNED if data.dtype.is_signed else UNSIGNED
        return cls(data, data.element_size(), kind, real, Ids.of(ids))

    @classmethod
    def unsigned(cls, data: Tensor) -> Values:
        """Return ids or flags of ours, which narrow tensors store as if they were signed."""
        return cls(data, data.element_size(), SIGNED if data.element_size() == 8 else UNSIGNED, False, Ids())

    def of_ids(self, ids: Tensor | None) -> Values:
        """Return the values of some samples; None stands for all."""
        return self._replace(ids=Ids.of(ids))

    def unbiased(self) -> Values:
        """Return ints that are known to be below 2^63 in such a way that they are their own keys."""
        return self._replace(kind=SIGNED) if self.bias else self

    @property
    def bias(self) -> int:
        """What is taken off an int to make its key."""
        return 2**63 if (self.kind, self.width, self.real) == (UNSIGNED, 8, False) else 0


class Guide(NamedTuple):
    entries: MaybeLongs = None
    bounds: MaybeLongs = None
    low: int = 0
    high: int = 0
    shift: int = 0


class Cutoffs(NamedTuple):
    keys: Guide
    number: int
    by_ties: int
    tie_order: Permutation


class Chunks(NamedTuple):
    stage: Shorts
    n: int
    chunk: int
    counters: Longs
    columns: int


class Clusters(NamedTuple):
    last_slots: Guide = Guide()
    number: int = 0
    domain: int = 0


class Tree(NamedTuple):
    nodes: Longs
    n: int
    height: int
    leaves_from: int

    def size(self, level: int) -> int:
        return ((self.n - 1) >> (FAN_BITS * level)) + 1

    def padded_size(self, level: int) -> int:
        return ((self.n - 1) >> (FAN_BITS * level) | (FAN - 1)) + 1


class Entries(NamedTuple):
    ids: MaybeLongs
    weights: Values


class Accounts(NamedTuple):
    rates: Ints
    credits: MaybeInts


class Record(NamedTuple):
    words: Longs
    size: int


class Steps(NamedTuple):
    repeats: Divisor
    items: Divisor
    position: int = 0
    domain: int = 0


class Sources(NamedTuple):
    nodes: MaybeLongs
    root: int
    done: int
    any_in_order: int = 0


class LapTable(NamedTuple):
    table: Longs
    seed: int
    window_domain: int


class Plans(NamedTuple):
    directory: MaybeLongs
    count: int  # type: ignore[assignment]
    table: MaybeLongs
    ids: Ids


class Meetings(NamedTuple):
    rows: Longs
    keys: Longs
    plans: Plans
    groups: Divisor
    seed: int
    domain: int


class Philox(NamedTuple):
    out: Longs
    seed: int
    domain: int
    position: int


class Positions(NamedTuple):
    out: Longs
    rank_slice: RankSlice
    order: Ids = Ids()


class Permute(NamedTuple):
    out: Longs
    rank_slice: RankSlice
    permutation: Permutation


class Summarize(NamedTuple):
    out: Longs
    values: Values
    n: int
    workers: int
    start: int = 0


class Histogram(NamedTuple):
    counts: Longs
    rows: int
    values: Values
    n: int
    workers: int
    highs: Cutoffs
    lows: Longs
    bits: int
    shift: int


class Unlock(NamedTuple):
    stage: Shorts
    values: Values
    cutoffs: Cutoffs
    stage_of: Longs


class CountStages(NamedTuple):
    chunks: Chunks


class PlaceIds(NamedTuple):
    chunks: Chunks
    starts: Longs
    order: Ids
    capacity: int
    ids: Ids = Ids()


class MarkIds(NamedTuple):
    marks: Bytes
    ids: Values
    n: int


class Digits(NamedTuple):
    out: Shorts
    values: Values
    least: int
    ceiling: int
    shift: int
    width: int


class WaitingTimes(NamedTuple):
    out: Longs
    weights: Values
    seed: int
    domain: int


class FlagRepeats(NamedTuple):
    out: Shorts
    values: Values


class GatherKeys(NamedTuple):
    out: Longs
    values: Values


class SetFlags(NamedTuple):
    flags: Shorts
    ids: Ids
    start: int = 0
    base: int = 0
    value: int = 0
    only_raise: int = 0


class PackMarks(NamedTuple):
    marks: Bytes
    flags: Shorts
    n: int


class UnpackMarks(NamedTuple):
    flags: Shorts
    marks: Bytes


class DrawBlend(NamedTuple):
    out: Longs
    keys: MaybeLongs
    shuffles: MaybeLongs
    rank_slice: RankSlice
    steps: Steps
    sources: Sources
    laps: LapTable
    ids: Ids


class SizeRows(NamedTuple):
    out: Longs
    found: MaybeLongs
    rows: Longs
    plans: Plans
    by_cost: int = 0


class FillRows(NamedTuple):
    out: Longs
    ends: Longs
    found: Longs
    keys: Longs
    count: int  # type: ignore[assignment]
    plans: Plans
    seed: int
    domain: int
    rows: Longs


class KeyLabels(NamedTuple):
    out: Longs
    meetings: Meetings


class FillDistinct(NamedTuple):
    out: Longs
    meetings: Meetings
    keys: Longs
    order: Longs
    laps: Longs
    size: Divisor
    walk_domain: int


class FindLengths(NamedTuple):
    out: Longs
    indices: Longs
    sources: Longs
    count: int  # type: ignore[assignment]
    lengths: Tensor
    wide: int


class DealSorted(NamedTuple):
    out: Longs
    order: Longs
    rank_slice: RankSlice
    batch: Divisor
    ranks: Divisor
    batches: Divisor
    steps: Divisor
    position: int
    seed: int
    domain: int


class DrawWindows(NamedTuple):
    out: Longs
    rank_slice: RankSlice
    seed: int
    domain: int
    start: int
    length: Divisor
    clusters: Clusters
    order: Ids


class ScaleWeights(NamedTuple):
    out: MaybeLongs
    totals: Longs
    weights: Values
    n: int
    workers: int
    power: int


class FindBounds(NamedTuple):
    out: Longs
    entries: Longs
    n: int
    high: int
    shift: int


class Buckets(NamedTuple):
    table: MaybeLongs = None
    factor: int = 0
    shift: int = 0


class FillBuckets(NamedTuple):
    buckets: Buckets
    sums: Longs
    n: int


class DrawWeighted(NamedTuple):
    out: Longs
    rank_slice: RankSlice
    seed: int
    domain: int
    sums: Guide
    total: int
    order: Ids
    buckets: Buckets = Buckets()


class RecordUpdate(NamedTuple):
    record: Record
    ids: Longs
    rates: Values
    n: int


class ApplyUpdate(NamedTuple):
    rates: Ints
    faults: Longs
    record: Record
    clear: int


class MoveCredits(NamedTuple):
    out: Ints
    accounts: Accounts
    laps: int
    seed: int
    domain: int


class CountStripes(NamedTuple):
    out: Longs
    accounts: Accounts
    stripes: int
    laps: int


class DrawLap(NamedTuple):
    out: Longs
    rank_slice: RankSlice
    repeats: Divisor
    permutation: Permutation
    accounts: Accounts
    ends: Longs
    stripes: int


class ClaimLeaves(NamedTuple):
    tree: Tree
    entries: Entries
    counters: Longs


class WriteLeaves(NamedTuple):
    tree: Tree
    entries: Entries


class SumLevel(NamedTuple):
    tree: Tree
    ids: MaybeLongs
    level: int
    level_from: int
    arrived: MaybeInts = None


class DrawTree(NamedTuple):
    out: Longs
    tree: Tree
    counters: Longs
    domain: int
    offset: int


class TreeChances(NamedTuple):
    out: Doubles
    tree: Tree
    ids: Longs


Kernel = (
    Philox
    | Positions
    | Permute
    | Summarize
    | Histogram
    | Unlock
    | CountStages
    | PlaceIds
    | MarkIds
    | Digits
    | WaitingTimes
    | FlagRepeats
    | GatherKeys
    | SetFlags
    | PackMarks
    | UnpackMarks
    | DrawBlend
    | SizeRows
    | FillRows
    | KeyLabels
    | FillDistinct
    | FindLengths
    | DealSorted
    | DrawWindows
    | ScaleWeights
    | FindBounds
    | FillBuckets
    | DrawWeighted
    | RecordUpdate
    | ApplyUpdate
    | MoveCredits
    | CountStripes
    | DrawLap
    | ClaimLeaves
    | WriteLeaves
    | SumLevel
    | DrawTree
    | TreeChances
)

# The name that runs through each kernel's export, its NumPy reference, its test and its benchmark.
NAMES: dict[type, str] = {
    kernel: re.sub(r"(?<=.)([A-Z])", r"_\1", kernel.__name__).lower() for kernel in typing.get_args(Kernel)
}


def pack(kernel: Kernel, device: torch.device) -> bytes:
    """Return a kernel's struct. Neither CuPy nor ctypes checks arguments, so this does."""
    words: list[int] = []
    _flatten(kernel, device, words.append)
    return array.array("Q", words).tobytes()


def size_of(signature: type) -> int:
    """Return the size of a struct in bytes."""
    return sum(
        size_of(rule) if isinstance(rule, type) and rule is not int else 8 for rule in _rules(signature)
    )


def _flatten(fields: Any, device: torch.device, add: Callable[[int], None]) -> None:
    # The lengths are equal by construction, and a keyword would add a fifth to the time.
    for value, rule in zip(fields, _rules(fields.__class__)):  # noqa: B905
        if rule is int:
            add(value & MASK)
        elif value is None:
            add(0)
        elif type(value) is rule:
            _flatten(value, device, add)
        elif value.device == device and value.is_contiguous() and (rule is None or value.dtype is rule):
            add(value.data_ptr())
        else:
            raise TypeError(
                f"{type(fields).__name__} needs a contiguous {rule or 'torch'} tensor on {device}; "
                f"found {value.dtype} on {value.device} with strides {value.stride()}"
            )


@functools.cache
def _rules(signature: type) -> list[Any]:
    """Return, for each field, `int`, a struct's class, a tensor's dtype, or None for any tensor."""
    hints = typing.get_type_hints(signature, include_extras=True).values()
    return [
        hint.__metadata__[0]
        if hasattr(hint, "__metadata__")
        else (None if hint in (Tensor, Tensor | None) else hint)
        for hint in hints
    ]
