"""What a preview says, draws and refuses."""

import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from gpusampler import CurriculumSampler, Discrete, Linear, Metric, preview

EVERYTHING = Discrete([100], [])


def rows(report, header):
    """Return the cells of the table whose header begins with this text."""
    lines = str(report).splitlines()
    start = next(i for i, line in enumerate(lines) if line.strip().startswith(header))
    end = lines.index("", start) if "" in lines[start:] else len(lines)
    return [re.split(r" {2,}", line.strip()) for line in lines[start + 1 : end]]


def test_the_report_of_a_curriculum_worked_by_hand():
    # Four steps go twice through the 200 easiest; then five go once through the easiest 500.
    found = preview(Metric(np.arange(1000) // 100, Discrete([1, 4], [4])), batch_size=100, steps=9)
    assert str(found).splitlines()[:2] == [
        "1,000 samples, 9 steps of 100: 0.90 views a sample on average",
        "Never seen: 500 samples (50.0%), of which 500 in no step's pool",
    ]
    assert rows(found, "step") == [
        ["0", "1", "200", "20.0%"],
        ["4", "4", "500", "50.0%"],
        ["8", "4", "500", "50.0%"],
    ]
    assert rows(found, "easy to hard") == [
        ["0-20%", "0 to 1", "200", "3.00", "0.0%"],
        ["20-40%", "2 to 3", "200", "1.00", "0.0%"],
        ["40-60%", "4 to 5", "200", "0.50", "50.0%"],
        ["60-80%", "6 to 7", "200", "0.00", "100.0%"],
        ["80-100%", "8 to 9", "200", "0.00", "100.0%"],
    ]
    assert found.warnings == []


def test_a_value_that_most_samples_share_has_its_own_row():
    values = np.concatenate([np.arange(5), np.full(895, 64), np.arange(100, 200)])
    found = preview(Metric(values, EVERYTHING, by="percentile"), batch_size=10)
    assert [row[1:3] for row in rows(found, "easy")] == [
        ["0 to 4", "5"],
        ["64", "895"],
        ["100 to 199", "100"],
    ]


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [(Linear(1, 99, 10), 10), (Linear(1, 99, 11), 20), (Discrete([9, 99], [10]), 20), (EVERYTHING, 10)],
)
def test_the_default_run_is_the_epochs_that_the_schedules_need(schedule, steps):
    assert preview(Metric(np.arange(100), schedule), batch_size=10).steps == steps


def test_small_pools_are_warned_of():
    values = np.arange(10_000)
    found = preview(Metric(values, Discrete([39, 9999], [50])), batch_size=32)
    assert len(found.warnings) == 1
    assert "40 samples at step 0 and repeats heavily: the run goes through it 40 times" in found.warnings[0]
    assert "Warning: the pool has 40 samples" in str(found)
    (warning,) = preview(Metric(values, Discrete([9999, 19], [312])), batch_size=32).warnings
    assert "20 samples at step 312, fewer than the global batch of 32" in warning


def test_ordinary_ramps_and_many_epochs_are_not_warned_of():
    for epochs in (1, 200):
        metric = Metric(np.arange(10_000), Linear(1, 100, 313 * epochs), by="percentile")
        assert preview(metric, batch_size=32).warnings == []


AWKWARD = {
    "one sample": [3],
    "all equal": np.full(9, 1e20),
    "bools": torch.arange(9) % 2 == 0,
    "bfloat16": torch.linspace(-1, 1, 500).bfloat16().requires_grad_(),
    "infinities": [-np.inf, 0.5, 1.5, np.inf],
    "only infinities": [-np.inf, np.inf],
    "the largest doubles": [-1.7e308, 0.0, 1.7e308],
    "the largest floats": np.array([-3e38, 3e38], np.float32),
    "beyond 2^53": np.array([2**64 - 3, 2**64 - 1, 2**64 - 2], np.uint64),
    "all of int8": np.arange(-128, 128).astype(np.int8),
    "an outlier": np.append(np.arange(999), 10**15),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_values_are_all_accounted_for(name):
    n = len(AWKWARD[name])
    found = preview(Metric(AWKWARD[name], EVERYTHING, by="percentile"), batch_size=n)
    table = rows(found, "easy to hard")
    assert sum(int(row[2].replace(",", "")) for row in table) == n
    assert {tuple(row[3:]) for row in table} == {("1.00", "0.0%")}
    off_scale = {"infinities": 2, "only infinities": 2, "the largest doubles": 2, "an outlier": 5}
    assert found._run.curves[0].profile.counts.sum() == n - off_scale.get(name, 0)


@pytest.mark.parametrize("values", [np.random.default_rng(0).normal(size=5000), np.arange(5000) ** 2 % 977])
def test_the_histogram_is_numpys(values):
    profile = preview(Metric(values, EVERYTHING, by="percentile"), batch_size=8)._run.curves[0].profile
    assert profile.counts.tolist() == np.histogram(values, profile.edges)[0].tolist()
    assert profile.counts.sum() == 5000


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_names_stay_text_in_a_plot_whatever_the_settings(tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    names = {"$x^$ <b>&": "all equal", "_cost in $ or $": "infinities", "two\nlines": "beyond 2^53"}
    metrics = {
        name: Metric(np.resize(AWKWARD[kind], 600), Discrete([1, 50, 100], [100, 101]), by="percentile")
        for name, kind in names.items()
    }
    metrics["inf"] = Metric(np.resize([-1.7e308, 0.0], 600), Discrete([0, np.inf], [5]))
    with matplotlib.rc_context({"text.usetex": True, "axes.formatter.use_mathtext": True}):
        preview(metrics, batch_size=60).plot(tmp_path / "plot.SVG")
        assert matplotlib.rcParams["text.usetex"]
    texts = [each.text for each in ElementTree.parse(tmp_path / "plot.SVG").findall(".//{*}text")]
    for name in ("$x^$ <b>&", "_cost in $ or $", r"'two\nlines'"):
        assert {name, f"{name}: histogram", f"{name}: schedule"} <= set(texts)
    assert not [text for text in texts if "mathdefault" in text]
    assert [path.name for path in tmp_path.iterdir()] == ["plot.SVG"]


def test_a_plot_that_cannot_be_written_says_why(tmp_path, monkeypatch):
    found = preview(Metric([1, 2], EVERYTHING), batch_size=1)
    with pytest.raises(ValueError, match=r"must end in \.png, \.svg or \.pdf; found '.*scores\.npy'"):
        found.plot(tmp_path / "scores.npy")
    with pytest.raises(FileNotFoundError, match="folder for the plot does not exist"):
        found.plot(tmp_path / "missing" / "plot.png")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=re.escape("gpusampler[plot]")):
        found.plot(tmp_path / "plot.png")


def test_bad_arguments_are_refused():
    metric = Metric([1, 2], EVERYTHING)
    with pytest.raises(ValueError, match=r"metric 'loss' .* feedback schedule.*Discrete\.from_function"):
        preview({"loss": Metric([1, 2], lambda step: 1 / 0)}, batch_size=1)
    with pytest.raises(TypeError, match="pass preview the arguments"):
        preview(CurriculumSampler(metric, batch_size=1), batch_size=1)
    with pytest.raises(ValueError, match="steps must be from 1"):
        preview(metric, batch_size=1, steps=0)
    with pytest.raises(ValueError, match="pool is empty at step 0"):
        preview(Metric([1, 2], Linear(0, 2, 5)), batch_size=1)
