"""What a loader checks on its first batches: that the token budget holds, and that the ranks share a seed."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

from gpusampler.runtime.sampler import BaseSampler
from gpusampler.runtime.seeds import compare_seeds, list_seed
from gpusampler.runtime.stepped import SteppedSampler

_BATCHES = 16
_WELL_OVER = 1.25


class FirstBatches:
    """While `left` is above 0, the loader shows it each batch."""

    def __init__(self, sampler: BaseSampler) -> None:
        self.left, self._sampler = _BATCHES, sampler
        self._over_budget = self._seeds_compared = False
        list_seed(sampler, drawn=False)

    def check(self, batch: Any, indices: Any) -> None:
        sampler, first = self._sampler, self.left == _BATCHES
        self.left -= 1
        if first:
            list_seed(sampler, drawn=True)
        elif not self._seeds_compared:  # After a backward pass, every rank has had its first batch.
            self._seeds_compared = compare_seeds(sampler)
        # A lone sample is padded to no other, and too_long="alone" lets it be over the budget.
        if isinstance(sampler, SteppedSampler) and not self._over_budget and len(indices or ()) > 1:
            self._check_budget(sampler, _tokens(batch), len(indices))

    def _check_budget(self, sampler: SteppedSampler, tokens: int, samples: int) -> None:
        budget = sampler._token_budget
        if budget is None or tokens <= _WELL_OVER * budget:
            return
        self._over_budget = True
        cause = (
            "the collator pads further than Padded allows for: pad to the longest sample, and give Padded "
            "the collator's multiple_of"
            if sampler._pads
            else "the collator pads, and Packed counts no padding: use Padded, or a collator that joins the "
            "samples, as TRL's does with padding_free=True"
        )
        warnings.warn(
            f"a batch of {samples} samples has {tokens:,} input_ids, for a budget of {budget:,} tokens. "
            "Either the sampler's lengths are not those of input_ids, as where a sample makes a pair of "
            f"rows, or {cause}",
            stacklevel=4,
        )


def _tokens(batch: Any) -> int:
    """Return the size of a batch's `input_ids`, or 0 if it has none."""
    if isinstance(batch, tuple | list) and batch:  # such as (inputs, targets)
        batch = batch[0]
    return _size(batch.get("input_ids", ())) if isinstance(batch, Mapping) else 0


def _size(ids: Any) -> int:
    if isinstance(ids, tuple | list):
        return sum(map(_size, ids))
    return int(ids.numel() if hasattr(ids, "numel") else math.prod(getattr(ids, "shape", ())))
