"""The shards that `DataAnalyzer`'s map jobs leave for its reduce, and telling this run's from older ones."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpusampler.analysis import digests, spot_checks
from gpusampler.analysis.job import Job
from gpusampler.analysis.shards import Shard, describe, read_shards, write_shards
from gpusampler.formats.atomic import atomic_write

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

    def __init__(self, save_path: Path, name: str) -> None:
        self.name = name
        self._root = save_path / name
        self._reduced = self._root / ".reduced"  # The calls whose shards the last reduce took.
        self._runs: set[str] = set()
        self.from_hooks: set[Slot] = set()  # Of the shards last read, those that map hooks made.

    def folder(self, slot: Slot) -> Path:
        return self._root / str(slot)

    def file(self, slot: Slot) -> Path:
        return self.folder(slot) / "shard.npz"

    def write(
        self, slot: Slot, shards: list[Shard], run: str, sums: Mapping[str, str], *, hooks: bool = False
    ) -> None:
        """Keep this metric's part of a slot's shard, and of its check if it has one."""
        self.folder(slot).mkdir(parents=True, exist_ok=True)
        note = {"run": run, "digests": sums, "hooks": hooks}
        write_shards(self.file(slot), list(map(self._own_part, shards)), note)

    def read(self, job: Job, wanted: list[Slot], trusted: Collection[str], verify: bool) -> list[Shard]:
        """Return the shards of `wanted`, or say which are missing. `job` has this metric alone."""
        found = {slot: read_shards(self.file(slot)) or ([], {}) for slot in wanted}
        runs = {slot: str(note.get("run")) for slot, (shards, note) in found.items() if shards}
        reduced = set(self._reduced.read_text(errors="replace").split() if self._reduced.is_file() else ())
        is_repeat = reduced.issuperset(runs.values())
        others = [slot for slot, run in runs.items() if run not in trusted] if verify else []
        expected = digests_of(job)[self.name] if others else {}
        faults, doubts, can_trust = {}, {}, False
        for slot, (shards, note) in found.items():
            if not shards:
                faults[slot] = "damaged" if self.file(slot).exists() else "not written"
            elif shards[0].span != slot.span or any(self._kind(s) != job.kinds[self.name] for s in shards):
                faults[slot] = "the one there is of other samples or another metric type"
            elif verify and runs[slot] in reduced and not is_repeat:
                faults[slot], can_trust = "the one there is left from before the last reduce", True
            elif slot in others:
                change, doubt = _compare(job, expected, note, shards[1:])
                if change:
                    faults[slot], can_trust = f"the one there is stale: {change}", True
                elif doubt:
                    doubts[slot] = doubt
        if faults:
            trust = " To reduce shards that you know to be right, pass verify=False." if can_trust else ""
            raise ValueError(
                f"metric {self.name!r} is missing {len(faults)} of its {len(wanted)} shards in {self._root}:"
                f"{_listed(faults)}\nCall run_map for them, with the same num_workers and "
                f"num_threads; specific_threads picks out single threads.{trust}"
            )
        self.warn_unchecked(doubts)
        self._runs = set(runs.values())
        self.from_hooks = {slot for slot, (_, note) in found.items() if note.get("hooks")}
        return [shards[0] for shards, _ in found.values()]

    def warn_unchecked(self, doubts: Mapping[Slot, str]) -> None:
        """Name the shards, if any, that are reduced although nothing shows that they are this run's."""
        if doubts:
            warnings.warn(
                f"metric {self.name!r} has shards from other jobs in {self._root} that cannot be checked:"
                f"{_listed(doubts)}\nIf one is left from a run with other data or settings, the result is "
                "wrong. If you know them to be right, pass verify=False.",
                stacklevel=2,
            )

    def mark_reduced(self) -> None:
        """Note the shards last read as used, so that they cannot stand in for a later map that fails."""
        for draft in list(self._root.glob(f".{self._reduced.name}.*.tmp")):  # Left by a kill.
            draft.unlink(missing_ok=True)
        with atomic_write(self._reduced) as file:
            file.write("\n".join(sorted(self._runs)).encode())

    def _own_part(self, shard: Shard) -> Shard:
        if self.name in shard.totals:
            return Shard(shard.span, None, {}, {self.name: shard.totals[self.name]})
        return Shard(shard.span, shard.ids, {self.name: shard.values[self.name]}, {})

    def _kind(self, shard: Shard) -> str | None:
        names = (list(shard.values), list(shard.totals))
        return "per_sample" if names == ([self.name], []) else "total" if names == ([], [self.name]) else None


def absent(batch: Any) -> Any:
    """Stands for a metric function that was not given, which a job that only reduces does not need."""
    raise ValueError("metric_functions has no function for it")


def digests_of(job: Job) -> dict[str, dict[str, str]]:
    """Return, for each metric, the digests of what decides its shards."""
    common = digests.of_dataset(job.dataset)
    if job.sample_indices is not None:
        common["sample_indices"] = digests.of_array(job.sample_indices)
    return {
        name: common if fn is absent else common | digests.of_metric(name, fn)
        for name, fn in job.functions.items()
    }


def _compare(
    job: Job, expected: dict[str, str], note: dict[str, Any], checks: list[Shard]
) -> tuple[str | None, str | None]:
    """Return what has changed since a shard was made, or else why that cannot be told."""
    if label := digests.first_difference(note.get("digests", {}), expected):
        return f"{label} has changed", None
    if absent in job.functions.values():
        return None, "metric_functions has no function to compute it again"
    if not checks:
        return None, "a hook computed it"
    change, is_random = spot_checks.find_change(job, checks) or (None, False)
    # Random masks are usual here, and say nothing about the shard.
    return (None, "the metric gives other values each time") if is_random else (change, None)


def _listed(remarks: Mapping[Slot, str]) -> str:
    lines = [f"\n  {slot} ({describe(slot.span)}): {remark}" for slot, remark in remarks.items()]
    more = f"\n  and {len(lines) - _SHOWN} more" if len(lines) > _SHOWN else ""
    return "".join(lines[:_SHOWN]) + more
