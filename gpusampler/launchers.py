"""Notices launchers that start several processes without telling torch which is which."""

from __future__ import annotations

import os
import warnings

_RANK_AND_SIZE = [
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
]


def warn_if_launched(remedy: str) -> None:
    """Warn if this process, which is about to act as the only one, seems to be one of several.

    It is no error, since the tasks of one job may well be independent runs.
    """
    for rank, size in _RANK_AND_SIZE:
        count = os.environ.get(size, "").strip()
        if rank in os.environ and count.isdecimal() and int(count) > 1:
            warnings.warn(
                f"{rank} is {os.environ[rank]} and {size} is {count}, but there is no process group, so "
                f"every task acts as rank 0 of 1; {remedy}",
                stacklevel=4,
            )
            return
