"""Everything that a preview has worked out, and the warnings that follow from it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gpusampler.previews.exposure import Exposure, Span
from gpusampler.previews.profiles import Curve

_SMALL = 10  # a pool is small at a tenth of the samples, and overworked at ten times the mean views


class Run(NamedTuple):
    """`first_step` is the number that the first step goes by."""

    global_batch: int
    spans: list[Span]
    curves: list[Curve]
    exposure: Exposure
    first_step: int = 0

    @property
    def samples(self) -> int:
        return len(self.exposure.views)

    @property
    def draws(self) -> int:
        return self.spans[-1].stop

    @property
    def steps(self) -> int:
        return -(-self.draws // self.global_batch)

    def step_of(self, position: int) -> int:
        return position // self.global_batch + self.first_step

    def warnings(self) -> Iterator[str]:
        smallest = min(self.spans, key=lambda span: span.stage.size)
        found = (
            f"the pool has {plural(smallest.stage.size, 'sample')} at step {self.step_of(smallest.start):,}"
        )
        if smallest.stage.size < self.global_batch:
            yield f"{found}, fewer than the global batch of {self.global_batch:,}, so a step holds duplicates"
        small = [span for span in self.spans if span.stage.size * _SMALL <= self.samples]
        passes = sum((span.stop - span.start) / span.stage.size for span in small)
        if passes >= _SMALL * max(1, self.draws / self.samples):
            yield (
                f"{found} and repeats heavily: the run goes through it {passes:,.0f} times while it holds "
                "at most a tenth of the data. Start from a higher difficulty, or raise it sooner"
            )


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
