"""DeepSpeed's `DataAnalyzer`, as an adapter over the map and reduce of `gpusampler.analyze`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
import secrets
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpusampler import checks
from gpusampler.analysis import batches
from gpusampler.analysis.job import DEFAULT_INDEX_KEY
from gpusampler.analysis.mapping import Collector, map_span, next_batch, shard_batches
from gpusampler.analysis.rank_group import RankGroup
from gpusampler.analysis.reduction import Reducer, SampleIds
from gpusampler.analysis.shards import Shard, join
from gpusampler.deepspeed import analyzer_hooks as hooks
from gpusampler.deepspeed.analyzer_arguments import Function, make_job, numpy_dtypes
from gpusampler.deepspeed.analyzer_files import check_whole, write_metric
from gpusampler.deepspeed.analyzer_processes import map_slots
from gpusampler.deepspeed.analyzer_shards import MetricShards, Slot, absent, digests_of, slots


class DataAnalyzer:
    """DeepSpeed's `DataAnalyzer`: map workers that share only `save_path`, then one reduce.

    It takes the same arguments and hooks, and writes the same index files. It differs on purpose here:

    - Sample ids are right for dict and tuple batches, `sample_to_metric` is in order of id, and `index` may
      have shape [B]. Ids that are not each of 0..n-1 once are an error; `index_key=None` ignores the field.
    - A function may return any dtype, whatever `metric_dtypes` says. Floats must be whole numbers. Totals
      do not overflow. Functions run without gradients.
    - `run_map` raises if a thread fails. `run_reduce` names each shard that is missing or left from another
      run, for which it computes one batch of each other job's shard again. It warns of each that it cannot
      check so. `verify=False` trusts them.
    - A thread's intermediate file is `shard.npz`. DeepSpeed's are written only for hooks.
    - The reduce is one process, whatever `num_threads_reduce` is, and nothing is logged.
    - `run_map_reduce` also works without a process group, and a failure on one rank is raised on all.
    """

    def __init__(
        self,
        dataset: Any,
        num_workers: int = 1,
        worker_id: int = 0,
        num_threads: int = 1,
        num_threads_reduce: int = 1,
        specific_threads: Sequence[int] = (),
        batch_size: int = 1,
        metric_names: Sequence[str] = (),
        metric_functions: Sequence[Function] = (),
        metric_types: Sequence[str] = (),
        metric_dtypes: Sequence[Any] = (),
        save_path: str | os.PathLike[str] = "./",
        collate_fn: Function | None = None,
        custom_map_init: Function | None = None,
        custom_map_update: Function | None = None,
        custom_map_finalize: Function | None = None,
        custom_reduce: Function | None = None,
        sample_indices: Any = None,
        *,
        index_key: str | None = DEFAULT_INDEX_KEY,
        verify: bool = True,
    ) -> None:
        self.dataset = dataset
        self.num_workers = checks.integer("num_workers", num_workers, 1)
        self.worker_id = checks.integer("worker_id", worker_id, 0, self.num_workers - 1)
        self.num_threads = checks.integer("num_threads", num_threads, 1)
        self.num_threads_reduce = checks.integer("num_threads_reduce", num_threads_reduce, 1)
        last = self.num_threads - 1
        self.specific_threads = [checks.integer("specific_threads", t, 0, last) for t in specific_threads]
        self.batch_size = batch_size
        self.metric_names = metric_names
        self.metric_functions = metric_functions
        self.metric_types = metric_types
        self.metric_dtypes = metric_dtypes
        self.save_path = save_path
        self.collate_fn = collate_fn
        self.custom_map_init = custom_map_init
        self.custom_map_update = custom_map_update
        self.custom_map_finalize = custom_map_finalize
        self.custom_reduce = custom_reduce
        self.sample_indices = sample_indices
        self.index_key = index_key
        self.verify = checks.flag("verify", verify)
        self._own_runs: set[str] = set()
        self._own_slots: set[Slot] = set()
        self._job = make_job(self)
        self._dtypes = numpy_dtypes(metric_dtypes, len(metric_names))

    def run_map(self) -> None:
        """Analyse this worker's share, in one process for each thread."""
        self._job = job = make_job(self)
        if absent in job.functions.values() and self.custom_map_update is None:
            raise ValueError("metric_functions must have a function for each of metric_names to run the map")
        threads = self.specific_threads or range(self.num_threads)
        own = [slot for slot in self._slots() if slot.worker == self.worker_id and slot.thread in threads]
        for metric in self._metrics():  # First of all, so that a map that dies leaves nothing to reduce.
            for slot in own:
                metric.file(slot).unlink(missing_ok=True)
                hooks.clear(metric.folder(slot), metric.name)
        token = secrets.token_hex(8)
        self._own_runs.add(token)
        busy = [slot for slot in own if slot.span or self._has_map_hooks()]
        map_slots(functools.partial(self._map, token, digests_of(job)), busy)
        self._own_slots.update(own)
        job.warn_if_resized()

    def run_reduce(self) -> None:
        """Merge all workers' shards into the index files."""
        self._job = make_job(self)
        if self.custom_reduce is not None:
            self._reduce_with_hook(self.custom_reduce)
            return
        metrics, results = self._metrics(), []
        for metric in metrics:  # Nothing is replaced until every metric is known to be whole.
            shard = join(self._read(metric))
            # The map has already turned each source of ids into the shard's own.
            reducer = Reducer(
                make_job(
                    self, metric.name, sample_indices=None, index_key=None if shard.ids is None else "index"
                )
            )
            reducer.add(shard)
            results.append((reducer.results()[metric.name], shard.ids))
        for metric, (values, ids) in zip(metrics, results, strict=True):
            write_metric(self._job, self.save_path, metric.name, values, ids)
            metric.mark_reduced()

    def run_map_reduce(self, comm_group: Any = None) -> None:
        """Map on every rank of `comm_group`, reduce on worker 0, and return when the files are there."""
        ranks = RankGroup(comm_group)
        workers = ranks.gather(lambda: self.worker_id)
        ranks.gather(self.run_map)
        if 0 not in workers:
            warnings.warn(
                f"worker 0 is not among the ranks, whose worker_ids are {workers}, so nothing was reduced. "
                "Call run_reduce once every worker has mapped its share",
                stacklevel=2,
            )
        is_reducer = 0 in workers and workers.index(0) == ranks.rank
        ranks.gather(self.run_reduce if is_reducer else lambda: None)

    def init_metric_results(
        self,
        thread_id: int,
        metric_names: Sequence[str],
        metric_types: Sequence[str],
        metric_dtypes: Sequence[Any],
        save_path: Any,
        worker_id: int,
    ) -> list[dict[str, Any]]:
        """The step that `custom_map_init` replaces."""
        slot = Slot(worker_id, thread_id, range(0))
        return [
            hooks.begin(MetricShards(Path(save_path), name).folder(slot), name, self._is_total(name), dtype)
            for name, dtype in zip(metric_names, numpy_dtypes(metric_dtypes, len(metric_names)), strict=True)
        ]

    def update_metric_results(
        self,
        data: Any,
        metric_types: Sequence[str],
        metric_dtypes: Sequence[Any],
        metric_functions: Sequence[Function],
        metric_results: Sequence[dict[str, Any]],
        batch_start_idx: int = 0,
    ) -> None:
        """The step that `custom_map_update` replaces. It is for that hook to call, on the batch it got."""
        job = copy.copy(self._job)
        job.functions = dict(zip(job.functions, metric_functions, strict=True))
        collector = Collector(job)
        collector.add(data, range(batch_start_idx, batch_start_idx + self._batch_rows))
        self._latest = collector.shard()
        shard = _resolved(self._latest, self._ids)
        for name, state in zip(job.functions, metric_results, strict=True):
            hooks.update(state, name, shard)

    def finalize_metric_results(
        self, metric_types: Sequence[str], metric_dtypes: Sequence[Any], metric_results: Sequence[Any]
    ) -> None:
        """The step that `custom_map_finalize` replaces."""
        for state, dtype in zip(
            metric_results, numpy_dtypes(metric_dtypes, len(metric_results)), strict=True
        ):
            hooks.end(state, dtype)

    def _slots(self) -> list[Slot]:
        return slots(self._job.samples, self.num_workers, self.num_threads)

    def _metrics(self) -> list[MetricShards]:
        return [MetricShards(Path(self.save_path), name) for name in self.metric_names]

    def _is_total(self, name: str) -> bool:
        return self._job.kinds[name] == "total"

    def _has_map_hooks(self) -> bool:
        steps = ("init_metric_results", "update_metric_results", "finalize_metric_results")
        given = (self.custom_map_init, self.custom_map_update, self.custom_map_finalize)
        return any(given) or any(map(self._overrides, steps))

    def _overrides(self, step: str) -> bool:
        return getattr(type(self), step) is not getattr(DataAnalyzer, step)

    def _map(self, token: str, sums: dict[str, dict[str, str]], slot: Slot) -> None:
        job, self._ids = self._job, SampleIds(self._job)
        parts = batches.cut(slot.span, job.batch_size)
        with contextlib.closing(batches.load(job, parts, seed=slot.span.start)) as loaded:
            if self._has_map_hooks():
                self._map_with_hooks(slot, loaded, token, sums)
                return
            pieces: list[Shard] = []
            first: list[Shard] = []
            for span in batches.cut(slot.span, shard_batches(job) * job.batch_size):
                piece, check = map_span(job, span, loaded)
                pieces.append(_resolved(piece, self._ids))
                first = first or [check]
        shard = join(pieces)
        for metric in self._metrics():
            metric.write(slot, [shard, *first], token, sums[metric.name])

    def _map_with_hooks(self, slot: Slot, loaded: Any, token: str, sums: dict[str, dict[str, str]]) -> None:
        types, dtypes = self.metric_types, self.metric_dtypes
        init = self.custom_map_init or self.init_metric_results
        update = self.custom_map_update or self.update_metric_results
        state = init(slot.thread, self.metric_names, types, dtypes, self.save_path, self.worker_id)
        # Another update may change the batch or ignore the functions, so a reduce could not repeat it.
        can_check = self.custom_map_update is None and not self._overrides("update_metric_results")
        first: list[Shard] = []
        for span in batches.cut(slot.span, self._job.batch_size):
            self._batch_rows = len(span)
            update(
                next_batch(self._job, loaded, span), types, dtypes, self.metric_functions, state, span.start
            )
            if can_check and not first:
                first = [self._latest]
        (self.custom_map_finalize or self.finalize_metric_results)(types, dtypes, state)
        if self.custom_reduce is None and slot.span:
            for metric in self._metrics():
                if shard := hooks.read(
                    metric.folder(slot), metric.name, self._is_total(metric.name), slot.span
                ):
                    metric.write(slot, [shard, *first], token, sums[metric.name], hooks=True)

    def _read(self, metric: MetricShards) -> list[Shard]:
        wanted = [slot for slot in self._slots() if slot.span]
        return metric.read(make_job(self, metric.name), wanted, self._own_runs, self.verify)

    def _reduce_with_hook(self, reduce: Function) -> None:
        """Turn the shards, if the map left any, into the intermediate files that the hook expects."""
        filled = [slot for slot in self._slots() if slot.span]
        exported = []
        for metric, dtype in zip(self._metrics(), self._dtypes, strict=True):
            if self._has_map_hooks() or not any(metric.file(slot).exists() for slot in filled):
                others = [slot for slot in filled if self.verify and slot not in self._own_slots]
                metric.warn_unchecked(dict.fromkeys(others, "only custom_reduce reads its files"))
                continue
            exported.append(metric)
            for slot, shard in zip(filled, self._read(metric), strict=True):
                if slot not in metric.from_hooks:  # Theirs were whole before the shard was written.
                    hooks.clear(metric.folder(slot), metric.name)  # An earlier export may have stopped.
                    state = hooks.begin(metric.folder(slot), metric.name, self._is_total(metric.name), dtype)
                    hooks.update(state, metric.name, shard)
                    hooks.end(state, dtype)
        layout = (self.num_workers, self.num_threads, self.num_threads_reduce)
        reduce(self.dataset, self.metric_names, self.metric_types, self.save_path, *layout)
        for metric in exported:
            metric.mark_reduced()


def _resolved(shard: Shard, ids: SampleIds) -> Shard:
    """Return a shard that the files can hold, with its ids from whichever source gives them."""
    check_whole(shard)
    return dataclasses.replace(shard, ids=ids.of(shard))
