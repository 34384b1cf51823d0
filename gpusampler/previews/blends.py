"""The preview of a `DataSampler`, as text and as a picture."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpusampler.backends.base import Array
from gpusampler.previews import plots, text
from gpusampler.previews.blend_forecast import OFFERED, Forecast
from gpusampler.previews.text import plural

_HEAVY = 4  # laps for each of the run's epochs
_COLUMNS = 5
_DEALS = ["as it is", *(f"balance={steps}" for steps in OFFERED)]
_SHOWN = len(plots.COLOURS)


def warnings(run: Forecast) -> Iterator[str]:
    for source in np.argsort(-run.laps[-1], kind="stable").tolist():
        if (laps := run.laps[-1, source]) > _HEAVY * max(1, run.views):
            yield (
                f"source {run.names[source]!r} repeats heavily: it goes through its pool {laps:,.1f} times, "
                f"against {text.views(run.views)} views for the average sample. Lower its weight, or give it "
                "a larger pool"
            )


def report(run: Forecast) -> str:
    even = [run.steps[(len(run.steps) - 1) * part // _COLUMNS] for part in range(_COLUMNS + 1)]
    steps = sorted({*even, *(run.changes if len(run.changes) < _COLUMNS else ())})
    at, (shown, names) = np.searchsorted(run.steps, steps), _largest(run)

    def rows(title: str, names: list[str], values: Array, style: Callable[[Any], str]) -> list[list[str]]:
        found = [[name, *map(style, row)] for name, row in zip(names, values.T.tolist(), strict=False)]
        return [[""] * len(steps), [title, *[""] * (len(steps) - 1)], *found]

    table = [
        *rows(_shares_title(run), names, _shares(run, at, shown), text.percent),
        *rows("Laps by the end", names, run.laps[at[1:]][:, shown], text.views),
        *rows("Pool at the start", names, run.pools[at[:-1]][:, shown], "{:,.0f}".format),
    ]
    if run.tokens is not None:
        tokens = np.add.reduceat(run.tokens, at[:-1])
        table += rows("Batches", ["fill", "padding"], _fill_and_padding(tokens), text.percent)
    if run.work is not None:
        table += rows("Ranks wait", _DEALS, _waits(np.add.reduceat(run.work, at[:-1])), text.percent)
    header = ["From step", *(f"{step:,}" for step in steps[:-1])]
    warned = list(warnings(run))
    if len(warned) > _SHOWN:
        warned[_SHOWN - 1 :] = [f"so do {len(warned) - _SHOWN + 1:,} more sources, which `warnings` lists"]
    return text.paragraphs([[_headline(run)], [line.rstrip() for line in text.table(header, table)]], warned)


def figure(run: Forecast) -> Any:
    from matplotlib.figure import Figure

    panels = 3 + (run.tokens is not None) + (run.work is not None)
    figure: Any = Figure(figsize=(10, 6 if panels > 3 else 3.6), layout="constrained")
    figure.suptitle(_headline(run), fontsize=11, linespacing=1.4)
    grid = (1, 3) if panels == 3 else (2, -(-panels // 2))
    shares, laps, pools, *rest = (figure.add_subplot(*grid, number + 1) for number in range(panels))
    (shown, names), steps, lines = _largest(run), run.steps, []
    percents = 100 * _shares(run, np.arange(len(steps)), shown).T
    for values, colour, source in itertools.zip_longest(percents, plots.COLOURS[: len(shown)], shown):
        lines.append(shares.stairs(values, steps, baseline=None, color=colour or "#888888", linewidth=1.5))
        if source is not None:
            laps.plot(steps, run.laps[:, source], color=colour)
            pools.stairs(run.pools[:-1, source], steps, baseline=None, color=colour, linewidth=1.5)
    plots.legend(figure, lines, names, loc="outside lower center", ncols=4)
    shares.set(title=_shares_title(run), ylabel="%")
    laps.set(title="Laps", ylabel="laps")
    pools.set(title="Pool size", ylabel="samples")
    plots.count_ticks(pools.yaxis)
    for title, labels, values in (
        ("Ranks wait", _DEALS, None if run.work is None else _waits(run.work)),
        ("Batches", ["fill", "padding"], None if run.tokens is None else _fill_and_padding(run.tokens)),
    ):
        if values is not None:
            axes = rest.pop()
            for line, name, style in zip(values.T, labels, ("-", ":", "--"), strict=False):
                axes.stairs(100 * line, steps, baseline=None, color="#444444", linestyle=style, label=name)
            axes.set(title=title, ylabel="%")
            axes.legend(loc="center right", frameon=True, framealpha=0.9, edgecolor="none")
    for axes in figure.axes:
        plots.step_axis(axes, steps[0], steps[-1])
        axes.set_ylim(-0.02 * axes.dataLim.ymax, 1.05 * axes.dataLim.ymax or 1)
    return figure


def _headline(run: Forecast) -> str:
    headline = (
        f"{plural(len(run.names), 'source')}, {plural(sum(run.samples), 'sample')}, "
        f"steps {run.steps[0]:,} to {run.steps[-1] - 1:,}: {text.views(run.views)} views a sample on average"
    )
    if run.tokens is not None:
        fill, padding = map(text.percent, _fill_and_padding(run.tokens.sum(0)))
        headline += f"\nReal tokens fill {fill} of the budget, and {padding} of a batch is padding"
    if run.work is not None:
        own, *offered = map(text.percent, _waits(run.work.sum(0)))
        others = ", and ".join(f"{wait} with {name}" for wait, name in zip(offered, _DEALS[1:], strict=True))
        headline += f"\nRanks wait for the slowest {own} of the time; it would be {others}"
    return headline


def _waits(work: Array) -> Array:
    return 1 - work[..., 1] / work[..., 0]


def _largest(run: Forecast) -> tuple[list[int], list[str]]:
    """Return the sources that give most, and their names, with one more name for any others."""
    shown = sorted(np.argsort(-run.given[-1], kind="stable")[:_SHOWN].tolist())
    others = [f"({plural(len(run.names) - _SHOWN, 'other')})"] * (len(run.names) > _SHOWN)
    return shown, [plots.short(run.names[source]) for source in shown] + others


def _shares(run: Forecast, at: Array, shown: list[int]) -> Array:
    """Return the shares of some sources, and then of any others, between the steps numbered `at`."""
    given = np.diff(run.given[at], axis=0)
    others = [np.delete(given, shown, axis=1).sum(1)] * (len(run.names) > _SHOWN)
    return np.asarray(np.column_stack([given[:, shown], *others]) / given.sum(1, keepdims=True))


def _shares_title(run: Forecast) -> str:
    return f"Share of {'samples' if run.tokens is None else 'tokens'}"


def _fill_and_padding(tokens: Array) -> Array:
    real, padded, budget = tokens.T
    return np.stack([real / budget, 1 - real / padded], axis=-1)
