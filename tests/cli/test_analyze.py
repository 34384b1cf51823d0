"""`gpusampler analyze`."""

from pathlib import Path

import numpy as np
import pytest

from gpusampler import load_metric
from tests.processes import torchrun

CORPUS = """
import torch

texts = ["x" * (i % 7) for i in range(50)]
reversed_ids = [{"index": 49 - i, "text": text} for i, text in enumerate(texts)]

def make():
    return texts

def length(batch):
    return [len(text) for text in (batch["text"] if isinstance(batch, dict) else batch)]

def letters(batch):
    return sum(length(batch))

def doubled(samples):
    return [text * 2 for text in samples]

def broken(batch):
    raise KeyError("two\\nlines")

def interrupted(batch):
    raise KeyboardInterrupt
"""
LENGTHS = [i % 7 for i in range(50)]


@pytest.fixture(autouse=True)
def _corpus(tmp_path):
    (tmp_path / "corpus.py").write_text(CORPUS)


@pytest.mark.parametrize("dataset", ["corpus:texts", "corpus:make", "./corpus.py:texts"])
def test_metrics_and_totals_are_saved_and_summed_up(cli, dataset):
    outcome = cli(
        "analyze", dataset, "--metric", "corpus:length", "--total", "all=corpus:letters", "--out", "s"
    )
    assert outcome.code == 0
    assert outcome.out.splitlines() == [
        "The results for 50 samples are in s",
        "  length: from 0 to 6, median 3",
        f"  all: total {sum(LENGTHS)}",
    ]
    assert "50/50" in outcome.err
    assert load_metric("s", "length").tolist() == LENGTHS


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            ["corpus:texts", "--collate-fn", "corpus:doubled", "--num-workers", 1],
            [2 * each for each in LENGTHS],
        ),
        (["corpus:texts", "--sample-indices", "ids.npy", "--device", "cpu"], LENGTHS[::-1]),
        (["corpus:reversed_ids", "--index-key", "index"], LENGTHS[::-1]),
        (["corpus:reversed_ids", "--no-index-key"], LENGTHS),
    ],
)
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")  # which only pytest turns on
def test_options_reach_analyze(cli, arguments, expected):
    np.save("ids.npy", np.arange(50)[::-1])
    outcome = cli("analyze", *arguments, "--metric", "corpus:length", "--out", "s", "--no-progress")
    assert (outcome.code, outcome.err) == (0, "")
    assert load_metric("s").tolist() == expected


@pytest.mark.parametrize(
    ("arguments", "warning", "expected"),
    [([], "the id 49 at position 0", LENGTHS[::-1]), (["--index-key", "id"], "no such field", LENGTHS)],
)
def test_doubtful_ids_get_a_warning(cli, arguments, warning, expected):
    outcome = cli("analyze", "corpus:reversed_ids", *arguments, "--metric", "corpus:length", "--out", "s")
    assert outcome.code == 0
    assert warning in outcome.err
    assert load_metric("s").tolist() == expected


@pytest.mark.parametrize(
    ("code", "text", "arguments"),
    [
        (2, "at least one --metric", "corpus:texts"),
        (2, "two metrics are named 'length'", "corpus:texts --metric corpus:length --total corpus:length"),
        (2, "module:name or file.py:name; found 'corpus.length'", "corpus:texts --metric corpus.length"),
        (2, "--batch-size: must be an int of at least 1; found '0'", "corpus:texts --batch-size 0"),
        (1, "No module named 'nowhere'", "nowhere:texts --metric corpus:length"),
        (1, "nowhere.py: no such file", "nowhere.py:texts --metric corpus:length"),
        (1, "corpus.py defines no 'size'", "corpus:texts --metric corpus:size"),
        (1, "importing bad raised ZeroDivisionError", "bad:texts --metric corpus:length"),
        (1, "random.py has the name of another module", "random.py:texts --metric corpus:length"),
        (1, "corpus:length() raised TypeError", "corpus:length --metric corpus:length"),
        (1, "must be a function", "corpus:texts --metric corpus:texts"),
        (1, "metric 'broken'", "corpus:texts --metric corpus:broken"),
        (130, "interrupted", "corpus:texts --metric corpus:interrupted"),
    ],
)
def test_errors_take_one_line(refused, code, text, arguments):
    Path("bad.py").write_text("1 / 0")
    Path("random.py").write_text("texts = []")
    refused(code, text, "analyze", *arguments.split(), "--out", "s", "--no-progress")


def test_a_traceback_can_be_had(cli):
    with pytest.raises(Exception, match="metric 'broken'"):
        cli("analyze", "corpus:texts", "--metric", "corpus:broken", "--out", "s", "--traceback")


@pytest.mark.slow
def test_under_torchrun_the_ranks_share_the_work_and_one_reports(tmp_path):
    (tmp_path / "ranks.py").write_text(
        "import os\nrank = lambda batch: [int(os.environ['RANK'])] * len(batch)"
    )
    arguments = (
        "corpus:texts --metric corpus:length --metric ranks:rank --batch-size 4 --num-workers 0 --out s"
    )
    job = torchrun(2, "-m", "gpusampler", "analyze", *arguments.split(), cwd=tmp_path)
    assert job.stdout.count("The results for 50 samples are in s") == 1
    assert load_metric(tmp_path / "s", "length").tolist() == LENGTHS
    assert set(load_metric(tmp_path / "s", "rank").tolist()) == {0, 1}
