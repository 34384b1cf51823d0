import json

import pytest
import torch

from gpusampler.formats import load_metric
from tests.formats.helpers import refusal

pytest.importorskip("pyarrow")
pytest.importorskip("charset_normalizer")

ROWS = [{"text": "café", "loss": 1}, {"text": "b", "loss": 0.1}, {"loss": -2.5, "text": None, "more": [{}]}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)

SAME = {
    "clean": CLEAN,
    "mark and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "joined files with marks": CLEAN.replace('{"text', '\ufeff{"text'),
    "utf-16": CLEAN.encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "empty lines": "\n" + CLEAN.replace("\n", "\n \n"),
    "key case": CLEAN.replace("loss", " Loss"),
    "numbers as strings": "\n".join(json.dumps(row | {"loss": str(row["loss"])}) for row in ROWS),
    "another field changes type": CLEAN.replace('"b"', "[1]"),
    "very long row": CLEAN.replace('"b"', '"' + "b" * 2_500_000 + '"'),
    "one array": json.dumps(ROWS, indent=2),
}


@pytest.mark.parametrize("column", [None, "loss"])
@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them(write, name, column):
    values = load_metric(write("a.jsonl", SAME[name]), column)
    assert (values.dtype, values.tolist()) == (torch.float64, [1, 0.1, -2.5])


@pytest.mark.parametrize("row", ['{{"n": {}}}\n', "{}\n"])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([2**53 + 1, -1], torch.int64),
        ([1] * 300 + [2**64 - 1], torch.uint64),
        ([1] * 300 + [0.5], torch.float64),
        ([0.5, float("inf")], torch.float64),
    ],
)
def test_numbers_are_exact(write, row, values, dtype):
    result = load_metric(write("a.JSON", "".join(row.format(json.dumps(value)) for value in values)))
    assert (result.dtype, result.tolist()) == (dtype, values)


@pytest.mark.parametrize("before", [1, 300], ids=["in the sample", "after it"])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"n": null}', "field 'n': every sample needs a number; found null"),
        ('{"n": true}', "found true"),
        ('{"n": [1]}', "found a list"),
        ('{"n": NaN}', "the value is missing"),
        ('{"n": "oops"}', "'oops' is not a number"),
        ('{"n": 9007199254740993}', "no 64-bit type"),
        ("{}", "has no field 'n'"),
        ('{"n": 1, "n": 2}', "has 2 fields 'n'"),
        ('{"n": 1', "is truncated or not JSON"),
        ("null", "must be an object"),
        ('{"n": 1, "x": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_row_is_named(write, before, row, cause):
    message = refusal(write("a.jsonl", '{"n": 0.5}\n' * before + row))
    assert f"row {before + 1}" in message
    assert cause in message


def test_ambiguous_files(write):
    assert "one of 'id', 'n'" in refusal(write("a.jsonl", '{"id": 0, "text": "a", "n": 2}\n'))
    assert "row 2 is empty" in refusal(write("a.jsonl", "1\n\n2\n"))
    assert "row 1: every sample needs a number" in refusal(write("a.jsonl", "[1, 2]\n[3, 4]\n"))
    assert "no values" in refusal(write("a.jsonl", "\n"), "n")


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_an_object_of_lists(write, indent):
    content = {"model": "gpt2", "mean": 1.5, "text": ["a", "b", "c"], "loss": [0.5, 2.25, 1.75]}
    path = write("a.json", json.dumps(content, indent=indent))
    assert load_metric(path).tolist() == load_metric(path, "Loss").tolist() == [0.5, 2.25, 1.75]
    assert "'mean' must be a list" in refusal(path, "mean")
    path = write("a.jsonl", json.dumps(content, indent=indent))  # It may be a row here.
    assert "one of 'mean', 'loss'" in refusal(path)
    assert load_metric(path, "loss").tolist() == [0.5, 2.25, 1.75]


@pytest.mark.parametrize("orient", ["columns", "index", "records"])
def test_what_pandas_writes(tmp_path, orient):
    pd, path = pytest.importorskip("pandas"), tmp_path / "a.json"
    values = [2**53 + 1, *range(20, 0, -1)]
    frame = pd.DataFrame({"text": "a", "n": values})
    frame.to_json(path, orient=orient)
    assert load_metric(path).tolist() == load_metric(path, "n").tolist() == values
    frame["n"].to_json(path, orient=orient, indent=2)
    assert load_metric(path).tolist() == values


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"eval_loss": 1.5}, "'eval_loss' must be a list"),
        ({"model": "gpt2", "eval_loss": 1.5}, "no column holds numbers"),
        ({"loss": {"mean": 1.5, "std": 0.5}}, "'loss' must be a list"),
        ({"range": [0, 9], "loss": [[1], [2], [3]]}, "'range' is shorter than 'loss'"),
        ({"loss": [1, None]}, "row 2, field 'loss': every sample needs a number; found null"),
        ({"loss": {"0": 1, "1": 2, "10": 3, "2": 4}}, "the key '2' follows '10'"),
        ({"1": 0.5, "0": 1.5}, "the key '0' follows '1'"),
        ({"0": {"0": 1, "1": 2}, "1": {"0": 3, "1": 4}}, "both numbered"),
        ({"loss": []}, "no values"),
        ({}, "no column holds numbers"),
    ],
)
def test_objects_that_are_no_metric(write, content, cause):
    assert cause in refusal(write("a.json", json.dumps(content)))


def test_a_null_row_at_the_start_of_one_of_arrows_blocks(write):
    row = '{"n": 1}'.ljust(1023) + "\n"
    assert "row 1025 must be an object" in refusal(write("a.jsonl", row * 1024 + "null\n" + row))
