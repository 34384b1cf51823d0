"""The sources' lengths: checked, counted in one unit, and kept together on the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.blend.members import Keys, own_copy
from gpusampler.blend.store import joined
from gpusampler.items.base import Items, SourceOrder
from gpusampler.streams.columns import Column, UserArray, refuse
from gpusampler.streams.criteria import ByValue
from gpusampler.streams.sorting import gather, keep_unflagged

CUT_THEM = "cut long documents with Pieces(documents, max_length)"
_MEND = "mend it, or leave the sample out of the dataset or, for training, with exclude"


class ReadLengths(NamedTuple):
    """`kept` are the ids that `too_long` leaves, and `lost` the tokens that it drops or has cut off."""

    kept: Tensor | None
    keys: Keys
    digest: int
    lost: float = 0


class Lengths:
    """The lengths of those sources that have them, in one array, as `FindLengths` reads them."""

    def __init__(self, backend: Backend, bases: Sequence[int], keys: Mapping[int, Keys]) -> None:
        self._backend, parts = backend, [each.values.data for each in keys.values()]
        self._all = joined(backend, parts)
        places = itertools.accumulate(map(len, parts), initial=0)
        self._own = {
            source: (place, len(each.values.data), each.most)
            for (source, each), place in zip(keys.items(), places, strict=False)
        }
        table = [(bases[i + 1], bases[i], place, count > 1) for i, (place, count, _) in self._own.items()]
        self._table = backend.upload(np.array(table, np.int64).ravel()) if table else None

    def __contains__(self, source: int) -> bool:
        return source in self._own

    def of_source(self, source: int) -> Keys | None:
        if self._all is None or source not in self._own:
            return None
        place, count, most = self._own[source]
        return Keys(sig.Values.unsigned(self._all[place : place + count]), 0, most)

    def of(self, indices: Tensor) -> Tensor:
        """Queue the lengths of some samples, whose sources must have them."""
        assert self._all is not None
        assert self._table is not None
        out, wide = self._backend.empty(len(indices)), self._all.element_size() == 4
        self._backend.launch(
            sig.FindLengths(out, indices, self._table, len(self._own), self._all, wide), len(out)
        )
        return out


def has_fractions(backend: Backend, lengths: UserArray, kept: Tensor | None) -> bool:
    """Return whether any kept length is not whole. Waits."""
    data = backend.take(lengths.data)
    broken = (data.isfinite() & (data != data.floor())).to(torch.uint8)
    return (kept is None or len(kept) > 0) and Column.load(backend, UserArray("", broken), kept).most > 0


def read_lengths(
    backend: Backend, source: SourceOrder, kept: Tensor | None, items: Items, unit: int
) -> ReadLengths:
    """Check the lengths of the kept samples, and copy them as ints that count 1 as `unit`. Waits."""
    given = source.lengths
    if not isinstance(given, UserArray):
        one = UserArray(f"lengths of source {source.name!r}", torch.tensor([given], device="cpu"))
        read = read_lengths(backend, source._replace(lengths=one), None, items, unit)
        return read._replace(kept=kept if read.kept is None else read.kept)
    column = Column.load(backend, given, kept)
    if column.is_float or unit > 1:
        data = column.values.data
        refuse(given, "be finite", data.isinf(), kept, _MEND)
        ints = (data.double() * unit).nan_to_num_(0, 0, 0).round_().clamp_(-1, 2**62).long()
        column = Column.load(backend, given._replace(data=ints), kept)
    least, most, longest = (
        int(column.value_of(column.least)),
        int(column.value_of(column.most)),
        items.longest,
    )

    def refuse_beyond(low: int, high: float, rule: str, remedy: str) -> None:
        counted = column.values.data.double()
        refuse(given, rule, (counted < low) | (counted > high), kept, remedy)

    if least < 1:
        refuse_beyond(1, math.inf, f"be at least {1 / unit:g}", _MEND)
    lost = 0.0
    if most > longest and not items.too_long:
        refuse_beyond(1, longest, "be at most 2^28" + " thousandths" * (unit > 1), _MEND)
    elif most > longest and items.too_long == "error":
        way_out = f"{CUT_THEM}, " * (unit == 1)
        way_out += 'raise max_tokens, or pass too_long="alone" or, for training, "drop"'
        refuse_beyond(1, longest, f"be at most {longest / unit:.9g} to fit a batch", way_out)
    elif most > longest:
        too_long = backend.zeros(len(given.data), torch.int16)
        ByValue(column).unlock(backend, too_long, [longest - column.values.bias])
        excess = gather(backend, column.values.unbiased(), backend.where_equal(too_long, 1))
        lost = excess.double().sum().item() - len(excess) * longest * (items.too_long == "alone")
        if items.too_long == "drop":
            kept = keep_unflagged(backend, too_long, kept)
    keys = own_copy(backend, column, -column.values.bias, min(most, longest) - column.values.bias)
    return ReadLengths(kept, keys._replace(base=0), column.digest, lost)
