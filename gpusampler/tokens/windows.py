"""`Windows`: samples of one length, from documents laid end to end."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.utils.data import Dataset

from gpusampler import checks
from gpusampler.tokens.documents import Documents, Offsets, Sample, as_documents, checked_index


class Windows(Dataset[Sample]):
    """A dataset of `length` tokens each, cut wherever they fall, with nothing kept for a window.

    At 4, documents of 3 and 10 tokens give 3 windows, and the last token is left over. A sample has
    `input_ids`, and `position_ids` that start at 0 and again at each document.

    Args:
        documents: `TokenFiles`, or a dataset whose samples have `input_ids`.
        length: The tokens in a window.
        overlap: How many of them also begin the next window. 1 is for a model that shifts labels itself.
    """

    def __init__(self, documents: Any, length: int, *, overlap: int = 0) -> None:
        self._lengths = length = checks.integer("length", length, 1)
        overlap = checks.integer("overlap", overlap, 0, length - 1)
        self._documents = as_documents(documents)
        if length > (tokens := self._documents._tokens):
            raise ValueError(f"length must be at most the {tokens:,} tokens of the documents; found {length}")
        self._cut = WindowCut(self._documents, length, overlap)

    def __len__(self) -> int:
        return self._cut.count

    def __getitem__(self, index: int) -> Sample:
        start = checked_index(index, self._cut.count) * self._cut.stride
        return self._documents._window(start, start + self._lengths)

    def __repr__(self) -> str:
        return f"{self._cut.text} of {self._cut.tokens:,} tokens: {len(self):,} windows"


class WindowCut:
    """Where the windows lie among all tokens laid end to end: one starts at each multiple of `stride`."""

    def __init__(self, documents: Documents, length: int, overlap: int) -> None:
        self.text, self.tokens = f"Windows({length}, {overlap})", documents._tokens
        self.digest = documents._outline(with_documents=False).digest
        self.stride = length - overlap
        self.count = (self.tokens - overlap) // self.stride

    def starts(self, ids: Offsets) -> Offsets:
        """Return the offset of each window's first token."""
        return ids * self.stride

    def holding(self, offsets: Offsets) -> Offsets:
        """Return the window that holds each token, not counting overlap, or -1 beyond the last."""
        ids = offsets // self.stride
        return np.where(ids < self.count, ids, -1)
