"""What the batch rules and `Blocks` promise, and how well they do it."""

import bisect
import functools
import itertools
import math
import warnings
import zlib

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpusampler import Blocks, DataSampler, Grouped, Linear, Metric, Packed, Padded, Source
from gpusampler.items import packed
from tests.blend import model
from tests.blend.model import Data, Job, Model
from tests.blend.support import build, endless
from tests.samplers.support import flat, take

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def lognormal(random, n):
    return np.clip(random.lognormal(5.5, 1, n).round(), 8, 4096).astype(int)


def rows(lengths, rule):
    return DataSampler(Source(len(lengths), lengths=lengths), batch_size=rule)


def cost(rule, lengths):
    if isinstance(rule, Packed):
        return sum(lengths)
    return len(lengths) * math.ceil(max(lengths) / rule.multiple_of) * rule.multiple_of


@st.composite
def budgets(draw):
    max_tokens = draw(st.integers(1, 60) | st.sampled_from([512, 2**17, 2**28]))
    too_long = draw(st.sampled_from(["error", "drop", "alone"]))
    limits = {"max_samples": draw(st.none() | st.integers(1, 5)), "too_long": too_long}
    multiple_of = draw(st.integers(1, min(8, max_tokens)))
    rule = draw(st.sampled_from([Packed, functools.partial(Padded, multiple_of=multiple_of)]))
    rule = rule(max_tokens, **limits)
    fits = model.longest(rule)
    length = st.integers(1, fits) | st.integers(1, max(1, fits // 8))
    length |= st.nothing() if too_long == "error" else st.integers(fits, 2 * max_tokens)
    repeated = st.lists(st.tuples(length, st.sampled_from([1, 1, 1, 2, 9])), max_size=25)
    return rule, [draw(st.integers(1, fits)), *(x for x, count in draw(repeated) for _ in range(count))]


@pytest.mark.slow
@settings(max_examples=40)
@given(budget=budgets(), world_size=st.integers(1, 4))
@example(budget=(Packed(9), [4]), world_size=1)
@example(budget=(Padded(9), [4, 4, 1]), world_size=4)
@example(budget=(Packed(9), [3] * 10), world_size=3)
@example(budget=(Packed(2**18, too_long="alone"), [65_535, 65_536, 1, 2**18 + 1, 200_000]), world_size=2)
@example(budget=(Padded(2**18, too_long="drop"), [65_535, 65_536, 1, 2**18 + 1, 200_000]), world_size=2)
def test_a_budget_is_kept_and_a_lap_gives_each_sample_once(backend, budget, world_size):
    rule, lengths = budget
    job = Job({"a": Data(len(lengths), lengths=lengths)}, batch_size=rule, batches=world_size)
    by_rank = [list(build(job, world_size, rank)) for rank in range(world_size)]
    assert {len(each) for each in by_rank} == {len(build(job, world_size))}
    batches = [batch for step in zip(*by_rank, strict=True) for batch in step]
    too_long = {i for i, length in enumerate(lengths) if cost(rule, [length]) > rule.max_tokens}
    for batch in batches:
        assert 1 <= len(batch) <= (rule.max_samples or math.inf)
        assert (
            cost(rule, [lengths[i] for i in batch]) <= rule.max_tokens or {*batch} == {batch[0]} <= too_long
        )
    kept = set(range(len(lengths))) - (too_long if rule.too_long == "drop" else set())
    assert set(flat(batches)) == kept
    assert sorted(flat(rows(lengths, rule))) == sorted(kept)
    expected = Model(job)
    assert batches == [batch for _ in by_rank[0] for batch in expected.draw()]


@settings(max_examples=30)
@given(
    labels=st.lists(st.sampled_from([-(2**63), -1, 0, 3, 70_000, 2**63 - 1]), min_size=1, max_size=40),
    size=st.integers(1, 7),
)
def test_groups_are_full_and_of_one_label_and_only_filler_comes_again(backend, labels, size):
    lap = list(DataSampler(Source(len(labels), labels=labels), batch_size=Grouped(size)))
    for label in set(labels):
        members, own = (
            {i for i, x in enumerate(labels) if x == label},
            [g for g in lap if labels[g[0]] == label],
        )
        assert set(flat(own)) == members
        assert len(own) == math.ceil(len(members) / size)
        assert all((len(group), len(set(group))) == (size, min(size, len(members))) for group in own)


def test_without_labels_a_batch_is_of_one_source_and_labels_may_be_text():
    sampler = DataSampler([10, Source(10, labels=list("abababcccc"))], batch_size=Grouped(2), seed=1)
    kinds = "x" * 10 + "abababcccc"
    assert {"".join(kinds[i] for i in batch) for batch in sampler} == {"xx", "aa", "bb", "cc"}
    assert sampler.batch_size == 2


@pytest.mark.parametrize(("rule", "most"), [(Packed(4096), 0.1), (Padded(4096), 0.5), (Grouped(8), 0.01)])
def test_each_lap_gives_new_neighbours(rule, most):
    """A bucket of `Padded` may have just two rows, so that half of its pairs meet again."""
    sampler = rows(lognormal(np.random.default_rng(0), 20_000), rule)
    row_of = {index: number for number, row in enumerate(sampler) for index in row}
    pairs = [pair for row in sampler for pair in itertools.pairwise(row)]
    assert np.mean([row_of[a] == row_of[b] for a, b in pairs]) < most


def best_fit_decreasing(lengths, budget):
    rooms = []
    for length in sorted(lengths, reverse=True):
        place = bisect.bisect_left(rooms, length)
        bisect.insort(rooms, (rooms.pop(place) if place < len(rooms) else budget) - length)
    return len(rooms)


SHAPES = {
    "lognormal": lambda random, n, top: lognormal(random, n).clip(1, top),
    "uniform": lambda random, n, top: random.integers(1, top + 1, n),
    "bimodal": lambda random, n, top: random.normal(random.choice([0.03, 0.6], n) * top, top / 100),
    "few a row": lambda random, n, top: random.normal(0.37 * top, 0.1 * top, n),
    "all equal": lambda random, n, top: np.full(n, top // 7 + 1),
    "nearly full": lambda random, n, top: random.integers(top - top // 10, top + 1, n),
    "short": lambda random, n, top: random.integers(1, top // 20, n),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("n", "budget"), [(300, 2048), (10_000, 512), (10_000, 16_384), (5000, 2**20)])
def test_packed_fills_within_half_a_point_of_best_fit_decreasing(shape, n, budget):
    lengths = SHAPES[shape](np.random.default_rng(0), n, budget).astype(int).clip(1, budget)
    ours, best = len(rows(lengths, Packed(budget))), best_fit_decreasing(lengths.tolist(), budget)
    assert lengths.sum() / budget * (1 / best - 1 / ours) <= 0.005


@pytest.mark.parametrize(
    ("n", "least", "spread", "rule", "pinned"),
    [
        (20_000, 8, 400, Packed(16_384), 0xA6A3953C),
        (20_000, 8, 400, Packed(1600), 0xE8881B34),
        (20_000, 8, 400, Packed(1024), 0xD946C78C),
        (20_000, 100, 100, Packed(1200), 0x72D7A733),
        (20_000, 8, 400, Packed(2048, max_samples=9), 0x36F9D13D),
        (17_000, 1, 2**19, Packed(2**22), 0xBF3CBD68),
        (20_000, 1000, 1000, Packed(4096), 0xFA303C2F),
        (2000, 30, 3000, Packed(2**16), 0xF8AA5935),
        (300, 30, 3000, Packed(2**14), 0x3875074C),
        (17_000, 1, 60_013, Packed(2**18), 0x5F1BC6FE),
    ],
)
def test_the_plans_of_packed_never_change(n, least, spread, rule, pinned):
    """These are too large for the model, and take each of the ways to make a plan."""
    lap = list(rows(least + np.arange(n) ** 2 * 7919 % 1_000_003 % spread, rule))
    assert zlib.crc32(repr(lap).encode()) == pinned


def test_lengths_too_many_to_plan_apart_still_keep_the_budget(monkeypatch):
    monkeypatch.setattr(packed, "_MOST_LENGTHS", 200)
    lengths = np.random.default_rng(0).integers(1, 30_000, 3000)
    lap = list(rows(lengths, Packed(2**17)))
    assert sorted(flat(lap)) == list(range(3000))
    assert max(lengths[row].sum() for row in lap) <= 2**17


def test_packed_rows_are_full_and_alike_and_padded_rows_waste_little():
    lengths = lognormal(np.random.default_rng(0), 200_000)
    lap = list(rows(lengths, Packed(16_384)))
    assert lengths.sum() / (16_384 * len(lap)) >= 0.995
    squares, sizes = (
        np.array([measure(lengths[row]) for row in lap[: len(lap) // 8 * 8]]).reshape(-1, 8)
        for measure in (lambda row: row @ row, len)
    )
    assert (squares.max(1) / squares.mean(1)).mean() <= 1.36
    assert sizes.sum(1).std() / sizes.sum(1).mean() <= 0.07

    lap = list(rows(lengths, Padded(16_384)))
    assert lengths.sum() / sum(len(row) * lengths[row].max() for row in lap) >= 0.97
    assert lengths.sum() / (16_384 * len(lap)) >= 0.95


def test_packed_fills_rows_under_a_length_curriculum():
    lengths = lognormal(np.random.default_rng(0), 200_000)
    source = Source(
        len(lengths), lengths=lengths, metrics=Metric(lengths, Linear(1, 100, 99), by="percentile")
    )
    sampler = DataSampler(source, batch_size=Packed(16_384), grad_accum_steps=2)
    assert np.mean([lengths[row].sum() for row in sampler]) >= 0.95 * 16_384


@pytest.mark.parametrize("rule", [Packed(4096), Padded(4096)], ids=str)
@pytest.mark.parametrize("weights", [[6, 3, 1], None])
def test_under_a_budget_weights_are_shares_of_tokens(rule, weights):
    random = np.random.default_rng(0)
    parts = [lognormal(random, 20_000), random.integers(2100, 2300, 20_000), random.integers(5, 40, 20_000)]
    sources = [Source(20_000, lengths=each) for each in parts]
    drawn = np.array(flat(take(endless(DataSampler(sources, weights, batch_size=rule)), 200 * 8)))
    tokens = np.bincount(drawn // 20_000, np.concatenate(parts)[drawn])
    wanted = np.array(weights or [each.sum() for each in parts])
    assert abs(tokens / tokens.sum() - wanted / wanted.sum()).max() < 0.005


@pytest.mark.parametrize(
    ("source", "rule", "why"),
    [
        (Source(999, lengths=[1] * 999), Packed(64, max_samples=4), "max_samples stops most batches at 4"),
        (Source(3, lengths=[9] * 3), Packed(64), "tokens for only 0.4 batches"),
        (Source(99, lengths=[33] * 99), Padded(64), "too few of its longer samples fit"),
        (
            Source(96, lengths=[8] * 96, metrics=Metric(range(96), Linear(0, 95, 95))),
            Packed(64),
            "its curriculum cuts it into 96 clusters",
        ),
    ],
)
def test_a_low_fill_gives_a_warning_that_says_why(source, rule, why):
    with pytest.warns(UserWarning, match=f"batches fill only .* of max_tokens.*source '0': .*{why}"):
        DataSampler(source, batch_size=rule)


def test_a_high_fill_gives_none():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(rows([29] * 100, Packed(64))) == 50


@settings(max_examples=30)
@given(n=st.integers(1, 80), size=st.integers(1, 90), window=st.integers(1, 9), seed=st.integers(0, 99))
def test_blocks_give_each_sample_once_from_a_few_blocks_at_a_time(backend, n, size, window, seed):
    job = Job({"a": Data(n, shuffle=Blocks(size, window))}, seed=seed)
    lap, expected = flat(build(job)), Model(job)
    assert lap == flat(expected.draw()[0] for _ in range(n))
    assert sorted(lap) == list(range(n))
    blocks = [index // size for index in lap]
    assert max(len(set(blocks[: i + 1]) & set(blocks[i:])) for i in range(n)) <= window


@pytest.mark.parametrize("n", [100_000, 99_300])
def test_100_shards_through_a_cache_of_8_are_opened_about_once_a_lap(n):
    sampler = DataSampler(Source(n, shuffle=Blocks(1000, 4)), batch_size=100)
    orders = []
    for _ in range(2):
        shards, cache = [index // 1000 for index in flat(sampler)], functools.lru_cache(8)(int)
        orders.append(list(dict.fromkeys(map(cache, shards))))
        assert 100 <= cache.cache_info().misses <= 110
    assert orders[0] != orders[1]
