"""Run the CPU benchmarks, and write their tables into docs/performance.md and their chart beside it."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

ROOT = Path(__file__).resolve().parent.parent
BEGIN, END = "<!-- benchmarks.report: begin -->", "<!-- benchmarks.report: end -->"
NOT_PEERS = ("native", "numpy", "floor")
PACKAGES = (
    "torch",
    "numpy",
    "scipy",
    "spdl",
    "deepspeed",
    "torchrl",
    "transformers",
    "trl",
    "lhotse",
    "sentence-transformers",
    "pytorch-metric-learning",
    "megatron-core",
    "ai2-olmo-core",
)

Result = dict[str, Any]
Rows = dict[str, dict[str, Result]]


class Comparison(NamedTuple):
    row: str
    peer: str
    sides: dict[str, Result]

    def speedup(self, side: str) -> float:
        return self.sides[self.peer]["median"] / self.sides[side]["median"]

    @property
    def target(self) -> float | None:
        return self.sides[self.peer].get("target")


def duration(seconds: float) -> str:
    scale, unit = next(
        each
        for each in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
        if seconds >= each[0] or each[1] == "ns"
    )
    return f"{number(seconds / scale)} {unit}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def timing(result: Result | None) -> str:
    """Return the median and, of several rounds, half the interquartile range as a share of it."""
    if result is None:
        return ""
    spread = f" ±{result['iqr'] / 2 / result['median']:.0%}" if result["rounds"] > 1 else ""
    return duration(result["median"] / result.get("per", 1)) + spread


def table(title: str, header: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [header, " | ".join(["---"] * (header.count("|") + 1)), *(" | ".join(row) for row in rows)]
    return f"### {title}\n\n" + "".join(f"| {line} |\n" for line in lines)


def comparisons(rows: Rows) -> Iterator[Comparison]:
    """Yield each row beside its fastest peer, or beside each if they have targets of their own."""
    for row, sides in rows.items():
        if "native" not in sides:
            continue
        peers = sorted(
            (side for side in sides if side not in NOT_PEERS), key=lambda side: sides[side]["median"]
        )
        for peer in peers if "each_peer" in sides["native"] else peers[:1]:
            yield Comparison(row, peer, sides)


def peer_cells(each: Comparison) -> list[str]:
    sides, verdict = each.sides, ""
    if each.target:
        verdict = f"{each.target:,}x, {'met' if each.speedup('native') >= each.target else '**missed**'}"
    portable = f"{number(each.speedup('numpy'))}x" if "numpy" in sides else ""
    times = [timing(sides.get(side)) for side in (each.peer, "native", "floor")]
    return [each.row, each.peer, *times, f"**{number(each.speedup('native'))}x**", verdict, portable]


def baseline_table(revision: str, earlier: list[Result], rows: Rows) -> str:
    """A row that must be no slower may differ by the spread of its two times."""

    def cells(old: Result, new: Result) -> list[str]:
        met = new["median"] - old["median"] <= (new["iqr"] + old["iqr"]) / 2
        verdict = f"no slower, {'met' if met else '**missed**'}" if new.get("no_slower") else ""
        return [new["row"], timing(old), timing(new), f"{old['median'] / new['median']:.2f}x", verdict]

    header = f"Work | At {revision} | Now | Speed-up | Target"
    return table(f"Beside revision {revision}", header, (cells(r, rows[r["row"]]["native"]) for r in earlier))


def tables(results: list[Result], rows: Rows) -> Iterator[str]:
    header = "Work | Peer | Peer's time | `native` | Floor | Speed-up | Target | `numpy` speed-up"
    yield table("Beside the peers", header, map(peer_cells, comparisons(rows)))
    stalls = [r for r in results if "longest_stall" in r and r["side"] != "floor"]
    yield table(
        "Longest wait for a batch after the first",
        "Work | Side | Wait",
        ([r["row"], r["side"], duration(r["longest_stall"])] for r in stalls),
    )
    yield table(
        "Budgets",
        "Work | `native` | Budget | Verdict",
        (
            [
                r["row"],
                timing(r),
                duration(r["budget"]),
                "met" if r["median"] / r.get("per", 1) < r["budget"] else "**missed**",
            ]
            for r in results
            if "budget" in r
        ),
    )
    yield table(
        "CPU time that `Loader` adds to a `DataLoader`",
        "Work | Time | Added | Budget | Verdict",
        (
            [
                r["row"],
                timing(r),
                f"{r['overhead']:.1%}",
                f"{r['overhead_budget']:.0%}",
                "met" if r["overhead"] < r["overhead_budget"] else "**missed**",
            ]
            for r in results
            if "overhead" in r
        ),
    )
    figures = (figure for r in results for figure in r.get("figures", []))
    yield table("Ratios and the quality of batches", "Figure | Value | Target", figures)
    memory = [[r["row"], *bytes_a_sample(r)] for r in results if "peak_a_sample" in r and "phase" not in r]
    memory += [
        [r["row"], "", f"{r['peak_bytes'] / 1e6:.2f} MB in all"]
        for r in results
        if "peak_bytes" in r and "side" in r
    ]
    yield table("Memory, beyond the inputs", "Work | Stays, bytes a sample | Peak, bytes a sample", memory)
    phases: Rows = {}
    for result in results:
        if "phase" in result:
            phases.setdefault(result["row"], {})[result["phase"]] = result
    yield table(
        "Scale",
        "Samples | Ranks | Stages | Build | Draw 20,000 steps | Seek to the last | Bytes a sample | At peak",
        (
            [
                row,
                *(timing(each.get(phase)) for phase in ("build", "draw", "seek")),
                *(bytes_a_sample(each["build"]) if "build" in each else ["", ""]),
            ]
            for row, each in phases.items()
        ),
    )
    analysis = [
        [
            r["group"],
            r["params"]["way"],
            timing(r),
            f"{r['peak_bytes'] / 1e6:.1f} MB" if "peak_bytes" in r else "",
        ]
        for r in results
        if r["name"].startswith("test_analyze[")
    ]
    yield table(
        "Analysis", "Work | Way | Time | Peak memory", sorted(analysis, key=lambda cells: len(cells[0]))
    )
    yield table(
        "Kernels, n = 10^6",
        "Kernel | Time an item",
        ([r["row"], timing(r)] for r in results if "kernel" in r),
    )


def bytes_a_sample(result: Result) -> list[str]:
    return [f"{result[key]:.1f}" for key in ("resident_a_sample", "peak_a_sample")]


def setting(machine: Result) -> str:
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed.get(name, 'not installed, so skipped')}" for name in PACKAGES)
    found = machine["cpu"]
    # A virtual machine gives processors of many generations one name.
    generation = "".join(f", {key} {found[key]}" for key in ("family", "model") if key in found)
    cpu = f"{found.get('brand_raw', machine['machine'])}{generation}, {found['count']} cores"
    return f"Measured on {cpu}, {machine['system']}, Python {machine['python_version']}; {versions}.\n"


def chart(rows: Rows, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = list(comparisons(rows))[::-1]
    figure = Figure(figsize=(9, 1.2 + 0.42 * len(shown)), layout="constrained")
    axes, places = figure.subplots(), range(len(shown))
    speedups = [each.speedup("native") for each in shown]
    colours = ["#2a78b5" if speedup >= 1 else "#c4543c" for speedup in speedups]
    bars = axes.barh(places, [speedup - 1 for speedup in speedups], 0.6, left=1, color=colours)
    axes.bar_label(bars, [f"{number(speedup)}x" for speedup in speedups], padding=4, fontsize=9)
    axes.set_yticks(places, [f"{each.row}\nbeside {each.peer}" for each in shown], fontsize=8)
    axes.set(xscale="log", xlim=(min([1, *speedups]) / 6, max([1, *speedups]) * 6))
    axes.set_xlabel("The peer's time over ours, on the CPU")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def run_benchmarks(root: Path, files: list[str], arguments: list[str], raw: Path) -> None:
    """Give each file a process, so that its figures do not depend on what others imported and allocated."""
    runs, part = [], raw.with_suffix(".part")
    for file in files:
        part.write_bytes(b"")  # stays empty if every row is skipped or left out
        command = [sys.executable, "-m", "pytest", f"benchmarks/{file}", *arguments, "-q", "-rs"]
        done = subprocess.run([*command, "--benchmark-quiet", f"--benchmark-json={part}"], cwd=root)
        if done.returncode != pytest.ExitCode.NO_TESTS_COLLECTED:
            done.check_returncode()
        if text := part.read_text(encoding="utf-8"):
            runs.append(json.loads(text))
        part.unlink()
    if not runs:
        raise SystemExit(f"no benchmark ran with the options {' '.join(arguments)}")
    joined = runs[0] | {"benchmarks": [each for run in runs for each in run["benchmarks"]]}
    raw.write_text(json.dumps(joined), encoding="utf-8")


def run_at(revision: str, arguments: list[str], raw: Path) -> None:
    """Build a git revision in a temporary folder, and run today's `test_peers.py` on it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        archive = ["git", "archive", "--end-of-options", revision]
        files = subprocess.run(archive, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x"], cwd=folder, check=True, input=files)
        for part in ("benchmarks", "tests"):
            shutil.rmtree(folder / part, ignore_errors=True)
            shutil.copytree(ROOT / part, folder / part)
        subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=folder, check=True)
        run_benchmarks(folder, ["test_peers.py"], arguments, raw)


def read(raw: Path) -> tuple[Result, list[Result]]:
    """Return the machine of a run, and its results."""
    run = json.loads(raw.read_text(encoding="utf-8"))
    return run["machine_info"], [
        {**each, **each["stats"], **each["extra_info"]} for each in run["benchmarks"]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--small", action="store_true", help="check the code at a small size; write to reports/")
    add("--only", metavar="EXPRESSION", help="run the rows that pytest's -k selects; write to reports/")
    add("--baseline", metavar="REVISION", help="time a git revision too, on the rows of test_peers.py")
    add("--reuse", action="store_true", help="write the report again from the last run with these options")
    options = parser.parse_args()
    reports = ROOT / "reports"
    reports.mkdir(exist_ok=True)
    stem = "small" if options.small else "some" if options.only else "benchmarks"
    raw, raw_baseline = reports / f"{stem}.json", reports / f"{stem}-baseline.json"
    if not options.reuse:
        small, only = ["--small"] * options.small, options.only or "test_"
        if options.baseline:
            run_at(options.baseline, ["-k", f"native and ({only})", *small], raw_baseline)
        files = sorted({path.name for path in ROOT.glob("benchmarks/test_*.py")} - {"test_gpu.py"})
        run_benchmarks(ROOT, files, ["-k", only, *small], raw)
    machine, results = read(raw)
    rows: Rows = {}
    for result in results:
        if "side" in result:
            rows.setdefault(result["row"], {})[result["side"]] = result

    folder = reports if options.small or options.only else ROOT / "docs"
    head, _, rest = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8").partition(BEGIN)
    parts = [setting(machine), *tables(results, rows)]
    if options.baseline:
        parts.insert(2, baseline_table(options.baseline, read(raw_baseline)[1], rows))
    body = "\n".join(parts)
    (folder / "performance.md").write_text(
        f"{head}{BEGIN}\n\n{body}\n{END}{rest.partition(END)[2]}", encoding="utf-8"
    )
    chart(rows, folder / "performance.png")
    print(f"Wrote {folder / 'performance.md'} and its chart")


if __name__ == "__main__":
    main()
