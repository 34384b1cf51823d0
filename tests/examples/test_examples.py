"""Each example, at a small size. Those that resume must see just the batches of an unbroken run."""

import contextlib
import itertools
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch

from gpusampler import CurriculumSampler, Linear, Metric, load_metric
from gpusampler.cli import main
from tests.examples import recording
from tests.examples.recording import global_batches
from tests.processes import ROOT, torchrun

EXAMPLES = ROOT / "examples"


class Stopped(Exception):
    pass


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run an example in this process, and return its batches and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    threads, numbers = torch.get_num_threads(), itertools.count()
    torch.set_num_threads(1)

    def stop():
        raise Stopped

    def run(script, arguments, limit=0):
        folder = tmp_path / f"batches{next(numbers)}"
        with monkeypatch.context() as patch, torch.random.fork_rng([]):
            patch.setattr(sys, "argv", [script, *arguments.split()])
            recording.record(EXAMPLES / script, folder, limit, stop, patch.setattr)
        return global_batches(folder), capsys.readouterr().out

    yield run
    torch.set_num_threads(threads)
    sys.modules.pop("common", None)


def killed_on_two_ranks(script, arguments, limit):
    """Run an example under torchrun until rank 0 is killed, and return its batches and what it printed."""
    job = torchrun(2, recording.__file__, "killed", limit, EXAMPLES / script, *arguments.split(), check=False)
    assert "SIGKILL" in job.stderr, job.stderr
    return global_batches(Path("killed")), job.stdout


def numbers(pattern, text):
    return [float(each) for each in re.findall(pattern, text)]


def test_the_language_model_learns_and_resumes_exactly(run):
    arguments = "--sentences 400 --steps 24 --save-every 4 --out "  # epochs of 6 steps
    whole, printed = run("curriculum_lm.py", arguments + "whole")
    assert [len(batch) for batch in whole] == [64] * 24
    held_out, pools = numbers(r"held out ([\d.]+)", printed), numbers(r"pool +(\d+)", printed)
    assert held_out[-1] < held_out[0] - 0.5
    assert pools == sorted(pools)
    assert pools[0] < pools[-1] == 380
    lengths = load_metric("whole/scores", "length")
    assert lengths[whole[0]].max() <= 10 < lengths[whole[-1]].max()

    # On one rank the weights, too, come out bit for bit: from within an epoch, and from the end of one.
    for limit in (5, 10):
        with pytest.raises(Stopped):
            run("curriculum_lm.py", arguments + "broken", limit)
    assert run("curriculum_lm.py", arguments + "broken")[0] == whole[12:]
    states = [torch.load(f"{out}/checkpoint.pt", weights_only=True)["model"] for out in ("whole", "broken")]
    torch.testing.assert_close(*states, **({} if torch.cuda.is_available() else {"rtol": 0, "atol": 0}))

    before, printed = killed_on_two_ranks("curriculum_lm.py", arguments + "ranks", 10)
    assert before == whole[:10]
    assert printed.count("step    8:") == 1
    after, printed = run("curriculum_lm.py", arguments + "ranks")
    assert after == whole[8:]
    assert numbers(r"held out ([\d.]+)", printed)[-1] == pytest.approx(held_out[-1], abs=0.05)


@pytest.mark.slow
def test_the_language_models_sampler_draws_the_same_on_the_stand_in_for_a_gpu(run, stand_in, monkeypatch):
    arguments = "--sentences 400 --steps 14 --save-every 4 --out "
    monkeypatch.setenv("GPUSAMPLER_BACKEND", "native")
    whole, printed = run("curriculum_lm.py", arguments + "native")
    assert "from the native backend" in printed

    stand_in(startup_check=True)
    # The model stays on the CPU, since the stand-in has no layers.
    monkeypatch.setattr(sys.modules["common"], "job", lambda: contextlib.nullcontext((0, 1, "cpu")))
    with pytest.raises(Stopped):
        run("curriculum_lm.py", arguments + "cuda", 5)
    assert global_batches(Path("batches1")) == whole[:5]
    rest, printed = run("curriculum_lm.py", arguments + "cuda")
    assert printed.count("from the cuda backend") == 2
    assert rest == whole[4:]


def test_the_picture_in_the_docs_can_be_made_again(run, capsys):
    pytest.importorskip("matplotlib")
    page = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8").replace("\\\n", " ")
    (arguments,) = re.findall(r"^\$ python examples/curriculum_lm.py (.*)", page, re.MULTILINE)
    (command,) = re.findall(r"^\$ gpusampler (.* docs/preview.png)$", page, re.MULTILINE)
    run("curriculum_lm.py", f"{arguments} --sentences 1000")
    Path("docs").mkdir()
    assert main(shlex.split(command)) == 0
    assert Path("docs/preview.png").read_bytes().startswith(b"\x89PNG")


def test_gpt2_is_scored_previewed_killed_and_resumed_on_fewer_ranks(run):
    pytest.importorskip("transformers")
    arguments = "--sentences 17 --steps 5 --global-batch 4 --save-every 3 --out job"
    before, first = killed_on_two_ranks("finetune_gpt2.py", arguments, 4)
    after, second = run("finetune_gpt2.py", arguments)
    Path("job/checkpoint.pt").unlink()  # a gigabyte

    scores = load_metric("job/scores")
    assert 2 < scores.min() < scores.max() < 10  # a pretrained model's losses; a guess costs 10.8
    metric = Metric(scores, Linear(20, 100, 3), by="percentile")
    sampler = CurriculumSampler(metric, batch_size=4, unseen_first=True)
    whole = [*sampler, *sampler][:5]
    assert (before, after) == (whole[:4], whole[3:])
    # The first loss is the mean score of the first batch, and the step that was lost repeats its loss.
    losses = [numbers(r"step +\d+: .* loss ([\d.]+)", printed) for printed in (first, second)]
    assert losses[0][0] == pytest.approx(scores[whole[0]].mean().item(), abs=1e-3)
    assert losses[1][0] == pytest.approx(losses[0][3], abs=1e-3)
    assert first.count("Never seen: ") == 1
    assert "Resuming after step 3 on 1 rank" in second


def test_the_digits_are_sampled_three_ways_and_learnt(run):
    datasets = pytest.importorskip("sklearn.datasets")
    _, printed = run("digits.py", "--seeds 2 --steps 5 150")
    for name in ("uniform", "class-balanced", "loss-driven"):
        early, late = numbers(r"([\d.]+) \+-", re.search(f"^{name}  .*", printed, re.MULTILINE)[0])
        assert max(early, 50) < late <= 100

    digits = runpy.run_path(str(EXAMPLES / "digits.py"))
    labels = torch.as_tensor(datasets.load_digits().target)
    train, test = digits["split"](labels, 0)
    assert not set(train.tolist()) & set(test.tolist())
    assert sorted(labels[train].bincount().tolist()) == [6] * 5 + [120] * 5
    assert labels[test].bincount().tolist() == [50] * 10
