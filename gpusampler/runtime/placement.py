"""Where a sampler's stream lives: the choice of device, and what happens at a pickle or a fork."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch

from gpusampler import backends
from gpusampler.backends import Backend, forks
from gpusampler.checks import Number
from gpusampler.runtime.snapshot import HostSnapshot
from gpusampler.streams.columns import Loading
from gpusampler.streams.order import Order, Stream

S = TypeVar("S", bound=Stream)
Device = torch.device | str | int | None


class Placement(Generic[S]):
    """Binds an order at once if its device is certain, and else checks it now and binds it at first use."""

    def __init__(self, device: Device, order: Order[S]) -> None:
        for array in order.arrays:
            if array.data.is_meta:
                raise ValueError(f"{array.name} must hold data; found a meta tensor")
        self.lock = forks.Lock()
        """Held by whoever reads or changes the stream."""
        self._wanted = _parse(device)
        self._in_place = order.in_place
        self._origin: Order[S] | HostSnapshot[S] | None = order  # what the stream can be made from
        self._stream: S | None = None
        self._provisional = False  # the stream is on the host only until its GPU is known
        self._seen: dict[str, tuple[int, Number]] = {}
        self._generation = forks.generation
        self._builder = threading.get_ident()
        self._home = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        if not self._undecided():
            self._bind(self._backend())
        elif order.binds_early:
            self._bind(backends.cpu_backend())
            self._provisional = True
        else:
            order.check(Loading(backends.cpu_backend(), self._seen))

    @property
    def stream(self) -> S:
        """The stream on its final device. Asking counts as a first use."""
        with self.lock:
            self._notice_fork()
            if self._provisional and self._stream is not None:
                self._origin, self._stream = HostSnapshot(self._stream), None
            self._provisional = False
            return self._bind(self._backend()) if self._stream is None else self._stream

    @contextlib.contextmanager
    def using(self, *, first_use: bool = True) -> Iterator[S]:
        """Lend the stream to one thread, whose work on it runs beside the caller's own on the device.

        Without `first_use`, a stream that waits on the host for its GPU goes on waiting.
        """
        with self.lock:
            waiting = self._stream if self._provisional and not first_use else None
            stream = self.stream if waiting is None else waiting
            with stream.backend.aside():
                yield stream

    @property
    def digest(self) -> str:
        """Text that recognises the arrays, whatever their device, and empty if there are none."""
        return " ".join(f"{digest:016x}" for digest, _ in self._seen.values())

    def largest(self, name: str) -> Number:
        """Return the largest value of the array of that name."""
        return self._seen[name][1]

    def _cuda_input(self) -> torch.device | None:
        for array in self._origin.arrays if isinstance(self._origin, Order) else ():
            if array.data.is_cuda:
                return array.data.device
        return None

    def _undecided(self) -> bool:
        """Whether it is the current CUDA device, which `torch.cuda.set_device` may yet change."""
        open_choice = self._wanted in (None, torch.device("cuda"))
        return open_choice and backends.cuda_obstacle() is None and self._cuda_input() is None

    def _inherited_index(self) -> int | None:
        """Return the builder's device in a new thread or process, which would else start on device 0."""
        if not self._home or self._home >= torch.cuda.device_count():
            return None
        if not torch.cuda.is_initialized():
            return self._home
        elsewhere = threading.get_ident() != self._builder
        return self._home if elsewhere and torch.cuda.current_device() == 0 else None

    def _backend(self) -> Backend:
        given = self._cuda_input()
        index = given.index if given else self._inherited_index()
        if self._wanted is None:
            return backends.default_backend(index)
        if self._wanted.type == "cpu":
            return backends.cpu_backend()
        cuda = backends.cuda_backend(index if self._wanted.index is None else self._wanted.index)
        if isinstance(cuda, str):
            raise ValueError(f"device must be usable; found {str(self._wanted)!r}, but {cuda}")
        return cuda

    def _bind(self, backend: Backend) -> S:
        origin = self._origin
        if origin is None:
            raise RuntimeError(
                "this sampler's data is on a GPU, which a forked process cannot use; start the process "
                'with "spawn", or build the sampler with device="cpu"'
            )
        ordinary = (
            torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()
        )
        with ordinary, self._after_callers_work(backend):
            if isinstance(origin, HostSnapshot):
                stream = origin.restore(backend)
            else:
                stream = _bind_or_explain(origin, Loading(backend, self._seen))
        on_gpu = backend.device.type == "cuda"
        if on_gpu:
            forks.keep_in_children(stream)
            self._home = backend.device.index
        # Host data is kept only for a forked child to carry on from.
        if not on_gpu or self._in_place or self._cuda_input():
            self._origin = None
        self._stream = stream
        return stream

    def _after_callers_work(self, backend: Backend) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._in_place else backend.aside(after_caller=True)

    def _notice_fork(self) -> None:
        if self._generation == forks.generation:
            return
        self._generation = forks.generation
        on_gpu = self._stream is not None and self._stream.backend.device.type == "cuda"
        if on_gpu or forks.cuda_is_lost():
            self._wanted = torch.device("cpu")
        if on_gpu:
            self._stream = None

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            self._notice_fork()
            state = {**vars(self), "_stream": None, "_provisional": False}
            if self._stream is not None or self._origin is None:
                stream = self.stream if self._stream is None else self._stream
                with self._after_callers_work(stream.backend):
                    state["_origin"] = HostSnapshot(stream)
            elif isinstance(self._origin, Order):
                state["_origin"], state["order"] = None, HostSnapshot(self._origin)
            return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if order := state.pop("order", None):
            state["_origin"] = order.restore(backends.NumpyBackend())
        vars(self).update(state, _generation=forks.generation, _builder=threading.get_ident())


def _bind_or_explain(order: Order[S], loading: Loading) -> S:
    """Bind an order. If memory runs out, say how much it needs."""
    backend = loading.backend
    try:
        return order.bind(loading)
    except (torch.cuda.OutOfMemoryError, MemoryError) as error:
        if not order.arrays:
            raise
        needed = order.bytes_needed(backend.device) / 2**30
        kind = MemoryError if isinstance(error, MemoryError) else torch.cuda.OutOfMemoryError
        raise kind(
            f"this sampler needs about {needed:.2f} GiB on {backend.device}; "
            f"free some, or choose another device ({error})"
        ) from None


def _parse(device: Device) -> torch.device | None:
    if device is None:
        return None
    if isinstance(device, bool) or not isinstance(device, torch.device | str | int):
        raise TypeError(f"device must be a torch.device, a string or an int; found {type(device).__name__}")
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:<index>"; found {device!r}')
    return parsed
