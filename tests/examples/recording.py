"""Runs an example as it is, and writes down each batch that its `CurriculumSampler` or `Loader` hands out.

    python recording.py FOLDER LIMIT SCRIPT [ARGUMENT ...]

With a LIMIT above 0, rank 0 is killed when it asks for more batches than that.
"""

import functools
import json
import os
import runpy
import signal
import sys
from pathlib import Path

from gpusampler import CurriculumSampler, Loader


def record(script, folder, limit, stop, setattr=setattr):
    """Run `script`. Rank 0 calls `stop` in place of taking batch number `limit + 1`."""
    rank, batches = int(os.environ.get("RANK", 0)), []
    folder.mkdir(exist_ok=True)

    def recording(sampler, iterate):
        for batch in iterate(sampler):
            if rank == 0 and 0 < limit == len(batches):
                stop()
            batches.append(batch)
            with open(folder / f"{rank}.jsonl", "a") as file:
                print(
                    json.dumps(batch if isinstance(batch, list) else batch["input_ids"].tolist()), file=file
                )
            yield batch

    for kind in (CurriculumSampler, Loader):
        setattr(kind, "__iter__", functools.partialmethod(recording, kind.__iter__))
    runpy.run_path(str(script), run_name="__main__")


def global_batches(folder):
    """Return the batches that all ranks took, each with the ranks' parts joined in order."""
    ranks = [map(json.loads, path.read_text().splitlines()) for path in sorted(folder.iterdir())]
    return [[index for part in parts for index in part] for parts in zip(*ranks, strict=False)]


if __name__ == "__main__":
    _, folder, limit, *sys.argv = sys.argv
    sys.path[0] = str(Path(sys.argv[0]).parent)
    record(sys.argv[0], Path(folder), int(limit), lambda: os.kill(os.getpid(), signal.SIGKILL))
