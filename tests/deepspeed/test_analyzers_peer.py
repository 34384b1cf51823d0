"""The drop-in analyzers beside DeepSpeed's own, with its reader, its sampler and hooks written for it."""

import inspect
import itertools
import logging
import os

import numpy as np
import pytest
import torch

from gpusampler import deepspeed as ours
from tests.deepspeed.analyzer_examples import all_rows, arguments, expected_rows
from tests.processes import run_ranks

os.environ.setdefault("DS_ACCELERATOR", "cpu")
theirs = pytest.importorskip("deepspeed.runtime.data_pipeline.data_sampling.data_analyzer")

pytestmark = pytest.mark.slow

DTYPES = {"metric_dtypes": [torch.int64, torch.int64]}
VALUES = [i * i % 17 for i in range(41)]


def read(save_path):
    """Return each final file's dtype and rows, by DeepSpeed's reader."""
    found = {}
    for path in save_path.glob("*/*.idx"):
        if "_thread" not in path.name:
            file = theirs.MMapIndexedDataset(str(path.with_suffix("")), skip_warmup=True)
            found[path.stem] = (file.dtype, [file[row].tolist() for row in range(len(file))])
    assert len(found) == 5
    return found


def map_and_reduce(module, dataset, save_path, workers=1, **options):
    options = arguments(save_path, num_workers=workers, **DTYPES | options)
    for worker_id in range(workers):
        module.DataAnalyzer(dataset, worker_id=worker_id, **options).run_map()
    module.DataAnalyzer(dataset, **options).run_reduce()
    return read(save_path)


@pytest.mark.parametrize("name", ["DataAnalyzer", "DistributedDataAnalyzer"])
def test_same_arguments_in_the_same_order_with_the_same_defaults(name):
    def signature(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [
            (p.name, () if p.default == [] else p.default) for p in parameters if p.kind != p.KEYWORD_ONLY
        ]

    assert signature(ours) == signature(theirs)


@pytest.mark.parametrize(
    ("n", "low", "high", "layout"),
    [
        (1, 7, 7, {}),
        (256, 0, 255, {}),
        (257, -128, 127, {"workers": 3}),
        (700, 0, 256, {"workers": 2, "num_threads": 2, "num_threads_reduce": 2}),
        (333, -1, 128, {}),
        (450, 5, 2**16, {"batch_size": 64}),
        (20, -(2**31) - 1, 0, {}),
        (20, 0, 2**32, {}),
    ],
)
def test_rows_and_dtypes_equal_deepspeeds(tmp_path, n, low, high, layout):
    values = torch.from_numpy(np.random.default_rng(n).integers(low, high, n, endpoint=True))
    values[0], values[-1] = low, high
    results = [map_and_reduce(m, values, tmp_path / m.__name__, **layout) for m in (ours, theirs)]
    assert results[0] == results[1]


def test_ties_between_shuffled_ids_are_in_deepspeeds_order(tmp_path):
    """The order decides which of equally hard samples a percentile admits."""
    ids = np.random.default_rng(0).permutation(len(VALUES)).tolist()
    results = [
        map_and_reduce(m, VALUES, tmp_path / m.__name__, workers=2, sample_indices=ids)
        for m in (ours, theirs)
    ]
    for result in results:
        del result["m_sample_to_metric"]  # DeepSpeed's is in order of position.
    assert results[0] == results[1]


def with_a_process_group(folder):
    import deepspeed
    from deepspeed.runtime.data_pipeline.config import get_data_efficiency_config
    from deepspeed.runtime.data_pipeline.data_sampling.data_sampler import DeepSpeedDataSampler

    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    ids = np.random.default_rng(0).permutation(len(VALUES)).tolist()
    for module in (ours, theirs):
        options = arguments(folder / module.__name__, device="cpu", sample_indices=ids)
        module.DistributedDataAnalyzer(VALUES, **options).run_map_reduce()

    ours.DataAnalyzer(VALUES, **arguments(folder / "index")).run_map_reduce()
    drawn = {}
    for kind, difficulty in (("value", 4), ("percentile", 10)):
        metric = {
            "index_to_sample_path": str(folder / "index/m/m_index_to_sample"),
            "index_to_metric_path": str(folder / "index/m/m_index_to_metric"),
            "difficulty_type": kind,
            "clustering_type": "schedule_based",
            "min_difficulty": 1,
            "max_difficulty": 20,
            "schedule_type": "fixed_discrete",
            "schedule_config": {"difficulty": [difficulty, 20], "max_step": [1000]},
        }
        curriculum = {
            "enabled": True,
            "data_cluster_path": str(folder / kind),
            "curriculum_metrics": {"m": metric},
        }
        section = {"enabled": True, "data_sampling": {"enabled": True, "curriculum_learning": curriculum}}
        config = get_data_efficiency_config({"data_efficiency": section})
        sampler = DeepSpeedDataSampler(config, len(VALUES), 4, 0, 1, torch.distributed.group.WORLD, 1, 0)
        drawn[kind] = {i for batch in itertools.islice(sampler, 20) for i in batch}
    return drawn


def test_the_distributed_files_equal_deepspeeds_and_its_sampler_reads_ours(tmp_path):
    (drawn,) = run_ranks(1, with_a_process_group, tmp_path)
    assert drawn["value"] == {i for i, value in enumerate(VALUES) if value <= 4}
    assert drawn["percentile"] == set(sorted(range(len(VALUES)), key=VALUES.__getitem__)[:20])
    results = [read(tmp_path / module.__name__) for module in (ours, theirs)]
    for result in results:
        del result["m_sample_to_metric"]  # DeepSpeed's is in order of position.
    assert results[0] == results[1]


HOOKS = {
    "custom_map_init": "init_metric_results",
    "custom_map_update": "update_metric_results",
    "custom_map_finalize": "finalize_metric_results",
    "custom_reduce": "merge_map_results",
}


@pytest.mark.parametrize(
    "hooks", [c for size in range(1, 5) for c in itertools.combinations(HOOKS, size)], ids="+".join
)
@pytest.mark.filterwarnings("ignore:.*cannot be checked")
def test_deepspeeds_own_steps_work_as_hooks_in_any_combination(tmp_path, hooks):
    real = theirs.DataAnalyzer(VALUES)
    steps = {hook: getattr(real, HOOKS[hook]) for hook in hooks}
    map_and_reduce(ours, VALUES[::-1], tmp_path, workers=2, **steps)  # Old results must not be added to.
    map_and_reduce(ours, VALUES, tmp_path, workers=2, **steps)
    assert all_rows(tmp_path) == expected_rows(VALUES)


@pytest.mark.filterwarnings("ignore:.*cannot be checked")
def test_hooks_are_called_as_deepspeed_calls_them(tmp_path):
    def calls(module):
        log = []

        def hook(*args):
            log.append([arg.tolist() if isinstance(arg, torch.Tensor) else arg for arg in args])
            return "state"

        options = arguments(tmp_path, num_workers=3, worker_id=1, metric_types=["a", "b"], **DTYPES)
        analyzer = module.DataAnalyzer(VALUES, **options, **dict.fromkeys(HOOKS, hook))
        analyzer.run_map()
        analyzer.run_reduce()
        return log

    assert calls(ours) == calls(theirs)


def test_a_subclass_may_override_a_step(tmp_path):
    class Doubling(ours.DataAnalyzer):
        def update_metric_results(self, data, *args):
            super().update_metric_results(2 * data, *args)

    Doubling(VALUES, **arguments(tmp_path)).run_map_reduce()
    assert all_rows(tmp_path) == expected_rows([2 * value for value in VALUES])
