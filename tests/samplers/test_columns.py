"""Lengths, metrics, labels and weights, in the columns of every library, with and without missing cells."""

import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from gpusampler import (
    CurriculumSampler,
    DataSampler,
    Discrete,
    DistributedRandomSampler,
    Grouped,
    Metric,
    MixtureSampler,
    Packed,
    PrioritySampler,
    Source,
)
from gpusampler.arrays import as_column, as_labels, as_lengths

pytestmark = pytest.mark.filterwarnings("error")
HALF = Discrete([50, 100], [3])


def dataset_column(cells):
    """The cells as a column of a Hugging Face dataset that has selected them from among others."""
    data = pytest.importorskip("datasets").Dataset.from_dict({"x": [*cells[::-1], *cells]})
    return data.select(range(len(cells) - 1, -1, -1))["x"]


def objects(cells):
    return np.fromiter(cells, object, len(cells))


HOLDERS = {
    "list": list,
    "objects": objects,
    "Series": pd.Series,
    "Series of objects": lambda cells: pd.Series(objects(cells)).fillna(np.nan),
    "Series of Arrow": lambda cells: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(cells))),
    "Arrow": lambda cells: pa.array([cells[0], *cells])[1:],
    "Arrow chunks": lambda cells: pa.chunked_array([cells[:2], [], cells[2:]], pa.array(cells).type),
    "Hugging Face": pytest.param(dataset_column, marks=pytest.mark.slow),
}
holders = pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
NAMES = ["é", "b", "Z", "b", "\U0001f600", "\uff5e", "", "Z"]
PAIRS = [(10, 2), (9, 30), (10, 1), (9, 30), (-1, 5)]
USES = {
    "lengths": ([3, 1, 4, 1, 5, 2], lambda x: {"lengths": x}, Packed(6)),
    "tokens": ([[7] * n for n in (3, 1, 4, 1, 5, 2)], lambda x: {"lengths": x}, Packed(6)),
    "metric": ([3, 1, 4, 1, 5, 2], lambda x: {"metrics": Metric(x, HALF, by="percentile")}, 2),
    "numbers": ([3, 1, 1, 1, 3, 3], lambda x: {"labels": x}, Grouped(2)),
    "names": (list("baaabb"), lambda x: {"labels": x}, Grouped(2)),
    "pairs": ([[int(x), 1] for x in "211122"], lambda x: {"labels": x}, Grouped(2)),
}


@holders
def test_only_an_excluded_sample_may_be_missing(hold):
    for cells, use, rule in USES.values():

        def batches(column, use=use, rule=rule, **options):
            return list(DataSampler(Source(6, **use(column), **options), batch_size=rule, steps_per_epoch=9))

        gaps = hold([None, cells[1], cells[2], None, *cells[4:]])
        assert (
            batches(gaps, exclude=[0, 3]) == batches(gaps, ids=[1, 2, 4, 5]) == batches(cells, exclude=[0, 3])
        )
        with pytest.raises(ValueError, match=r"of source '0' must have a value.*1 missing.*at index 3"):
            batches(gaps, exclude=[0])


@pytest.mark.parametrize(
    "column",
    [np.ma.array([1, 2, 3], mask=[0, 1, 0]), pd.array([1, None, 3], "UInt8"), pa.array([True, None, True])],
)
def test_samplers_that_exclude_nothing_refuse_a_missing_value(column):
    for name, build in [
        ("metric 'difficulty'", lambda: CurriculumSampler(Metric(column, HALF), batch_size=1)),
        ("weights", lambda: DistributedRandomSampler(3, weights=column)),
        ("weights", lambda: PrioritySampler(column, batch_size=1)),
        ("labels", lambda: MixtureSampler.from_labels(column, batch_size=1)),
        ("ids", lambda: Source(3, ids=column)),
    ]:
        with pytest.raises(ValueError, match=f"{name} must have a value.*at index 1"):
            build()


def test_large_ints_beside_a_missing_one_stay_exact():
    for column in [2**62 + 1, None], pa.array([2**62 + 1, None]), pd.Series([2**62 + 1, None], dtype="Int64"):
        assert as_column("x", column).data.tolist() == [2**62 + 1, 0]


@holders
def test_lengths_may_be_seconds(hold):
    assert as_lengths(hold([0.1, 2.5, 7.0])).data.tolist() == [0.1, 2.5, 7.0]


@holders
@pytest.mark.parametrize("row", [[[7] * 100], ["a", "b"], [{"role": "user"}], {"input_ids": [1]}], ids=str)
def test_only_flat_lists_of_numbers_are_tokens(hold, row):
    with pytest.raises(TypeError, match="lengths must hold a number or a flat list of tokens"):
        as_lengths(hold([row] * 3))


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("lengths", [[1], [[1, 2]], [2]]),
        ("lengths", [[1], 2, [3]]),
        ("lengths", [2, [1], [3]]),
        ("lengths", [[1], "ab", [3]]),
        ("lengths", ["a", "b", "c"]),
        ("lengths", pa.array(["a", "b", "c"])),
        ("lengths", pa.table({"a": [1, 2, 3], "b": [1, 2, 3]})),
        ("lengths", pd.DataFrame({"a": [[1], [1, 2], [1]]})),
        ("lengths", {"a": [1], "b": [1], "c": [1]}),
        ("labels", ["a", 1, "b"]),
        ("labels", [1, "a", "b"]),
        ("labels", [(1, 2), (1, 2, 3), (1, 2)]),
        ("labels", [(1, 2), (1, np.nan), (1, 2)]),
        ("labels", [(1, 2), 3, (1, 2)]),
        ("labels", [((1, 2), 3)] * 3),
        ("labels", [{"a": 1}] * 3),
        ("labels", pa.array([[1, 2], [1], [1, 2]])),
        ("labels", pa.array([[1, 2], [1, None], [1, 2]])),
        ("labels", np.ones((3, 2, 2))),
        ("labels", torch.ones(3, 2, 2)),
        ("labels", 3),
    ],
)
def test_a_refusal_names_the_argument(name, column):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        Source(3, **{name: column})


def check_numbering(column, cells):
    labels = as_labels(column)
    names = sorted(set(cells))
    assert list(labels.names) == names
    assert labels.array.data.tolist() == [names.index(cell) for cell in cells]
    assert [labels.number_of(cell) for cell in cells] == labels.array.data.tolist()
    assert [labels.number_of(stranger) for stranger in ("absent", (10, 3), (99, 0), 0, None)] == [None] * 5


@holders
def test_labels_are_numbered_in_sorted_order(hold):
    check_numbering(hold(NAMES), NAMES)
    check_numbering(hold(list(map(list, PAIRS))), PAIRS)


def test_so_are_categories_and_the_rows_of_arrays():
    unused = ["unused", *dict.fromkeys(NAMES)]
    for column in (
        np.array(NAMES),
        np.array(NAMES)[:, None],
        pd.DataFrame({"language": NAMES}),
        pd.Series(NAMES, index=range(9, 1, -1), dtype="string"),
        pd.Categorical(NAMES, unused),
        pd.Series(pd.Categorical(NAMES, unused, ordered=True)),
        pa.array(pd.Categorical(NAMES, unused)),
        pa.chunked_array([pa.array(part).dictionary_encode() for part in (NAMES[:3], NAMES[3:])]),
        pa.array(NAMES, pa.large_string()),
    ):
        check_numbering(column, NAMES)
    for column in (
        PAIRS,
        np.array(PAIRS),
        torch.tensor(PAIRS),
        torch.tensor(PAIRS, dtype=torch.bfloat16),
        list(torch.tensor(PAIRS)),
        pd.DataFrame(PAIRS),
        pa.table(pd.DataFrame(PAIRS, columns=["height", "width"])),
        pa.array(PAIRS, pa.list_(pa.int16(), 2)),
    ):
        check_numbering(column, PAIRS)
    mixed = [("en", 2), ("de", 10), ("en", 1)]
    check_numbering(mixed, mixed)
    check_numbering(pd.DataFrame(mixed), mixed)


def test_numbers_are_their_own_labels():
    for column in [7, 3], [[7], [3]], pd.Categorical([7, 3]), pa.array([7, 3]).dictionary_encode():
        labels = as_labels(column)
        assert (labels.array.data.tolist(), labels.number_of(np.int8(7))) == ([7, 3], 7)
        assert labels.number_of("7") is None
    labels = as_labels(np.float32([0.1]))
    assert labels.number_of(0.1) == labels.array.data.item()


def test_a_state_does_not_depend_on_how_names_were_numbered():
    named, numbered = (Source(4, labels=each) for each in (list("baab"), [1, 0, 0, 1]))
    assert DataSampler(named, batch_size=Grouped(2)).state_dict() == (
        DataSampler(numbered, batch_size=Grouped(2)).state_dict()
    )


def test_a_series_that_was_sorted_by_value_gets_a_warning():
    series = pd.Series([5, 1, None, 3, 8, 2])
    for name, read in [
        ("lengths", as_lengths),
        ("labels", as_labels),
        ("values", lambda column: Metric(column, HALF)),
        ("weights", lambda column: PrioritySampler(column.fillna(0), batch_size=1)),
    ]:
        for column in series.fillna(4).sort_values(), series.sort_values(ascending=False):
            with pytest.warns(UserWarning, match=f"index of {name} shows that it was sorted.*sort_index"):
                read(column)
            read(column.reset_index(drop=True))
        read(series.iloc[[3, 0, 5, 1, 4, 2]])


N = 50_000


def objects_made(read, column):
    """Return the bytes that Python and NumPy allocate at the peak, for each sample."""
    read(column)
    tracemalloc.start()
    try:
        read(column)
        return tracemalloc.get_traced_memory()[1] / N
    finally:
        tracemalloc.stop()


def test_no_object_is_made_for_each_sample():
    numbers, names = np.arange(N) + 1000, np.array(["label a", "label b"] * (N // 2))
    assert objects_made(as_lengths, numbers.tolist()) > 7  # so the measure sees what it is meant to
    for column in torch.tensor(numbers), pd.Series(numbers, dtype="Int64"), pa.array(numbers):
        assert objects_made(as_lengths, column) < 4
        assert objects_made(as_labels, column) < 4
    for column in (
        pa.array(names),
        pd.Series(names, dtype="category"),
        pd.Series(names, dtype="string[pyarrow]"),
    ):
        assert objects_made(as_labels, column) < 30


@pytest.mark.slow
def test_a_hugging_face_column_is_read_through_arrow_and_never_rounded():
    scores = np.random.default_rng(0).random(N)
    table = {
        "score": scores,
        "short": np.float32(scores),
        "meta": pa.StructArray.from_arrays([scores], ["score"]),
    }
    data = pytest.importorskip("datasets").Dataset(pa.table(table))
    backwards = data.select(range(N - 1, -1, -1))
    for column, expected in [
        (data["score"], scores),
        (data["short"], np.float32(scores).astype(float)),
        (data.with_format("torch")["score"], scores),
        (backwards["meta"]["score"], scores[::-1]),
    ]:
        found = as_column("values", column).data.numpy()
        assert (found.dtype, found.tolist()) == (np.float64, expected.tolist())
        assert objects_made(lambda each: as_column("values", each), column) < 12
    with pytest.raises(
        TypeError, match=r"values must be one column; found a dataset with the columns \['score'"
    ):
        Metric(data, HALF)


def test_any_other_column_is_read_as_numpy_reads_it():
    class Other:
        def __init__(self, cells):
            self.cells = objects(cells)

        def __array__(self, dtype=None, copy=None):
            return self.cells

    lengths = as_lengths(Other([[7, 7], None, np.ones(3)]))
    assert (lengths.data.tolist(), lengths.missing.tolist()) == ([2, 0, 3], [False, True, False])
    check_numbering(Other(NAMES), NAMES)


def test_the_numbers_of_a_table_of_one_column_keep_the_state_of_their_places():
    table, places = (Source(4, labels=each) for each in (pd.DataFrame({"class": [7, 3, 3, 7]}), [1, 0, 0, 1]))
    assert DataSampler(table, batch_size=Grouped(2)).state_dict() == (
        DataSampler(places, batch_size=Grouped(2)).state_dict()
    )
    assert as_labels(pd.DataFrame({"class": [7, 3]})).number_of(7) == 1


def test_the_rows_of_an_arrow_column_are_tokens_too():
    assert as_lengths(list(pa.array([[5, 6], [7]]))).data.tolist() == [2, 1]


def test_a_hugging_face_column_has_only_the_rows_that_were_selected():
    data = pytest.importorskip("datasets").Dataset.from_dict({"input_ids": [[1], [1, 1], None, [1, 1, 1]]})
    lengths = as_lengths(data.select([3, 0])["input_ids"])
    assert (lengths.data.tolist(), lengths.missing) == ([3, 1], None)


def test_tuples_may_have_many_values_in_a_field():
    pairs = [(number % 2, number) for number in range(600)]
    check_numbering(np.array(pairs), pairs)


def test_a_row_that_lacks_one_field_is_missing():
    labels = as_labels(pd.DataFrame({"height": [4, 4, 2], "width": [3, None, 3]}))
    assert (labels.array.missing.tolist(), labels.names) == ([False, True, False], [(2, 3), (4, 3)])
