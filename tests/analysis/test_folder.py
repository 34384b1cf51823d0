"""The analysis folder as a format: names, the manifest, damage, and a folder that must load for good."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusampler import load_metric
from gpusampler.analysis import Total, analyze
from gpusampler.formats.folder import file_name, is_analysis_folder, metric_file
from tests.analysis.examples import Texts, Watched, as_lists, expected, metrics

PINNED = Path(__file__).parent / "pinned"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | st.just("../sum.npy"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


@pytest.fixture
def finished(tmp_path):
    return shutil.copytree(PINNED / "finished", tmp_path / "out")


def again(out, watched=None, **options):
    dataset = Texts(12, order=5, index_shape=())
    options |= {"batch_size": 4, "index_key": "index", "progress": False}
    return as_lists(analyze(dataset, metrics(watched), out=out, **options))


def test_a_finished_folder_of_version_1_loads_and_is_reused(finished):
    assert {name: np.load(metric_file(finished, name)).tolist() for name in expected(12)} == expected(12)
    watched = Watched()
    assert again(finished, watched) == expected(12)
    assert len(watched.seen) == 4


def test_an_unfinished_folder_of_version_1_resumes(tmp_path):
    watched = Watched()
    assert again(shutil.copytree(PINNED / "unfinished", tmp_path / "out"), watched) == expected(12)
    assert watched.seen == [0, 5, 10, 3, 4, 9, 2, 7]  # The first batch as a check, and the last.


def test_todays_manifest_is_version_1(tmp_path):
    again(tmp_path)
    today, pinned = (
        json.loads((out / "manifest.json").read_text()) for out in (tmp_path, PINNED / "finished")
    )
    assert today | {"run": "", "digests": {}} == pinned | {"run": "", "digests": {}}


def test_which_folders_are_analyses(tmp_path):
    assert is_analysis_folder(PINNED / "finished")
    assert is_analysis_folder(PINNED / "unfinished")
    assert not is_analysis_folder(tmp_path)
    assert not is_analysis_folder(Path(__file__))
    (tmp_path / "manifest.json").write_text('{"files": ["part-0.parquet"]}')
    assert not is_analysis_folder(tmp_path)


def test_choosing_a_metric(finished, tmp_path):
    for column in (None, "Sum"):
        with pytest.raises(ValueError, match=rf"'sum', 'quarter', 'counts' \(a Total\); found {column!r}"):
            metric_file(finished, column)
    with pytest.raises(ValueError, match="unfinished; run it again"):
        metric_file(PINNED / "unfinished", "sum")
    analyze(range(3), {"n": Total(len), "x": lambda batch: batch}, out=tmp_path / "one", progress=False)
    assert metric_file(tmp_path / "one", None).name == "x.npy"


def test_names_stay_text(tmp_path):
    names = ["../up", str(tmp_path / "abs"), "a/b", "a%2Fb", "a\\b", ".", "..", ".shards", "manifest.json"]
    names += ["a\0\n", "c:*", "[x]", "\ud800", "é ü", "x.npy", "x"]
    functions = {name: lambda batch, k=k: batch + k for k, name in enumerate(names)}
    out = tmp_path / "out"
    for _ in range(2):
        results = analyze(range(2), functions, out=out, progress=False)
    assert os.listdir(tmp_path) == ["out"]
    assert (out / "é ü.npy").exists()
    assert (out / "%2E.%2Fup.npy").exists()
    for k, name in enumerate(names):
        assert metric_file(out, name).parent == out
        assert np.load(metric_file(out, name)).tolist() == results[name].tolist() == [k, k + 1]


@settings(max_examples=200)
@given(st.lists(st.text(alphabet="./\\%2EF5a", min_size=1, max_size=4), min_size=2, unique=True))
@pytest.mark.slow
def test_different_names_get_different_plain_files(names):
    files = [file_name(name) for name in names]
    assert len(set(files)) == len(names)
    assert not any(file.startswith(".") or "/" in file or "\\" in file for file in files)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["loss", "Loss"], "letter case"), (["\u00e9", "e\u0301"], "Unicode form"), (["/" * 90], "255 bytes")],
)
def test_names_that_cannot_have_a_file_of_their_own(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        analyze(range(2), dict.fromkeys(names, lambda batch: batch), out=tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "needs a newer gpusampler"),
        ('"sum.npy"', '"../sum.npy"', "the file of 'sum' must be 'sum.npy'"),
        ('"samples": 12', '"samples": 1000000000000000', r"must be \[1000000000000000\]"),
        ('"int64"', '"int32"', r"lists int32 \[12\]; found int64 \[12\]"),
        ("{", "[" * 100_000, "not a usable manifest"),
    ],
    ids=["version", "file", "samples", "dtype", "nesting"],
)
def test_a_wrong_manifest(finished, old, new, message):
    manifest = finished / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=message):
        metric_file(finished, "sum")


def test_a_truncated_or_absent_metric_file(finished):
    content = (finished / "sum.npy").read_bytes()
    for length in range(0, len(content), 7):
        (finished / "sum.npy").write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"sum\.npy: damaged"):
            metric_file(finished, "sum")
    (finished / "sum.npy").unlink()
    with pytest.raises(FileNotFoundError, match=r"sum\.npy"):
        metric_file(finished, "sum")


@pytest.mark.parametrize("place", [200, -1])
def test_one_changed_bit_in_a_metric_file_is_refused(tmp_path, place):
    values = np.arange(300_000)  # Several blocks of the checksum.
    analyze(values, {"m": lambda batch: batch}, out=tmp_path, batch_size=len(values), progress=False)
    np.save(tmp_path / "m.npy", values.astype(">i8"))
    assert np.array_equal(load_metric(tmp_path), values)
    content = bytearray((tmp_path / "m.npy").read_bytes())
    content[place] ^= 1
    (tmp_path / "m.npy").write_bytes(content)
    for path in (tmp_path, tmp_path / "m.npy"):
        with pytest.raises(ValueError, match=r"m\.npy: damaged.*checksum"):
            load_metric(path)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@settings(max_examples=200)
@given(st.data())
@pytest.mark.slow
def test_any_manifest_gives_the_right_values_or_a_clear_error(finished, data):
    text = (PINNED / "finished/manifest.json").read_bytes()
    how = data.draw(st.sampled_from(["replace", "replace", "delete", "bytes"]))
    if how == "bytes":
        start = data.draw(st.integers(0, len(text)))
        text = (
            text[:start] + data.draw(st.binary(max_size=3)) + text[start + data.draw(st.integers(0, 999)) :]
        )
    else:
        content = json.loads(text)
        spots = list(places(content))
        node, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        if how == "delete":
            del node[key]
        else:
            node[key] = data.draw(JSON)
        text = json.dumps(content).encode()
    shutil.rmtree(finished)
    shutil.copytree(PINNED / "finished", finished)
    (finished / "manifest.json").write_bytes(text)
    for read in (lambda: np.load(metric_file(finished, "sum")).tolist(), lambda: again(finished)["sum"]):
        try:
            values = read()
        except (ValueError, FileExistsError) as error:
            assert str(finished) in str(error)  # noqa: PT017
        else:
            assert values == expected(12)["sum"]
