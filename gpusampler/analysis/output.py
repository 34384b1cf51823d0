"""One rank's view of the `out` folder: what it holds, whether that may be reused, and how to add to it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from gpusampler.analysis import digests, verification
from gpusampler.analysis.job import Job
from gpusampler.analysis.shards import Shard, read_shards, write_shards
from gpusampler.formats import folder
from gpusampler.formats.atomic import remove_drafts

# What a run puts in the folder of shards: shards, their drafts, and the mark that chose the writer.
_WORK = re.compile(r"[0-9]+\.npz|\.[0-9]+\.npz\.[0-9a-f]{16}\.tmp|writer-[0-9a-f]{16}")


def _result_files(metrics: Iterable[str]) -> list[str]:
    return [folder.CHECKS, *map(folder.file_name, metrics)]


class Output:
    """Of the ranks that see one unfinished folder, one is its writer. The others leave it alone."""

    def __init__(self, path: Any, job: Job) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"out must be the path of a folder, or None; found {path!r:.60}")
        if not os.fspath(path):
            raise ValueError("out must be the path of a folder, or None; found ''")
        self.path = Path(path).expanduser().absolute()
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"out must be a folder; found the file {self.path}")
        folder.check_names(job.kinds)
        self._job = job
        self._shards = self.path / folder.SHARDS
        self._found = folder.read_manifest(self.path)
        self.complete = self._found is not None and self._found.complete
        self.is_writer = False
        self.done = 0  # The folder has results for the positions before this one.
        self.saved: list[tuple[Shard, Shard]] = []  # An unfinished folder's shards, each with its check.
        self.checks: list[Shard] = []  # A complete folder's.
        if not self.complete:
            self._refuse_to_overwrite()

    def choose_writer(self, token: str) -> None:
        """Try to be the writer. Of the ranks that share a file system, only one can make the same folder."""
        if not self.complete:
            self._shards.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (self._shards / f"writer-{token}").mkdir()
                self.is_writer = True

    def inspect(self, token: str) -> int:
        """Return how many samples' results can be reused. If they are of something else, refuse them."""
        if not self.complete and not self.is_writer:
            return 0
        if self.is_writer:
            (self._shards / f"writer-{token}").rmdir()
        job, found = self._job, self._found
        if found is not None:
            self._read_work(found)
        is_needed = job.verify or self.is_writer
        current = digests.of_dataset(job.dataset) | digests.of_metrics(job.functions) if is_needed else {}
        run = found.run if found is not None and self.done else secrets.token_hex(8)
        self._manifest = folder.Manifest(
            run, job.samples, job.kinds, job.index_key, job.sample_indices_digest, current
        )
        if found is not None and self.done:
            self._refuse_if_stale(found)
        return self.done

    def begin(self) -> None:
        """Write the manifest that marks the folder as this run's, unfinished."""
        if self.is_writer:
            folder.write_manifest(self.path, self._manifest)

    def save(self, shard: Shard, check: Shard) -> None:
        """Keep a shard, if it is the next that this folder lacks."""
        if self.is_writer and shard.span.start == self.done:
            self._check_still_ours()
            write_shards(self._shards / f"{self.done}.npz", [shard, check], {"run": self._manifest.run})
            self.done = shard.span.stop

    def finish(self, results: dict[str, NDArray[Any]], checks: list[Shard]) -> None:
        """Write the results, then the manifest that makes them count, and only then delete the shards."""
        if self.is_writer:
            self._check_still_ours()
            entries = {name: folder.write_result(self.path, name, values) for name, values in results.items()}
            write_shards(self.path / folder.CHECKS, checks, {"run": self._manifest.run})
            folder.write_manifest(self.path, dataclasses.replace(self._manifest, results=entries))
        if self.is_writer or self.complete:
            for name in (folder.MANIFEST, *_result_files(self._job.kinds)):
                remove_drafts(self.path / name)
            for path in (*self._work_files(), self._shards):  # The folder stays if it holds anything else.
                with contextlib.suppress(OSError):
                    (path.rmdir if path.is_dir() else path.unlink)()

    def results(self) -> dict[str, NDArray[Any]]:
        """Read the results of a complete folder."""
        assert self._found is not None
        return {
            name: folder.read_result(self.path, name, entry) for name, entry in self._found.results.items()
        }

    def _work_files(self) -> list[Path]:
        try:
            return [path for path in self._shards.iterdir() if _WORK.fullmatch(path.name)]
        except OSError:
            return []

    def _refuse_to_overwrite(self) -> None:
        ours = [] if self._found is None else _result_files(self._found.kinds)
        names = _result_files(self._job.kinds)
        if self._found is None:  # A run writes its manifest before any shard.
            names += [f"{folder.SHARDS}/{path.name}" for path in self._work_files() if path.suffix == ".npz"]
        for name in names:
            if name not in ours and os.path.lexists(self.path / name):
                raise FileExistsError(
                    f"{self.path / name} is no part of an analysis; move it, or choose another out"
                )

    def _read_work(self, found: folder.Manifest) -> None:
        if found.complete:
            self.checks = self._read(self.path / folder.CHECKS, found)
            self.done = found.samples
            return
        while len(pair := self._read(self._shards / f"{self.done}.npz", found)) == 2:
            if pair[0].span.start != self.done:
                break
            self.saved.append((pair[0], pair[1]))
            self.done = pair[0].span.stop

    @staticmethod
    def _read(path: Path, found: folder.Manifest) -> list[Shard]:
        """Return a file's shards, or none if it is absent, damaged or another run's."""
        shards, note = read_shards(path)
        fit = all(shard.kinds == found.kinds and shard.span.stop <= found.samples for shard in shards)
        return shards if fit and note.get("run") == found.run else []

    def _refuse_if_stale(self, found: folder.Manifest) -> None:
        job, way_out = self._job, ""
        reason = verification.compare_arguments(job, found)
        if not reason and job.verify:
            checks = self.checks or verification.choose_checks([c for _, c in self.saved], self.done)
            unchecked = f"{folder.CHECKS} is missing or damaged, so it cannot be checked"
            old, new = found.digests, self._manifest.digests
            failure = verification.compare_contents(job, old, new, checks, unchecked)
            reason = failure.reason if failure else None
            way_out = ", or pass verify=False if its results still hold"
        if reason:
            state = "a finished" if self.complete else "an unfinished"
            raise ValueError(
                f"{self.path} holds {state} analysis that does not match this call: {reason}. "
                f"Choose another out, or delete the folder{way_out}"
            )

    def _check_still_ours(self) -> None:
        current = folder.read_manifest(self.path)
        if current is None or current.run != self._manifest.run or current.complete:
            raise RuntimeError(
                f"{self.path} was changed by something else during the analysis; each job needs its own out"
            )
