"""The part of a `RateSampler`'s state that is its own. Its keys and its tensors' sizes never vary."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusampler import checks
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.runtime.state import field
from gpusampler.streams.base import MAX_POSITION
from gpusampler.streams.rate_laps import Shape
from gpusampler.streams.rate_updates import ENTRY, RATE_RULE
from gpusampler.streams.rates import SavedLap

_TABLES = {"rates": torch.float32, "credits": torch.int32, "next_rates": torch.float32}


def write(saved: SavedLap) -> dict[str, Any]:
    return {
        "lap": saved.number,
        "lap_start": saved.start,
        **{key: torch.from_numpy(getattr(saved, key)) for key in _TABLES},
        "pending": base64.b64encode(saved.pending.tobytes()).decode(),
    }


def read(state: Mapping[str, Any], seed: int, shape: Shape) -> tuple[int, SavedLap]:
    """Return how many positions a state has drawn, and its lap, or refuse it."""
    drawn = checks.integer("state['drawn']", field(state, "drawn"), 0, MAX_POSITION)
    number = checks.integer("state['lap']", field(state, "lap"), 0, MAX_POSITION)
    start = checks.integer("state['lap_start']", field(state, "lap_start"), 0, drawn // shape.repeats)
    tables = {key: _table(state, key, shape.n) for key in _TABLES}
    try:
        pending = np.frombuffer(base64.b64decode(field(state, "pending"), validate=True), ENTRY)
    except (TypeError, ValueError) as error:
        raise ValueError(f"state['pending'] must be as state_dict() wrote it: {error}") from None
    _check_rates("pending", pending["rate"])
    if ((pending["id"] < 0) | (pending["id"] >= shape.n)).any():
        raise ValueError(f"state['pending'] must name only samples from 0 to {shape.n - 1}")
    return drawn, SavedLap(seed=seed, number=number, start=start, pending=pending, **tables)


def digest(state: Mapping[str, Any]) -> str:
    found = hashlib.sha256(state["pending"].encode())
    for key in _TABLES:
        found.update(state[key].numpy())
    return found.hexdigest()[:16]


def _table(state: Mapping[str, Any], key: str, n: int) -> Array:
    table, dtype = field(state, key), _TABLES[key]
    if not isinstance(table, Tensor):
        raise TypeError(f"state[{key!r}] must be a tensor; found {type(table).__name__}")
    if (table.dtype, table.shape) != (dtype, (n,)):
        raise ValueError(
            f"state[{key!r}] must be {dtype} of shape [{n}]; found {table.dtype} of shape {list(table.shape)}"
        )
    array = table.detach().cpu().contiguous().numpy()
    if dtype.is_floating_point:
        _check_rates(key, array)
    return array


def _check_rates(key: str, rates: Array) -> None:
    if len(bad := rates[~((rates >= 0) & (rates <= sig.LARGEST_RATE))]):
        raise ValueError(f"the rates in state[{key!r}] must {RATE_RULE}; found {bad[0]}")
