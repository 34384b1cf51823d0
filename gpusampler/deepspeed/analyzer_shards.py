"""The shards that `DataAnalyzer`'s map jobs leave for its reduce, and checking that none is stale."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpusampler.analysis import digests
from gpusampler.analysis.job import Job
from gpusampler.analysis.shards import Shard, describe, read_shards, write_shards
from gpusampler.analysis.verification import compare_contents
from gpusampler.deepspeed.analyzer_arguments import no_function
from gpusampler.formats.atomic import atomic_write, remove_drafts

_SHOWN = 10


@dataclass(frozen=True)
class Slot:
    """One thread of one map worker, and the positions that are its share."""

    worker: int
    thread: int
    span: range

    def __str__(self) -> str:
        return f"worker{self.worker}_thread{self.thread}"


def slots(samples: int, workers: int, threads: int) -> list[Slot]:
    """Share out the positions, rounding as DeepSpeed does. A slot's span may be empty."""

    def split(span: range, parts: int) -> list[range]:
        bounds = np.linspace(span.start, span.stop, parts + 1, dtype=np.int64).tolist()
        return list(map(range, bounds[:-1], bounds[1:]))

    return [
        Slot(worker, thread, span)
        for worker, share in enumerate(split(range(samples), workers))
        for thread, span in enumerate(split(share, threads))
    ]


class MetricShards:
    """One metric's shards. Each is marked with the `run_map` call that made it, and that call's digests."""

    def __init__(self, save_path: str | os.PathLike[str], name: str) -> None:
        self.name = name
        self.root = Path(save_path, name)
        self.notes: dict[Slot, dict[str, Any]] = {}  # Of the shards last read.
        self._reduced = self.root / ".reduced"  # The calls whose shards the last reduce took.

    def folder(self, slot: Slot) -> Path:
        return self.root / str(slot)

    def file(self, slot: Slot) -> Path:
        return self.folder(slot) / "shard.npz"

    def write(self, slot: Slot, shards: list[Shard], note: dict[str, Any]) -> None:
        """Keep this metric's part of a slot's shard, and of its check if it has one."""
        self.folder(slot).mkdir(parents=True, exist_ok=True)
        write_shards(self.file(slot), [shard.only(self.name) for shard in shards], note)

    def read(self, job: Job, wanted: list[Slot], trusted: Collection[str]) -> list[Shard]:
        """Return the shards of `wanted`, or say which are missing. `job` has this metric alone."""
        found = {slot: read_shards(self.file(slot)) for slot in wanted}
        self.notes = {slot: note for slot, (shards, note) in found.items() if shards}
        runs = {note["run"] for note in self.notes.values()}
        reduced = set(self._reduced.read_text(errors="replace").split() if self._reduced.is_file() else ())
        current = digests_of(job)[self.name] if job.verify and runs.difference(trusted) else {}
        can_repeat = no_function not in job.functions.values()
        why_unchecked = (
            "a hook computed it" if can_repeat else "metric_functions has no function to compute it again"
        )
        missing, stale, unchecked = {}, {}, {}
        for slot, (shards, note) in found.items():
            if not shards:
                missing[slot] = "damaged" if self.file(slot).exists() else "not written"
            elif shards[0].span != slot.span or shards[0].kinds != job.kinds:
                missing[slot] = "the one there is of other samples or another metric type"
            elif job.verify and note["run"] in reduced and runs - reduced:
                stale[slot] = "the one there is left from before the last reduce"
            elif job.verify and note["run"] not in trusted:
                checks = shards[1:] if can_repeat else []
                failure = compare_contents(job, note["digests"], current, checks, why_unchecked)
                if failure and failure.is_stale:
                    stale[slot] = f"the one there is stale: {failure.reason}"
                elif failure:  # Random masks are usual here, and say nothing about the shard.
                    unchecked[slot] = failure.reason
        if faults := missing | stale:
            trust = " To reduce shards that you know to be right, pass verify=False." if stale else ""
            raise ValueError(
                f"metric {self.name!r} is missing {len(faults)} of its {len(wanted)} shards in {self.root}:"
                f"{_listed(faults)}\nCall run_map for them, with the same num_workers and "
                f"num_threads; specific_threads picks out single threads.{trust}"
            )
        self.warn_unchecked(unchecked)
        return [shards[0] for shards, _ in found.values()]

    def warn_unchecked(self, unchecked: Mapping[Slot, str]) -> None:
        """Name the shards, if any, that are reduced although nothing shows that they are this run's."""
        if unchecked:
            warnings.warn(
                f"metric {self.name!r} has shards from other jobs in {self.root} that cannot be checked:"
                f"{_listed(unchecked)}\nIf one is left from a run with other data or settings, the result is "
                "wrong. If you know them to be right, pass verify=False.",
                stacklevel=2,
            )

    def mark_reduced(self) -> None:
        """Note the shards last read as used, so that they cannot stand in for a later map that fails."""
        remove_drafts(self._reduced)
        with atomic_write(self._reduced) as file:
            file.write("\n".join(sorted({note["run"] for note in self.notes.values()})).encode())


def digests_of(job: Job) -> dict[str, dict[str, str]]:
    """Return, for each metric, the digests of what decides its shards."""
    common = digests.of_dataset(job.dataset)
    if job.sample_indices_digest is not None:
        common["sample_indices"] = job.sample_indices_digest
    return {
        name: common if fn is no_function else common | digests.of_metrics({name: fn})
        for name, fn in job.functions.items()
    }


def _listed(remarks: Mapping[Slot, str]) -> str:
    lines = [f"\n  {slot} ({describe(slot.span)}): {remark}" for slot, remark in remarks.items()]
    more = f"\n  and {len(lines) - _SHOWN} more" if len(lines) > _SHOWN else ""
    return "".join(lines[:_SHOWN]) + more
