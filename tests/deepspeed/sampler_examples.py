"""Index files, configs and samplers for the tests of the drop-in sampler."""

import itertools

import numpy as np

from gpusampler.deepspeed import DeepSpeedDataSampler
from gpusampler.formats.indexed import write_indexed

METRICS = "data_efficiency.data_sampling.curriculum_learning.curriculum_metrics"


def files(folder, name, values, by="value", *, merge=1):
    """Write a metric's index files, with `merge` rows of ids joined, and return its keys for them."""
    values = np.asarray(values)
    distinct, sizes = np.unique(values, return_counts=True)
    ids = np.argsort(values, kind="stable").astype(np.min_scalar_type(len(values)))
    samples, metric = (str(folder / f"{name}_index_to_{suffix}") for suffix in ("sample", "metric"))
    write_indexed(samples, ids, np.add.reduceat(sizes, np.arange(0, len(sizes), merge)))
    write_indexed(metric, distinct, np.ones(len(distinct), int))
    paths = {"index_to_sample_path": samples, "index_to_metric_path": metric}
    return {**paths, "difficulty_type": by, "clustering_type": "schedule_based"}


def truncation():
    paths = {"index_to_sample_path": "dummy", "index_to_metric_path": "dummy"}
    return {**paths, "difficulty_type": "value", "clustering_type": "single_cluster"}


def custom(least, most):
    return {"min_difficulty": least, "max_difficulty": most, "schedule_type": "custom"}


def ramp(least, most, steps, unit=1, degree=None):
    config = {"total_curriculum_step": steps, "difficulty_step": unit}
    if degree is None:
        return custom(least, most) | {"schedule_type": "fixed_linear", "schedule_config": config}
    return custom(least, most) | {
        "schedule_type": "fixed_root",
        "schedule_config": config | {"root_degree": degree},
    }


def discrete(difficulties, steps, most=None):
    config = {"difficulty": difficulties, "max_step": steps}
    ends = custom(min(difficulties), most or max(difficulties) + 1)
    return ends | {"schedule_type": "fixed_discrete", "schedule_config": config}


def section(metrics, *, epochs=1000, seed=7, clusters="unused", workers=0):
    """Return a `data_efficiency` section with every key that DeepSpeed's sampler needs."""
    curriculum = {"enabled": True, "data_cluster_path": str(clusters), "curriculum_metrics": metrics}
    sampling = {
        "enabled": True,
        "num_epochs": epochs,
        "num_workers": workers,
        "curriculum_learning": curriculum,
    }
    return {"enabled": True, "seed": seed, "data_sampling": sampling}


def build(config, n, batch, *, rank=0, ranks=1, accumulation=1, functions=None, **options):
    sampler = DeepSpeedDataSampler(config, n, batch, rank, ranks, None, accumulation, rank, **options)
    if functions:
        sampler.set_custom_curriculum_learning_schedule(functions)
    return sampler


def take(batches, count):
    return list(itertools.islice(batches, count))


def flat(batches):
    return [index for batch in batches for index in batch]


def together(samplers, count):
    """Return the next micro-batches, each with all ranks' slices in rank order."""
    return [flat(slices) for slices in take(zip(*samplers, strict=True), count)]


N = 120
LENGTHS = np.array([i * 37 % 61 for i in range(N)])
RARITIES = np.array([i * i % 89 for i in range(N)])


def rich(folder, feedback=False, **options):
    """Return a section with all three kinds of metric. With `feedback`, it needs `WAVES`."""
    metrics = {
        "rarity": files(folder, "rarity", RARITIES, "percentile", merge=3) | ramp(20, 100, 30, 10, degree=2),
        "length": files(folder, "length", LENGTHS) | (custom(0, 60) if feedback else ramp(16, 60, 20, 8)),
        "cut": truncation() | ramp(8, 64, 40, 8),
    }
    return section(metrics, **options)


def wave(step):
    """Rises and falls, and touches the maximum of `rich` at step 25 only."""
    return 60 if step == 25 else 20 + step // 2 * 13 % 35


WAVES = {"length": wave}
