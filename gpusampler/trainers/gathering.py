"""Joins the results of all ranks' batches in the dataset's order, in at most three collectives.

Every rank first sends a `_Part`, or else what is wrong with its outputs, and judges only what it receives. So
all ranks raise together, and none is left waiting. Tensors then follow as bytes, which any backend carries.
"""

from __future__ import annotations

import functools
import io
import itertools
import math
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends.base import Array
from gpusampler.runtime.ranks import Ranks

_ALIGNMENT = 16  # bytes in the widest dtype
_SAME_SHAPES = "To gather results of unlike shapes, give each batch as a list with a tensor for each sample"


class _Layout(NamedTuple):
    """A tensor without its data."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Part(NamedTuple):
    """What one rank has: the length of its dataset, its ids, and their results or the layout of those."""

    samples: int
    ids: Array
    results: list[Any] | _Layout | None = None


def gather(ranks: Ranks, samples: int, batches: Iterable[Array], outputs: Any) -> Tensor | list[Any]:
    """Return a result for each of so many samples. `batches` are this rank's ids, and empty for filler."""
    # In older torch, gloo fills tensors on a thread of its own that is not in inference mode.
    with torch.inference_mode(False), torch.no_grad():
        parts, rows = _exchange(ranks, functools.partial(_own_part, samples, batches, outputs))
        order = _order(parts)
        results = _of_one_kind(parts)
        if isinstance(results[0], list):
            joined = list(itertools.chain.from_iterable(results))
            return list(map(joined.__getitem__, order.tolist()))
        if ranks.world_size > 1:
            rows = _all_rows(ranks, rows, [part.results for part in parts])
        return rows[torch.from_numpy(order).to(rows.device)]


def _exchange(ranks: Ranks, prepare: Callable[[], tuple[_Part, Tensor]]) -> tuple[list[_Part], Tensor]:
    """Return every rank's part, and this rank's rows. Raise the first rank's fault, if any has one."""
    if ranks.world_size == 1:
        part, rows = prepare()
        return [part], rows
    cause = None
    try:
        part, rows = prepare()
        message = _pickled(part)
    except Exception as error:
        kind = type(error) if type(error) in (TypeError, ValueError) else RuntimeError
        cause, message = error, _pickled(kind(f"gather failed on rank {ranks.rank}: {error}"))
    longest = int(ranks.gather("gather()", torch.tensor([len(message)], device="cpu")).max())
    parts = [pickle.loads(each.numpy().data) for each in _all_bytes(ranks, message, longest)]
    for part in parts:
        if isinstance(part, Exception):
            raise part from cause
    return parts, rows


def _own_part(samples: int, drawn: Iterable[Array], outputs: Any) -> tuple[_Part, Tensor]:
    """Check and join this rank's outputs. Without any rows, the tensor only says where others' are wanted."""
    batches = list(drawn)
    outputs = _one_a_batch(outputs, len(batches))
    device = next((each.device for each in outputs if isinstance(each, Tensor)), torch.device("cpu"))
    ids, no_rows = np.concatenate(batches), torch.empty(0, device=device)
    kept = {number: outputs[number] for number, batch in enumerate(batches) if len(batch)}
    if not kept:
        return _Part(samples, ids), no_rows
    first = next(iter(kept))
    for number, output in kept.items():
        _check_output(output, number, len(batches[number]))
        if _kind(output) != _kind(kept[first]):
            raise ValueError(
                f"outputs must be alike; found {_kind(kept[first])} for batch {first} and {_kind(output)} "
                f"for batch {number}. {_SAME_SHAPES}"
            )
    if isinstance(kept[first], list):
        return _Part(samples, ids, list(itertools.chain.from_iterable(kept.values()))), no_rows
    rows = torch.cat([each.to(device) for each in kept.values()])
    return _Part(samples, ids, _Layout(tuple(rows.shape), rows.dtype)), rows


def _one_a_batch(outputs: Any, batches: int) -> list[Any]:
    if not isinstance(outputs, Iterable) or isinstance(outputs, Tensor | np.ndarray | Mapping):
        raise TypeError(
            f"outputs must be a list, with a tensor or a list for each batch; found {type(outputs).__name__}"
        )
    found = list(outputs)
    if len(found) != batches:
        why = (
            "Keep an entry for filler too, and gather only after a whole pass, which Lightning's sanity "
            "check and limit_val_batches cut short"
            if len(found) < batches
            else "Append one entry a batch, not one a sample, and start a new list for every pass"
        )
        raise ValueError(
            f"outputs must have an entry for each of this rank's {batches:,} batches; found {len(found):,}. "
            f"{why}"
        )
    return found


def _check_output(output: Any, number: int, samples: int) -> None:
    if not isinstance(output, Tensor | list):
        why = ". Gather each of its fields on its own" if isinstance(output, tuple | Mapping) else ""
        raise TypeError(f"outputs[{number}] must be a tensor or a list; found {type(output).__name__}{why}")
    if isinstance(output, Tensor) and (output.is_nested or output.is_sparse or hasattr(output, "placements")):
        raise TypeError(
            f"outputs[{number}] must be a dense, local tensor; convert it with unbind(), to_dense() or "
            "full_tensor()"
        )
    shape = list(output.shape) if isinstance(output, Tensor) else [len(output)]
    if shape[:1] != [samples]:
        found = f"shape {shape}" if isinstance(output, Tensor) else f"a list of {len(output):,}"
        raise ValueError(
            f"outputs[{number}] must have a result for each of its batch's {samples:,} samples; found "
            f"{found}. Keep the batches in order, reduce nothing over a batch, and split a packed row into "
            "its samples"
        )


def _kind(results: Tensor | _Layout | list[Any]) -> str:
    """Return what must be equal for results to be joined."""
    return "a list" if isinstance(results, list) else f"a tensor with rows of shape {list(results.shape[1:])}"


def _of_one_kind(parts: list[_Part]) -> list[Any]:
    """Return the results of the ranks that have any."""
    found = {rank: part.results for rank, part in enumerate(parts) if part.results is not None}
    first = next(iter(found))
    for rank, results in found.items():
        if _kind(results) != _kind(found[first]):
            raise ValueError(
                f"outputs must be alike; found {_kind(found[first])} on rank {first} and {_kind(results)} on "
                f"rank {rank}. {_SAME_SHAPES}"
            )
    return list(found.values())


def _order(parts: list[_Part]) -> Array:
    """Return where each sample stands among the ranks' results, laid end to end."""
    ids = np.concatenate([part.ids for part in parts])
    if any(part.samples != len(ids) for part in parts) or (np.bincount(ids) != 1).any():
        raise ValueError(
            "the ranks' batches do not hold each sample once; build every rank's EvalLoader from the same "
            "dataset, batch_size and lengths"
        )
    order = np.empty_like(ids)
    order[ids] = np.arange(len(ids))
    return order


def _all_rows(ranks: Ranks, rows: Tensor, layouts: list[Any]) -> Tensor:
    """Return all ranks' rows, end to end, in the dtype that holds them all."""
    everyone = _all_bytes(ranks, _bytes_of(rows), max(layout.nbytes for layout in layouts if layout))
    return torch.cat([_tensor_of(*each) for each in zip(everyone, layouts, strict=True) if each[1]])


def _all_bytes(ranks: Ranks, own: Tensor, longest: int) -> Tensor:
    """Return a row for each rank, which begins with its bytes."""
    padded = own.new_zeros((longest // _ALIGNMENT + 1) * _ALIGNMENT)
    padded[: len(own)] = own
    return ranks.gather("gather()", padded)


def _bytes_of(tensor: Tensor) -> Tensor:
    # A copy has plain strides, which `contiguous` does not give a tensor of one element or none.
    flat = tensor.new_empty(tensor.numel())
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8)


def _tensor_of(data: Tensor | Array, layout: _Layout) -> Tensor:
    if not layout.nbytes:
        return torch.empty(layout.shape, dtype=layout.dtype, device=getattr(data, "device", "cpu"))
    flat = data if isinstance(data, Tensor) else torch.from_numpy(data)
    return flat[: layout.nbytes].view(layout.dtype).view(layout.shape)


class _Pickler(pickle.Pickler):
    """Sends a tensor's own values, to arrive on the CPU.

    Torch would send all the storage behind each row of a batch, and rebuild it on the sender's GPU.
    """

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided:
            return NotImplemented
        return _tensor_of, (_bytes_of(value).cpu().numpy(), _Layout(tuple(value.shape), value.dtype))


def _pickled(part: _Part | Exception) -> Tensor:
    _Pickler(buffer := io.BytesIO()).dump(part)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
