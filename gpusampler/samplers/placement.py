"""Where a sampler's stream lives: the choice of device, and what happens at a pickle or a fork."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch

from gpusampler import backends
from gpusampler.backends import Backend, forks
from gpusampler.checks import Number
from gpusampler.samplers.frozen import Frozen
from gpusampler.streams.columns import Column, Source


class _OnDevice(Protocol):
    backend: Backend


S = TypeVar("S", bound=_OnDevice)
S_co = TypeVar("S_co", covariant=True)
Device = torch.device | str | int | None


class Recipe(Protocol[S_co]):
    """How to make a stream from the user's arrays. It must pickle."""

    bytes_a_sample: int
    """What building takes at its peak, beside the arrays themselves."""

    def check(self, backend: Backend, columns: list[Column]) -> None:
        """Raise what `build` would, as cheaply as possible."""

    def build(self, backend: Backend, columns: list[Column]) -> S_co: ...


class Placement(Generic[S]):
    """Builds a stream at once if its device is certain, and else checks it now and builds at first use.

    A `live` stream changes as it is used, on the caller's CUDA stream; no child can rebuild it.
    """

    def __init__(
        self, device: Device, sources: Sequence[Source], recipe: Recipe[S], *, live: bool = False
    ) -> None:
        for source in sources:
            if source.data.is_meta:
                raise ValueError(f"{source.name} must hold data; found a meta tensor")
        self._wanted = _parse(device)
        self._recipe = recipe
        self._live = live
        self._origin: list[Source] | Frozen[S] | None = list(sources)
        self._stream: S | None = None
        self._generation = forks.generation
        self._digests: list[int] | None = None
        self.largest: list[Number] = []
        """The largest value of each array."""
        self._builder = threading.get_ident()
        self._home = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        if not self._undecided():
            self._bind()
        else:
            host = backends.cpu_backend()
            recipe.check(host, self._load(host, list(sources)))

    @property
    def stream(self) -> S:
        if self._generation != forks.generation:
            self._after_fork()
        return self._bind() if self._stream is None else self._stream

    @property
    def digest(self) -> str:
        """Text that recognises the arrays, whatever their device, and empty if there are none."""
        return " ".join(f"{each:016x}" for each in self._digests or ())

    def _cuda_input(self) -> torch.device | None:
        sources = self._origin if isinstance(self._origin, list) else []
        return next((source.data.device for source in sources if source.data.is_cuda), None)

    def _undecided(self) -> bool:
        """Whether it is the current CUDA device, which `torch.cuda.set_device` may yet change."""
        open_choice = self._wanted in (None, torch.device("cuda"))
        return open_choice and self._cuda_input() is None and backends.cuda_obstacle() is None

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

    def _bind(self) -> S:
        origin = self._origin
        if origin is None:
            raise RuntimeError(
                "this sampler's data is on a GPU, which a forked process cannot use; start the process "
                'with "spawn", or build the sampler with device="cpu"'
            )
        backend = self._backend()
        with self._building(backend, origin):
            if isinstance(origin, Frozen):
                stream = origin.thaw(backend)
            else:
                stream = self._recipe.build(backend, self._load(backend, origin))
        on_gpu = backend.device.type == "cuda"
        if on_gpu:
            forks.keep_in_children(stream)
            self._home = backend.device.index
        # Host data is kept only for a forked child to carry on from.
        if not on_gpu or self._live or self._cuda_input():
            self._origin = None
        self._stream = stream
        return stream

    @contextlib.contextmanager
    def _building(self, backend: Backend, origin: list[Source] | Frozen[S]) -> Iterator[None]:
        try:
            with torch.inference_mode(False), self._ordered(backend):
                yield
        except (torch.cuda.OutOfMemoryError, MemoryError) as error:
            if isinstance(origin, Frozen) or not origin:
                raise
            n = len(origin[0].data)
            moved = sum(source.data.nbytes for source in origin if source.data.device != backend.device)
            needed = (moved + n * self._recipe.bytes_a_sample) / 2**30
            kind = MemoryError if isinstance(error, MemoryError) else torch.cuda.OutOfMemoryError
            raise kind(
                f"building a sampler over {n:,} samples needs about {needed:.2f} GiB on {backend.device}; "
                f"free some, or choose another device ({error})"
            ) from None

    def _ordered(self, backend: Backend) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._live else backend.aside(after_caller=True)

    def _load(self, backend: Backend, sources: list[Source]) -> list[Column]:
        columns = [Column.load(backend, source) for source in sources]
        for column, digest in zip(columns, self._digests or (), strict=False):
            if column.digest != digest:
                raise RuntimeError(f"{column.name} changed after the sampler was built; pass it a copy")
        self._digests = [column.digest for column in columns]
        self.largest = [column.value_of(column.most) for column in columns]
        return columns

    def _after_fork(self) -> None:
        self._generation = forks.generation
        on_gpu = self._stream is not None and self._stream.backend.device.type == "cuda"
        if on_gpu or forks.cuda_is_lost():
            self._wanted = torch.device("cpu")
        if on_gpu:
            self._stream = None

    def __getstate__(self) -> dict[str, Any]:
        if self._generation != forks.generation:
            self._after_fork()
        state = {**vars(self), "_stream": None}
        if self._stream is not None or self._origin is None:
            with self._ordered(self.stream.backend):
                state["_origin"] = Frozen(self.stream)
        elif isinstance(self._origin, list):
            state["_origin"], state["sources"] = None, Frozen(self._origin)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if sources := state.pop("sources", None):
            state["_origin"] = sources.thaw(backends.NumpyBackend())
        vars(self).update(state, _generation=forks.generation, _builder=threading.get_ident())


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
