"""Streams, events, graphs and memory that behave as badly as CUDA's are allowed to.

Work runs only when something waits for it. Fresh memory holds garbage, and freed memory is overwritten
as soon as torch's caching allocator could hand it out again. A forked child dies if it frees something
whose release is a CUDA call.
"""

import bisect
import collections
import contextlib
import functools
import os
import threading
import time
import types
import weakref

import numpy as np
import torch

GARBAGE = 0xA5
ABORTED = 134


class Stream:
    """A `prompt` stream runs its work at once, and so overtakes the others."""

    def __init__(self, machine, index, *, prompt=False, default=False):
        self.machine, self.index, self.prompt = machine, index, prompt
        self.queue, self.issued, self.done = collections.deque(), 0, 0
        self.graph = None
        with machine.lock:
            self.cuda_stream = 0 if default else len(machine.streams)
            machine.streams[index, self.cuda_stream] = self

    def submit(self, work):
        with self.machine.lock:
            self.machine.touch(self.index)
            if self.graph is not None:
                self.graph.work.append(work)
                return
            self.machine.reuse_freed()
            self.push(work)

    def push(self, work):
        self.queue.append(work)
        self.issued += 1
        if self.prompt:
            self.run(self.issued)

    def run(self, until):
        with self.machine.lock:
            while self.done < until:
                self.done += 1
                self.queue.popleft()()

    def synchronize(self):
        if self.machine.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.machine.wait_on_host(self, self.issued)

    def query(self):
        return self.done == self.issued

    def record_event(self):
        event = Event(self.machine)
        event.record(self)
        return event

    def wait_event(self, event):
        if self.graph is not None:
            raise RuntimeError("dependency created on uncaptured work in another stream")
        self.submit(functools.partial(event.stream.run, event.ticket))

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Event:
    def __init__(self, machine, enable_timing=False):
        self.machine, self.timed = machine, enable_timing
        weakref.finalize(self, machine.release).atexit = False

    def record(self, stream=None):
        self.stream, self.times = stream or self.machine.current_stream(), []
        times = self.times
        self.stream.submit(lambda: times.append(time.perf_counter()))
        self.ticket = self.stream.issued

    def query(self):
        return self.stream.done >= self.ticket

    def synchronize(self):
        self.machine.touch(self.machine.local.device)
        self.machine.wait_on_host(self.stream, self.ticket)

    def elapsed_time(self, later):
        if not (self.timed and later.timed and self.query() and later.query()):
            raise RuntimeError("both events must have enable_timing, and must have completed")
        return 1000 * (later.times[0] - self.times[0])


class Graph:
    def __init__(self, machine):
        self.machine, self.work = machine, []

    def replay(self):
        for work in self.work:
            self.machine.current_stream().submit(work)


class Allocation:
    """`stream` made it, and `shared` are the streams that `record_stream` has named."""

    def __init__(self, nbytes, stream):
        self.bytes = np.full(nbytes or 8, GARBAGE, np.uint8)
        self.address = self.bytes.ctypes.data
        self.stream, self.shared, self.reused = stream, set(), False
        self.in_graph = stream.graph is not None

    def overwrite(self):
        self.bytes[:], self.reused = GARBAGE, True

    def check(self):
        assert not self.reused, "the GPU used memory after the allocator had handed it out again"


class _Local(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


class Machine:
    """With `prompt_side`, high-priority streams run at once. `thread_order` is a key of `cupy.ORDERS`."""

    def __init__(self, *, devices=2, prompt_side=False, thread_order="forward", capacity=2**31):
        self.devices, self.prompt_side, self.thread_order = devices, prompt_side, thread_order
        self.capacity, self.allocated = capacity, 0
        self.installed = False
        self.contexts = set()
        self.host_waits = 0
        self.launched = collections.Counter()
        self.sync_debug_mode = "default"
        self.lock, self.local, self.streams = threading.RLock(), _Local(), {}
        self.allocations, self._addresses, self._freed = {}, [], collections.deque()
        self._pinned = set()
        self._owner = None  # the process that started CUDA
        for index in range(devices):
            Stream(self, index, default=True)

    def lost(self):
        return self._owner not in (None, os.getpid())

    def start(self):
        if self.lost():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        self._owner = os.getpid()

    def touch(self, index):
        self.start()
        self.contexts.add(index)

    def release(self):
        if self.installed and self.lost():
            os._exit(ABORTED)

    def wait_on_host(self, stream, ticket):
        self.start()
        if any(each.graph is not None for each in list(self.streams.values())):
            raise RuntimeError("operation not permitted when stream is capturing")
        self.host_waits += 1
        stream.run(ticket)

    def index_of(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if index is not None and index >= self.devices:
            raise RuntimeError("invalid device ordinal")
        return self.local.device if index is None else index

    def current_stream(self, device=None):
        self.start()
        index = self.index_of(device)
        return self.local.streams.get(index) or self.streams[index, 0]

    def allocate(self, nbytes, index):
        """Return device memory, which is freed along with the storage returned."""
        with self.lock:
            self.touch(index)
            if self.allocated + nbytes > self.capacity:
                raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes")
            allocation = Allocation(nbytes, self.current_stream(index))
            self.allocated += len(allocation.bytes)
            self.allocations[allocation.address] = allocation
            bisect.insort(self._addresses, allocation.address)
        handle = allocation.bytes[:]
        weakref.finalize(handle, self._free, allocation).atexit = False
        return torch.from_numpy(handle).untyped_storage()

    def allocate_pinned(self, nbytes):
        self.start()
        handle = np.full(nbytes or 8, GARBAGE, np.uint8)
        self._pinned.add(handle.ctypes.data)
        weakref.finalize(handle, self._pinned.discard, handle.ctypes.data).atexit = False
        return torch.from_numpy(handle).untyped_storage()

    def is_pinned(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._pinned

    def containing(self, address):
        """Return the allocation that an address points into, if there is one."""
        with self.lock:
            found = self.allocations.get(self._addresses[bisect.bisect(self._addresses, address) - 1])
        return found if 0 <= address - found.address < len(found.bytes) else None

    def _free(self, allocation):
        if allocation.shared:
            self.release()
        self.allocated -= len(allocation.bytes)
        if not allocation.in_graph:  # a graph keeps its memory to itself
            self._freed.append((allocation, [(stream, stream.issued) for stream in allocation.shared]))

    def reuse_freed(self):
        for _ in range(len(self._freed)):
            allocation, users = freed = self._freed.popleft()
            if all(stream.done >= ticket for stream, ticket in users):
                allocation.stream.push(allocation.overwrite)
            else:
                self._freed.append(freed)

    def synchronize(self, device=None):
        for stream in list(self.streams.values()):
            if stream.index == self.index_of(device):
                self.wait_on_host(stream, stream.issued)

    def set_device(self, device):
        self.local.device = self.index_of(device)
        self.touch(self.local.device)

    @contextlib.contextmanager
    def on_device(self, device):
        self.start()
        before, self.local.device = self.local.device, self.index_of(device)
        try:
            yield
        finally:
            self.local.device = before

    @contextlib.contextmanager
    def on_stream(self, stream):
        before, self.local.streams[stream.index] = self.current_stream(stream.index), stream
        try:
            with self.on_device(stream.index):
                yield
        finally:
            self.local.streams[stream.index] = before

    @contextlib.contextmanager
    def capture(self, graph):
        self.synchronize()
        stream = Stream(self, self.local.device)
        stream.graph = graph
        try:
            with self.on_stream(stream):
                yield
        finally:
            stream.graph = None

    def torch_cuda(self):
        """Return replacements for the members of `torch.cuda`."""

        def new_stream(device=None, priority=0):
            self.touch(self.index_of(device))
            return Stream(self, self.index_of(device), prompt=self.prompt_side and priority < 0)

        def is_available():
            if not self.lost():
                self.start()
            return not self.lost()

        def is_capturing():
            self.touch(self.local.device)
            return self.current_stream().graph is not None

        return {
            "CUDAGraph": functools.partial(Graph, self),
            "Event": functools.partial(Event, self),
            "Stream": new_stream,
            "_is_in_bad_fork": self.lost,
            "_sleep": lambda cycles: self.current_stream().submit(lambda: None),
            "current_device": lambda: self.current_stream().index,
            "current_stream": self.current_stream,
            "device": self.on_device,
            "device_count": lambda: self.devices,
            "empty_cache": lambda: None,
            "get_device_properties": lambda device: types.SimpleNamespace(
                name="a stand-in", total_memory=self.capacity, major=9, minor=0
            ),
            "graph": self.capture,
            "is_available": is_available,
            "is_current_stream_capturing": is_capturing,
            "is_initialized": lambda: self._owner == os.getpid(),
            "manual_seed_all": lambda seed: None,
            "memory_allocated": lambda: self.allocated,
            "set_device": self.set_device,
            "set_sync_debug_mode": functools.partial(setattr, self, "sync_debug_mode"),
            "stream": self.on_stream,
            "synchronize": self.synchronize,
        }
