import os
import sys

import numpy as np
import pytest

from gpusampler.formats import load_metric
from gpusampler.formats.folder import Manifest, write_manifest, write_result
from tests.formats.helpers import refusal


def analysis(folder, *, finished, **metrics):
    results = {name: write_result(folder, name, np.array(values)) for name, values in metrics.items()}
    kinds = dict.fromkeys(metrics, "per_sample")
    write_manifest(folder, Manifest("run", 2, kinds, None, None, {}, results if finished else {}))


def test_an_analysis_folder(tmp_path):
    analysis(tmp_path, finished=True, loss=[0.5, 1.5], length=[3, 4])
    assert load_metric(tmp_path, "length").tolist() == [3, 4]
    assert load_metric(tmp_path / "loss.npy").tolist() == [0.5, 1.5]
    assert "'loss', 'length'" in refusal(tmp_path)


def test_no_metric_of_an_unfinished_analysis_loads(tmp_path):
    analysis(tmp_path, finished=False, loss=[0.5, 1.5])
    for path in (tmp_path, tmp_path / "loss.npy"):
        with pytest.raises(ValueError, match="unfinished"):
            load_metric(path)
    np.save(tmp_path / "mine.npy", [7])
    assert load_metric(tmp_path / "mine.npy").tolist() == [7]


def test_bad_arguments(tmp_path):
    np.save(tmp_path / "a.npy", [7])
    with pytest.raises(TypeError, match="path must be a str or a Path; found int"):
        load_metric(3)
    with pytest.raises(TypeError, match="column must be a name or None; found 0"):
        load_metric(tmp_path / "a.npy", 0)
    with pytest.raises(ValueError, match="must not be empty"):
        load_metric("")
    with pytest.raises(FileNotFoundError, match=r"b\.npy"):
        load_metric(tmp_path / "b.npy")
    assert "leave column= out" in refusal(tmp_path / "a.npy", "loss")


def test_paths_that_hold_no_metric(write, tmp_path):
    assert "a folder must hold" in refusal(tmp_path)
    assert "found '.xlsx'" in refusal(write("a.xlsx", b"PK"))
    assert "git lfs pull" in refusal(write("a.npy", "version https://git-lfs.github.com/spec/v1\n"))
    os.mkfifo(tmp_path / "pipe.csv")
    assert "regular file" in refusal(tmp_path / "pipe.csv")


def test_the_home_folder_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.save(tmp_path / "a.npy", [7])
    assert load_metric("~/a.npy").tolist() == [7]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_tables_name_the_extra_that_they_need(write, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"gpusampler\[tables\]"):
        load_metric(write(name, "1\n"))
