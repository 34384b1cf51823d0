"""The preview of a curriculum as text, and the ways of writing numbers that all previews share."""

from __future__ import annotations

import bisect
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from gpusampler.checks import Number
from gpusampler.previews.forecast import CurriculumForecast
from gpusampler.previews.profiles import Curve, Profile

_ROWS = 5
_BARS = " .:-=+*#%@"  # ASCII, so that any terminal or log file takes it
_WIDTH = 100
_SMALL = 10  # a pool is small at a tenth of the samples, and overworked at ten times the mean views


def report(run: CurriculumForecast) -> str:
    parts = [[headline(run), *_never(run)], _schedule_table(run)]
    parts += [list(_metric(curve, curve.profile, run.samples)) for curve in run.curves if curve.profile]
    return paragraphs(parts, warnings(run))


def warnings(run: CurriculumForecast) -> Iterator[str]:
    smallest = min(run.spans, key=lambda span: span.stage.size)
    found = f"the pool has {plural(smallest.stage.size, 'sample')} at step {run.step_of(smallest.start):,}"
    if smallest.stage.size < run.global_batch:
        yield f"{found}, fewer than the global batch of {run.global_batch:,}, so a step holds duplicates"
    small = [span for span in run.spans if span.stage.size * _SMALL <= run.samples]
    passes = sum((span.stop - span.start) / span.stage.size for span in small)
    if passes >= _SMALL * max(1, run.draws / run.samples):
        yield (
            f"{found} and repeats heavily: the run goes through it {passes:,.0f} times while it holds "
            "at most a tenth of the data. Start from a higher difficulty, or raise it sooner"
        )


def paragraphs(parts: list[list[str]], warned: Iterable[str]) -> str:
    wrapped = [textwrap.wrap(f"Warning: {warning}.", _WIDTH) for warning in warned]
    return "\n\n".join("\n".join(lines) for lines in parts + wrapped)


def headline(run: CurriculumForecast) -> str:
    return (
        f"{plural(run.samples, 'sample')}, {plural(run.steps, 'step')} of {run.global_batch:,}: "
        f"{views(run.draws / run.samples)} views a sample on average"
    )


def never_seen(run: CurriculumForecast) -> str:
    never = float(run.exposure.never.sum())
    about = "about " if run.exposure.why_inexact else ""
    return f"Never seen: {about}{plural(round(never), 'sample')} ({percent(never / run.samples)})"


def label(name: str) -> str:
    """Return a user's name for something, on one line."""
    return name if name.isprintable() else repr(name)


def _never(run: CurriculumForecast) -> Iterator[str]:
    left_out = run.exposure.left_out
    yield never_seen(run) + (f", of which {left_out:,} in no step's pool" if left_out else "")
    if run.exposure.why_inexact:
        yield f"That is an expectation, as {run.exposure.why_inexact}."


def _schedule_table(run: CurriculumForecast) -> list[str]:
    changes = sorted({step for curve in run.curves for step in curve.steps})
    last = run.first_step + run.steps - 1
    steps = changes
    if len(changes) > 2 * _ROWS:
        # Up to the last change, or to the end of the run if that is as good as there.
        end = run.steps if 20 * changes[-1] > 19 * last else changes[-1] - run.first_step
        steps = [min(run.first_step + end * row // _ROWS, last) for row in range(_ROWS + 1)]
    starts = [run.step_of(span.start) for span in run.spans]
    rows = []
    for step in sorted({*steps, last}):
        size = run.spans[bisect.bisect_right(starts, step) - 1].stage.size
        difficulties = [_difficulty(curve, step) for curve in run.curves]
        rows.append([f"{step:,}", *difficulties, f"{size:,}", percent(size / run.samples)])
    return table(["step", *(label(curve.name) for curve in run.curves), "pool", "of all"], rows)


def _difficulty(curve: Curve, step: int) -> str:
    difficulty = curve.difficulties[bisect.bisect_right(curve.steps, step) - 1]
    return number(difficulty) + ("%" if curve.by == "percentile" else "")


def _metric(curve: Curve, profile: Profile, n: int) -> Iterator[str]:
    yield f"{label(curve.name)} by {curve.by}: {curve.schedule}"
    most = max(1, int(profile.counts.max()))
    bars = "".join(_BARS[-(-count * (len(_BARS) - 1) // most)] for count in profile.counts.tolist())
    if not profile.only_order:
        yield f"  histogram from {number(profile.least)} to {number(profile.most)}  [{bars}]"
    rows = [
        [
            f"{100 * band.start / n:.0f}-{100 * band.stop / n:.0f}%",
            " to ".join(dict.fromkeys(map(number, (band.least, band.most)))),
            f"{band.size:,}",
            views(band.views / band.size),
            percent(band.never / band.size),
        ]
        for band in profile.coarse(_ROWS)
    ]
    values = "places" if profile.only_order else "values"
    yield from table(["easy to hard", values, "samples", "views each", "never seen"], rows)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return ["  " + "   ".join(map(str.rjust, row, widths)) for row in [header, *rows]]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: Number) -> str:
    return (
        f"{value:,}" if isinstance(value, int) else f"{value:,.0f}" if 1e4 <= value < 1e9 else f"{value:.4g}"
    )


def views(mean: float) -> str:
    return f"{mean:.1g}" if 0 < mean < 0.005 else f"{mean:,.{2 if mean < 100 else 0}f}"


def percent(share: float) -> str:
    """Round a share, but not so that a few samples look like none or like all."""
    if 1e-12 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 - 1e-12 else f"{share:.1%}"
