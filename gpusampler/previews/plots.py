"""A preview as a picture. matplotlib is loaded only to draw one, and pyplot's state is never touched."""

from __future__ import annotations

import importlib.util
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpusampler.checks import Number
from gpusampler.formats.atomic import atomic_write
from gpusampler.previews import text
from gpusampler.previews.forecast import CurriculumForecast
from gpusampler.previews.profiles import Curve, Profile, plottable

_FORMATS = (".png", ".svg", ".pdf")
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's
_LONGEST_NAME = 36
_SMOOTH = 50_000  # with fewer samples, single percentiles show mostly noise
_STYLE: Any = {
    "text.parse_math": False,  # a metric's name may hold dollar signs
    "svg.fonttype": "none",
    "figure.constrained_layout.w_pad": 0.1,
    "figure.constrained_layout.h_pad": 0.07,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


def check_target(path: str | os.PathLike[str]) -> Path:
    """Return the path of a plot, or raise whatever would keep it from being written."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path; found {type(path).__name__}")
    target = Path(os.path.expanduser(path))
    if target.suffix.lower() not in _FORMATS:
        raise ValueError(f"the name of a plot must end in .png, .svg or .pdf; found {str(target)!r}")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{target}: the folder for the plot does not exist")
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("plots need matplotlib; run pip install 'gpusampler[plot]'")
    return target


def save(draw: Callable[[], Any], path: str | os.PathLike[str]) -> None:
    target = check_target(path)
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE]), atomic_write(target) as file:
        draw().savefig(file, format=target.suffix.lower()[1:], dpi=100)


def figure(run: CurriculumForecast) -> Any:
    """Return a row for each metric, above one for the run as a whole."""
    from matplotlib.figure import Figure

    rows = len(run.curves)
    figure: Any = Figure(figsize=(10, 3.2 + 2 * rows), layout="constrained")
    figure.suptitle(f"{text.headline(run)}\n{text.never_seen(run)}", fontsize=11, linespacing=1.4)
    above, below = figure.subfigures(2, 1, height_ratios=[2 * rows, 2.6])
    pool, views, never = below.subplots(1, 3)
    drawn = []
    for curve, colour, (histogram, difficulty) in zip(
        run.curves, itertools.cycle(COLOURS), above.subplots(rows, 2, squeeze=False)
    ):
        _by_step(difficulty, run, curve.steps, curve.difficulties, colour)
        difficulty.set(title=f"{short(curve.name)}: schedule", ylabel=curve.by)
        if curve.profile is None or curve.profile.only_order:
            why = "no values in its files" if curve.profile else "filters no samples"
            histogram.set_title(f"{short(curve.name)}: {why}")
            histogram.set_axis_off()
        else:
            _histogram(histogram, curve, curve.profile, run.samples, colour)
        if curve.profile:
            drawn.append((_exposure(views, never, curve.profile, run.samples, colour), short(curve.name)))

    steps = [run.step_of(span.start) for span in run.spans]
    _by_step(pool, run, steps, [span.stage.size for span in run.spans], "#444444")
    pool.set(title="Pool size", ylabel="samples", ylim=(0, 1.05 * run.samples))
    _label_exposure(views, never, run)
    if len(drawn) > 1:
        legend(views, [line for line, _ in drawn], [name for _, name in drawn], loc="upper right")
    return figure


def legend(owner: Any, lines: list[Any], names: list[str], **options: Any) -> None:
    # Named afterwards, since a legend drops labels that begin with an underscore.
    for entry, name in zip(
        owner.legend(lines, ["."] * len(lines), **options).get_texts(), names, strict=True
    ):
        entry.set_text(name)


def step_axis(axes: Any, first: int, end: int) -> None:
    axes.set(xlabel="step", xlim=(first, end))
    axes.locator_params(axis="x", nbins=5, integer=True)
    count_ticks(axes.xaxis)


def _by_step(
    axes: Any, run: CurriculumForecast, steps: list[int], values: Sequence[Number], colour: str
) -> None:
    end = run.first_step + run.steps
    heights = plottable(np.array([*values, values[-1]], np.float64))
    axes.step([*steps, end], heights, where="post", color=colour)
    step_axis(axes, run.first_step, end)
    axes.locator_params(axis="y", nbins=5, integer=all(isinstance(value, int) for value in values))
    if min(values) >= 0 and 1e4 <= max(values) < 1e15:
        count_ticks(axes.yaxis)


def _histogram(axes: Any, curve: Curve, profile: Profile, n: int, colour: str) -> None:
    axes.stairs(profile.counts, profile.edges, fill=True, color=colour, alpha=0.75)
    outside = n - int(profile.counts.sum())
    xlabel = f"value ({outside:,} off the scale)" if outside else "value"
    axes.set(title=f"{short(curve.name)}: histogram", xlabel=xlabel, ylabel="samples")
    axes.locator_params(axis="x", integer=isinstance(profile.least, int))
    axes.locator_params(axis="y", nbins=5, integer=True)
    count_ticks(axes.yaxis)


def _exposure(views: Any, never: Any, profile: Profile, n: int, colour: str) -> Any:
    bands = profile.bands if n >= _SMOOTH else profile.coarse(20)
    edges = [0, *(100 * band.stop / n for band in bands)]
    style = {"baseline": None, "color": colour, "linewidth": 1.5}
    never.stairs([100 * band.never / band.size for band in bands], edges, **style)
    return views.stairs([band.views / band.size for band in bands], edges, **style)


def _label_exposure(views: Any, never: Any, run: CurriculumForecast) -> None:
    mean = run.draws / run.samples
    views.axhline(mean, color="#888888", linestyle="--", linewidth=1)
    views.set(title="Views of a sample", ylabel="views (dashed: the mean)")
    if views.get_ylim()[1] > 20 * max(1, mean):  # a tall spike would flatten the rest
        views.set_yscale("symlog", linthresh=1)
        views.yaxis.get_major_locator().set_params(subs=[1, 3] if views.dataLim.ymax < 1000 else [1])
        count_ticks(views.yaxis)
        views.set_ylim(top=1.5 * views.dataLim.ymax)
    views.set_ylim(bottom=0)
    never.set(title="Never seen", ylabel="% of samples", ylim=(-2, 102))
    for axes in (views, never):
        axes.set(xlabel="percentile, easy to hard", xlim=(-1, 101))


def count_ticks(axis: Any) -> None:
    from matplotlib.ticker import EngFormatter

    axis.set_major_formatter(EngFormatter(sep=""))


def short(name: str) -> str:
    name = text.label(name)
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."
