"""Configs and index files: defaults, errors that name the key, and fuzzing."""

import copy
import json
import re
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusampler.deepspeed.config import load_config
from gpusampler.deepspeed.index_files import sample_count
from gpusampler.formats.indexed import write_indexed
from tests.deepspeed.fuzzing import damaged
from tests.deepspeed.sampler_examples import (
    METRICS,
    N,
    build,
    discrete,
    files,
    flat,
    ramp,
    rich,
    section,
    take,
    truncation,
)

MISSING = object()


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    whole = {"train_batch_size": 4, "data_efficiency": rich(tmp_path_factory.mktemp("files"))}
    metrics = whole["data_efficiency"]["data_sampling"]["curriculum_learning"]["curriculum_metrics"]
    metrics["stairs"] = truncation() | discrete([1, 2, 3], [4, 8])
    return whole


def changed(config, path, value):
    node = config = copy.deepcopy(config)
    *parents, key = path.split(".")
    for parent in parents:
        node = node[parent]
    if value is MISSING:
        del node[key]
    else:
        node[key] = value
    return config


def test_a_whole_config_its_section_and_their_files_are_alike_and_stay_unchanged(config, tmp_path):
    before, path = copy.deepcopy(config), tmp_path / "config.json"
    path.write_text(json.dumps(config))
    forms = [config, config["data_efficiency"], path, str(path), load_config(path)]
    first, *others = (take(build(form, N, 4), 9) for form in forms)
    assert others == [first] * 4
    assert config == before
    assert sample_count(load_config(path)) == N


def test_omitted_keys_take_deepspeeds_defaults():
    assert len(build({}, 7, 2)) == 7000
    assert (
        take(build({}, 7, 2), 9) == take(build({"seed": 1234}, 7, 2), 9) != take(build({"seed": 1}, 7, 2), 9)
    )
    assert sample_count(load_config({})) is None


@pytest.mark.parametrize(
    ("path", "value", "kind", "rule"),
    [
        ("data_efficiency", [], TypeError, "must be a dict"),
        ("data_efficiency.seed", -1, ValueError, "from 0 to 2^64 - 1; found -1"),
        ("data_efficiency.data_sampling.num_epochs", "auto", TypeError, "must be an int; found 'auto'"),
        ("data_efficiency.data_sampling.num_epochs", 2**60, ValueError, "from 1 to 2^61"),
        ("data_efficiency.data_sampling.curriculum_learning.enabled", "false", TypeError, "True or False"),
        (METRICS, MISSING, ValueError, "it is missing"),
        (f"{METRICS}.length.difficulty_type", "values", ValueError, "'value', 'percentile'; found 'values'"),
        (f"{METRICS}.cut.clustering_type", "single", ValueError, "'schedule_based', 'single_cluster'; found"),
        (f"{METRICS}.cut.schedule_type", MISSING, ValueError, "'fixed_root', 'fixed_discrete', 'custom'"),
        (f"{METRICS}.length.min_difficulty", 61, ValueError, "at most max_difficulty, 60; found 61"),
        (f"{METRICS}.length.max_difficulty", float("inf"), ValueError, "must be finite"),
        (f"{METRICS}.length.index_to_metric_path", MISSING, ValueError, "path of a .bin/.idx pair"),
        (f"{METRICS}.length.index_to_metric_path", "nowhere", FileNotFoundError, "nowhere.idx: no such file"),
        (f"{METRICS}.length.index_to_sample_path", None, TypeError, "must be a path"),
        (f"{METRICS}.cut.schedule_config.difficulty_step", 0, ValueError, "above 0; found 0"),
        (f"{METRICS}.rarity.schedule_config.root_degree", MISSING, ValueError, "a number above 0"),
        (f"{METRICS}.stairs.schedule_config.max_step", [1], ValueError, "so 2; found 1"),
        (f"{METRICS}.stairs.schedule_config.max_step", [5, 4], ValueError, "must not fall; found 4 after 5"),
        (f"{METRICS}.stairs.schedule_config.difficulty", [1, "2", 3], TypeError, "[1] must be an int or a"),
    ],
)
def test_an_error_names_the_full_path_and_the_rule(config, path, value, kind, rule):
    with pytest.raises(kind, match=f"{re.escape(path)}.*{re.escape(rule)}"):
        build(changed(config, path, value), N, 4)


@pytest.mark.filterwarnings("error")
def test_metrics_without_enabled_get_a_warning():
    config = section({"m": truncation() | ramp(8, 64, 8, 8)})
    curriculum = config["data_sampling"]["curriculum_learning"]
    curriculum["enabled"] = False
    assert load_config(config).metrics == []
    del curriculum["enabled"]
    with pytest.warns(
        UserWarning, match=r"curriculum_learning\.enabled is not set, so the sampler only shuf"
    ):
        assert load_config(config).metrics == []
    del curriculum["curriculum_metrics"]
    assert load_config(config).metrics == []


def test_misspelt_keys_are_pointed_out():
    with pytest.warns(UserWarning, match=r"data_sampling\.num_epochs is missing, so it is 1000.*'num_epoch'"):
        load_config({"data_sampling": {"num_epoch": 2}})
    with pytest.raises(ValueError, match=r"clustering_type must be one of.*'clusterin_type' a misspelling"):
        load_config(section({"m": {"clusterin_type": "single_cluster"}}))
    with pytest.raises(ValueError, match=r"must have the key 'data_efficiency'.*'train_batch_size'"):
        load_config({"train_batch_size": 4})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": 0}, "one_epoch_total_samples must be from 1"),
        ({"batch": 0}, "micro_batch_size must be from 1"),
        ({"rank": 2, "ranks": 2}, "data_parallel_rank must be from 0 to 1; found 2"),
        ({"ranks": 0}, "data_parallel_size must be from 1"),
        ({"accumulation": 0}, "gradient_accumulation_steps must be at least 1"),
        ({"device": "tpu"}, "device must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        build({}, **{"n": 8, "batch": 2} | arguments)


@pytest.mark.slow
def test_too_many_changes_are_refused(tmp_path):
    with pytest.raises(ValueError, match=rf"{METRICS}.m.schedule_config.difficulty_step .* 250,000 changes"):
        build(section({"m": truncation() | ramp(1, 10**9, 10**9)}), 8, 2)
    n = 65_001
    with pytest.raises(ValueError, match=rf"at most 65,000 times; .*difficulty_step in {METRICS}.m"):
        build(section({"m": files(tmp_path, "m", np.arange(n)) | ramp(0, n - 1, 2 * n)}), n, 2)


@pytest.mark.parametrize("form", [Path, "{}.bin".format, "{}.idx".format, lambda p: Path(f"{p}.idx")])
def test_paths_may_be_path_objects_and_have_suffixes(tmp_path, form):
    metric = files(tmp_path, "m", [3, 1, 2, 9]) | discrete([2], [])
    metric |= {key: form(value) for key, value in metric.items() if key.endswith("_path")}
    assert set(flat(take(build(section({"m": metric}), 4, 2), 3))) == {1, 2}


def test_a_percentile_needs_no_file_of_values(tmp_path):
    metric = files(tmp_path, "m", [3, 1, 2, 9], "percentile") | discrete([1], [], most=2)
    del metric["index_to_metric_path"]
    assert set(flat(take(build(section({"m": metric}), 4, 2), 3))) == {1, 2}


def test_a_merged_file_with_value_difficulty_is_refused(tmp_path):
    metric = files(tmp_path, "m", range(8), merge=2) | ramp(1, 7, 9)
    with pytest.raises(ValueError, match=r"index_to_metric_path .* 8 rows, but .* has 4.*percentile_merged"):
        build(section({"m": metric}), 8, 2)


@pytest.mark.parametrize("n", [7, 9])
def test_files_of_another_number_of_samples_are_refused(tmp_path, n):
    with pytest.raises(ValueError, match=rf"{METRICS}.m.index_to_sample_path .* lists 8 samples.* is {n}"):
        build(section({"m": files(tmp_path, "m", range(8)) | ramp(1, 7, 9)}), n, 2)


@pytest.mark.parametrize(
    ("key", "values", "sizes", "message"),
    [
        ("index_to_sample_path", [0, 1, 1], [1, 1, 1], "each id from 0 to 2 once; 2 is missing"),
        ("index_to_sample_path", [0, 2**40, 2], [1, 1, 1], "1 is missing"),
        ("index_to_sample_path", [-1, 1, 2], [1, 1, 1], "0 is missing"),
        ("index_to_metric_path", [0, 2, 1], [1, 1, 1], "ascending order; found 1 in row 2"),
        ("index_to_metric_path", [0, 1, 2], [1, 2, 0], "one value in each row; found 2 in row 1"),
    ],
)
def test_files_with_the_wrong_contents_are_refused(tmp_path, backend, key, values, sizes, message):
    metric = files(tmp_path, "m", range(3)) | ramp(0, 2, 9)
    write_indexed(metric[key], values, sizes)
    with pytest.raises(ValueError, match=f"{METRICS}.m.{key} .*{message}"):
        build(section({"m": metric}), 3, 2)


def test_float_values_work_from_a_file_in_megatrons_dtypes(tmp_path, backend):
    metric = files(tmp_path, "m", [2, 0, 1]) | discrete([0.5, 0.75], [2])
    path = metric["index_to_metric_path"]
    write_indexed(path, np.array([0.25, 0.75, 0.8]).view(np.int64), [1, 1, 1])
    with open(f"{path}.idx", "r+b") as index:
        index.seek(17)
        index.write(struct.pack("B", 6))
    assert list(map(set, take(build(section({"m": metric}), 3, 4), 3))) == [{1}, {1}, {1, 2}]


def test_values_beyond_the_precision_of_floats_are_compared_exactly(tmp_path, backend):
    values = np.array([2**63 + 1, 2**63, 2**63 + 2], np.uint64)
    metric = files(tmp_path, "m", values) | discrete([2**63 + 1], [])
    assert set(next(iter(build(section({"m": metric}), 3, 6)))) == {0, 1}


def test_files_may_be_hjson_if_its_parser_is_there(tmp_path, monkeypatch):
    pytest.importorskip("hjson")
    path = tmp_path / "config.json"
    path.write_text('{\n  # a comment\n  "seed": 5,\n}')
    assert load_config(path).seed == 5
    monkeypatch.setitem(sys.modules, "hjson", None)
    with pytest.raises(ValueError, match=r"config.json: not a JSON config.*line 2"):
        load_config(path)


@pytest.mark.parametrize("data", [b"", b"{", b"\xff\xfe", b"[" * 10**5, b'{"seed": 1, "seed": 2}'], ids=len)
def test_an_unreadable_file_is_named(tmp_path, data):
    with pytest.raises(FileNotFoundError, match=r"config\.json: no such file"):
        load_config(tmp_path / "config.json")
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(ValueError, match=r"config\.json: not a JSON config"):
        load_config(tmp_path / "config.json")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*misspelling")
@settings(max_examples=500)
@given(data=st.data())
def test_any_damaged_config_gives_batches_or_an_error_that_names_a_key(config, data):
    try:
        batches = take(build(damaged(data, config), N, 4), 12)
    except (TypeError, ValueError, OSError, RuntimeError) as error:
        message = str(error)
    else:
        assert np.shape(batches) == (12, 4)
        assert set(flat(batches)) <= set(range(N))
        return
    assert "data_efficiency" in message or "the pool is empty" in message


@pytest.mark.filterwarnings("ignore:.*misspelling")
@settings(max_examples=200)
@given(data=st.data())
def test_any_damaged_text_is_read_or_refused_by_name(config, tmp_path, data):
    text, path = json.dumps(config, indent=1).encode(), tmp_path / "config.json"
    start = data.draw(st.integers(0, len(text)))
    stop = data.draw(st.sampled_from([start, start + 1, start + 9, len(text)]))
    junk = data.draw(
        st.binary(max_size=3) | st.sampled_from([b"'''", b"/*", b"#", b'"', b"\\", b"{", b"1e999"])
    )
    path.write_bytes(text[:start] + junk + text[stop:])
    try:
        seed = load_config(path).seed
    except (TypeError, ValueError) as error:
        message = str(error)
    else:
        assert isinstance(seed, int)
        return
    assert "data_efficiency" in message or str(path) in message
