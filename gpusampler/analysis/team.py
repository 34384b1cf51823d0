"""The ranks that share an analysis. They succeed together or fail together, so none is left waiting."""

from __future__ import annotations

import builtins
import collections
import datetime
import functools
import itertools
import os
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

T = TypeVar("T")

_MESSAGE_BYTES = 1 << 26  # The most that one collective holds, since under NCCL it is the model's memory.
_PATIENCE = datetime.timedelta(minutes=30)  # As for torch's own gloo groups.
_private_groups = itertools.count()
# A gloo thread that drops the last hold on a tensor needs the GIL, which older torch keeps while it waits
# for that thread to destroy a group. Holding the latest work here keeps the two from locking each other.
_recent_work: collections.deque[Any] = collections.deque(maxlen=2)


class Team:
    """`group`, else the default group, else the ranks of a launcher such as torchrun, else this process."""

    def __init__(self, group: Any = None, device: Any = None) -> None:
        self.device = torch.device("cpu")
        if group is None and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        if group is None:
            group = _launcher_group()
        elif isinstance(group, dist.ProcessGroup):
            self.device = collective_device(dist.get_backend_config(group), device, group.bound_device_id)
        else:
            raise TypeError(f"group must be a process group that this rank belongs to; found {group!r:.60}")
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    def each(self, step: Callable[..., T], *args: Any) -> list[T]:
        """Run `step` on every rank and return all their results. If it raises on one, raise on all."""
        if self.size == 1:
            return [step(*args)]
        try:
            message = pickle.dumps((step(*args), None))
        except Exception as error:
            self._gather(pickle.dumps((None, (_builtin_type(error), str(error)))))
            raise
        outcomes = [pickle.loads(message) for message in self._gather(message)]
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise getattr(builtins, failure[0])(f"{failure[1]} (on rank {rank})")
        return [result for result, _ in outcomes]

    def own(self, step: Callable[..., T], *args: Any) -> T:
        """Like `each`, but every rank keeps its result to itself."""
        results: list[T] = []
        self.each(lambda: results.append(step(*args)))
        return results[0]

    def share(self, source: int, step: Callable[[], T]) -> T:
        """Run `step` on the rank `source` alone, and return its result on every rank."""
        if self.size == 1:
            return step()
        message = self.own(lambda: pickle.dumps(step()) if self.rank == source else b"")
        length = self._lengths(message)[source]
        options = dist.BroadcastOptions()
        options.rootRank = source
        received = bytearray()
        for start in range(0, length, _MESSAGE_BYTES):
            piece = self._piece(message, start, min(_MESSAGE_BYTES, length - start))
            self._finish(self._group.broadcast([piece], options))
            received += piece.cpu().numpy().data
        result: T = pickle.loads(received)
        return result

    def _gather(self, message: bytes) -> list[bytearray]:
        lengths = self._lengths(message)
        received = [bytearray() for _ in lengths]
        step = max(1, _MESSAGE_BYTES // self.size)
        for start in range(0, max(lengths), step):
            pieces = self._all_gather(self._piece(message, start, min(step, max(lengths) - start)))
            for whole, piece, length in zip(received, pieces.numpy(), lengths, strict=True):
                whole += piece[: max(0, length - start)].data
        return received

    def _lengths(self, message: bytes) -> list[int]:
        return self._all_gather(torch.tensor([len(message)], device=self.device)).flatten().tolist()

    def _piece(self, message: bytes, start: int, length: int) -> torch.Tensor:
        """Return `length` bytes of `message` from `start`, padded with zeros, on the collective's device."""
        piece = np.zeros(length, np.uint8)
        part = np.frombuffer(message, np.uint8)[start : start + length]
        piece[: len(part)] = part
        return torch.from_numpy(piece).to(self.device)

    def _all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        self._finish(self._group.allgather([gathered], [tensor]))
        return torch.stack(gathered).cpu()

    def _finish(self, work: Any) -> None:
        work.wait()
        if self.device.type == "cpu":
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
    """Return a gloo group of the launcher's ranks. It is private, so the script can still make its own."""
    launched = all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    if not launched or not dist.is_available() or int(os.environ["WORLD_SIZE"]) < 2:
        return None
    store, rank, size = _rendezvous()
    # torchrun's store outlives a restart of its ranks, and the keys of earlier groups stay in it.
    prefix = f"gpusampler/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_private_groups)}"
    store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
    return dist.ProcessGroupGloo(store, rank, size, _PATIENCE)


@functools.cache
def _rendezvous() -> tuple[Any, int, int]:
    """Connect once and for good: rank 0 may be the store's server."""
    meeting: tuple[Any, int, int] = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    return meeting


def _builtin_type(error: Exception) -> str:
    """Name the nearest built-in class of `error` that other ranks can raise with only a message."""
    kinds = (FileNotFoundError, FileExistsError, NotADirectoryError, PermissionError, OSError, OverflowError)
    return next((k.__name__ for k in (*kinds, TypeError, ValueError) if isinstance(error, k)), "RuntimeError")
