"""Run the GPU tests, compute-sanitizer and the GPU benchmarks, and write a short report.

Run `python -m benchmarks.gpu_report` in a checkout. It needs no network, and no installed gpusampler.
The exit status is 0 if every check passed, even with a target missed; 1 if not, or if the GPU fails its
start-up check; and 2 without a GPU.
"""

import argparse
import datetime
import itertools
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import journal
from gpusampler import __version__, backends

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
NATIVE_LOADS = "from gpusampler.backends.native import NativeBackend; NativeBackend()"
KNOWN_ANSWERS = "from gpusampler import selfcheck; wrong = selfcheck.failures(); assert not wrong, wrong"
STEPS = ["tests", "sanitizer", "benchmarks"]


class Check(NamedTuple):
    name: str
    outcome: str
    detail: str


class Target(NamedTuple):
    """`measure(results)` must be at least `bound` or, with `upper`, below it."""

    work: str
    wanted: str
    measure: Callable[[dict], float]
    unit: str
    bound: float
    upper: bool = False


def _median(results, name):
    return results[f"test_{name}"]["stats"]["median"]


def _speed_up(results, name, *peers):
    return min(_median(results, f"{name}[{peer}]") for peer in peers) / _median(
        results, f"{name}[gpusampler]"
    )


def _billions_a_second(name):
    return lambda results: results[f"test_{name}"]["extra_info"]["n"] / _median(results, name) / 1e9


TARGETS = [
    Target(
        "Shuffle of 2^28",
        "5x the faster of `torch.randperm` and CuPy",
        lambda results: _speed_up(results, "shuffle", "torch", "cupy", "cupy_choice"),
        "x",
        5,
    ),
    Target(
        "The same", "50 billion indices a second", _billions_a_second("shuffle[gpusampler]"), " billion", 50
    ),
    Target(
        "10^8 weighted draws from 10^8 weights",
        "3x `cumsum` plus `searchsorted` in torch",
        lambda results: _speed_up(results, "weighted", "torch"),
        "x",
        3,
    ),
    Target(
        "10^8 weighted draws without replacement",
        "0.8x a sort of float64 waiting times in torch",
        lambda results: _speed_up(results, "without_replacement", "torch"),
        "x",
        0.8,
    ),
    Target(
        "Two-metric curriculum over 10^9 samples, already on the device",
        "built in under 0.5 s",
        lambda results: _median(results, "curriculum_build"),
        " s",
        0.5,
        upper=True,
    ),
    Target(
        "A batch inside a busy training loop",
        "no sync of the training stream",
        lambda results: results["test_batch_in_a_busy_loop"]["extra_info"]["stalls"],
        " stalls",
        1,
        upper=True,
    ),
    Target(
        "The same",
        "under 10 microseconds of host time from `tensors()`",
        lambda results: results["test_batch_in_a_busy_loop"]["stats"]["mean"] * 1e6,
        " microseconds",
        10,
        upper=True,
    ),
    Target(
        "Priority sample plus update, n = 10^8, batch 1,024, in a CUDA graph",
        "under 50 microseconds",
        lambda results: _median(results, "priority_step") * 1e6,
        " microseconds",
        50,
        upper=True,
    ),
    Target(
        "`DataSampler`, 10 sources with curricula, one large launch",
        "10 billion indices a second",
        _billions_a_second("blend"),
        " billion",
        10,
    ),
    Target(
        "`Packed` over 10^9 lengths already on the device",
        "first batch in under 1.5 s",
        lambda results: _median(results, "packed_first_batch"),
        " s",
        1.5,
        upper=True,
    ),
    Target(
        "`continue_from` with new scores for 10^9 samples",
        "under 1 s",
        lambda results: _median(results, "continue_with_new_scores"),
        " s",
        1,
        upper=True,
    ),
    Target(
        "`RateSampler.update`, n = 10^8, batch 1,024",
        "no sync of the training stream",
        lambda results: results["test_rate_update"]["extra_info"]["stalls"],
        " stalls",
        1,
        upper=True,
    ),
    Target(
        "A lap of `RateSampler` over 10^9 samples",
        "planned in under 0.5 s",
        lambda results: _median(results, "rate_lap"),
        " s",
        0.5,
        upper=True,
    ),
]


def run(name, command, log, timeout, **environment):
    """Run one step with its output in `log`, of which the last line goes into the report."""
    print(f"{name}: running, with its output in {log}", flush=True)
    started = time.monotonic()
    with log.open("w") as output:
        try:
            status = subprocess.run(
                command,
                cwd=ROOT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=timeout,
            ).returncode
            outcome = "FAILED" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = "TIMED OUT"
    last = (log.read_text(errors="replace").strip().splitlines() or ["no output"])[-1]
    last = last.strip("= ").replace("|", "/").replace("`", "'")[:200]
    print(f"{name}: {outcome} after {time.monotonic() - started:.0f} s: {last}", flush=True)
    return Check(name, outcome, f"`{last}`")


def ensure_native(log, timeout):
    """Build the native library in place if it is missing or stale, since the tests compare with it."""
    name = "Native library"
    if not isinstance(backends.native_backend(), str):
        return Check(name, "passed", "already built")
    run("Building", [sys.executable, "setup.py", "build_ext", "--inplace", "--force"], log, timeout)
    # The build is optional, so it succeeds even when the compiler does not.
    loaded = (
        subprocess.run([sys.executable, "-c", NATIVE_LOADS], cwd=ROOT, capture_output=True).returncode == 0
    )
    return Check(name, "passed", "built in place") if loaded else Check(name, "FAILED", f"see `{log.name}`")


def sanitize(log, timeout):
    name = "compute-sanitizer"
    program = shutil.which(name) or shutil.which(name, path="/usr/local/cuda/bin")
    if program is None:
        return Check(name, "not run", "not installed")
    # Libraries probe the driver with calls that fail harmlessly; torch's cache would hide an overrun.
    options = ["--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "1"]
    environment = {"GPUSAMPLER_BACKEND": "cuda", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return run(name, [program, *options, sys.executable, "-c", KNOWN_ANSWERS], log, timeout, **environment)


def run_benchmarks(times, log, timeout, *arguments, **environment):
    """Run the benchmarks. After one that fails, hangs or is killed, a new process goes on with the rest.

    A failure can leave CUDA unusable, so nothing follows it in the same process.
    """
    command = [*PYTEST, "-x", "-p", "benchmarks.journal", f"--journal={times}", *arguments]
    begun = 0
    for attempt in itertools.count(1):
        own_log = log if attempt == 1 else log.with_stem(f"{log.stem}-{attempt}")
        check = run("Benchmarks", command, own_log, timeout, **environment)
        before, begun = begun, len(journal.read(times))
        if check.outcome == "passed" or begun == before:
            break
    lost = [
        name for name, entry in journal.read(times).items() if entry["outcome"] not in ("passed", "skipped")
    ]
    return Check(check.name, "FAILED", f"no figures from `{'`, `'.join(lost)}`") if lost else check


def judge(target, results, rehearsal):
    """Return a target's measured value and its verdict."""
    try:
        value = target.measure(results)
    except KeyError:
        return "", "not measured"
    met = value < target.bound if target.upper else value >= target.bound
    return f"{value:,.4g}{target.unit}", "not judged" if rehearsal else "met" if met else "MISSED"


def _table(header, rows):
    return [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]] + [""]


def render(card, versions, checks, results, rehearsal):
    lines = [f"# gpusampler {__version__} on {card}", ""]
    if rehearsal:
        lines += ["This is a rehearsal at a small size. Nothing ran on a GPU, so no target is judged.", ""]
    lines += [f"{datetime.date.today()}; {versions}.", "", "## Checks", ""]
    lines += _table(["Check", "Outcome", "Detail"], checks)
    lines += ["## Targets for an H100", ""]
    rows = [[target.work, target.wanted, *judge(target, results, rehearsal)] for target in TARGETS]
    lines += _table(["Work", "Target", "Measured", "Verdict"], rows)
    lines += ["## Times in milliseconds, and host memory", ""]
    lines += ["The last column is the most host memory that a benchmark held, in bytes for each sample."]
    lines += ["On the CPU, that includes what a GPU would hold.", ""] if rehearsal else [""]
    columns = ["median", "mean", "min", "max"]
    rows = [
        [
            f"`{name}`",
            f"{result['extra_info']['n']:,}",
            *(f"{result['stats'][key] * 1e3:.4g}" for key in columns),
            "" if result["peak"] is None else f"{result['peak'] / result['extra_info']['n']:,.1f}",
        ]
        for name, result in results.items()
    ]
    return "\n".join(lines + _table(["Benchmark", "n", *columns, "Host memory"], rows))


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at a small size")
    parser.add_argument("--out", type=Path, default=ROOT / "reports", help="the folder (default: reports)")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS, help="run only these steps")
    parser.add_argument("--tests", nargs="+", metavar="PATH", help="where to look for tests (default: all)")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for each step (default: 1800)")
    return parser.parse_args(argv)


def main(argv=None):
    options = _parse(argv)
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    if options.rehearse:
        card, stem, environment = "the CPU", "rehearsal", {"GPUSAMPLER_BACKEND": "native"}
        selection = ["-m", "not gpu", *(options.tests or ["tests/gpu"])]
    else:
        if isinstance(cuda := backends.cuda_backend(), backends.FailedCheck):
            print(f"FAILED: {cuda}", file=sys.stderr)
            return 1
        if isinstance(cuda, str):
            print(
                f"There is no GPU to report on: {cuda}. Pass --rehearse to run on the CPU.", file=sys.stderr
            )
            return 2
        card, stem, environment = torch.cuda.get_device_name(cuda.device), "gpu", {}
        selection = ["-m", "gpu", "--continue-on-collection-errors", *(options.tests or ["tests"])]
        versions += f", CuPy {sys.modules['cupy'].__version__}, CUDA {torch.version.cuda}"
    options.out.mkdir(parents=True, exist_ok=True)
    folder, limit = options.out.resolve(), options.timeout
    report, times = folder / f"{stem}.md", folder / f"{stem}-benchmarks.jsonl"
    times.unlink(missing_ok=True)

    def log(step):
        return folder / f"{stem}-{step}.log"

    def tests():
        return run("Tests", [*PYTEST, *selection], log("tests"), limit, **environment)

    def sanitizer():
        if options.rehearse:
            return Check("compute-sanitizer", "not run", "needs a GPU")
        return sanitize(log("sanitizer"), limit)

    def benchmarks():
        return run_benchmarks(times, log("benchmarks"), limit, "benchmarks/test_gpu.py", **environment)

    checks = [ensure_native(log("build"), limit)]
    for step in (tests, sanitizer, benchmarks):
        if step.__name__ in options.only:
            checks.append(step())
        # Written after each step, so that a run which is cut short still leaves a report.
        results = {name: entry for name, entry in journal.read(times).items() if "stats" in entry}
        report.write_text(render(card, versions, checks, results, options.rehearse), encoding="utf-8")
    print(f"\n{report.read_text(encoding='utf-8')}\nWritten to {report}")
    return int(any(check.outcome not in ("passed", "not run") for check in checks))


if __name__ == "__main__":
    sys.exit(main())
