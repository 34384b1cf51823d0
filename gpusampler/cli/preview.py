"""`gpusampler preview`."""

from __future__ import annotations

import argparse
from typing import Any

from gpusampler import DataSampler, Packed, Pieces, TokenFiles, Windows, previews
from gpusampler.cli.arguments import UsageError, at_least, load_column, parse_schedule
from gpusampler.cli.deepspeed_preview import preview_config
from gpusampler.previews import plots
from gpusampler.samplers.metrics import Metric

SUMMARY = "see what a curriculum or a blend will do before training on it"
DESCRIPTION = """\
Show each metric's histogram, the difficulty and the pool by step, and how often easy and hard
samples will be seen. Nothing is drawn, so a long run takes no longer than a short one.
For token files, show each corpus's size, its share and its laps, and how full batches are.

FILE is a .npy, .npz, .pt or .bin/.idx file, a table, or a folder from analyze.
SCHEDULE is written as in Python, in quotes, or is a module:name:
  'Linear(start, end, steps, increment=...)'
  'Root(start, end, steps, degree=2, increment=...)'
  'Discrete([difficulty, ...], [until, ...])'

examples:
  gpusampler preview --by-percentile loss.npy 'Linear(1, 100, 5000)' --batch-size 256
  gpusampler preview --by-value scores:length 'Linear(64, 2048, 9000, increment=8)' \\
      --by-percentile scores:rarity 'Root(5, 100, 9000)' \\
      --batch-size 32 --world-size 8 --plot plan.png
  gpusampler preview --deepspeed ds_config.json --world-size 8
  gpusampler preview --tokens 'web/*.bin' --tokens 'code/*.bin' --shares 7 3 \\
      --pieces 4096 --batch-size 4 --world-size 8 --steps 10000
"""

_PASSED_ON = ("batch_size", "grad_accum_steps", "steps_per_epoch", "unseen_first", "balance", "seed")


class _AddMetric(argparse.Action):
    """Keeps metrics of both kinds in the order given."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.metrics = [*namespace.metrics, (*values, self.const)]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "the curriculum (repeat for more metrics; their pools intersect)"
    ).add_argument
    metric: dict[str, Any] = {"action": _AddMetric, "dest": "metrics", "default": [], "nargs": 2}
    metric["metavar"] = ("FILE[:COLUMN]", "SCHEDULE")
    add("--by-value", const="value", **metric, help="admit values up to the difficulty")
    add("--by-percentile", const="percentile", **metric, help="admit the easiest, the difficulty in percent")
    add("--deepspeed", metavar="CONFIG", help="take the metrics and the sampler from a DeepSpeed JSON config")

    add = parser.add_argument_group("or token files").add_argument
    count: dict[str, Any] = {"type": at_least(1), "metavar": "N"}
    add(
        "--tokens", action="append", nargs="+", metavar="PATH", help="a corpus's files or patterns; repeat it"
    )
    add("--shares", type=float, nargs="+", metavar="W", help="each corpus's weight (default: its tokens)")
    add("--pieces", **count, help="cut only documents longer than N, and pack rows of N tokens")
    add("--windows", **count, help="cut the documents, laid end to end, into rows of N tokens")
    add("--balance", **count, help="even out the ranks' work over stretches of N steps")
    add("--dtype", help="a token's type, such as uint16, if the files do not say")
    add("--eos", type=at_least(0), metavar="TOKEN", help="ends each document, in files without an index")
    add("--bos", type=at_least(0), metavar="TOKEN", help="begins each document, likewise")

    add = parser.add_argument_group("the sampler").add_argument
    add("--batch-size", **count, help="samples or rows in one rank's batch; needed unless CONFIG has it")
    add("--world-size", **count, help="data-parallel ranks (default: 1)")
    add("--grad-accum-steps", **count, help="batches that a rank takes in a step (default: 1)")
    add("--steps-per-epoch", **count, help="default: the samples over the global batch, rounded up")
    add("--weights", metavar="FILE[:COLUMN]", help="draw by weight, with replacement")
    add("--unseen-first", action="store_true", default=None, help="take samples never drawn before others")
    add("--seed", type=at_least(0), metavar="N", help="default: 0")

    add = parser.add_argument
    add("--steps", **count, help="length of the run (default: the epochs that the schedules need)")
    add("--plot", metavar="PATH", help="also draw it, into a .png, .svg or .pdf file")


def run(args: argparse.Namespace) -> int:
    if bool(args.metrics) + (args.deepspeed is not None) + bool(args.tokens) != 1:
        raise UsageError("give either --by-value and --by-percentile metrics, --tokens or --deepspeed")
    if not args.tokens:
        _refuse(args, ("shares", "pieces", "windows", "balance", "dtype", "eos", "bos"), "needs --tokens")
    if args.batch_size is None and args.deepspeed is None:
        raise UsageError("--batch-size is required")
    if args.plot is not None:
        plots.check_target(args.plot)
    found = _of_metrics(args) if args.metrics else _of_tokens(args) if args.tokens else _of_config(args)
    print(found)
    if args.plot is not None:
        found.plot(args.plot)
        print(f"\nThe plot is in {args.plot}")
    return 0


def _of_metrics(args: argparse.Namespace) -> previews.Preview:
    schedules = [parse_schedule(schedule) for _, schedule, _ in args.metrics]
    metrics: dict[str, Metric] = {}
    for (reference, _, by), schedule in zip(args.metrics, schedules, strict=True):
        name, values = load_column(reference)
        while name in metrics:
            name = f"{name} #{len(metrics) + 1}"
        metrics[name] = Metric(values, schedule, by=by)
    weights = None if args.weights is None else load_column(args.weights)[1]
    return previews.preview(
        metrics, steps=args.steps, weights=weights, world_size=args.world_size or 1, **_passed_on(args)
    )


def _of_tokens(args: argparse.Namespace) -> previews.Preview:
    _refuse(args, ("weights", "unseen_first"), "does not apply to --tokens, which takes --shares")
    if (args.pieces is None) == (args.windows is None):
        raise UsageError("--tokens needs either --pieces or --windows")
    if args.shares and len(args.shares) != len(args.tokens):
        raise UsageError(f"--shares must have a weight for each --tokens; found {len(args.shares)}")
    sources: dict[str, Pieces | Windows] = {}
    for paths in args.tokens:
        name = paths[0] + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")
        if name in sources:
            raise UsageError(f"--tokens must name each corpus once; found {name} again")
        files = TokenFiles(paths, dtype=args.dtype, eos=args.eos, bos=args.bos)
        sources[name] = Pieces(files, args.pieces) if args.pieces else Windows(files, args.windows)
        print(f"{name}: {sources[name]}")
    print()
    options = _passed_on(args)
    if args.pieces:
        options["batch_size"] = Packed(args.pieces, rows=args.batch_size)
    sampler = DataSampler(
        sources, args.shares, rank=0, world_size=args.world_size or 1, device="cpu", **options
    )
    return previews.preview(sampler, args.steps)


def _of_config(args: argparse.Namespace) -> previews.Preview:
    _refuse(
        args, ("steps_per_epoch", "weights", "unseen_first", "seed"), "does not apply to a DeepSpeed config"
    )
    sizes = {key: getattr(args, key) for key in ("steps", "batch_size", "grad_accum_steps", "world_size")}
    return preview_config(args.deepspeed, **sizes)


def _passed_on(args: argparse.Namespace) -> dict[str, Any]:
    return {key: getattr(args, key) for key in _PASSED_ON if getattr(args, key) is not None}


def _refuse(args: argparse.Namespace, keys: tuple[str, ...], why: str) -> None:
    for key in keys:
        if getattr(args, key) is not None:
            raise UsageError(f"--{key.replace('_', '-')} {why}")
