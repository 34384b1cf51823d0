"""Whatever has names is matched by name."""

import pandas as pd
import pytest

from gpusampler import DataSampler, Discrete, MixtureSampler

FORMS = {
    "directly": lambda row: row,
    "in a schedule": lambda row: Discrete([row, row], [2]),
    "from a function": lambda row: Discrete.from_function(lambda step: row, 3),
    "as feedback": lambda row: lambda step: row,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("row", [dict, pd.Series])
@pytest.mark.parametrize("sizes", [dict, pd.Series])
def test_weights_follow_names(form, row, sizes):
    named = MixtureSampler(sizes({"web": 90, "code": 30}), form(row({"code": 3, "web": 1})), batch_size=8)
    assert list(named) == list(MixtureSampler([90, 30], form([1, 3]), batch_size=8))
    with pytest.raises(ValueError, match=r"sources as keys; they differ in \['code', 'cod[e]s'\]"):
        list(MixtureSampler(sizes({"web": 90, "code": 30}), form(row({"codes": 3, "web": 1})), batch_size=8))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_counts_follow_their_classes(form):
    labels = pd.Series([0] * 10 + [1] * 90)
    expected = list(MixtureSampler.from_labels(labels, form([10, 90]), batch_size=10))
    assert list(MixtureSampler.from_labels(labels, form(labels.value_counts()), batch_size=10)) == expected
    by_place = list(MixtureSampler([10, 90], form([10, 90]), batch_size=10))
    assert list(MixtureSampler(pd.Series([10, 90]), form(labels.value_counts()), batch_size=10)) == by_place


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("kind", [int, bool])
def test_an_index_that_happens_to_count_from_zero_still_has_names(form, kind):
    sizes, weights = {kind(1): 90, kind(0): 30}, pd.Series({kind(0): 3, kind(1): 1})
    named = MixtureSampler(sizes, form(weights), batch_size=8)
    assert list(named) == list(MixtureSampler([90, 30], form([1, 3]), batch_size=8))


def test_a_data_sampler_matches_such_an_index_too():
    named = DataSampler({1: 90, 0: 30}, pd.Series([3, 1]), batch_size=8)
    assert list(named) == list(DataSampler({1: 90, 0: 30}, [1, 3], batch_size=8))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_row_numbers_of_a_sorted_table_do_not_reorder_a_list_of_sources(form):
    table = pd.DataFrame({"size": [30, 90], "weight": [3, 1]}).sort_values("weight")
    with pytest.warns(UserWarning, match="matched by position"):
        batches = list(MixtureSampler(table["size"].tolist(), form(table["weight"]), batch_size=8))
    assert batches == list(MixtureSampler([90, 30], form([1, 3]), batch_size=8))


def test_a_table_gives_its_rows():
    table = pd.DataFrame({"code": [3, 1], "web": [1, 1]})
    named = MixtureSampler({"web": 90, "code": 30}, Discrete(table, [4]), batch_size=8)
    assert list(named) == list(MixtureSampler([90, 30], Discrete([[1, 3], [1, 1]], [4]), batch_size=8))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_names_that_nothing_can_be_matched_to(form):
    with pytest.warns(UserWarning, match="the sources have no names, so they are matched by position"):
        batches = list(MixtureSampler([90, 30], form(pd.Series({"b": 1, "a": 3})), batch_size=8))
    assert batches == list(MixtureSampler([90, 30], form([1, 3]), batch_size=8))
    with pytest.raises(ValueError, match="exactly the sources as keys"):
        list(MixtureSampler([90, 30], form({"b": 1, "a": 3}), batch_size=8))


def test_a_name_given_twice():
    with pytest.raises(ValueError, match="each name once; found 'a' again"):
        MixtureSampler({"a": 9, "b": 3}, pd.Series([1, 2, 3], ["a", "b", "a"]), batch_size=8)
