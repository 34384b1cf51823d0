"""DeepSpeed's `DistributedDataAnalyzer`, as an adapter over a whole run of `gpusampler.analyze`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch

from gpusampler import checks
from gpusampler.analysis.job import DEFAULT_INDEX_KEY, Job
from gpusampler.analysis.rank_group import RankGroup
from gpusampler.analysis.run import run
from gpusampler.deepspeed.analyzer_arguments import Function, make_job, no_function
from gpusampler.deepspeed.analyzer_files import check_whole, write_metric


@dataclass(eq=False, repr=False)
class DistributedDataAnalyzer:
    """DeepSpeed's `DistributedDataAnalyzer`: the ranks exchange results, and the first writes the files.

    The work is shared among the ranks of `comm_group`, or among all; `num_workers`, if above 1, must be their
    number. `num_threads` above 1 counts loader processes, and `device` only says where NCCL's buffers go.
    docs/migration.md lists the other differences from DeepSpeed's.
    """

    dataset: Any
    num_workers: int = 1
    num_threads: int | None = 1
    worker_id: int = 0
    batch_size: int = 1
    metric_names: Sequence[str] = ()
    metric_functions: Sequence[Function] = ()
    metric_types: Sequence[str] = ()
    save_path: str | os.PathLike[str] = "./"
    collate_fn: Function | None = None
    device: Any = "cuda"
    comm_group: Any = None
    sample_indices: Any = None
    _: KW_ONLY
    index_key: str | None = DEFAULT_INDEX_KEY
    verify: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.comm_group, torch.distributed.ProcessGroup):
            self.num_workers, self.worker_id = self.comm_group.size(), self.comm_group.rank()
        self._make_job()

    def run_map_reduce(self) -> None:
        """Analyse the dataset on all ranks, and return when the files are there."""
        ranks = RankGroup(self.comm_group, self.device)
        job = ranks.run(self._make_job)

        def prepare() -> None:
            if self.num_workers not in (1, ranks.size):
                raise ValueError(
                    f"num_workers must be the number of ranks, {ranks.size}; found {self.num_workers}. "
                    "For workers that are separate jobs, use DataAnalyzer"
                )
            if ranks.rank == 0:  # Before the work, so that a bad path costs nothing.
                Path(self.save_path).mkdir(parents=True, exist_ok=True)

        def write() -> None:
            for name, values in results.items():
                write_metric(job, Path(self.save_path, name), values)

        ranks.run(prepare)
        results = run(job, ranks, check_shard=check_whole)
        ranks.broadcast(0, write)

    def _make_job(self) -> Job:
        checks.integer("worker_id", self.worker_id, 0, checks.integer("num_workers", self.num_workers, 1) - 1)
        self.num_threads = checks.integer(
            "num_threads", 1 if self.num_threads is None else self.num_threads, 0
        )
        job = make_job(self, num_workers=self.num_threads if self.num_threads > 1 else 0)
        if no_function in job.functions.values():
            raise ValueError("metric_functions must have a function for each of metric_names; found none")
        return job
