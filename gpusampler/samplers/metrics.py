"""`Metric`, and the checks on metrics that every curriculum makes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpusampler import checks
from gpusampler.arrays import as_column
from gpusampler.checks import Number
from gpusampler.misuse import ReadOnce
from gpusampler.runtime.timeline import Reading
from gpusampler.schedules import MAX_STEP, Root, is_fixed
from gpusampler.streams.columns import UserArray
from gpusampler.streams.criteria import CRITERIA


class Metric(ReadOnce):
    """One measure of difficulty, and how much of it each step allows.

    Args:
        values: An int or float for each sample, lower for easier ones: any array, or a file's path.
        schedule: `Linear`, `Root` or `Discrete`; or any other callable of the step, which is then
            asked as each step is drawn, and must answer alike on all ranks.
        by: `"value"` admits `value <= difficulty`. `"percentile"` admits the easiest
            `ceil(n * difficulty / 100)` samples.
    """

    def __init__(self, values: Any, schedule: Callable[[int], Number], *, by: str = "value") -> None:
        if not callable(schedule) or isinstance(schedule, type):
            found = (
                f"the class {schedule.__name__}" if isinstance(schedule, type) else type(schedule).__name__
            )
            raise TypeError(f"schedule must be a Linear, Root or Discrete, or a callable; found {found}")
        if not isinstance(by, str) or by not in CRITERIA:
            raise ValueError(f'by must be "value" or "percentile"; found {by!r}')
        self._column = as_column("values", values)
        self._values = self._column.data
        self._schedule = schedule
        self._by = by

    def _array(self, name: str) -> UserArray:
        return self._column._replace(name=name)


def named_metrics(metrics: Any) -> dict[str, Metric]:
    """Check a `metrics` argument, and return it as a dict."""
    if isinstance(metrics, Metric):
        return {"difficulty": metrics}
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a Metric or a dict of them; found {type(metrics).__name__}")
    if not metrics:
        raise ValueError("metrics must not be empty")
    for name, metric in metrics.items():
        if not isinstance(name, str) or not isinstance(metric, Metric):
            raise TypeError(
                f"metrics must map names to Metric(values, schedule); found {name!r}: {type(metric).__name__}"
            )
    lengths = {name: len(metric._values) for name, metric in metrics.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"metrics must all have one value for each sample; found the lengths {lengths}")
    return dict(metrics)


def wrong_units(metric: Metric, largest: Number) -> str | None:
    """Return why a schedule, though valid, was probably meant in other units."""
    schedule = metric._schedule
    if not is_fixed(schedule):
        return None
    if metric._by == "percentile":
        ramp = isinstance(schedule, Root)
        high = max(schedule(0), schedule(MAX_STEP)) if ramp else max(each for _, each in schedule._changes())
        return f"never admits more than {high:g}%: percentiles run from 0 to 100" if high <= 1 else None
    if not isinstance(schedule, Root) or schedule._start == schedule._end:
        return None
    low, high = sorted([schedule._start, schedule._end])
    if low >= largest:
        return f'admits every sample from the start, as its largest value is {largest}; try by="percentile"'
    if metric._values.is_floating_point() and schedule._rounded_default and high - low < 10:
        return (
            f"has float values, but {schedule} moves only by whole numbers; give float ends, or an increment"
        )
    return None


def describe(name: str, metric: Metric) -> str:
    """Return the text that stands for a metric in a saved state."""
    schedule = metric._schedule._identity() if is_fixed(metric._schedule) else "feedback"
    # A float threshold is rounded to the values' dtype, so the same values can give other pools.
    rounds = metric._by == "value" and metric._values.is_floating_point()
    by = f"{str(metric._values.dtype).removeprefix('torch.')} value" if rounds else metric._by
    return f"{name} by {by}: {schedule}"


def difficulty_row(names: Sequence[str], step: int, results: list[Any]) -> Reading:
    return tuple(
        checks.number(f"the difficulty of {name!r} at step {step}", result, finite=False)
        for name, result in zip(names, results, strict=True)
    )
