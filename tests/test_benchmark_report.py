"""How `benchmarks.report` joins the runs of several files."""

import subprocess

import pytest

from benchmarks.report import read, run_benchmarks

pytestmark = pytest.mark.slow
ROW = """import os

def test_{name}(benchmark):
    benchmark.extra_info["process"] = os.getpid()
    assert benchmark.pedantic(int, rounds=1) == {answer}
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    answers = {"first": 0, "wrong": 1, "last": 0}
    for name, answer in answers.items():
        (tmp_path / "benchmarks" / f"test_{name}.py").write_text(ROW.format(name=name, answer=answer))

    def selected(expression):
        files, raw = [f"test_{name}.py" for name in answers], tmp_path / "raw.json"
        run_benchmarks(tmp_path, files, ["-k", expression], raw)
        return read(raw)[1]

    return selected


def test_each_file_has_a_process_and_one_without_selected_rows_adds_none(run):
    first, last = run("not test_wrong")
    assert (first["name"], last["name"]) == ("test_first", "test_last")
    assert first["process"] != last["process"]


def test_a_failed_row_stops_the_report(run):
    with pytest.raises(subprocess.CalledProcessError):
        run("test_wrong")


def test_a_selection_of_no_rows_is_named(run):
    with pytest.raises(SystemExit, match="no benchmark ran with the options -k test_absent"):
        run("test_absent")
