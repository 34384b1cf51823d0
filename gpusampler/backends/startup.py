"""The check that a GPU passes before it draws anything: every kernel must agree with its NumPy reference.

A case has its kernel's name, launches it on small inputs, and yields the results. It runs once on each of
the two backends.

A wrong number can send a kernel out of bounds, which ends the process's use of CUDA, or keep a permutation's
loop from ever ending. So no case feeds one kernel's output to another, the check stops at the first wrong
result, and the kernels that permute come last, after the arithmetic that they rely on.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array, Backend
from gpusampler.backends.narrow import narrow_columns
from gpusampler.backends.numpy import NumpyBackend

N = 1000
"""Items in a launch: several blocks, the last partly filled, and whole 8-byte words of any dtype."""

_SEED, _DOMAIN = 0xFEDCBA9876543210, 0x0123456789ABCDEF
_SLICE = sig.RankSlice(skip=5, origin=2**32 - 900, run=sig.Divisor.of(7), stride=21)  # crosses 2^32
_LEAVES = sig.FAN**3
_STAGES = 5

K = TypeVar("K", bound=sig.Kernel)
Results = Iterator[Tensor | Array]


class Trial:
    """One run of a case. It makes inputs on a backend, and these are the same for every backend."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.random = np.random.default_rng(0)
        self.workers = backend.workers(N)

    def run(self, kernel: K, count: int = N) -> K:
        self.backend.launch(kernel, count)
        return kernel

    def put(self, values: Any, dtype: Any = None) -> Tensor:
        return self.backend.copy(torch.from_numpy(np.asarray(values, dtype)))

    def read(self, tensor: Tensor) -> Array:
        """Return a tensor's bytes as int64 on the host."""
        return self.backend.send_to_host(tensor.view(-1).view(torch.int64))()

    def zeros(self, count: int = N, dtype: torch.dtype = torch.int64) -> Tensor:
        return self.backend.zeros(count, dtype)

    def ints(self, low: int, high: int, dtype: Any = np.int64) -> Tensor:
        return self.put(self.random.integers(low, high, N, dtype))

    def weights(self, count: int = N) -> Array:
        """Return doubles of many magnitudes, of which a tenth are zero."""
        return self.random.lognormal(0, 4, count) * (self.random.random(count) > 0.1)

    def guide(self, high: int, *rows: Any) -> sig.Guide:
        """Return a guide from 0 to `high` into the first of some rows."""
        shift = high.bit_length() - 3
        bounds = np.searchsorted(rows[0], np.arange(0, high + 1, 1 << shift))
        return sig.Guide(
            self.put(np.concatenate(rows)), self.put([*bounds, len(rows[0]) - 1]), 0, high, shift
        )

    def cutoffs(self, by_ties: bool) -> sig.Cutoffs:
        keys = self.guide(64, [15, 31, 31, 63, 2**63 - 1], [255, 255, 511, 767, N], [1, 3, 3, 4, 4])
        return sig.Cutoffs(keys, 4, by_ties, sig.Permutation(N, _SEED, _DOMAIN))

    def metric(self, by_ties: bool) -> sig.Values:
        """Return values on both sides of each cutoff, or with `by_ties` mostly equal to one."""
        return sig.Values.of(self.put(self.random.integers(0, 80, N) | 15 * by_ties))

    def chunks(self, stage: Array, counters: Array) -> sig.Chunks:
        return sig.Chunks(self.put(stage, np.int16), N, -(-N // self.workers), self.put(counters), _STAGES)

    def tree(self, nodes: Array | None = None) -> sig.Tree:
        """Return a full tree of three levels. No kernel needs its sums to be true."""
        above = 2 * sig.FAN + sig.FAN**2
        nodes = self.weights(above + _LEAVES) if nodes is None else np.pad(nodes, (above, 0))
        nodes[0] = nodes.sum()
        return sig.Tree(self.put(nodes.view(np.int64)), _LEAVES, 3, above)


CASES: dict[str, Callable[[Trial], Results]] = {}


def _case(function: Callable[[Trial], Results]) -> Callable[[Trial], Results]:
    CASES[function.__name__] = function
    return function


def first_wrong_case(backend: Backend) -> str | None:
    """Return the first case in which a backend differs from the reference, if any. Waits for the device."""
    for name, case in CASES.items():
        pairs = zip(_results(case, backend), _results(case, NumpyBackend()), strict=True)
        if any(found != expected for found, expected in pairs):
            return name
    return None


def _results(case: Callable[[Trial], Results], backend: Backend) -> Iterator[bytes]:
    trial = Trial(backend)
    return ((trial.read(each) if isinstance(each, Tensor) else each).tobytes() for each in case(trial))


@_case
def philox(t: Trial) -> Results:
    yield t.run(sig.Philox(t.zeros(2 * N), _SEED, _DOMAIN, 2**32 - N // 2)).out


@_case
def positions(t: Trial) -> Results:
    for rank_slice in (_SLICE, _SLICE._replace(run=sig.Divisor.of(1))):
        yield t.run(sig.Positions(t.zeros(), rank_slice)).out
    first = sig.RankSlice(0, 0, sig.Divisor.of(1), 1)
    yield t.run(sig.Positions(t.zeros(), first, sig.Ids.of(t.ints(0, 2**60)))).out


@_case
def summarize(t: Trial) -> Results:
    """Read every kind of value. The bytes lack a float's top exponent bit, so none is NaN."""
    data, ids = t.put(t.random.integers(0, 256, 8 * N, np.uint8) & 0xBF), t.ints(0, N, np.int32)
    dtypes = (torch.uint8, torch.int16, torch.uint64, torch.half, torch.bfloat16, torch.float, torch.double)
    as_reals = [sig.Values.of(data.view(dtype), real=True, ids=ids) for dtype in (torch.int64, torch.uint64)]
    for start, values in enumerate([*(sig.Values.of(data.view(dtype)) for dtype in dtypes), *as_reals]):
        kernel = t.run(sig.Summarize(t.zeros(3 * t.workers), values, N, t.workers, start), t.workers)
        least, most, digests = t.read(kernel.out).reshape(3, -1)
        yield np.array([least.min(), most.max(), digests.sum()])


@_case
def count_stages(t: Trial) -> Results:
    chunks = t.chunks(t.random.integers(0, _STAGES, N), np.zeros((t.workers + 1, _STAGES), np.int64))
    t.run(sig.CountStages(chunks), t.workers)
    yield t.read(chunks.counters).reshape(-1, _STAGES).sum(axis=0)


@_case
def place_ids(t: Trial) -> Results:
    stage, chunk = t.random.integers(0, _STAGES, N), -(-N // t.workers)
    earlier = np.array([np.bincount(stage[: w * chunk], minlength=_STAGES) for w in range(t.workers)])
    for dtype, ids in [(torch.int32, None), (torch.int64, t.ints(0, 2**60))]:
        starts, order = t.put([300, -1, 0, 900, 600]), sig.Ids.of(t.zeros(N, dtype))
        t.run(sig.PlaceIds(t.chunks(stage, earlier.copy()), starts, order, N, sig.Ids.of(ids)), t.workers)
        assert order.data is not None
        yield order.data


@_case
def mark_ids(t: Trial) -> Results:
    ids = sig.Values.of(t.put(t.random.permutation(N) - 9))
    yield t.run(sig.MarkIds(t.zeros(N + 8, torch.uint8), ids, N)).marks


@_case
def digits(t: Trial) -> Results:
    values = sig.Values.of(t.ints(-(2**40), 2**40), ids=t.ints(0, N, np.int32))
    yield t.run(sig.Digits(t.zeros(N, torch.int16), values, -(2**40), 2**40 + 2**39, 27, 13)).out


@_case
def flag_repeats(t: Trial) -> Results:
    values = sig.Values.of(t.ints(0, 2, np.int8), ids=t.ints(0, N))
    yield t.run(sig.FlagRepeats(t.ints(2, 9, np.int16), values)).out


@_case
def gather_keys(t: Trial) -> Results:
    yield t.run(sig.GatherKeys(t.zeros(), sig.Values.of(t.ints(-(2**60), 2**60), ids=t.ints(0, N)))).out


@_case
def set_flags(t: Trial) -> Results:
    ids = sig.Ids.of(t.put(t.random.permutation(N) + 2**40))
    for only_raise in (False, True):
        yield t.run(sig.SetFlags(t.ints(0, 9, np.int16), ids, 3, 2**40, 5, only_raise), N - 3).flags


@_case
def pack_marks(t: Trial) -> Results:
    flags = t.put(t.random.integers(0, 3, 8 * N - 3), np.int16)
    yield t.run(sig.PackMarks(t.zeros(N, torch.uint8), flags, len(flags))).marks


@_case
def unpack_marks(t: Trial) -> Results:
    yield t.run(sig.UnpackMarks(t.zeros(N, torch.int16), t.ints(128, 256, np.uint8))).flags


def _plans(t: Trial, rows: int, *columns: Any) -> tuple[sig.Plans, Tensor]:
    """Return two plans of these columns, of which one has stored ids, and the addresses of some rows."""
    words = narrow_columns([np.array(each, np.int64) for each in ([0, 200, 443], [500, 0], *columns)])
    directory = [0, rows, 0, sig.STORED + 9, 2**40, 7, rows, 2 * rows, 0, 0, 0, 2**55]
    ids = sig.Ids.of(t.ints(0, 2**31, np.int32))
    return sig.Plans(t.put(directory), 2, t.put(words.view(np.int64)), ids), t.ints(0, 2 * rows)


def _rows(t: Trial) -> tuple[sig.Plans, Tensor]:
    """Plans of 70 rows of 5 samples, and 30 rows of 7 that go round a group of 3."""
    patterns, entries = ([0, 70, 100], [0, 2, 3], [2**40, 9]), ([2, 5, 7], [0, 1, 2], [0, 90, 1])
    return _plans(t, 100, *patterns, *entries, [0, 140, 440, 443])


def _meetings(t: Trial) -> sig.Meetings:
    """Laps of 21 batches of 5 in 3 sets, from a label of 21 cells, 4 of 3 and 36 of 2."""
    segments = [0, 21, 33, 105], [21, 3, 2], [0, 0, 4], [0, 1, 1], [1, 40, 40], [21, 2, 2]
    plans, rows = _plans(t, 21, [21, 3, 21], *segments, [0, *range(243, 443, 5)], [243, *[5] * 40])
    return sig.Meetings(rows, t.ints(0, 2**62), plans, sig.Divisor.of(5), _SEED, _DOMAIN)


@_case
def size_rows(t: Trial) -> Results:
    plans, rows = _rows(t)
    for by_cost in (False, True):
        yield t.run(sig.SizeRows(t.zeros(), found := t.zeros(2 * N), rows, plans, by_cost)).out
    yield found


@_case
def find_lengths(t: Trial) -> Results:
    sources = t.put([600, 0, 400, 1, 2**40, 600, 3, 0])
    for lengths in (t.ints(-(2**15), 2**15, np.int16), t.ints(0, 2**28, np.int32)):
        wide = lengths.element_size() == 4
        yield t.run(sig.FindLengths(t.zeros(), t.ints(0, 700), sources, 2, lengths, wide)).out


@_case
def key_labels(t: Trial) -> Results:
    yield t.run(sig.KeyLabels(t.zeros(), _meetings(t))).out


@_case
def waiting_times(t: Trial) -> Results:
    yield t.run(sig.WaitingTimes(t.zeros(), sig.Values.of(t.put(t.weights()), real=True), _SEED, _DOMAIN)).out


@_case
def scale_weights(t: Trial) -> Results:
    out, weights = t.zeros(), sig.Values.of(t.put(t.weights()), real=True)
    kernel = t.run(sig.ScaleWeights(out, t.zeros(t.workers), weights, N, t.workers, 36), t.workers)
    yield from (out, t.read(kernel.totals).sum(keepdims=True))


@_case
def find_bounds(t: Trial) -> Results:
    sums = (t.random.integers(0, 2**50, N) * t.random.integers(0, 2, N)).cumsum()
    yield t.run(sig.FindBounds(t.zeros(), t.put(sums), N, int(sums[-1]), 48)).out


def _buckets(t: Trial) -> tuple[Array, sig.Buckets]:
    """Return running sums, and room for `N` buckets of them, of which some will be too full."""
    sums = t.random.integers(0, 2**48, 22 * N).cumsum()
    factor = (256 * (N - 2) << 45) // (int(sums[-1]) >> 10)
    return sums, sig.Buckets(t.zeros(N * sig.BUCKET_WORDS), factor, 45)


@_case
def fill_buckets(t: Trial) -> Results:
    sums, buckets = _buckets(t)
    t.run(sig.FillBuckets(buckets, t.put(sums), len(sums)))
    assert buckets.table is not None
    yield buckets.table


@_case
def draw_weighted(t: Trial) -> Results:
    host = Trial(NumpyBackend())
    sums, filled = _buckets(host)
    host.run(sig.FillBuckets(filled, host.put(sums), len(sums)))
    total, order = int(sums[-1]), sig.Ids.of(t.put(t.random.integers(0, 2**60, len(sums))))
    guide = t.guide(total - 1, sums - 1)._replace(entries=t.put(sums), low=1, high=total)
    assert filled.table is not None
    for buckets in (sig.Buckets(), filled._replace(table=t.backend.copy(filled.table))):
        yield t.run(sig.DrawWeighted(t.zeros(), _SLICE, _SEED, _DOMAIN, guide, total, order, buckets)).out


@_case
def claim_leaves(t: Trial) -> Results:
    """Many threads meet on each leaf, and on the count of bad entries."""
    entries = sig.Entries(t.ints(-5, 20), sig.Values.of(t.put(t.weights() - 0.01), real=True))
    kernel = t.run(sig.ClaimLeaves(t.tree(), entries, t.zeros(4)))
    yield from (kernel.tree.nodes, kernel.counters)


@_case
def write_leaves(t: Trial) -> Results:
    ids, leaves = t.random.integers(0, 200, N), np.ones(_LEAVES)
    np.maximum.at(leaves.view(np.uint64), ids, np.arange(N, dtype=np.uint64) + np.uint64(2**63))
    weights = sig.Values.of(t.put(t.weights()), real=True)
    for tree, named in [(t.tree(leaves), t.put(ids)), (t.tree(), None)]:
        yield t.run(sig.WriteLeaves(tree, sig.Entries(named, weights))).tree.nodes


@_case
def sum_level(t: Trial) -> Results:
    for ids, count in [(None, sig.FAN**2), (t.ints(0, _LEAVES // 2), N)]:
        arrived = t.zeros(2 * sig.FAN, torch.int32)
        yield t.run(
            sig.SumLevel(t.tree(), ids, 1, 2 * sig.FAN, arrived if ids is None else None), count
        ).tree.nodes
        yield arrived


@_case
def draw_tree(t: Trial) -> Results:
    for tree in (t.tree(), t.tree(np.zeros(_LEAVES))):
        kernel = t.run(sig.DrawTree(t.zeros(), tree, t.put([2**32 - 600, _SEED >> 1, 0, 0]), _DOMAIN, 99))
        yield from (kernel.out, kernel.counters)


@_case
def tree_chances(t: Trial) -> Results:
    yield t.run(sig.TreeChances(t.zeros(N, torch.float64), t.tree(), t.ints(-99, _LEAVES + 99))).out


def _accounts(t: Trial) -> tuple[sig.Accounts, Array]:
    """Return the rates and credits of N stripes, and the running sums of those stripes' entries."""
    rates = t.weights(sig.STRIPE * N).clip(max=sig.LARGEST_RATE).astype(np.float32)
    credits = t.random.integers(0, 2**32, len(rates))
    counts = (credits + np.ldexp(rates, 32).astype(np.int64)) >> 32
    accounts = sig.Accounts(t.put(rates.view(np.int32)), t.put(credits.astype(np.int32)))
    return accounts, counts.cumsum()[sig.STRIPE - 1 :: sig.STRIPE].copy()


@_case
def record_update(t: Trial) -> Results:
    """Many threads meet on each fault."""
    rates = sig.Values.of(t.put(np.where(t.random.random(N) < 0.1, np.nan, t.weights() - 0.01)), real=True)
    record = sig.Record(t.zeros(sig.FAULTS + 2 * N), N)
    yield t.run(sig.RecordUpdate(record, t.ints(-5, 40), rates, 20)).record.words


@_case
def apply_update(t: Trial) -> Results:
    """Many threads meet on each sample but the last."""
    entries = [*t.random.choice([-(2**63), *range(20)], N - 1), 99, *t.random.integers(0, 2**30, N)]
    for clear, bad_id in [(True, 0), (False, 0), (False, 77)]:
        record = sig.Record(t.put([bad_id, 0, *entries]), N)
        kernel = t.run(sig.ApplyUpdate(t.ints(1, 2**29, np.int32), t.zeros(sig.FAULTS), record, clear))
        yield from (kernel.rates, kernel.faults)


@_case
def move_credits(t: Trial) -> Results:
    accounts, _ = _accounts(t)
    for each in (accounts, accounts._replace(credits=None)):
        yield t.run(sig.MoveCredits(t.zeros(N, torch.int32), each, -1, _SEED, _DOMAIN)).out


@_case
def count_stripes(t: Trial) -> Results:
    yield t.run(sig.CountStripes(t.zeros(2 * N), _accounts(t)[0], N, 3)).out


@_case
def array_operations(t: Trial) -> Results:
    """These are torch's work rather than a kernel's, but they decide indices too."""
    sums, table = t.ints(0, 2**50), t.ints(0, 2**50).view(-1, 2)
    for each in (sums, table):
        t.backend.accumulate(each)
        yield each
    yield from t.ints(-9, 9, np.int16).sort(stable=True)
    yield t.backend.search(sums, t.ints(0, 2**59))
    yield t.backend.sorted_ids(t.ints(-(2**31), 2**31, np.int32))


@_case
def permute(t: Trial) -> Results:
    for size, origin in [(4 * N, 0), (10**18, 2**59)]:
        permutation = sig.Permutation(size, _SEED, _DOMAIN)
        yield t.run(sig.Permute(t.zeros(), _SLICE._replace(origin=origin), permutation)).out


@_case
def draw_lap(t: Trial) -> Results:
    accounts, ends = _accounts(t)
    places, order = (
        (_SLICE._replace(origin=9), sig.Divisor.of(2)),
        sig.Permutation(int(ends[-1]), _SEED, _DOMAIN),
    )
    yield t.run(sig.DrawLap(t.zeros(), *places, order, accounts, t.put(ends), N)).out


@_case
def histogram(t: Trial) -> Results:
    """All threads share one row of counts, so an addition that is not atomic shows."""
    for by_ties, lows, shift in [(False, [0, 16, 16, 48], 2), (True, [0, 0, 256, 512], 6)]:
        values, highs = t.metric(by_ties), t.cutoffs(by_ties)
        kernel = sig.Histogram(t.zeros(16), 1, values, N, t.workers, highs, t.put(lows), 2, shift)
        yield t.run(kernel, t.workers).counts


@_case
def unlock(t: Trial) -> Results:
    for by_ties in (False, True):
        stage, stage_of = t.ints(0, 3, np.int16), t.put([1, 2, 4, 7, 300])
        values = t.metric(by_ties).of_ids(t.put(t.random.permutation(N)) if by_ties else None)
        yield t.run(sig.Unlock(stage, values, t.cutoffs(by_ties), stage_of)).stage


@_case
def draw_windows(t: Trial) -> Results:
    sizes = np.array([7, 300, 693], np.uint64)
    inverses = (np.uint64(sig.MASK) // sizes).view(np.int64)
    table = t.guide(499, [49, 199, 499], [2**40, 250, -200], [0, 7, 307], sizes.view(np.int64), inverses)
    for clusters in (sig.Clusters(), sig.Clusters(table, 3, _DOMAIN + 1)):
        length, order = sig.Divisor.of(500), sig.Ids.of(t.ints(-(2**31), 2**31, np.int32))
        yield t.run(sig.DrawWindows(t.zeros(), _SLICE, _SEED, _DOMAIN, 2**40, length, clusters, order)).out


@_case
def draw_blend(t: Trial) -> Results:
    """Three sources: one shuffled whose pool grows, one in order, and one in blocks."""
    leaf, never = 2**63, sig.MASK
    runs = (
        [sig.STORED, 100, 7, 0],
        [sig.STORED + 100, 60, 8, 0],
        [0, 47, 2**40, 2**50],
    )  # at 12, 16 and 20
    merge, blocks = (
        [2**64 // 130 * 70 + 99, 2**63, leaf + 12, leaf + 16, 30, 0],
        [5, never // 5, 3, never // 3],
    )
    first = [0, 0, 0, 0, leaf + 12, never // 100, 30, 130, 24, 0, leaf + 12, never // 100, never]  # at 34
    others = [0, 20, leaf + 20, 27, leaf + 20, never // 47, never]  # at 47
    sources = [34, 1, _DOMAIN, sig.SHUFFLED], [47, 0, _DOMAIN + 1, sig.IN_ORDER], [47, 0, _DOMAIN + 2, 30]
    table = t.put([*itertools.chain(*sources, *runs, merge, blocks, first, others)], np.uint64).view(
        torch.int64
    )
    nodes = t.put(
        [2**64 // 5 * 4, 5, 6, leaf + 2, 0, 9, 2**64 // 3 * 2, 2**63, leaf, leaf + 1, 0, 0], np.uint64
    )
    blend = sig.Sources(nodes.view(torch.int64), 0, 3, True), sig.LapTable(table, _SEED, _DOMAIN + 3)
    narrow, wide = sig.Ids.of(t.ints(0, 2**31, np.int32)), sig.Ids.of(t.ints(0, 2**60))
    keys, shuffles = t.zeros(), t.zeros()
    for more, ids, repeats, origin in [
        ((None, None), narrow, 2, 0),
        ((None, None), wide, 1, 0),
        ((keys, shuffles), narrow, 1, 2**32 - 900),
    ]:
        steps = sig.Steps(sig.Divisor.of(repeats), sig.Divisor.of(21), 2**40, _DOMAIN + 4)
        yield t.run(sig.DrawBlend(t.zeros(), *more, _SLICE._replace(origin=origin), steps, *blend, ids)).out
    yield from (keys, shuffles)


@_case
def fill_rows(t: Trial) -> Results:
    plans, _ = _rows(t)
    plan, row = np.divmod(rows := t.random.integers(0, 200, N), 100)
    ends, found = t.put(np.where(row < 70, 5, 7).cumsum()), t.put(np.column_stack([plan, row >= 70]).ravel())
    yield t.run(
        sig.FillRows(t.zeros(), ends, found, t.ints(0, 2**62), N, plans, _SEED, _DOMAIN, t.put(rows))
    ).out


@_case
def fill_distinct(t: Trial) -> Results:
    keys = t.random.integers(0, 12, (N, 5 * sig.SET)) + 2**32 * (np.arange(5 * sig.SET) >= 35)
    sorting = t.put(keys.ravel()), t.put(keys.argsort(kind="stable").ravel())
    yield t.run(
        sig.FillDistinct(t.zeros(), _meetings(t), *sorting, t.ints(0, 2**50), sig.Divisor.of(3), 2**56)
    ).out


@_case
def deal_sorted(t: Trial) -> Results:
    batch, ranks, batches, steps = map(sig.Divisor.of, (2, 5, 4, 5))
    slots, order = sig.RankSlice(0, 2, batch, 10), t.ints(0, 200)
    kernel = sig.DealSorted(t.zeros(), order, slots, batch, ranks, batches, steps, 2**40, _SEED, _DOMAIN)
    yield t.run(kernel, N // 5).out
