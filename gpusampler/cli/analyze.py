"""`gpusampler analyze`."""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gpusampler import analysis
from gpusampler.analysis.job import DEFAULT_INDEX_KEY
from gpusampler.cli.arguments import UsageError, at_least, call_users, import_object, load_column
from gpusampler.previews.profiles import on_host
from gpusampler.previews.text import label, number
from gpusampler.runtime.ranks import distributed

SUMMARY = "compute metrics over a dataset, and save them in a folder"
DESCRIPTION = """\
Compute metrics over a dataset, and save each as <name>.npy in a folder. If the run is cut short,
the same command carries on, on any number of ranks.

Python objects are given as module:name or path/to/file.py:name.

examples:
  gpusampler analyze corpus:train --metric corpus:length --out scores
  torchrun --nproc-per-node 8 -m gpusampler analyze corpus:train \\
      --metric loss=scoring:per_sample_loss --device cuda --batch-size 64 --out scores
"""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", metavar="DATASET", help="a map-style dataset, or a function or class that makes one")
    function: dict[str, Any] = {"action": "append", "default": [], "metavar": "[NAME=]FUNCTION"}
    add("--metric", **function, help="gives one value for each sample of a batch; repeat it for more metrics")
    add("--total", **function, help="gives one batch's sum; the sums are added up")
    add("--out", required=True, metavar="FOLDER", help="where the results go")
    add("--batch-size", type=at_least(1), default=1024, metavar="N", help="on each rank (default: 1024)")
    add(
        "--num-workers", type=at_least(0), default=0, metavar="N", help="loader processes a rank (default: 0)"
    )
    add("--collate-fn", metavar="FUNCTION", help="makes a batch from a list of samples")
    add("--device", help="where batches are moved; under torchrun, cuda is each rank's own GPU")
    add("--sample-indices", metavar="FILE[:COLUMN]", help="the id of the sample at each position")
    ids = parser.add_mutually_exclusive_group()
    ids.add_argument(
        "--index-key",
        default=DEFAULT_INDEX_KEY,
        metavar="KEY",
        help="the field of a batch with its ids (default: index)",
    )
    ids.add_argument("--no-index-key", action="store_true", help="take no ids from the batch")
    add("--no-progress", action="store_true", help="show no progress bar")
    add("--no-verify", action="store_true", help="reuse what is in FOLDER without checking it")


def run(args: argparse.Namespace) -> int:
    references = _references(args)
    if args.device == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        # Before any import, so that a model which a module puts on "cuda" lands on this rank's GPU.
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    metrics = {name: _function(reference, total) for name, (reference, total) in references.items()}
    dataset = import_object(args.dataset)
    if callable(dataset) and not hasattr(type(dataset), "__getitem__"):
        dataset = call_users(f"{args.dataset}()", dataset)
    results = analysis.analyze(
        dataset,
        metrics,
        out=args.out,
        batch_size=args.batch_size,
        num_workers=args.num_workers,
        collate_fn=None if args.collate_fn is None else import_object(args.collate_fn),
        sample_indices=None if args.sample_indices is None else load_column(args.sample_indices)[1],
        index_key=None if args.no_index_key else args.index_key,
        device=args.device,
        progress=not args.no_progress,
        verify=not args.no_verify,
    )
    if _is_first_rank():
        print(f"The results for {len(dataset):,} samples are in {args.out}")
        for name, values in results.items():
            print(f"  {label(name)}: {_summary(values, isinstance(metrics[name], analysis.Total))}")
    return 0


def _references(args: argparse.Namespace) -> dict[str, tuple[str, bool]]:
    """Return each metric's function, by name, and whether it is a total."""
    found: dict[str, tuple[str, bool]] = {}
    for text, total in [*((each, False) for each in args.metric), *((each, True) for each in args.total)]:
        name, equals, reference = text.partition("=")
        if not equals or os.path.isfile(text.rpartition(":")[0]):
            name, reference = text.rpartition(":")[2].rpartition(".")[2], text
        if name in found:
            raise UsageError(f"two metrics are named {name!r}; name them with NAME=FUNCTION")
        found[name] = reference, total
    if not found:
        raise UsageError("give at least one --metric or --total")
    return found


def _function(reference: str, total: bool) -> Any:
    function = import_object(reference)
    return analysis.Total(function) if total and not isinstance(function, analysis.Total) else function


def _is_first_rank() -> bool:
    if distributed():
        return dist.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


def _summary(values: Tensor, total: bool) -> str:
    if total:
        return (
            f"total {number(values.item())}"
            if values.numel() == 1
            else f"totals of shape {list(values.shape)}"
        )
    array = on_host(values).copy()
    places = [0, (len(array) - 1) // 2, len(array) - 1]
    array.partition(places)
    least, median, most = map(number, array[places].tolist())
    return f"from {least} to {most}, median {median}"
