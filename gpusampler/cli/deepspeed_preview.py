"""The preview of a DeepSpeed config: of the very stream that the drop-in would draw."""

from __future__ import annotations

import contextlib

import numpy as np
import torch

from gpusampler import checks
from gpusampler.cli.arguments import UsageError
from gpusampler.deepspeed.config import Config, MetricConfig, load_config
from gpusampler.deepspeed.curriculum import ConfiguredCurriculum
from gpusampler.deepspeed.index_files import sample_count
from gpusampler.deepspeed.scheduler import as_schedule
from gpusampler.previews import Preview
from gpusampler.previews.exposure import Exposure, exposure_of, spans_of
from gpusampler.previews.forecast import CurriculumForecast
from gpusampler.previews.profiles import Curve, Profile, changes_in, steps_needed
from gpusampler.runtime.global_batch import GlobalBatch
from gpusampler.runtime.ranks import Ranks
from gpusampler.schedules import Schedule

_TOTAL, _MICRO, _ACCUMULATION = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)


def preview_config(
    path: str,
    *,
    steps: int | None,
    batch_size: int | None,
    grad_accum_steps: int | None,
    world_size: int | None,
) -> Preview:
    """Preview a config. Any size that is given overrides the config's."""
    config = load_config(path)
    n = sample_count(config)
    if n is None:
        raise ValueError(
            f"{path}: nothing to preview, as curriculum_learning is not enabled or has no metric whose "
            "clustering_type is schedule_based"
        )
    step_size = _global_batch(config, batch_size, grad_accum_steps, world_size)
    curriculum = ConfiguredCurriculum(config, n, GlobalBatch.of(1, step_size, Ranks(0, 1)), "cpu")
    schedules = [_fixed(curriculum, metric) for metric in config.metrics]
    total = n * config.num_epochs
    available = -(-total // step_size)
    if steps is None:
        steps = min(steps_needed(schedules, curriculum.steps_per_epoch), available)
    elif steps > available:
        raise ValueError(f"--steps must be at most {available}, where num_epochs ends the run; found {steps}")
    stream = curriculum.placement.stream
    spans = spans_of(stream, min(steps * step_size, total))
    exposure = exposure_of(stream, spans, n, config.seed, None)
    curves = [
        _curve(curriculum, metric, schedule, steps, exposure)
        for metric, schedule in zip(config.metrics, schedules, strict=True)
    ]
    return Preview(CurriculumForecast(step_size, spans, curves, exposure, first_step=1))


def _global_batch(config: Config, micro: int | None, accumulation: int | None, ranks: int | None) -> int:
    def stated(key: str) -> int | None:
        value = config.document.get(key)
        return None if value in (None, "auto") else checks.integer(key, value, 1)

    given = {key: size for key, size in ((_MICRO, micro), (_ACCUMULATION, accumulation)) if size}
    changed = any(stated(key) not in (None, size) for key, size in given.items())
    micro, accumulation = micro or stated(_MICRO), accumulation or stated(_ACCUMULATION)
    # As in DeepSpeed, a stated total decides the factor that is left open. Options that leave none win.
    total = None if given and micro and accumulation and (ranks or changed) else stated(_TOTAL)
    known = (micro or 1) * (accumulation or 1) * (ranks or 1)
    if total is None:
        if micro is None:
            raise UsageError(f"--batch-size is required, as the config gives no number for {_MICRO}")
        return known
    if total % known or (micro and accumulation and ranks and total != known):
        raise ValueError(
            f"{_TOTAL} must be {_MICRO} * {_ACCUMULATION} * the world size; found {total} and "
            f"{micro or 'any'} * {accumulation or 'any'} * {ranks or 'any'}"
        )
    return total


def _fixed(curriculum: ConfiguredCurriculum, metric: MetricConfig) -> Schedule:
    schedule = as_schedule(curriculum.schedulers[metric.name])
    if not isinstance(schedule, Schedule):
        raise ValueError(
            f"{metric.section.name('schedule_type')} must be a fixed one for a preview; found 'custom', "
            "which only training can tell"
        )
    return schedule


def _curve(
    curriculum: ConfiguredCurriculum, metric: MetricConfig, schedule: Schedule, steps: int, exposure: Exposure
) -> Curve:
    starts, difficulties = changes_in(schedule, steps)
    kind, least, most = (
        metric.schedule[key] for key in ("schedule_type", "min_difficulty", "max_difficulty")
    )
    by = f"parts in {most}" if metric.by == "percentile" and most != 100 else metric.by or "value"
    profile = _profile(curriculum, metric, exposure) if metric.by else None
    summary = f"{kind} from {least} to {most}"
    return Curve(metric.name, by, summary, [start + 1 for start in starts], difficulties, profile)


def _profile(curriculum: ConfiguredCurriculum, metric: MetricConfig, exposure: Exposure) -> Profile:
    """Profile a metric's values or, if a percentile's files have none, its places in the file."""
    index, ascending = curriculum.indexes[metric.name], None
    with contextlib.suppress(OSError, ValueError, TypeError):  # files needed by value were read already
        distinct, ends = index._rows
        ascending = np.repeat(distinct, np.diff(ends, prepend=0))
    values = np.empty(len(index.ids), np.int64 if ascending is None else ascending.dtype)
    values[index.ids] = np.arange(1, len(values) + 1) if ascending is None else ascending
    return Profile.of(torch.from_numpy(values), exposure)._replace(only_order=ascending is None)
