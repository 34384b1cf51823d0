"""DeepSpeed's map "threads", which are processes."""

from __future__ import annotations

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from gpusampler.deepspeed.analyzer_shards import Slot

_task: list[Callable[[Slot], None]] = []  # In a map process, what it is there to do.


def map_slots(task: Callable[[Slot], None], slots: list[Slot]) -> None:
    """Run `task` on each slot, in a process each if there are several, and raise the first failure."""
    if len(slots) <= 1:
        for slot in slots:
            task(slot)
        return
    # The task goes in as the initializer's argument, which a fork inherits, so lambdas need no pickling.
    with ProcessPoolExecutor(len(slots), initializer=_start, initargs=(task,)) as pool:
        futures = {slot: pool.submit(_run, slot) for slot in slots}
    lost = [
        str(slot) for slot, future in futures.items() if isinstance(future.exception(), BrokenProcessPool)
    ]
    if lost:
        raise RuntimeError(f"a map process died, so these shards may be missing: {', '.join(lost)}")
    for future in futures.values():
        future.result()


def _start(task: Callable[[Slot], None]) -> None:
    torch.set_num_threads(1)  # The parent's thread pool does not survive a fork.
    _task.append(task)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _exit_with_parent(parent_id: int) -> None:
    """End this process when its parent is gone, so that it cannot write over a restarted run's shards."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    # `join` wakes at once, unless another fork of the parent holds its pipe open; the id then tells.
    while parent.is_alive() and os.getppid() == parent_id:
        parent.join(0.1)
    os._exit(1)


def _run(slot: Slot) -> None:
    _task[-1](slot)
