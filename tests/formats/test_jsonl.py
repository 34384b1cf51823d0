import json

import pytest
import torch

from gpusampler.formats import load_metric

from .helpers import refusal

pytest.importorskip("pyarrow")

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
    assert "no values" in refusal(write("a.jsonl", "\n"))


def test_a_null_row_at_the_start_of_one_of_arrows_blocks(write):
    row = '{"n": 1}'.ljust(1023) + "\n"
    assert "row 1025 must be an object" in refusal(write("a.jsonl", row * 1024 + "null\n" + row))
