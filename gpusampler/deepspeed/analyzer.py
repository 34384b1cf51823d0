"""DeepSpeed's `DataAnalyzer`, as an adapter over the map and reduce of `gpusampler.analyze`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
import secrets
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from gpusampler import checks
from gpusampler.analysis import batches
from gpusampler.analysis.job import DEFAULT_INDEX_KEY
from gpusampler.analysis.mapping import Collector, map_span, next_batch, shard_batches
from gpusampler.analysis.rank_group import RankGroup
from gpusampler.analysis.reduction import Reducer, SampleIds
from gpusampler.analysis.shards import Shard, join
from gpusampler.deepspeed import analyzer_hooks as hooks
from gpusampler.deepspeed.analyzer_arguments import Function, make_job, no_function, numpy_dtypes
from gpusampler.deepspeed.analyzer_files import check_whole, write_metric
from gpusampler.deepspeed.analyzer_processes import map_slots
from gpusampler.deepspeed.analyzer_shards import MetricShards, Slot, digests_of, slots


@dataclasses.dataclass(eq=False, repr=False)
class DataAnalyzer:
    """DeepSpeed's `DataAnalyzer`: map workers that share only `save_path`, then one reduce.

    It takes the same arguments and hooks, and writes the same index files. `index_key` and `verify` are as
    for `gpusampler.analyze`. docs/migration.md lists where it differs from DeepSpeed's on purpose.
    """

    dataset: Any
    num_workers: int = 1
    worker_id: int = 0
    num_threads: int = 1
    num_threads_reduce: int = 1
    specific_threads: Sequence[int] = ()
    batch_size: int = 1
    metric_names: Sequence[str] = ()
    metric_functions: Sequence[Function] = ()
    metric_types: Sequence[str] = ()
    metric_dtypes: Sequence[Any] = ()
    save_path: str | os.PathLike[str] = "./"
    collate_fn: Function | None = None
    custom_map_init: Function | None = None
    custom_map_update: Function | None = None
    custom_map_finalize: Function | None = None
    custom_reduce: Function | None = None
    sample_indices: Any = None
    _: dataclasses.KW_ONLY
    index_key: str | None = DEFAULT_INDEX_KEY
    verify: bool = True

    def __post_init__(self) -> None:
        self._mapped: dict[Slot, str] = {}  # The slots that this object has mapped, each with its run.
        self._read_arguments()

    def run_map(self) -> None:
        """Analyse this worker's share, in one process for each thread."""
        self._read_arguments()
        if no_function in self._job.functions.values() and self.custom_map_update is None:
            raise ValueError("metric_functions must have a function for each of metric_names to run the map")
        threads = self.specific_threads or range(self.num_threads)
        own = [slot for slot in self._slots if slot.worker == self.worker_id and slot.thread in threads]
        for metric in self._metrics:  # First of all, so that a map that dies leaves nothing to reduce.
            for slot in own:
                metric.file(slot).unlink(missing_ok=True)
                hooks.clear(metric.folder(slot), metric.name)
        run = secrets.token_hex(8)
        busy = [slot for slot in own if slot.span or self._has_map_hooks()]
        map_slots(functools.partial(self._map, run, digests_of(self._job)), busy)
        self._mapped.update(dict.fromkeys(own, run))
        self._job.warn_if_resized()

    def run_reduce(self) -> None:
        """Merge all workers' shards into the index files."""
        self._read_arguments()
        if self.custom_reduce is not None:
            self._reduce_with_hook(self.custom_reduce)
            return
        results = []
        for metric in self._metrics:  # Nothing is replaced until every metric is known to be whole.
            shard = join(self._read(metric))
            # The map has already turned each source of ids into the shard's own.
            key = None if shard.ids is None else "index"
            reducer = Reducer(make_job(self, metric.name, sample_indices=None, index_key=key))
            reducer.add(shard)
            results.append((metric, reducer.results()[metric.name], shard.ids))
        for metric, values, ids in results:
            write_metric(self._job, metric.root, values, ids)
            metric.mark_reduced()

    def run_map_reduce(self, comm_group: Any = None) -> None:
        """Map on every rank of `comm_group`, reduce on worker 0, and return when the files are there."""
        ranks = RankGroup(comm_group)
        workers = ranks.gather(lambda: self.worker_id)
        ranks.run(self.run_map)
        if 0 not in workers:
            warnings.warn(
                f"worker 0 is not among the ranks, whose worker_ids are {workers}, so nothing was reduced. "
                "Call run_reduce once every worker has mapped its share",
                stacklevel=2,
            )
        else:
            ranks.broadcast(workers.index(0), self.run_reduce)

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
            hooks.begin(MetricShards(save_path, name).folder(slot), name, self._job.kinds[name], dtype)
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
        shard = self._with_ids(self._latest)
        for name, state in zip(job.functions, metric_results, strict=True):
            hooks.update(state, name, shard)

    def finalize_metric_results(
        self, metric_types: Sequence[str], metric_dtypes: Sequence[Any], metric_results: Sequence[Any]
    ) -> None:
        """The step that `custom_map_finalize` replaces."""
        dtypes = numpy_dtypes(metric_dtypes, len(metric_results))
        for state, dtype in zip(metric_results, dtypes, strict=True):
            hooks.end(state, dtype)

    def _read_arguments(self) -> None:
        """Check the attributes and derive the work from them. They may be assigned between calls."""
        self.num_workers = checks.integer("num_workers", self.num_workers, 1)
        self.worker_id = checks.integer("worker_id", self.worker_id, 0, self.num_workers - 1)
        self.num_threads = checks.integer("num_threads", self.num_threads, 1)
        self.num_threads_reduce = checks.integer("num_threads_reduce", self.num_threads_reduce, 1)
        last = self.num_threads - 1
        self.specific_threads = [
            checks.integer("specific_threads", t, 0, last) for t in self.specific_threads
        ]
        self._job = make_job(self)
        self._dtypes = numpy_dtypes(self.metric_dtypes, len(self.metric_names))
        self._slots = slots(self._job.samples, self.num_workers, self.num_threads)
        self._filled = [slot for slot in self._slots if slot.span]
        self._metrics = [MetricShards(self.save_path, name) for name in self.metric_names]

    def _has_map_hooks(self) -> bool:
        steps = ("init_metric_results", "update_metric_results", "finalize_metric_results")
        given = (self.custom_map_init, self.custom_map_update, self.custom_map_finalize)
        return any(given) or any(map(self._overrides, steps))

    def _overrides(self, step: str) -> bool:
        return getattr(type(self), step) is not getattr(DataAnalyzer, step)

    def _map(self, run: str, digests: dict[str, dict[str, str]], slot: Slot) -> None:
        job, has_hooks = self._job, self._has_map_hooks()
        self._ids = SampleIds(job)
        parts = batches.cut(slot.span, job.batch_size)
        with contextlib.closing(batches.load(job, parts, seed=slot.span.start)) as loaded:
            shards, checks = (self._map_with_hooks if has_hooks else self._map_plainly)(slot, loaded)
        for metric in self._metrics:
            if shard := shards.get(metric.name):
                note = {"run": run, "digests": digests[metric.name], "hooks": has_hooks}
                metric.write(slot, [shard, *checks], note)

    def _map_plainly(self, slot: Slot, loaded: Any) -> tuple[Mapping[str, Shard | None], list[Shard]]:
        """Return the shard that holds each metric's results, and the first batch's as a check."""
        job, pieces, checks = self._job, [], list[Shard]()
        for span in batches.cut(slot.span, shard_batches(job) * job.batch_size):
            piece, check = map_span(job, span, loaded)
            pieces.append(self._with_ids(piece))
            checks = checks or [check]
        return dict.fromkeys(job.kinds, join(pieces)), checks

    def _map_with_hooks(self, slot: Slot, loaded: Any) -> tuple[Mapping[str, Shard | None], list[Shard]]:
        """Like `_map_plainly`, but through DeepSpeed's three steps and its intermediate files."""
        job, types, dtypes, checks = self._job, self.metric_types, self.metric_dtypes, list[Shard]()
        init = self.custom_map_init or self.init_metric_results
        update = self.custom_map_update or self.update_metric_results
        state = init(slot.thread, self.metric_names, types, dtypes, self.save_path, self.worker_id)
        # Another update may change the batch or ignore the functions, so a reduce could not repeat it.
        can_check = self.custom_map_update is None and not self._overrides("update_metric_results")
        for span in batches.cut(slot.span, job.batch_size):
            self._batch_rows = len(span)
            update(next_batch(job, loaded, span), types, dtypes, self.metric_functions, state, span.start)
            if can_check and not checks:
                checks = [self._latest]
        (self.custom_map_finalize or self.finalize_metric_results)(types, dtypes, state)
        wanted = self._metrics if self.custom_reduce is None and slot.span else []
        return {
            m.name: hooks.read(m.folder(slot), m.name, job.kinds[m.name], slot.span) for m in wanted
        }, checks

    def _with_ids(self, shard: Shard) -> Shard:
        """Return a shard that the files can hold, with its ids from whichever source gives them."""
        check_whole(shard)
        return dataclasses.replace(shard, ids=self._ids.of(shard))

    def _read(self, metric: MetricShards) -> list[Shard]:
        return metric.read(make_job(self, metric.name), self._filled, set(self._mapped.values()))

    def _reduce_with_hook(self, reduce: Function) -> None:
        """Turn the shards, if the map left any, into the intermediate files that the hook expects."""
        exported = []
        for metric, dtype in zip(self._metrics, self._dtypes, strict=True):
            if self._has_map_hooks() or not any(metric.file(slot).exists() for slot in self._filled):
                others = [slot for slot in self._filled if self.verify and slot not in self._mapped]
                metric.warn_unchecked(dict.fromkeys(others, "only custom_reduce reads its files"))
                continue
            exported.append(metric)
            for slot, shard in zip(self._filled, self._read(metric), strict=True):
                if not metric.notes[slot]["hooks"]:  # A hook's were whole before the shard was written.
                    hooks.clear(metric.folder(slot), metric.name)  # An earlier export may have stopped.
                    state = hooks.begin(metric.folder(slot), metric.name, self._job.kinds[metric.name], dtype)
                    hooks.update(state, metric.name, shard)
                    hooks.end(state, dtype)
        layout = (self.num_workers, self.num_threads, self.num_threads_reduce)
        reduce(self.dataset, self.metric_names, self.metric_types, self.save_path, *layout)
        for metric in exported:
            metric.mark_reduced()
