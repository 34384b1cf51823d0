"""Everything that the preview of a curriculum has worked out."""

from __future__ import annotations

from typing import NamedTuple

from gpusampler.previews.exposure import Exposure, StageSpan
from gpusampler.previews.profiles import Curve


class CurriculumForecast(NamedTuple):
    """A whole training run. Its steps are numbered from `first_step`, which is 1 for DeepSpeed."""

    global_batch: int
    spans: list[StageSpan]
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
