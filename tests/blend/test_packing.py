"""The plan of `Packed`, its rows and `mix_lengths`, and lengths in seconds."""

from collections import Counter
from random import Random

import numpy as np
import pytest

from gpusampler import DataSampler, Discrete, Packed, Padded, Pieces, Source, TokenFiles, Windows
from tests.blend.model import Data, Job, Model, packed
from tests.blend.support import build, endless, saved, steps
from tests.samplers.support import flat, take

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LENGTHS = np.arange(300) * 37 % 23 + 1


def make(rule, lengths=LENGTHS, **options):
    return DataSampler(Source(len(lengths), lengths=lengths), batch_size=rule, **options)


def check_plan(rule, lengths):
    job = Job({"a": Data(len(lengths), lengths=lengths)}, batch_size=rule)
    lap, model = list(build(job)), Model(job)
    assert lap == flat(model.draw() for _ in lap), (rule, lengths)
    return packed.plan(rule, sorted(lengths))[0]


def test_full_rows_are_sorted_by_their_tokens_too():
    check_plan(Packed(60, max_samples=2), [1, 1, 1, 1, 1, 1, 2, 3, 3, 3])


@pytest.mark.slow
def test_every_way_to_make_a_plan_equals_the_model():
    random, ways = Random(0), Counter()
    for _ in range(150):
        top = random.choice([3, 12, 40, 300])
        least, count = random.choice([1, top // 2]), random.choice([2, 5, 10, 30, 80])
        options = {"max_samples": random.choice([None, None, 2, 3, 9]), "mix_lengths": random.random() < 0.3}
        rule = Packed(int(top * random.choice([1, 1.3, 2, 5, 20])), **options)
        ways[check_plan(rule, [random.randint(least, top) for _ in range(count)])] += 1
    assert ways.keys() == {"dealt", "searched", "dealt again", "best fit", "coarser"}


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "top"), [(50, 40), (64, 30), (90, 50)])
def test_so_does_the_search_for_rows_where_one_in_250_is_several(budget, top):
    lengths = (8 + np.arange(1500) ** 2 * 7919 % 1_000_003 % (top - 7)).tolist()
    rule = Packed(budget, mix_lengths=True)
    way, _, patterns = packed.plan(rule, sorted(lengths))
    assert (way, len(make(rule, lengths))) == ("searched", sum(each.rows for each in patterns))


def test_a_batch_is_so_many_rows_and_they_may_warm_up(backend):
    single = take(endless(make(Packed(48))), 60)
    assert (
        make(Packed(48, rows=3)).batch_at(1).tolist()
        == make(Packed(48), grad_accum_steps=3).batch_at(1).tolist()
    )
    start = 0
    for batch, rows in zip(
        make(Packed(48, rows=Discrete([1, 2, 5], [2, 4]))), [1, 1, 2, 2, 5, 5], strict=False
    ):
        own = single[start : start + rows]
        assert batch in [flat(own[turn:] + own[:turn]) for turn in range(rows)]
        start += rows


def test_mix_lengths_keeps_rows_alike_where_best_fit_sorts_them():
    lengths = np.random.default_rng(0).lognormal(5, 0.5, 4000).astype(int).clip(1, 900)
    plain, mixed = (list(make(Packed(1500, mix_lengths=mix), lengths)) for mix in (False, True))
    assert sorted(flat(mixed)) == list(range(4000))
    assert max(lengths[row].sum() for row in mixed) <= 1500
    assert np.std(list(map(len, mixed))) < np.std(list(map(len, plain))) / 3
    assert len(plain) <= len(mixed) < 1.05 * len(plain)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rule", [Packed, Padded])
def test_seconds_that_fit_exactly_fit(backend, rule, dtype):
    """As floats, 0.1 + 0.1 + 0.1 is above 0.3."""
    sampler = make(rule(0.3), np.full(12, 0.1, dtype))
    assert [len(batch) for batch in sampler] == [3] * 4
    assert (sampler.stats(0)["tokens"], sampler.stats(0)["0/tokens"]) == (0.3, 0.3)


@pytest.mark.parametrize(
    ("real", "whole"),
    [
        (Packed(4.8), Packed(4800)),
        (Padded(5), Padded(5000)),
        (Padded(6, multiple_of=2), Padded(6000, multiple_of=2000)),
    ],
    ids=str,
)
def test_seconds_give_the_batches_of_their_thousandths(real, whole):
    assert steps(make(real, LENGTHS / 10), 0, 9) == steps(make(whole, LENGTHS * 100), 0, 9)
    assert make(real, LENGTHS / 10).stats(3)["tokens"] == make(whole, LENGTHS * 100).stats(3)["tokens"] / 1000


def test_a_budget_is_rounded_as_the_lengths_are():
    """As a float, 1.001 * 1000 is below 1001."""
    assert [len(batch) for batch in make(Packed(1.001), [0.5, 0.501])] == [2]
    assert make(Packed(2), [1.001]).stats(0)["tokens"] == 1.001


def test_whole_numbers_count_the_same_as_floats_and_a_dropped_fraction_does_not_count():
    lengths = np.append(LENGTHS, 0.5)
    floats = DataSampler(Source(301, lengths=lengths, exclude=[300]), batch_size=Packed(48.0))
    assert list(floats) == list(make(Packed(48)))
    assert saved(floats)["rule"] == saved(make(Packed(48)))["rule"]


def test_tokens_after_the_last_old_window_count_as_unseen():
    old = DataSampler(Windows([[0] * 35], 4), batch_size=1)
    (unseen,) = set(range(8)) - set(flat(take(old, 7)))
    new = DataSampler(Windows([[0] * 35], 1), batch_size=7).continue_from(old)
    assert unseen != 7
    assert sorted(new.batch_at(7).tolist()) == [*range(4 * unseen, 4 * unseen + 4), 32, 33, 34]


DOCUMENTS = [list(range(length)) for length in LENGTHS]


@pytest.mark.parametrize("options", [{"batch_size": Packed(30)}, {"batch_size": 4, "balance": 2}], ids=str)
def test_a_cut_gives_its_own_lengths(backend, options):
    for cut in (Windows(DOCUMENTS[:40], 7), Pieces(DOCUMENTS[:40], 7)):
        listed = Source(len(cut), lengths=[len(sample["input_ids"]) for sample in cut])
        sampler, expected = DataSampler(cut, **options), DataSampler(listed, **options)
        assert (list(sampler), sampler.stats(3)) == (list(expected), expected.stats(3))


@pytest.mark.parametrize("options", [{"batch_size": Packed(20)}, {"batch_size": 4, "balance": 1}], ids=str)
def test_windows_keep_nothing_for_a_sample(stand_in, tmp_path, options):
    """The device has no room for one byte a window."""
    stand_in(capacity=2**20)
    with open(tmp_path / "zeros.bin", "wb") as file:
        file.truncate(2**24)
    windows = Windows(TokenFiles(file.name, dtype="uint16", eos=0), 4)
    sampler = DataSampler(windows, device="cuda:0", **options)
    batch = sampler.batch_at(10**9).tolist()
    assert len(set(batch)) >= 4
    assert 2**16 < max(batch) < len(windows) == 2**21
