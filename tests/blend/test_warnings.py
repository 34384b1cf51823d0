"""Each warning of a DataSampler fires once, with its figure and remedy, and not beside its threshold."""

import functools
import warnings

import numpy as np
import pytest

from gpusampler import Blocks, DataSampler, Discrete, Grouped, Linear, Metric, Packed, Padded, Source
from tests.blend.support import endless
from tests.samplers.support import flat, take


def told(make):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make()
    assert all(each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught]


def blend(sources, weights=None, batch_size=1, **options):
    return DataSampler(sources, weights, batch_size=batch_size, **options)


def lossy(long, how):
    return blend(Source(101, lengths=[10] * 100 + [long]), None, Packed(10, too_long=how))


def labelled(counts, rule, **options):
    return blend(Source(sum(counts), labels=np.repeat(range(len(counts)), counts)), None, rule, **options)


def small_source(weights, start=1, increment=2):
    ramp = Metric(range(200), Linear(start, 100, 50, increment=increment), by="percentile")
    return blend(
        [Source(8000, lengths=[8] * 8000), Source(200, lengths=[8] * 200, metrics=ramp)], weights, Packed(64)
    )


def sharded(**options):
    return blend(Source(1000, shuffle=Blocks(10, 2), **options))


def grown(more):
    labels = np.arange(40 + more) % 2
    old = blend(Source(40, labels=labels[:40]), None, Grouped(4))
    return blend(Source(len(labels), labels=labels), None, Grouped(4)).continue_from(old, 3)


def taken_over(size, epoch):
    blend(size, None, 10).continue_from(blend(100, None, 10), 10).set_epoch(epoch)


def tiny_beside_large(balance):
    sources = [Source(size, lengths=[1] * size) for size in (1000, 20)]
    return blend(sources, [1, 1], 8, balance=balance)


# What must warn, the nearest thing that must not, and the message.
CASES = {
    "epoch": (
        lambda: blend(100, None, 53),
        lambda: (blend(100, None, 35), blend(100, [1], 53), blend(100, None, 53, exact_epochs=True)),
        "an epoch of 2 whole steps shows 6% more than the data.*exact_epochs=True",
    ),
    "epoch under a ramp": (
        lambda: blend(100, None, Discrete([10, 20], [5])),
        lambda: blend(100, None, Discrete([10, 20], [5]), steps_per_epoch=7),
        "shows 50% more than the data.*Use smaller steps, or choose steps_per_epoch",
    ),
    "fill": (
        lambda: small_source([1, 1]),
        lambda: (small_source([99, 1]), small_source([1, 1], start=20, increment=20)),
        "batches fill only 63% of max_tokens before step 50.*source '1': its curriculum cuts it into 50 "
        "clusters",
    ),
    "drop": (lambda: lossy(11, "drop"), lambda: lossy(10, "drop"), r'too_long="drop" loses 1.1% .*Pieces'),
    "alone": (
        lambda: lossy(21, "alone"),
        lambda: lossy(20, "alone"),
        r'too_long="alone" loses 1.1% .*Pieces',
    ),
    "all dropped": (
        lambda: blend([Source(1, lengths=[n]) for n in (8, 9)], None, Padded(8, too_long="drop")),
        lambda: blend([Source(1, lengths=[8])] * 2, None, Padded(8, too_long="drop")),
        "loses 100.0% of the tokens of source '1'",
    ),
    "filler": (
        lambda: labelled([20, 2], Grouped(5)),
        lambda: labelled([20, 3], Grouped(6)),
        "1 labels of source '0' .* up to 3 times in one. Lower size",
    ),
    "filler under distinct": (
        lambda: labelled([1, 3, 3, 3], Grouped(3, 2, distinct=True)),
        lambda: labelled([2, 3, 3, 3], Grouped(3, 2, distinct=True)),
        "up to 3 times",
    ),
    "filler after growth": (
        lambda: grown(2),
        lambda: grown(4),
        "the lap that was taken over, 2 labels .* 4 times",
    ),
    "one label twice": (
        lambda: labelled([40] * 100, Grouped(4, 8)),
        lambda: (labelled([40] * 100, Grouped(4, 4)), blend([4000, 4000], None, Grouped(4, 8))),
        "about 22% of the batches will have two groups of one label.*distinct=True",
    ),
    "no labels": (
        lambda: blend(32, None, Grouped(4, 8)),
        lambda: blend([16, 16], None, Grouped(4)),
        "the only source has no labels",
    ),
    "a large label": (
        lambda: labelled([7, 1, 1, 1], Grouped(1, 2, distinct=True)),
        lambda: labelled([3, 1, 1, 1], Grouped(1, 2, distinct=True)),
        "1 labels of source '0' have more groups than a lap has batches.* shows 60% of the groups",
    ),
    "classes as sources": (
        lambda: blend([40] * 128, None, Grouped(4, 16), grad_accum_steps=8),
        lambda: blend([40] * 32, None, Grouped(4, 16)),
        "about 128 sources take turns in a fixed order, 16 to a batch.*equal_labels=True",
    ),
    "many sources": (
        lambda: blend([8] * 20, Discrete([[1] + [0] * 19, [1] * 20], [5]), 4),
        lambda: (blend([8] * 20, None, 4, grad_accum_steps=4), blend([8] * 20, [100] + [1] * 19, 4)),
        "about 20 sources .* 4 to a step",
    ),
    "shards": (
        lambda: sharded(exclude=[3]),
        lambda: (sharded(exclude=range(20, 50)), sharded(ids=range(995)), sharded(exclude=[990])),
        "move 99% of the blocks of source '0' off its shards of 10.*whole shards",
    ),
    "set_epoch": (
        lambda: taken_over(150, 1),
        lambda: (taken_over(150, 0), taken_over(100, 1)),
        r"set_epoch\(1\) goes to step 15, but this sampler took over at step 10.*sampler.epoch",
    ),
    "a lap within a stretch": (
        lambda: tiny_beside_large(6),
        lambda: tiny_beside_large(5),
        "source '1' goes through its pool 1.2 times in a stretch of 6 steps.*Lower balance",
    ),
    "set_epoch first": (
        lambda: (new := blend(50, None, 10)).set_epoch(7) or new.continue_from(blend(50, None, 10), 25),
        lambda: (new := blend(50, None, 10)).set_epoch(5) or new.continue_from(blend(50, None, 10), 25),
        r"set_epoch\(7\) goes to step 35, but this sampler took over at step 25",
    ),
    "nothing to even out": (
        lambda: blend(Source(8, lengths=[4] * 8), None, Packed(8), balance=1, rank=0, world_size=2),
        lambda: blend(Source(8, lengths=[4] * 8), None, Packed(8, rows=2), balance=1, rank=0, world_size=2),
        "balance=1 .* changes nothing. Use it with grad_accum_steps",
    ),
    "many sources alike": (
        lambda: blend([Source(n, labels=[0] + [1] * (n - 1)) for n in (4, 7, 10)], None, Grouped(3)),
        lambda: blend([Source(n, labels=[0] + [1] * (n - 1)) for n in (4, 7, 10)], None, Grouped(2)),
        "1 labels of source '0' .* So it is with 2 more of the sources",
    ),
    "distinct without labels": (
        lambda: blend(8, None, Grouped(2, 4, distinct=True)),
        lambda: blend(8, None, Grouped(1, 4, distinct=True)),
        "each group is 2 copies of one sample. Give it labels",
    ),
    "distinct taken over": (
        lambda: blend(16, None, Grouped(1, 8, distinct=True)).continue_from(
            blend(16, None, Grouped(1, 4, distinct=True)), 3
        ),
        lambda: blend(16, None, Grouped(1, 8, distinct=True)).continue_from(
            blend(16, None, Grouped(1, 4, distinct=True)), 4
        ),
        "source '0' begins a new lap at the takeover",
    ),
    "one label twice across the ranks": (
        lambda: labelled([40] * 100, Grouped(4, 8), split_batches=True, rank=0, world_size=8),
        lambda: labelled([40] * 100, Grouped(4, 1), rank=0, world_size=8),
        "about 22% of the batches",
    ),
    "fill under multiple_of": (
        lambda: blend(Source(640, lengths=[40] * 640), None, Padded(640, multiple_of=64)),
        lambda: blend(Source(640, lengths=[40] * 640), None, Padded(640, multiple_of=8)),
        "fill only 62% .*, or a lower multiple_of",
    ),
    "a filled step": (
        lambda: take(endless(blend(5, None, 1, grad_accum_steps=3, exact_epochs=True)), 20),
        lambda: list(blend(7, None, 2, grad_accum_steps=3, exact_epochs=True)),
        "fewer samples than its 3 batches",
    ),
    "exact epochs within a lap": (
        lambda: blend(20, None, 4, exact_epochs=True).continue_from(blend(20, None, 4), 3),
        lambda: blend(20, None, 4, exact_epochs=True).continue_from(blend(20, None, 4), 5),
        "exact_epochs begins a whole epoch at the takeover",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_warns_once_and_not_beside_the_threshold(backend, name):
    loud, quiet, message = CASES[name]
    with pytest.warns(UserWarning, match=message) as caught:
        loud()
    assert len(caught) == 1
    assert told(quiet) == []


def test_a_warning_points_at_the_users_line():
    assert len(told(functools.partial(blend, 100, None, 53))) == len(told(lambda: taken_over(150, 1))) == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_figures_are_those_of_the_run():
    sampler = small_source([1, 1])
    assert len(flat(take(endless(sampler), 50))) / (50 * 8) == pytest.approx(0.63, abs=0.02)
    batches = np.array(take(endless(labelled([40] * 100, Grouped(4, 8))), 2000))[:, ::4] // 40
    assert np.mean([len(set(batch)) < 8 for batch in batches]) == pytest.approx(0.22, abs=0.025)
