"""Tiny models and real jobs for the trainers of Hugging Face. Only the ranks import the frameworks."""

import gc
import json
import os
import signal
import warnings

import pytest
import torch
import torch.distributed as dist

from tests.processes import run_ranks

WORDS = 128


def job(ranks, function, *args):
    """Return what `function(*args)` does on each of so many ranks."""
    return run_ranks(ranks, _as_a_rank, function, args, timeout=90)


def killed_job(ranks, function, *args):
    with pytest.raises(ChildProcessError, match="exit code -9"):
        job(ranks, function, *args)


def kill():
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def _as_a_rank(function, args):
    gc.freeze()  # Frameworks collect garbage in every run, which is slow after their imports.
    os.environ.update(LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], TQDM_DISABLE="1")
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "set_epoch|the last . passes|a step's batches have")
    return function(*args)


def note(path, entry):
    """Add to this rank's log at once, so that a kill loses nothing."""
    with open(f"{path}.{dist.get_rank()}", "a") as file:
        print(json.dumps(entry), file=file)


def notes(path):
    """Return each entry of a log, as a tuple of all ranks' versions."""
    logs = [each.read_text().splitlines() for each in sorted(path.parent.glob(f"{path.name}.?"))]
    return [tuple(map(json.loads, lines)) for lines in zip(*logs, strict=True)]


def settings(folder, **changes):
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    plain = {"use_cpu": True, "ddp_backend": "gloo", "bf16": False, "gradient_checkpointing": False}
    return {"output_dir": str(folder), **quiet, **plain, **changes}


def tokenizer():
    """Return one whose words are `w2`, `w3` and so on, after one that pads and one that ends a text."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {"<pad>": 0, "<end>": 1, **{f"w{i}": i for i in range(2, WORDS)}}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def model(name="LlamaForCausalLM", seed=0, **changes):
    import transformers

    kind = getattr(transformers, name)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    fixed = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.5}
    torch.manual_seed(seed)
    return kind(
        kind.config_class(vocab_size=WORDS, pad_token_id=0, use_cache=False, **sizes, **fixed, **changes)
    )


def on(trainer, event, action):
    """Call `action()` at each of the trainer's events of this name."""
    from transformers import TrainerCallback

    callback = TrainerCallback()
    setattr(callback, event, lambda *_, **__: (action(), None)[1])
    trainer.add_callback(callback)
    return trainer
