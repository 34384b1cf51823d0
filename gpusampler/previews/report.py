"""`preview`, and the `Preview` that it returns."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpusampler import checks
from gpusampler.arrays import as_vector
from gpusampler.previews import blends, plots, text
from gpusampler.previews.blend_forecast import Forecast, forecast
from gpusampler.previews.exposure import Exposure, exposure_of, spans_of
from gpusampler.previews.forecast import CurriculumForecast
from gpusampler.previews.profiles import Curve, Profile, changes_in, on_host, steps_needed
from gpusampler.runtime.ranks import Ranks
from gpusampler.samplers.curriculum import CurriculumSampler
from gpusampler.samplers.data import DataSampler
from gpusampler.samplers.metrics import Metric, named_metrics
from gpusampler.samplers.rate import RateSampler
from gpusampler.schedules import Schedule, is_fixed
from gpusampler.streams.base import MAX_POSITION


class Preview:
    """What `preview` found. Print it for a report."""

    def __init__(self, run: CurriculumForecast | Forecast) -> None:
        self._run = run

    @property
    def steps(self) -> int:
        """How many steps the preview covers."""
        run = self._run
        return run.steps[-1] - run.steps[0] if isinstance(run, Forecast) else run.steps

    @property
    def views(self) -> Tensor:
        """How often each sample can expect to be drawn, over all ranks, as float64 on the CPU."""
        return torch.from_numpy(self._exposure("views").views)

    @property
    def never(self) -> Tensor:
        """Each sample's chance of never being drawn. The mean is the share of the data that goes unseen."""
        return torch.from_numpy(self._exposure("never").never)

    @property
    def exact(self) -> bool:
        """Whether `never.sum()` is just the number that the sampler will miss, and not an expectation."""
        return not self._exposure("exact").why_inexact

    @property
    def warnings(self) -> list[str]:
        """What the report warns of: pools or sources that repeat heavily."""
        run = self._run
        return list(blends.warnings(run) if isinstance(run, Forecast) else text.warnings(run))

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the preview into a `.png`, `.svg` or `.pdf` file. Needs the `plot` extra."""
        run = self._run
        plots.save(lambda: blends.figure(run) if isinstance(run, Forecast) else plots.figure(run), path)

    def __repr__(self) -> str:
        return blends.report(self._run) if isinstance(self._run, Forecast) else text.report(self._run)

    def _exposure(self, name: str) -> Exposure:
        if isinstance(self._run, Forecast):
            raise TypeError(
                f"the preview of a DataSampler has no {name}, since it follows whole sources; "
                "ask the sampler's stats(step) for a source's laps, or steps_of(index, stop) for one sample"
            )
        return self._run.exposure


def preview(
    metrics: Mapping[str, Metric] | Metric | DataSampler,
    steps: int | None = None,
    *,
    batch_size: int | None = None,
    grad_accum_steps: int = 1,
    steps_per_epoch: int | None = None,
    weights: Any = None,
    unseen_first: bool = False,
    world_size: int | None = None,
    seed: int = 0,
) -> Preview:
    """Work out what a `DataSampler` will show, or what a `CurriculumSampler` with these arguments would.

    It moves no sampler and calls no collective, so one rank may call it alone.

    Args:
        metrics: A `DataSampler`, which takes only `steps`; or the metrics of a `CurriculumSampler`.
        steps: The length of the run. By default, the whole epochs that the schedules need to finish.
        world_size: The ranks that will train. By default this job's, or 1 outside a job.
    """
    if isinstance(metrics, DataSampler):
        given = any(each is not None for each in (batch_size, steps_per_epoch, weights, world_size))
        if given or (grad_accum_steps, unseen_first, seed) != (1, False, 0):
            raise TypeError("the preview of a DataSampler takes only steps; give the rest to the sampler")
        return Preview(forecast(metrics, steps))
    if isinstance(metrics, RateSampler):
        raise TypeError("a RateSampler has no preview, since its laps depend on training; log its stats()")
    if isinstance(metrics, CurriculumSampler):
        raise TypeError(
            "metrics must be a Metric or a dict of them; found a CurriculumSampler, which keeps no metric "
            "values, so pass preview the arguments that it was built with"
        )
    named = named_metrics(metrics)
    if batch_size is None:
        raise TypeError("the preview of metrics needs batch_size, the samples in one rank's batch")
    schedules = {name: _fixed(name, metric) for name, metric in named.items()}
    weights = None if weights is None else as_vector("weights", weights)
    sampler = CurriculumSampler(
        named,
        batch_size=batch_size,
        grad_accum_steps=grad_accum_steps,
        steps_per_epoch=steps_per_epoch,
        weights=weights,
        unseen_first=unseen_first,
        rank=0,
        world_size=Ranks.find(None, None, None).world_size if world_size is None else world_size,
        seed=seed,
        device="cpu",
    )
    stream = sampler._stream()
    step_size = stream.layout.step_size
    if steps is None:
        steps = steps_needed(schedules.values(), sampler.steps_per_epoch)
    steps = checks.integer("steps", steps, 1, MAX_POSITION // step_size)
    spans = spans_of(stream, steps * step_size)
    exposure = exposure_of(
        stream, spans, sampler._n, sampler.seed, None if weights is None else on_host(weights)
    )
    curves = []
    for name, metric in named.items():
        schedule, profile = schedules[name], Profile.of(metric._values, exposure)
        curves.append(Curve(name, metric._by, schedule._identity(), *changes_in(schedule, steps), profile))
    return Preview(CurriculumForecast(step_size, spans, curves, exposure))


def _fixed(name: str, metric: Metric) -> Schedule:
    if not is_fixed(metric._schedule):
        raise ValueError(
            f"metric {name!r} must have a Linear, Root or Discrete schedule; found a feedback schedule, "
            "which only training can tell. If it depends on the step alone, use Discrete.from_function"
        )
    return metric._schedule
