"""Figures that are not one time: ratios, fills and counts, each beside its target."""

import gc
import statistics
import time


def note(benchmark, row, value, unit="", *, at_least=None, at_most=None):
    """Add a row to the report's table of figures. A unit of "%" is for a fraction."""

    def text(number):
        return (
            f"{100 * number:.4g}%"
            if unit == "%"
            else f"{number:,.3g}{unit}"
            if number < 1000
            else f"{number:,}"
        )

    target = ""
    if at_least is not None or at_most is not None:
        met = value <= at_most if at_least is None else value >= at_least
        bound = f"at most {text(at_most)}" if at_least is None else f"at least {text(at_least)}"
        target = f"{bound}, {'met' if met else '**missed**'}"
    benchmark.extra_info.setdefault("figures", []).append([row, text(value), target])


def seconds(works, rounds, setups=None):
    """Return the median time of each piece of work, taken in turns. Each gets what its set-up returns."""
    times = [[] for _ in works]
    for _ in range(rounds):
        for i, work in enumerate(works):
            arguments = [setups[i]()] if setups else []
            gc.collect()
            start = time.perf_counter()
            work(*arguments)
            times[i].append(time.perf_counter() - start)
    return [statistics.median(each) for each in times]


def once(benchmark, work):
    """Run work whose result, not whose time, is the figure."""
    return benchmark.pedantic(work, rounds=1)
