"""`Pieces`: long documents cut, and short ones whole."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from gpusampler import checks
from gpusampler.tokens.documents import Documents, Offsets, Sample, as_documents, checked_index, narrowest

_CHUNK = 1 << 15  # documents at a time: the temporaries stay in the cache


class Pieces(Dataset[Sample]):
    """A dataset of documents cut at multiples of `max_length`, for `Packed`.

    At 4, documents of 3 and 10 tokens give pieces of 3, 4, 4 and 2. A `Source` knows their lengths.

    Args:
        documents: `TokenFiles`, or a dataset whose samples have `input_ids`, such as Hugging Face's. Every
            column with a number for each token is cut too.
        max_length: The most tokens in a piece.
        lengths: Each document's tokens, for a dataset that would otherwise be read once to find them.
    """

    def __init__(self, documents: Any, max_length: int, *, lengths: Any = None) -> None:
        max_length = checks.integer("max_length", max_length, 1, 2**62)
        self._documents = as_documents(documents, lengths)
        self._cut = PieceCut(self._documents, max_length)

    def __len__(self) -> int:
        return self._cut.count

    def __getitem__(self, index: int) -> Sample:
        return self._documents._piece(*self._cut.locate(checked_index(index, self._cut.count)))

    def __repr__(self) -> str:
        counts = np.diff(self._cut.firsts)
        documents, cut = np.count_nonzero(counts), np.count_nonzero(counts > 1)
        return (
            f"{self._cut.text} of {self._cut.tokens:,} tokens: {len(self):,} pieces from {documents:,} "
            f"documents, of which {cut / (documents or 1):.1%} are cut"
        )

    def document_ids(self) -> Tensor:
        """Return each piece's document, as int64, so that `scores[ids]` gives a score to each piece."""
        counts = np.diff(self._cut.firsts)
        return torch.from_numpy(np.repeat(np.arange(len(counts), dtype=np.int64), counts))

    @property
    def _lengths(self) -> NDArray[Any]:
        return self._cut.lengths()


class PieceCut:
    """Where the pieces lie among all tokens laid end to end. Document d has those from `firsts[d]` on."""

    def __init__(self, documents: Documents, max_length: int) -> None:
        self.text, self.tokens, self.max_length = f"Pieces({max_length})", documents._tokens, max_length
        self.bounds, self.digest = documents._bounds, documents._outline(with_documents=True).digest
        self.firsts = np.zeros(len(self.bounds), narrowest(len(self.bounds) + self.tokens // max_length))
        for start, lengths in self._chunks():
            ends = self.firsts[start + 1 : start + 1 + len(lengths)]
            np.cumsum((lengths + (max_length - 1)) // max_length, out=ends)
            ends += self.firsts[start]
        self.count = int(self.firsts[-1])

    def lengths(self) -> NDArray[Any]:
        pieces = np.full(self.count, self.max_length, narrowest(self.max_length))
        for start, lengths in self._chunks():
            lasts = self.firsts[start + 1 : start + 1 + len(lengths)].astype(np.int64) - 1
            if not lengths.min():
                lasts, lengths = lasts[lengths > 0], lengths[lengths > 0]
            long = np.flatnonzero(lengths > self.max_length)
            lengths[long] = (lengths[long] - 1) % self.max_length + 1
            pieces[lasts] = lengths.astype(pieces.dtype)
        return pieces

    def locate(self, piece: int) -> tuple[int, int, int]:
        """Return a piece's document, and the offsets at which the piece starts and stops."""
        document = int(self.firsts.searchsorted(self.firsts.dtype.type(piece), "right")) - 1
        start = self.bounds.item(document) + (piece - self.firsts.item(document)) * self.max_length
        return document, start, min(start + self.max_length, self.bounds.item(document + 1))

    def starts(self, ids: Offsets) -> Offsets:
        """Return the offset of each piece's first token."""
        documents = self.firsts.searchsorted(ids.astype(self.firsts.dtype), "right") - 1
        return self.bounds[documents] + (ids - self.firsts[documents]) * self.max_length

    def holding(self, offsets: Offsets) -> Offsets:
        """Return the piece that holds each token, or -1 beyond the last."""
        documents = self.bounds.searchsorted(offsets, "right") - 1
        ids = self.firsts[documents] + (offsets - self.bounds[documents]) // self.max_length
        return np.where(offsets < self.tokens, ids, -1)

    def _chunks(self) -> Iterator[tuple[int, Offsets]]:
        """Yield the number of a document, and the lengths of some from there on."""
        for start in range(0, len(self.bounds) - 1, _CHUNK):
            yield start, np.diff(self.bounds[start : start + _CHUNK + 1])
