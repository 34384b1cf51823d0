"""`analyze`: the ranks work through the dataset in rounds, one shard each, and share every round's results.

So a failure reaches all ranks within one shard, no collective waits longer than one, and the finished work is
always the positions before some point: any number of ranks can carry on from there.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import secrets
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from gpusampler.analysis import batches, verification
from gpusampler.analysis.job import DEFAULT_INDEX_KEY, Job
from gpusampler.analysis.mapping import map_span, shard_batches
from gpusampler.analysis.output import Output
from gpusampler.analysis.rank_group import RankGroup
from gpusampler.analysis.reduction import Reducer
from gpusampler.analysis.shards import Shard, join
from gpusampler.analysis.totals import Total

_FEWEST_SAVES = 16
_log = logging.getLogger("gpusampler")


def analyze(
    dataset: Any,
    metrics: Mapping[str, Callable[[Any], Any] | Total],
    *,
    out: str | os.PathLike[str] | None = None,
    batch_size: int = 1024,
    num_workers: int = 0,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    sample_indices: Any = None,
    index_key: str | None = DEFAULT_INDEX_KEY,
    group: Any = None,
    device: torch.device | str | int | None = None,
    progress: bool = True,
    verify: bool = True,
) -> dict[str, Tensor]:
    """Compute metrics over a dataset, in one pass, shared among all ranks.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        metrics: `{name: fn}`, where `fn(batch)` returns one value a sample, or `{name: Total(fn)}`.
            The functions run without gradients, and must not call collectives. Only the last may write to
            the batch's tensors.
        out: A folder for `<name>.npy` and `manifest.json`. The same call resumes an unfinished folder and
            reads a finished one. A folder made from other data or metrics is a `ValueError`.
        batch_size, num_workers, collate_fn: As for a `DataLoader`, on each rank.
        sample_indices: The id of the sample at each position, if that is not the position itself.
        index_key: The field of a batch that holds its ids, and overrides `sample_indices`. `None` ignores it.
            If it is left out, a field `"index"` that is not the position is used with a warning.
        group: The ranks that make this call. By default, all of them.
        device: Where to move each batch before the functions see it.
        progress: Whether rank 0 shows a progress bar.
        verify: Whether to compare checksums and compute a few batches again, to see that all ranks
            hold the same data and that `out` may be reused.

    Returns:
        On every rank, each metric's values in order of sample id, or its total, as CPU tensors.
    """
    ranks = RankGroup(group, device)
    batching = (batch_size, num_workers, collate_fn)
    job = ranks.run(Job, dataset, metrics, *batching, sample_indices, index_key, device, progress, verify)
    results = run(job, ranks, out)
    return {name: torch.from_numpy(results[name]) for name in job.kinds}


def run(
    job: Job, ranks: RankGroup, out: Any = None, check_shard: Callable[[Shard], None] = lambda shard: None
) -> dict[str, NDArray[Any]]:
    """Carry out a job. `check_shard` sees each round's results, and may end the run by raising."""
    verification.compare_ranks(job, ranks, out is not None)
    output = None if out is None else ranks.run(Output, out, job)
    reducer, done = Reducer(job), 0
    checks: list[Shard] = []

    def take(shard: Shard, check: Shard) -> None:
        check_shard(shard)
        reducer.add(shard)
        if output is not None:
            checks.append(check)
            output.save(shard, check)

    if output is not None:
        token = ranks.gather(secrets.token_hex, 8)[0]
        ranks.run(output.choose_writer, token)
        states = ranks.gather(lambda: (output.inspect(token), output.complete))
        source = states.index(max(states))  # Folders on separate disks may have got differently far.
        done, complete = states[source]
        if done and ranks.rank == 0:
            how = "checksums and spot checks found no change" if job.verify else "unverified"
            _log.warning("Reusing the results for %d of %d samples in %s (%s)", done, job.samples, out, how)
        ranks.run(output.begin)
        if complete:
            results, checks = ranks.broadcast(source, lambda: (output.results(), output.checks))
            ranks.run(reducer.ids.warn_if_ambiguous, *checks)
            ranks.run(output.finish, results, checks)
            return results
        for shard, check in ranks.broadcast(source, lambda: output.saved):
            ranks.run(take, shard, check)
        output.saved.clear()

    with contextlib.closing(_map(job, ranks, done, out is not None)) as rounds:
        for shard, check in rounds:
            ranks.run(take, shard, check)
    ranks.run(job.warn_if_resized)
    results = reducer.results()
    if output is not None:
        ranks.run(output.finish, results, verification.choose_checks(checks, job.samples))
    return results


def _rounds(job: Job, ranks: int, start: int, saves: bool) -> Iterator[list[range]]:
    """Yield each round's span for every rank. Batches are cut alike for any number of ranks."""
    most = shard_batches(job)
    if saves:
        most = min(most, -(-job.samples // (job.batch_size * ranks * _FEWEST_SAVES)))
    for whole in batches.cut(range(start, job.samples), most * ranks * job.batch_size):
        count = -(-len(whole) // job.batch_size)
        bounds = [-(-count * rank // ranks) * job.batch_size for rank in range(ranks + 1)]
        yield [whole[low:high] for low, high in itertools.pairwise(bounds)]


def _map(job: Job, ranks: RankGroup, start: int, saves: bool) -> Generator[tuple[Shard, Shard], None, None]:
    """Yield the results of each round from position `start`, and of the round's first batch."""
    own = (spans[ranks.rank] for spans in _rounds(job, ranks.size, start, saves))
    parts = itertools.chain.from_iterable(batches.cut(span, job.batch_size) for span in own)
    hidden = not job.progress or ranks.rank != 0
    with (
        contextlib.closing(batches.load(job, parts, seed=start + ranks.rank)) as loaded,
        tqdm(total=job.samples, initial=start, desc="analyze", unit=" samples", disable=hidden) as bar,
    ):

        def work(spans: list[range]) -> list[Shard]:
            """Return this rank's shard, if it has one. Rank 0 always has, and puts its check before it."""
            if not spans[ranks.rank]:
                return []
            stop = max(span.stop for span in spans)
            # Until the round ends, the bar takes the other ranks to be as fast as this one.
            shard, check = map_span(
                job, spans[ranks.rank], loaded, lambda rows: bar.update(min(rows * ranks.size, stop - bar.n))
            )
            return [check, shard] if ranks.rank == 0 else [shard]

        for spans in _rounds(job, ranks.size, start, saves):
            check, *shards = itertools.chain.from_iterable(ranks.gather(work, spans))
            yield join(shards), check
