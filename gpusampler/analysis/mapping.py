"""The map: run the metric functions on batches, and bring a shard's results to the host in one go."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from gpusampler.analysis import batches, digests, totals
from gpusampler.analysis.job import Job
from gpusampler.analysis.shards import Shard, check_same_id_source, describe

# Dtypes that NumPy lacks, or in which torch can do next to nothing.
_WIDER = {torch.uint16: torch.int32, torch.uint32: torch.int64}
_FLOATS = (torch.float16, torch.float32, torch.float64)
_WATCHED_BYTES = 1 << 20


def shard_batches(job: Job) -> int:
    """Return the most batches that a shard has: enough that its sync and its file cost next to nothing."""
    return max(64, 4096 // job.batch_size)


def map_span(
    job: Job, span: range, loaded: Iterator[Any], advance: Callable[[int], object] = lambda rows: None
) -> tuple[Shard, Shard]:
    """Take the batches of `span` from `loaded`. Return its shard, and its first batch's as a check."""
    collector, first = Collector(job), None
    for part in batches.cut(span, job.batch_size):
        collector.add(next_batch(job, loaded, part), part)
        first = first or collector.shard()
        advance(len(part))
    assert first is not None
    return collector.shard(), first


def map_batch(job: Job, span: range) -> Shard:
    """Return the results of the one batch `span`, loaded in this process."""
    with torch.device("cpu") if job.num_workers else contextlib.nullcontext():  # As a worker would.
        batch = next_batch(job, batches.load(job, [span], seed=0, workers=False), span)
    collector = Collector(job)
    collector.add(batch, span)
    return collector.shard()


def next_batch(job: Job, loaded: Iterator[Any], span: range) -> Any:
    """Return the next batch, or say which samples could not be loaded."""
    try:
        return next(loaded)
    except Exception as error:
        ragged = job.collate_fn is None and "equal size" in str(error)
        advice = ". Samples of different lengths need a collate_fn that pads them" if ragged else ""
        cause = f"{type(error).__name__}: {error}{advice}"
        raise RuntimeError(f"could not load {describe(span)}: {cause}") from error


class Collector:
    """Holds the results of consecutive batches where they were computed, so the host never waits for one."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._spans: list[range] = []
        self._ids: list[Tensor] = []
        # For each batch: a per-sample metric's values, or whether a total's were out of range.
        self._parts: dict[str, list[Tensor]] = {name: [] for name in job.functions}
        self._sums: dict[str, Tensor] = {}

    @torch.no_grad()
    def add(self, batch: Any, span: range) -> None:
        """Run every metric on one batch."""
        job = self._job
        ids = batches.field(batch, job.index_key)
        if self._spans:
            check_same_id_source(self._spans[0], bool(self._ids), span, ids is not None)
        self._spans.append(span)
        if ids is not None:
            self._ids.append(self._id_column(ids, span))
        if job.device is not None:
            batch = batches.move(batch, job.device)
        for count, name in enumerate(job.functions, 1):
            result = self._call(name, batch, span, is_last=count == len(job.functions))
            value = _as_tensor(f"metric {name!r}", result, span)
            if job.kinds[name] == "total":
                _warn_of_labels(name, result)
                self._add_total(name, value, span)
            else:
                self._parts[name].append(_column(f"metric {name!r}", value, span))

    def _call(self, name: str, batch: Any, span: range, is_last: bool) -> Any:
        """Call a metric's function. Unless it is the last, it must leave the batch as it was."""
        shared: list[Tensor] = []
        own = batch if is_last else batches.copy_containers(batch, shared)
        before = self._write_marks(shared)
        try:
            result = self._job.functions[name](own)
        except Exception as error:
            raise _failure(name, span, error) from error
        if self._write_marks(shared) != before:
            raise ValueError(
                f"metric {name!r} must not write to the batch's tensors, which the metrics after it "
                f"read too; it did for {describe(span)}. Write to a clone(), or make it the last"
            )
        return result

    def _write_marks(self, tensors: list[Tensor]) -> list[int | str]:
        """Return what a write to the tensors changes."""
        marks: list[int | str] = [tensor._version for tensor in tensors]
        # Torch counts no write through `.numpy()` or `.data`, so look at the values once a shard.
        if len(self._spans) == 1:
            readable = [tensor for tensor in tensors if tensor.is_cpu and digests.is_plain_array(tensor)]
            marks += [digests.of_array(tensor, _WATCHED_BYTES) for tensor in readable]
        return marks

    def _id_column(self, ids: Any, span: range) -> Tensor:
        what = f"the batch's {self._job.index_key!r} field"
        if isinstance(ids, list) and len(ids) == 1:  # Samples with `[i]` are collated to a list of one.
            ids = ids[0]
        try:
            column = _column(what, _as_tensor(what, ids, span), span)
            if column.is_floating_point() or column.dtype == torch.bool:
                raise TypeError(f"{what} must give integers; found {column.dtype} for {describe(span)}")
        except (TypeError, ValueError) as error:
            raise type(error)(f"{error}. If it does not hold sample ids, pass index_key=None") from None
        return column.long()

    def _add_total(self, name: str, value: Tensor, span: range) -> None:
        running = totals.start(value.view(torch.int64) if value.dtype == torch.uint64 else value)
        out_of_range = running < 0 if value.dtype == torch.uint64 else ~value.isfinite()
        self._parts[name].append(out_of_range.any().reshape(1))
        if name in self._sums:
            running = totals.add(name, self._sums[name], running, describe(span))
        self._sums[name] = running

    def shard(self) -> Shard:
        """Return the results so far, checked. This waits for the device."""
        spans, sums = self._spans, self._sums
        span = range(spans[0].start, spans[-1].stop)
        values = {}
        for name, parts in self._parts.items():
            try:
                array = _to_host(parts)
            except RuntimeError as error:  # A device reports a kernel's failure only now.
                raise _failure(name, span, error) from error
            if name not in sums:
                values[name] = _checked_values(name, array, spans)
            elif array.any():
                raise ValueError(
                    f"metric {name!r} is a Total, so it must be finite, and below 2^63 if an integer; "
                    f"found NaN or a larger value for {describe(spans[array.argmax()])}"
                )
        ids = _to_host(self._ids) if self._ids else None
        return Shard(span, ids, values, {name: running.cpu().numpy() for name, running in sums.items()})


def _as_tensor(what: str, value: Any, span: range) -> Tensor:
    """Return numbers in any container as a tensor, on the device where they are."""
    try:
        if isinstance(value, Tensor):
            tensor = value.detach()
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            tensor = torch.stack([torch.as_tensor(item, device=value[0].device) for item in value]).detach()
        elif hasattr(value, "__cuda_array_interface__"):
            tensor = from_dlpack(value)
        else:
            array = np.asarray(value)
            tensor = torch.from_numpy(np.array(array, np.dtype(array.dtype.name), order="C"))
        if tensor.is_complex():
            raise TypeError
    except (TypeError, ValueError, RuntimeError):
        found = f"{value!r:.60} ({type(value).__name__})"
        raise TypeError(f"{what} must give real numbers; found {found} for {describe(span)}") from None
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_floating_point() and tensor.dtype not in _FLOATS:
        return tensor.float()
    return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in _WIDER else tensor


def _warn_of_labels(name: str, total: Any) -> None:
    """Warn of a pandas result whose labels, like those of `value_counts`, may move from batch to batch."""
    if any(list(labels) != list(range(len(labels))) for labels in getattr(total, "axes", ())):
        warnings.warn(
            f"metric {name!r} is a Total that gives a {type(total).__name__}, whose entries are added up by "
            "position and not by label. Return .reindex(labels, fill_value=0).to_numpy()",
            stacklevel=1,
        )


def _column(what: str, value: Tensor, span: range) -> Tensor:
    """Return one value a sample, copied: a view would keep its whole batch alive, or be written over."""
    rows = len(span)
    if value.shape not in ((rows,), (rows, 1)) and (rows, value.dim()) != (1, 0):
        raise ValueError(
            f"{what} must give one value a sample, of shape [{rows}] or [{rows}, 1]; "
            f"found shape {list(value.shape)} for {describe(span)}"
        )
    return value.reshape(rows).clone()


def _to_host(parts: list[Tensor]) -> NDArray[Any]:
    if len({(part.dtype, part.device) for part in parts}) == 1:
        return torch.cat(parts).cpu().numpy()
    # Python numbers may be ints in one batch and floats in the next. NumPy widens them; torch would round.
    return np.concatenate([part.cpu().numpy() for part in parts])


def _checked_values(name: str, values: NDArray[Any], spans: list[range]) -> NDArray[Any]:
    if values.dtype.kind == "f":
        bad, found = np.isnan(values), "NaN"
    elif values.dtype == np.uint64:
        values = values.view(np.int64)
        bad, found = values < 0, "an integer of 2^63 or more"
    else:
        return values
    if bad.any():
        position = spans[0].start + int(bad.argmax())
        span = next(span for span in spans if position in span)
        raise ValueError(
            f"metric {name!r} must give values that can be ranked; found {found} for sample {position}, "
            f"in the batch of {describe(span)}"
        )
    return values


def _failure(name: str, span: range, error: Exception) -> RuntimeError:
    return RuntimeError(f"metric {name!r} failed on {describe(span)}: {type(error).__name__}: {error}")
