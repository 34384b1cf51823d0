"""Each example, at a small size. Those that resume must see just the batches of an unbroken run."""

import contextlib
import itertools
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch

from gpusampler import DataSampler, Linear, Metric, Padded, Source, collate_packed, load_metric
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_picture_in_the_docs_can_be_made_again(run, capsys):
    pytest.importorskip("matplotlib")
    page = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8").replace("\\\n", " ")
    (arguments,) = re.findall(r"^\$ python examples/curriculum_lm.py (.*)", page, re.MULTILINE)
    (command,) = re.findall(r"^\$ gpusampler (.* docs/preview.png)$", page, re.MULTILINE)
    run("curriculum_lm.py", f"{arguments} --sentences 1000")
    Path("docs").mkdir()
    assert main(shlex.split(command)) == 0
    assert Path("docs/preview.png").read_bytes().startswith(b"\x89PNG")


def joined(batches, count):
    """Return the steps of one rank that takes `count` batches in each."""
    return [[*itertools.chain(*batches[first : first + count])] for first in range(0, len(batches), count)]


@pytest.mark.slow
def test_a_blend_is_killed_and_changed_on_fewer_ranks(run):
    before, first = killed_on_two_ranks("blend.py", "--kill-after 25 --out job", 0)
    path = Path("job/checkpoint.json")
    saved = json.loads(path.read_text())
    after, second = run("blend.py", "--anneal --out job")
    before, after = [*itertools.chain(*before[: 20 * 3])], [*itertools.chain(*after)]
    assert len({(name, text) for name, text in before + after}) == len(before + after)
    assert f"{len(before + after):,} samples in 40 steps, of which 0 came twice" in second
    assert numbers(r"step (\d+):", first + second) == [10, 20, 30, 40]
    for samples, shares in [(before, [0.6, 0.2, 0.2, 0]), (after, [0.3, 0.4, 0.1, 0.2])]:
        names = ("prose", "code", "comments", "messages")
        sizes = torch.tensor([sum(len(text) for name, text in samples if name == each) for each in names])
        assert (sizes / sizes.sum()).tolist() == pytest.approx(shares, abs=0.02)
    with_digits = [
        [text for name, text in each if name == "comments" and re.search(r"\d", text)]
        for each in (before, after)
    ]
    assert with_digits[0]
    assert not with_digits[1]

    # The example's own check can fail.
    path.write_text(json.dumps({**saved, "seen": saved["seen"] + after[:1]}))
    with pytest.raises(AssertionError):
        run("blend.py", "--anneal --out job")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_pretraining_learns_and_is_killed_and_resumed_around_its_change_of_context(run):
    arguments = "--documents 400 --steps 24 --save-every 4 --out "

    def steps(batches, count):
        """Return the tokens of each step, in any order."""
        return [sorted(itertools.chain(*step)) for step in joined(batches, count)]

    batches, printed = run("pretrain.py", arguments + "whole")
    whole = steps(batches, 4)
    assert [round(len(step) / 512) for step in whole] == [1, 1, 2, 2] + [4] * 20
    assert numbers(r"context (\d+)", printed) == [128] * 3 + [512] * 3
    held_out = numbers(r"(?:prose|code) ([\d.]+)", printed)
    assert max(held_out[-2:]) < min(held_out[:2]) - 0.5

    # On two ranks, killed after the change and before its first checkpoint; then on one, killed again.
    before, first = killed_on_two_ranks("pretrain.py", arguments + "job", 2 * 14)
    assert steps(before, 2) == whole[:14]
    with pytest.raises(Stopped):
        run("pretrain.py", arguments + "job", 4 * 5)
    after, second = run("pretrain.py", arguments + "job")
    assert steps(after, 4) == whole[16:]
    assert numbers(r"(?:prose|code) ([\d.]+)", first + second) == pytest.approx(held_out, abs=0.003)


def test_the_pretrained_model_keeps_the_documents_of_a_batch_apart(run):
    with torch.random.fork_rng([]):
        model = runpy.run_path(str(EXAMPLES / "pretrain.py"))["Model"]()
    samples = [{"input_ids": list(text)} for text in (b"one document", b"x", b"and a longer one")]
    apart = torch.cat([model(collate_packed([sample])) for sample in samples])
    torch.testing.assert_close(model(collate_packed(samples)), apart)
    assert apart[1] == 0 < apart[0]


@pytest.fixture
def small_gpt2(tmp_path):
    """Return a folder with GPT-2's tokenizer and a model whose checkpoints take no time to write."""
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    config = transformers.GPT2Config(n_embd=16, n_head=2, n_layer=1, initializer_range=0.5)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:batches fill only")
def test_gpt2_is_scored_previewed_killed_and_resumed_on_fewer_ranks(run, small_gpt2):
    arguments = (
        f"--model {small_gpt2} --sentences 60 --steps 5 --batches 2 --max-tokens 64 --save-every 3 --out job"
    )
    before, first = killed_on_two_ranks("finetune_gpt2.py", arguments, 4)
    after, second = run("finetune_gpt2.py", arguments)

    from transformers import AutoTokenizer

    tokenizer, sentences = AutoTokenizer.from_pretrained(small_gpt2), sys.modules["common"].sentences(60)
    texts = [tokenizer.encode(tokenizer.bos_token + text) for i, text in enumerate(sentences) if i % 20]
    scores, lengths = load_metric("job/scores"), torch.tensor([len(text) for text in texts])
    metric = Metric(scores, Linear(25, 100, 3, increment=25), by="percentile")
    sampler = DataSampler(
        Source(57, lengths=lengths, metrics=metric), batch_size=Padded(64), grad_accum_steps=2
    )
    whole = [[texts[index][1:] for index in sampler.batch_at(step)] for step in range(5)]
    unpadded = [
        [[token for token in row if token != tokenizer.eos_token_id] for row in step]
        for step in before + joined(after, 2)
    ]
    assert unpadded == whole[:4] + whole[3:]
    # The first loss is the mean score of the first step's tokens, and the lost step repeats its loss.
    losses = [numbers(r"'loss': '?([\d.]+)", printed) for printed in (first, second)]
    ids = sampler.batch_at(0).cpu()
    expected = (scores[ids] * (lengths[ids] - 1)).sum() / (lengths[ids] - 1).sum()
    assert losses[0][0] == pytest.approx(expected.item(), abs=0.01)
    assert losses[1][0] == pytest.approx(losses[0][3], abs=0.01)
    assert first.count("Real tokens fill ") == 1
    assert "checkpoint-3 on 1 rank" in second


@pytest.mark.slow
def test_the_cost_of_padding_is_measured_three_ways(run, small_gpt2):
    _, printed = run("padding.py", f"--model {small_gpt2} --samples 1000 --max-tokens 128 --steps 1")
    plain, padded, packed = numbers(r"padding +([\d.]+)%", printed)
    assert plain > 30 > 5 > padded > packed == 0
    assert len(numbers(r"([\d.]+) real tokens a second", printed)) == 3


@pytest.mark.slow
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
