"""The forms that arguments may take, the message for each bad one, and the limits."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from gpusampler import Blocks, DataSampler, Discrete, Grouped, Linear, Metric, Packed, Padded, Source
from gpusampler.blend import schedule
from gpusampler.samplers import data_arguments
from tests.samplers.support import flat

pytestmark = pytest.mark.filterwarnings("ignore:batches fill only", "ignore:an epoch of")
EASY = Metric([1, 2, 3], Linear(1, 3, 5))


def make(sources, weights=None, batch_size=4, **options):
    return DataSampler(sources, weights, batch_size=batch_size, **options)


def with_lengths(lengths, rule=Packed(8), **options):  # noqa: B008
    return make(Source(len(lengths), lengths=lengths, **options), batch_size=rule)


def split(batch_size):
    return make(Source(4, labels=[0, 1, 2, 3]), None, batch_size, split_batches=True, rank=0, world_size=2)


BAD = {
    "the number of sources must be from 1 to 1,000,000; found 0": lambda: make([]),
    "a source must be a map-style dataset or its length; found str": lambda: make("web"),
    "sources must not be a flat array": lambda: make(np.array([5, 5])),
    "the names of sources must differ as text": lambda: make({1: 4, "1": 4}),
    "the size of a source must be from 0 to 2\\^60; found -1": lambda: make(-1),
    "the sum of the sources' sizes must be from 1 to 2\\^60": lambda: make([2**60, 1]),
    "must not be a list of flat arrays": lambda: make([np.zeros(5)] * 3),
    "exclude of source '0' must be .* a mask of bools; found a 0 or a 1": lambda: make(
        Source(3, exclude=[0, 1, 1])
    ),
    "at least one source must keep a sample": lambda: make(Source(2, exclude=[0, 1])),
    r"exactly the sources as keys; they differ in \['b', 'c'\]": lambda: make(
        {"a": 5, "b": 5}, {"a": 1, "c": 1}
    ),
    "weights must have one entry for each of the 2 sources; found 1": lambda: make([5, 5], [1]),
    "finite and not negative; found -1 for source '1'": lambda: make([5, 5], [1, -1]),
    "finite and not negative; found nan": lambda: make([5, 5], [1, np.nan]),
    "weights at step 3 must have a positive entry": lambda: make([5, 5], Discrete([[1, 1], [0, 0]], [3])),
    "weights must be 0 for source '1', which is empty": lambda: make([5, 0], [1, 1]),
    "weights must be a list.*Discrete.from_function.*continue_from": lambda: make(
        [5, 5], lambda step: [1, 1]
    ),
    "source '1' must have weight 0 while.*it keeps no sample": lambda: make([5, Source(5, ids=[])], [1, 1]),
    "weight 0 while its pool is empty; found 2 at step 3, but its metrics admit no sample until step 4": (
        lambda: make(
            [5, Source(3, metrics=Metric([1, 2, 3], Discrete([0, 3], [4])))], Discrete([[1, 0], [1, 2]], [3])
        )
    ),
    "temperature must be": lambda: make(5, temperature=0),
    "ids of source '0' must be from 0 to 4; found 5 at index 1": lambda: make(Source(5, ids=[0, 5])),
    "exclude of source 'a' must be from 0 to 4; found -1": lambda: make({"a": Source(5, exclude=[-1])}),
    "ids of source '0' must list each sample once; found 1 again": lambda: make(Source(5, ids=[1, 3, 1])),
    "ids must be ints, or a mask of bools": lambda: Source(5, ids=[0.5]),
    "exclude, as a mask, must have one value for each of the 5": lambda: Source(5, exclude=[True]),
    "a source with ids must have at most 2\\^40 samples": lambda: Source(2**40 + 1, ids=[0]),
    "lengths must have one value for each of the 5 samples.*found 2": lambda: Source(5, lengths=[1, 2]),
    "labels must have one value for each of the 5 samples.*found 2": lambda: Source(5, labels=[1, 2]),
    "metric 'difficulty' must have one value for each of the 5": lambda: Source(5, metrics=EASY),
    "must never fall; found 3 and then 2 at step 3.*continue_from, or CurriculumSampler": (
        lambda: Source(3, metrics=Metric([1, 2, 3], Linear(3, 1, 5)))
    ),
    "found a function.*continue_from, or use CurriculumSampler": lambda: Source(1, metrics=Metric([1], abs)),
    "metric 'difficulty' of source '0' must not hold NaN; found nan at index 1": (
        lambda: make(Source(2, metrics=Metric([1, np.nan], Linear(1, 3, 5))))
    ),
    "a metric must not be named 'laps'": lambda: Source(3, metrics={"laps": EASY}),
    "shuffle must be True for a source with metrics": lambda: Source(3, metrics=EASY, shuffle=Blocks(2, 2)),
    "shuffle must be True or False; found 'no'": lambda: Source(3, shuffle="no"),
    "window must be at least 1; found 0": lambda: Blocks(4, 0),
    "batch_size must be from 1 to 268435456; found 0": lambda: make(5, batch_size=Discrete([1, 0], [4])),
    "batch_size must be an int, a Discrete of ints, or a rule": lambda: make(5, batch_size=Packed),
    r"multiple of repeats \(2\); found 3 at step 4": lambda: make(5, None, Discrete([2, 3], [4]), repeats=2),
    "repeats must be left out under Grouped": lambda: make(5, batch_size=Grouped(2), repeats=2),
    "under Packed, source '0' must have lengths": lambda: make(5, batch_size=Packed(8)),
    "under Packed, source '0' must have shuffle=True": lambda: with_lengths([1], shuffle=False),
    "under Grouped, source '0' must have no metrics": lambda: make(Source(3, metrics=EASY), None, Grouped(2)),
    "must be at least 1; found 0 at index 1.*exclude": lambda: with_lengths([1, 0]),
    "must be at least 1; found -2 at index 2.*exclude": lambda: with_lengths([0, 1, -2], exclude=[0]),
    "must be at least 0.001; found 0.0004 at index 1.*exclude": lambda: with_lengths(np.array([1, 0.0004])),
    "must be finite; found inf at index 0": lambda: with_lengths([np.inf]),
    'at most 8 to fit a batch; found 9 at index 1.*too_long="alone" or.*"drop"': lambda: with_lengths([8, 9]),
    "at most 8 to fit a batch; found 9 at index 0": lambda: with_lengths([9], Padded(10, multiple_of=4)),
    "lengths of source '0' must be at most 2\\^28": lambda: with_lengths([2**28 + 1], 1),
    "a number or a flat list of tokens a sample; found dict": lambda: with_lengths([{"input_ids": [1, 2]}]),
    r"a flat list of tokens a sample; found shape \[1, 7\]": lambda: with_lengths([torch.ones(1, 7)]),
    r"lengths must have shape \[n\]": lambda: with_lengths(np.ones((2, 5), int)),
    "max_tokens must be from 1 to 268435456; found 268435457": lambda: Packed(2**28 + 1),
    "rows must be an int, or a Discrete": lambda: Packed(8, rows=Linear(1, 4, 9)),
    "for a warm-up, give Packed a Discrete of rows": lambda: Packed(Discrete([8, 16], [4])),
    "max_samples must be at least 1; found 0": lambda: Packed(8, max_samples=0),
    "too_long must be .*; found 'cut'": lambda: Padded(8, too_long="cut"),
    "multiple_of must be from 1 to 8; found 9": lambda: Padded(8, multiple_of=9),
    r"size \* groups must be from 1 to 268435456": lambda: Grouped(2**14, 2**15),
    "source '0' must keep at least 3 labels for a batch; found 2": lambda: make(
        Source(4, labels=[1, 2, 3, 1], exclude=[2]), None, Grouped(1, 3, distinct=True)
    ),
    "at least 3 samples, each its own label, for a batch; found 2": lambda: make(
        2, None, Grouped(1, 3, distinct=True)
    ),
    "equal_labels needs distinct=True": lambda: Grouped(2, equal_labels=True),
    "size must be an int with distinct, or with groups above 1": lambda: Grouped({1: 2}, 2),
    "size of every label; found an empty dict": lambda: Grouped({}),
    r"size\['a'\] must be at least 1; found 0": lambda: Grouped({"a": 0}),
    "must have labels, since size is a dict": lambda: make(4, None, Grouped({0: 2})),
    "every label; 'b', of source '0', has none": lambda: make(
        Source(2, labels=["a", "b"]), None, Grouped({"a": 2})
    ),
    "every label; -7, of source '0', has none": lambda: make(
        Source(2, labels=[4, -7]), None, Grouped({4: 2})
    ),
    "every label; 1.5, of source '0', has none": lambda: make(
        Source(2, labels=[0.5, 1.5]), None, Grouped({0.5: 2})
    ),
    r"every label; \(4, 3\), of source '0', has none": lambda: make(
        Source(2, labels=[(3, 4), (4, 3)]), None, Grouped({(3, 4): 2})
    ),
    "split evenly among the 2 ranks; found a batch_size of 3 at step 5": lambda: split(Discrete([4, 3], [5])),
    "split evenly among the 2 ranks; found a batch_size of 9": lambda: split(Grouped(3, 3, distinct=True)),
    "split evenly among the 2 ranks; found a batch_size of 5": lambda: split(Grouped({0: 2, 1: 5})),
    "rows must be from 1 to 268435456; found 0": lambda: Packed(8, rows=Discrete([1, 0], [3])),
    "max_tokens must be at least 0.001": lambda: Packed(0.0004),
    "max_tokens must be at most 268,435 unless it and all lengths are whole": lambda: with_lengths(
        [0.5], Packed(10**6)
    ),
    r"at most 2\.5 to fit a batch; found 2\.501 at index 1": lambda: with_lengths([2.5, 2.501], Packed(2.5)),
    "index must be from 0 to 4; found 5": lambda: make(5).steps_of(5, 3),
    "step must be from 0 to 2\\^60 - 1": lambda: make(5).batch_at(2**60),
    "at most 2\\^34 samples.*Split it": lambda: make(Source(2**35, shuffle=False)).continue_from(
        make(2**35), 1
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_gets_a_message_that_names_the_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message]()


def test_too_many_sources_or_changes_are_refused(monkeypatch):
    monkeypatch.setattr(data_arguments, "MAX_SOURCES", 3)
    monkeypatch.setattr(schedule, "MAX_WEIGHTS", 5)
    with pytest.raises(ValueError, match="number of sources must be from 1 to 3; found 4"):
        make([1] * 4)
    with pytest.raises(ValueError, match="times the sources must be at most 5; found 2 times 3"):
        make([1] * 3, Discrete([[1, 1, 1], [1, 1, 2]], [1]))
    with pytest.raises(ValueError, match=r"each change of a pool is one.*found 3 times 2"):
        make([Source(3, lengths=[1] * 3, metrics=EASY)] * 2, batch_size=Packed(1))


@pytest.mark.slow
def test_too_many_changes_of_a_pool_are_refused():
    with pytest.raises(ValueError, match="change its pool at most 65,000 times; found 65,001"):
        make(Source(65_001, metrics=Metric(np.arange(65_001), Linear(0, 65_000, 65_000, increment=1))))


def test_the_largest_sources_are_drawn_grown_and_resumed_far_ahead(backend):
    old = make([2**59, 2**58], [1, 1], 1000)
    new, resumed = (make([2**59, 2**59], [1, 3], 1000) for _ in range(2))
    new.continue_from(old, 10**14).seek(10**15)
    resumed.load_state_dict(new.state_dict())
    batch = next(iter(resumed))
    assert batch == new.batch_at(10**15).tolist()
    assert (len(set(batch)), sum(index < 2**59 for index in batch)) == (1000, 250)
    assert 2**59 + 2**58 < max(batch) < 2**60


def test_sources_and_weights_may_be_given_in_many_ways():
    expected = list(make({"0": Source(6), "1": Source(9)}, {"1": 1, "0": 2}))
    for sources, weights in [
        ([6, 9], [2, 1]),
        ((range(6), Source(list("abcdefghi"))), np.array([1.0, 0.5])),
        ({0: np.int64(6), 1: torch.zeros(9, 2)}, pd.Series({1: 10, 0: 20})),
        ([6, 9], Discrete([[2, 1], {"0": 4, "1": 2}], [1])),
    ]:
        assert list(make(sources, weights)) == expected
    assert list(make(6)) == list(make([6])) == list(make({"0": 6})) != list(make({"web": 6}))


def test_samples_may_be_chosen_in_many_ways(backend):
    mask, expected = np.arange(9) % 2 == 0, list(make(Source(9, ids=[0, 2, 4, 6, 8])))
    for options in [
        {"ids": mask},
        {"ids": range(8, -1, -2)},
        {"ids": np.array([8, 0, 4, 2, 6], np.uint64)},
        {"exclude": torch.from_numpy(~mask)},
        {"exclude": {1, 3, 5, 7}},
        {"ids": [0, 1, 2, 4, 6, 8], "exclude": [1, 1, 3]},
    ]:
        assert list(make(Source(9, **options))) == expected


def test_an_unshuffled_source_keeps_its_order_across_ranks_and_repeats(backend):
    source = Source(9, ids=[7, 2, 8, 0, 3], exclude=[8], shuffle=False)
    ranks = [make(source, batch_size=3, repeats=2, rank=rank, world_size=2) for rank in range(2)]
    assert [list(each) for each in ranks] == [[[7, 7, 2], [3, 3, 7]], [[2, 0, 0], [7, 2, 2]]]


def test_the_values_of_dropped_samples_are_not_checked(backend):
    metric = Metric([1, np.nan, 2], Discrete([50, 100], [9]), by="percentile")
    assert list(with_lengths([8, np.nan, 8], metrics=metric, exclude=[1])) == [[0], [0]]


def test_labels_without_grouped_get_a_warning():
    with pytest.warns(UserWarning, match="labels of source '0' have no effect without Grouped"):
        assert list(make(Source(5, labels=[1, 2, 1, 2, 1]))) == list(make(5))


def test_arrays_are_read_only_when_the_sampler_is_built(backend):
    def build():
        return with_lengths(lengths, exclude=exclude, metrics=Metric(values, Linear(10, 49, 5)))

    lengths, values, exclude = np.arange(50) % 7 + 1, np.arange(50), np.array([1, 2])
    expected, sampler = list(build()), build()
    lengths[:], values[:], exclude[:] = 1, 0, 7
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler) == expected


TOKENS = [[0] * (i * 5 % 7 + 1) for i in range(40)]
LENGTHS = list(map(len, TOKENS))


def test_a_column_of_lists_means_their_lengths():
    for column in [
        TOKENS,
        list(map(torch.tensor, TOKENS)),
        pd.Series(TOKENS, index=range(40, 0, -1)),
        pa.array([[9], *TOKENS])[1:],
        pa.chunked_array([TOKENS[:7], TOKENS[7:]], pa.large_list(pa.int32())),
        pa.array(LENGTHS),
        np.array(LENGTHS, np.float32)[:, None],
    ]:
        assert list(with_lengths(column)) == list(with_lengths(LENGTHS))


@pytest.mark.slow
def test_so_does_a_hugging_face_column_after_select_and_shuffle():
    whole = pytest.importorskip("datasets").Dataset.from_dict({"input_ids": TOKENS, "length": LENGTHS})
    mixed = whole.select(range(39, 5, -2)).shuffle(seed=0)
    cut = whole.with_transform(lambda rows: {key: [[0]] * len(column) for key, column in rows.items()})
    for dataset in (whole, whole.select(range(5, 20)), mixed, mixed.with_format("torch"), cut):
        expected = list(with_lengths([len(row["input_ids"]) for row in dataset]))
        for name in ("input_ids", "length"):
            assert list(make(Source(dataset, lengths=dataset[name]), batch_size=Packed(8))) == expected
    with pytest.raises(TypeError, match=r"lengths must hold a number or a flat list.*found dict"):
        Source(whole, lengths=whole)


def test_indices_address_the_concatenation_of_the_sources():
    assert sorted(flat(make([Source(4, ids=[1]), 0, Source(5, exclude=[0, 1])]))) == [1, 6, 7, 8]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_real_lengths_are_never_written_to_and_may_be_read_in_inference_mode(backend, dtype):
    lengths = np.array([2.5, np.nan, 5.5], dtype)
    with torch.inference_mode():
        assert sorted(flat(with_lengths(lengths, exclude=[1]))) == [0, 2]
    assert np.array_equal(lengths, [2.5, np.nan, 5.5], equal_nan=True)


def test_a_state_inside_an_exact_epoch_says_where_other_arguments_can_take_over():
    (old := make(20, exact_epochs=True)).seek(2)
    with pytest.raises(
        ValueError, match="train to step 5 under the old ones, where its epoch ends, and then use"
    ):
        make(20, batch_size=5, exact_epochs=True).load_state_dict(old.state_dict())
