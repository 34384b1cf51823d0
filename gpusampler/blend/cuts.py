"""Sources whose samples are cut from documents, and what a lap has seen of them under another cut."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from gpusampler.backends.base import Array
from gpusampler.blend.laps import Marks

_SAMPLES_AT_ONCE = 1 << 22
_TOKENS_CHECKED = 1 << 16
_AFTER = " cut by "


class Cut(Protocol):
    """Where a dataset's samples lie among the `tokens` of its documents, laid end to end."""

    @property
    def text(self) -> str: ...

    @property
    def tokens(self) -> int: ...

    def digest(self, tokens: int, /) -> str:
        """Recognise the documents that make up the first so many tokens."""

    def starts(self, ids: Array, /) -> Array:
        """Return the offset of each sample's first token."""

    def holding(self, offsets: Array, /) -> Array:
        """Return the sample that holds each token, or -1."""


def described(cut: Cut | None) -> str:
    """Return what a state adds to the digest of a source with this cut."""
    return f"{_AFTER}{cut.text} from {cut.tokens} tokens {cut.digest(cut.tokens)}" if cut else ""


def cut_in(digest: str) -> str:
    """Return the `described` part of a source's digest."""
    return "".join(digest.partition(_AFTER)[1:])


def is_recut(name: str, old_digest: str, cut: Cut | None) -> bool:
    """Return whether a source's documents were cut otherwise before. Other documents are refused."""
    text, _, documents = old_digest.partition(_AFTER)[2].rpartition(" from ")
    if not cut or not text:
        return False
    if text.partition("(")[0] != cut.text.partition("(")[0]:
        raise ValueError(
            f"source {name!r} must keep its kind of cut; it had {text}, and now has {cut.text}. To start it "
            "anew, add it under another name, and give the old one weight 0"
        )
    tokens, _, digest = documents.partition(" tokens ")
    if int(tokens) > cut.tokens or cut.digest(int(tokens)) != digest:
        raise ValueError(
            f"source {name!r} must begin with the same documents, of {int(tokens):,} tokens, so that the "
            f"run knows which it has seen; found others, of {cut.tokens:,}. New files must come after the "
            "old ones, or be a source of their own"
        )
    return text != cut.text


def recut(marks: Marks, old: Cut, new: Cut, size: int) -> tuple[Marks, float]:
    """Mark each of `size` new samples whose first token was seen, and estimate the share of repeats."""
    bits = np.frombuffer(marks.bits, np.uint8)

    def was_seen(offsets: Array) -> Array:
        ids = old.holding(offsets)
        return np.asarray((ids >= 0) & (bits[ids >> 3] >> (ids & 7) & 1 == 1))

    chunks = (
        np.arange(first, min(first + _SAMPLES_AT_ONCE, size)) for first in range(0, size, _SAMPLES_AT_ONCE)
    )
    moved = b"".join(np.packbits(was_seen(new.starts(ids)), bitorder="little").tobytes() for ids in chunks)
    # Steps of the golden ratio keep time with no length of a sample.
    offsets = (np.arange(_TOKENS_CHECKED) * (5**0.5 - 1) / 2 % 1 * new.tokens).astype(np.int64)
    holders = new.holding(offsets)
    to_come = offsets[holders >= 0][~was_seen(new.starts(holders[holders >= 0]))]
    return Marks(moved), float(was_seen(to_come).mean()) if len(to_come) else 0.0
