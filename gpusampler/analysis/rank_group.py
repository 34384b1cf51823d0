"""The ranks that share an analysis. They succeed together or fail together, so none is left waiting."""

from __future__ import annotations

import collections
import datetime
import functools
import itertools
import os
import pickle
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gpusampler.launchers import warn_if_launched
from gpusampler.runtime.ranks import distributed

T = TypeVar("T")

_PIECE_BYTES = 1 << 26  # The most that one broadcast holds, since under NCCL it takes the model's memory.
_TIMEOUT = datetime.timedelta(minutes=30)  # As for torch's own gloo groups.
# An error reaches the other ranks as the first of these that it is, or else as a RuntimeError.
_FILE_ERRORS = (FileNotFoundError, FileExistsError, NotADirectoryError, PermissionError, OSError)
_ERRORS = (*_FILE_ERRORS, OverflowError, TypeError, ValueError)
# A gloo thread that drops the last hold on a tensor needs the GIL. That aborts a process which is exiting,
# and deadlocks torch 2.4 while it destroys a group. So the latest work is held here, which torch's object
# collectives do not allow.
_recent_work: collections.deque[Any] = collections.deque(maxlen=2)
_private_groups = itertools.count()


class RankGroup:
    """The ranks of `group` or, failing that, of the default group, of torchrun, or this process alone."""

    def __init__(self, group: Any = None, device: Any = None) -> None:
        self._device = torch.device("cpu")
        if group is None and distributed():
            group = dist.group.WORLD
        if group is None:
            group = _launcher_group()
        elif isinstance(group, dist.ProcessGroup):
            self._device = collective_device(dist.get_backend_config(group), group.bound_device_id, device)
        else:
            raise TypeError(f"group must be a process group that this rank belongs to; found {group!r:.60}")
        if group is None:
            warn_if_launched("to share the analysis, use torchrun, or call init_process_group first")
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    def gather(self, step: Callable[..., T], *args: Any) -> list[T]:
        """Run `step` on every rank and return all their results. If it raises on one, raise on all."""
        if self.size == 1:
            return [step(*args)]
        try:
            result = step(*args)
        except Exception as error:
            kind = next((kind for kind in _ERRORS if isinstance(error, kind)), RuntimeError)
            self._all_gather(kind(f"{error} (on rank {self.rank})"))
            raise
        outcomes = self._all_gather(result)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def run(self, step: Callable[..., T], *args: Any) -> T:
        """Run `step` on every rank and return this rank's result. If it raises on one, raise on all."""
        results: list[T] = []
        self.gather(lambda: results.append(step(*args)))
        return results[0]

    def broadcast(self, source: int, step: Callable[[], T]) -> T:
        """Run `step` on the rank `source` alone, and return its result, however large, on every rank."""
        if self.size == 1:
            return step()
        message = self.run(lambda: bytearray(pickle.dumps(step() if self.rank == source else None)))
        message += bytes(max(self.gather(len, message)) - len(message))
        for piece in torch.frombuffer(message, dtype=torch.uint8).split(_PIECE_BYTES):
            sent = piece.to(self._device)
            self._wait(self._group.broadcast(sent, source))
            piece.copy_(sent.cpu())
        result: T = pickle.loads(message)
        return result

    def _all_gather(self, value: Any) -> list[Any]:
        message = pickle.dumps(value)
        longest = max(int.from_bytes(each, "big") for each in self._exchange(len(message).to_bytes(8, "big")))
        return [pickle.loads(each) for each in self._exchange(message.ljust(longest))]

    def _exchange(self, message: bytes) -> list[bytes]:
        """Return every rank's message. They must be of one length."""
        own = torch.frombuffer(bytearray(message), dtype=torch.uint8).to(self._device)
        everyone = [torch.empty_like(own) for _ in range(self.size)]
        self._wait(self._group.allgather([everyone], [own]))
        return [row.tobytes() for row in torch.stack(everyone).cpu().numpy()]

    def _wait(self, work: Any) -> None:
        work.wait()
        if self._device.type == "cpu":
            _recent_work.append(work)


def collective_device(backends: str, *preferred: Any) -> torch.device:
    """Choose where a group's tensors go, from its backends, which read like `"cpu:gloo,cuda:nccl"`."""
    kinds = [entry.partition(":")[0] for entry in backends.split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    for choice in preferred:
        if isinstance(choice, int):
            return torch.device(kinds[0], choice)
        if str(choice).partition(":")[0] == kinds[0]:
            return torch.device(choice)
    return torch.device(kinds[0])  # With no index, it is the current device.


def _launcher_group() -> Any:
    """Return a gloo group of torchrun's ranks, if any. It is private, so the script can make its own."""
    size = os.environ.get("WORLD_SIZE", "").strip()
    if not size.isdecimal() or int(size) < 2:
        return None
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        warnings.warn(
            f"WORLD_SIZE is {size}, but there is no process group and no {' or '.join(missing)}, so this "
            "process analyses alone. To share the work, call init_process_group first",
            stacklevel=1,
        )
    if missing or not dist.is_available():
        return None
    store, rank, count = _rendezvous()
    # torchrun's store outlives a restart of its ranks, and the keys of earlier groups stay in it.
    prefix = f"gpusampler/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_private_groups)}"
    store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
    return dist.ProcessGroupGloo(store, rank, count, _TIMEOUT)


@functools.cache
def _rendezvous() -> Any:
    """Return the store, this rank and the number of ranks. Connect only once: rank 0 may be the server."""
    return next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
