"""What the language-model examples share: their text, and the plumbing of a job."""

import ast
import contextlib
import os
import re
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist


def sentences(count=None):
    """Return the first `count` sentences of the standard library's docstrings, or all of them."""
    return _collect(_sentences, count)


def docstrings(count=None):
    """Return its whole docstrings."""
    return _collect(_docstrings, count)


def functions(count=None):
    """Return its short functions that are not in a class."""
    return _collect(re.compile(r"^def .*\n(?: .*\n){1,8}(?=\n\S|\n\n)", re.MULTILINE).findall, count)


def definitions(count=None):
    """Return its functions and classes, however long."""
    return _collect(re.compile(r"^(?:def|class) .*\n(?:\n*[ )].*\n)+", re.MULTILINE).findall, count)


def comments(count=None):
    """Return its lines of comment."""
    return _collect(re.compile(r"^ *# (\w.{20,})", re.MULTILINE).findall, count)


def messages(count=None):
    """Return its error messages."""
    return _collect(re.compile(r"""raise \w+\(["']([^"'\n]{10,})""").findall, count)


def _collect(pieces, count):
    """Return the distinct `pieces` of the standard library's modules."""
    found = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        found.update(dict.fromkeys(pieces(path.read_text(encoding="utf-8"))))
        if count and len(found) >= count:
            break
    return list(found)[:count]


def _docstrings(module):
    for node in ast.walk(ast.parse(module)):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            yield ast.get_docstring(node)


def _sentences(module):
    for docstring in _docstrings(module):
        for piece in re.split(r"\n\n|(?<=\.)\s+", docstring):
            sentence = " ".join(piece.split())
            if re.fullmatch(r"[A-Z][\w ,;:'()-]{15,200}\.", sentence):  # prose, not code or a table
                yield sentence


@contextlib.contextmanager
def job():
    """Join torchrun's other ranks, if there are any. Gives the rank, the world size and the device."""
    gpus = torch.cuda.device_count()
    device = (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus) if gpus else torch.device("cpu")
    )
    if gpus:
        torch.cuda.set_device(device)
    if "RANK" not in os.environ:
        yield 0, 1, device
        return
    # NCCL needs a GPU for each rank.
    dist.init_process_group("nccl" if gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else "gloo")
    yield dist.get_rank(), dist.get_world_size(), device
    dist.barrier()
    dist.destroy_process_group()


def mean_over_ranks(value):
    value = value.detach().clone()
    if dist.is_initialized():
        dist.all_reduce(value)
        value /= dist.get_world_size()
    return value.item()


def save(path, step, **parts):
    """Save the state of each part. A kill leaves the previous checkpoint whole."""
    draft = path.with_suffix(".tmp")
    torch.save({"step": step, **{name: part.state_dict() for name, part in parts.items()}}, draft)
    draft.replace(path)


def resume(path, **parts):
    """Load what `save` wrote, if anything, and return how many steps are done."""
    if not path.exists():
        return 0
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])
    return checkpoint["step"]
