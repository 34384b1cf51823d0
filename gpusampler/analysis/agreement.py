"""Checking that the ranks, which each compute a part of one result, were given the same work."""

from __future__ import annotations

import contextlib
import copy
import itertools
import logging

from gpusampler.analysis import batches, digests, spot_checks
from gpusampler.analysis.job import Job
from gpusampler.analysis.mapping import map_span
from gpusampler.analysis.rank_group import RankGroup
from gpusampler.analysis.shards import describe
from gpusampler.formats.folder import describe_metrics

_RULE = "every rank must analyze the whole of the same dataset in the same way"
_ADVICE = (
    "Give splits, shuffles and models the same seed on every rank; "
    "analyze(verify=False) allows a difference that is meant"
)
_REPEATS = 8  # A random result can come out the same twice.
_ROUNDING = 0.02  # What half precision on different hardware may explain.
_log = logging.getLogger("gpusampler")


def check_arguments(job: Job, ranks: RankGroup, saves: bool, verify: bool) -> None:
    """Raise on all ranks unless they made the same call."""
    call = {
        "len(dataset)": job.samples,
        "metrics": describe_metrics(dict(sorted(job.kinds.items()))),
        "batch_size": job.batch_size,
        "index_key": job.index_key,
        "sample_indices": None if job.sample_indices is None else digests.of_array(job.sample_indices),
        "out": "a folder" if saves else None,
        "verify": verify,
    }
    calls = ranks.gather(lambda: call)
    for rank, other in enumerate(calls):
        for key, value in calls[0].items():
            if other[key] != value:
                raise ValueError(f"{_RULE}, but {key} is {value} on rank 0 and {other[key]} on rank {rank}")


def check_data(job: Job, ranks: RankGroup) -> None:
    """Raise on all ranks if they hold different data. Where checksums cannot tell, try one batch."""
    found = ranks.gather(digests.of_dataset, job.dataset)
    portable = [
        {label: digest for label, digest in own.items() if not digest.startswith(digests.LOCAL)}
        for own in found
    ]
    for rank, own in enumerate(portable):
        if label := digests.first_difference(portable[0], own):
            raise ValueError(f"{_RULE}, but {label} differs between rank 0 and rank {rank}. {_ADVICE}")
    only_indices = all(label.endswith(".indices") for label in found[0])
    if only_indices or any(own != found[0] for own in found):
        _check_first_batch(job, ranks)


def _check_first_batch(job: Job, ranks: RankGroup) -> None:
    span = range(min(job.batch_size, job.samples))
    # One worker, if the call has any: a dataset may open files on first use, which a fork must not inherit.
    job = copy.copy(job)
    job.num_workers = min(job.num_workers, 1)
    with contextlib.closing(batches.load(job, itertools.repeat(span, 1 + _REPEATS), seed=0)) as loaded:
        results = ranks.gather(lambda: map_span(job, span, loaded)[0])
        odd = [rank for rank, own in enumerate(results) if spot_checks.difference(job, results[0], own)]
        if not odd:
            return

        def is_random() -> bool:
            again = (map_span(job, span, loaded)[0] for _ in range(_REPEATS))
            return any(spot_checks.difference(job, results[ranks.rank], shard) for shard in again)

        random = any(ranks.gather(is_random))
    far = [rank for rank in odd if spot_checks.difference(job, results[0], results[rank], _ROUNDING)]
    finding = f"rank 0 and rank {(far or odd)[0]} get different results for {describe(span)}"
    if far and not random:
        raise ValueError(f"{_RULE}, but {finding}. {_ADVICE}")
    if ranks.rank == 0:
        cause = "the results change on every call" if random else "rounding may explain that"
        _log.warning("Cannot tell whether the ranks hold the same data: %s, but %s", finding, cause)
