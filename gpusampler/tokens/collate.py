"""`collate_packed`: samples joined into one row, for a model that needs no padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpusampler.tokens.documents import LOSS_MASKS, positions

_IGNORED = -100


def collate_packed(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Join samples that have `input_ids` into the arguments of a padding-free Transformers model.

    A document starts with each sample, and wherever a sample's own `position_ids` are 0.

    Returns:
        `input_ids`, `labels` and `position_ids`, of shape [1, tokens]; the documents' bounds as int32, in
        `cu_seq_lens_q` and `cu_seq_lens_k`; and the longest's length, in `max_length_q` and `max_length_k`.
        Labels are the samples' own or else their tokens, and are not shifted. They are -100 at each
        document's start, and where a `completion_mask` or `assistant_masks` is 0.
    """
    if not len(samples) or not all(isinstance(each, Mapping) and "input_ids" in each for each in samples):
        raise TypeError(f"samples must be a list of dicts with input_ids; found {samples!r:.80}")
    ids, labels, starts, total = [], [], [], 0
    for sample in samples:
        tokens = _column(sample, "input_ids")
        if not len(tokens):
            continue
        ids.append(tokens)
        labels.append(tokens if len(sample) == 1 else _labels(sample, tokens))
        starts.append(total)
        if "position_ids" in sample:
            (later,) = (_column(sample, "position_ids", len(tokens))[1:] == 0).nonzero()
            starts += (later + (total + 1)).tolist()
        total += len(tokens)
    if not total:
        raise ValueError("samples must hold at least one token; found only empty input_ids")
    joined = np.concatenate(labels, dtype=np.int64)
    joined[starts] = _IGNORED
    bounds = np.array([*starts, total], np.int32)
    longest = int(np.diff(bounds).max())
    return {
        "input_ids": torch.from_numpy(np.concatenate(ids, dtype=np.int64)[None]),
        "labels": torch.from_numpy(joined[None]),
        "position_ids": positions([*starts, total])[None],
        "cu_seq_lens_q": torch.from_numpy(bounds),
        "cu_seq_lens_k": torch.from_numpy(bounds.copy()),
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _labels(sample: Mapping[str, Any], tokens: NDArray[Any]) -> NDArray[Any]:
    if "attention_mask" in sample and not _column(sample, "attention_mask", len(tokens)).all():
        raise ValueError("samples must not be padded; found an attention_mask with a 0")
    labels = _column(sample, "labels", len(tokens)) if "labels" in sample else tokens
    for key in LOSS_MASKS:
        if key in sample:
            labels = np.where(_column(sample, key, len(tokens)), labels.astype(np.int64), _IGNORED)
    return labels


def _column(sample: Mapping[str, Any], key: str, length: int | None = None) -> NDArray[Any]:
    value = sample[key]
    column = value.numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    if column.ndim != 1 or length not in (None, len(column)):
        raise ValueError(
            f"a sample's {key} must be flat, with a number for each token"
            f"{'' if length is None else f', of which there are {length}'}; found shape {list(column.shape)}"
        )
    return column
