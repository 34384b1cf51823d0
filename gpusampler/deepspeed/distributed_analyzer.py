"""DeepSpeed's `DistributedDataAnalyzer`, as an adapter over a whole run of `gpusampler.analyze`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from gpusampler import checks
from gpusampler.analysis.job import DEFAULT_INDEX_KEY, Job
from gpusampler.analysis.rank_group import RankGroup
from gpusampler.analysis.run import run
from gpusampler.deepspeed.analyzer_arguments import Function, make_job
from gpusampler.deepspeed.analyzer_files import check_whole, write_metric
from gpusampler.deepspeed.analyzer_shards import absent


class DistributedDataAnalyzer:
    """DeepSpeed's `DistributedDataAnalyzer`: the ranks exchange results, and the first writes the files.

    It shares `DataAnalyzer`'s differences in ids, dtypes and totals, and also differs on purpose here:

    - The work is shared by rank in `comm_group`, or among all ranks; `num_workers`, if above 1, must be their
      number. It makes no default process group, and works without one.
    - `num_threads` above 1 is the number of loader processes. The metric functions run in the rank itself.
    - `device` only says where NCCL's buffers go, so the default works without a GPU.
    - A failure on one rank is raised on all.
    """

    def __init__(
        self,
        dataset: Any,
        num_workers: int = 1,
        num_threads: int | None = 1,
        worker_id: int = 0,
        batch_size: int = 1,
        metric_names: Sequence[str] = (),
        metric_functions: Sequence[Function] = (),
        metric_types: Sequence[str] = (),
        save_path: str | os.PathLike[str] = "./",
        collate_fn: Function | None = None,
        device: Any = "cuda",
        comm_group: Any = None,
        sample_indices: Any = None,
        *,
        index_key: str | None = DEFAULT_INDEX_KEY,
        verify: bool = True,
    ) -> None:
        self.dataset = dataset
        self.comm_group = comm_group
        if isinstance(comm_group, torch.distributed.ProcessGroup):
            num_workers, worker_id = comm_group.size(), comm_group.rank()
        self.num_workers = checks.integer("num_workers", num_workers, 1)
        self.worker_id = checks.integer("worker_id", worker_id, 0, self.num_workers - 1)
        self.num_threads = checks.integer("num_threads", 1 if num_threads is None else num_threads, 0)
        self.batch_size = batch_size
        self.metric_names = metric_names
        self.metric_functions = metric_functions
        self.metric_types = metric_types
        self.save_path = save_path
        self.collate_fn = collate_fn
        self.device = device
        self.sample_indices = sample_indices
        self.index_key = index_key
        self.verify = checks.flag("verify", verify)
        if absent in make_job(self).functions.values():
            raise ValueError("metric_functions must have a function for each of metric_names; found none")

    def run_map_reduce(self) -> None:
        """Analyse the dataset on all ranks, and return when the files are there."""
        ranks = RankGroup(self.comm_group, self.device)

        def prepare() -> Job:
            if self.num_workers not in (1, ranks.size):
                raise ValueError(
                    f"num_workers must be the number of ranks, {ranks.size}; found {self.num_workers}. "
                    "For workers that are separate jobs, use DataAnalyzer"
                )
            if ranks.rank == 0:  # Before the work, so that a bad path costs nothing.
                Path(self.save_path).mkdir(parents=True, exist_ok=True)
            return make_job(self, num_workers=self.num_threads if self.num_threads > 1 else 0)

        def write() -> None:
            for name, values in results.items():
                write_metric(job, self.save_path, name, values, None)

        job = ranks.run(prepare)
        results = run(job, ranks, progress=False, verify=self.verify, check_shard=check_whole)
        ranks.broadcast(0, write)
