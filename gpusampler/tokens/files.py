"""`TokenFiles`: the documents in any number of token files."""

from __future__ import annotations

import bisect
import functools
import itertools
import numbers
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from gpusampler import checks
from gpusampler.tokens.documents import (
    Documents,
    Offsets,
    Outline,
    Sample,
    bounds_of,
    checked_index,
    checked_lengths,
    narrowest,
    positions,
)
from gpusampler.tokens.layouts import TokenFile, inspect
from gpusampler.tokens.paths import find_files

_CHUNK = 1 << 21  # tokens scanned at a time


class TokenFiles(Documents):
    """A dataset of the documents in token files, each as `{"input_ids": int64 tensor}`.

    It reads the files of Megatron, llm.c, datatrove and NumPy, and raw tokens. Empty documents are passed
    over.

    Args:
        paths: A path, a pattern such as "web/*.bin", or a list of those.
        dtype: A token's type, such as "uint16", in files whose header or index does not give it.
        eos, bos: The token that ends each document, or the one that begins it, in files without an index.
            They are scanned once, when documents are first needed. `Windows` never needs that.
        lengths: Each document's tokens, over all files, or one number for all. It takes the place of any
            index or scan.
    """

    def __init__(
        self,
        paths: Any,
        *,
        dtype: Any = None,
        eos: int | None = None,
        bos: int | None = None,
        lengths: Any = None,
    ) -> None:
        ways = {"eos": eos, "bos": bos, "lengths": lengths}
        if len(given := [key for key, value in ways.items() if value is not None]) > 1:
            raise ValueError(f"give only one of eos, bos and lengths; found {' and '.join(given)}")
        self._eos = None if eos is None else checks.integer("eos", eos, 0)
        self._bos = None if bos is None else checks.integer("bos", bos, 0)
        self._delimiter = "".join(f"{key}={ways[key]}" for key in given if key != "lengths")  # for messages
        dtype, names = _as_dtype(dtype), find_files(paths)
        found = [(file, index) for file, index in (inspect(name, dtype) for name in names) if file.tokens]
        if not found:
            others = f", and nor do the {len(names) - 1:,} other files" if len(names) > 1 else ""
            raise ValueError(f"{names[0]}: it holds no tokens{others}")
        self._files = [file for file, _ in found]
        self._firsts = [0, *itertools.accumulate(file.tokens for file in self._files)]
        self._tokens, self._checksums = self._firsts[-1], tuple(file.checksum() for file in self._files)
        # The bounds that need no scan. In them, a file that needs one is a single document.
        if lengths is None:
            self._unscanned = {file for file in self._files if not file.has_index}
            parts = [np.array([file.tokens]) if index is None else index for file, index in found]
        else:
            self._unscanned, parts = set(), [self._fitting(lengths)]
        self._known = bounds_of([part if part.all() else part[part > 0] for part in parts])
        for doubt in self._doubts(dtype):
            warnings.warn(doubt, stacklevel=2)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Sample:
        document = checked_index(index, len(self))
        return self._piece(document, *self._bounds[document : document + 2].tolist())

    def __repr__(self) -> str:
        return f"TokenFiles of {self._tokens:,} tokens in {len(self._files):,} file(s)"

    @property
    def _lengths(self) -> NDArray[Any]:
        lengths = np.diff(self._bounds)
        return lengths.astype(narrowest(lengths.max()))

    @functools.cached_property
    def _bounds(self) -> Offsets:
        if not self._unscanned:
            return self._known
        found, total = [self._known], sum(file.tokens for file in self._unscanned)
        hidden = os.environ.get("RANK", "0") != "0"
        with tqdm(total=total, desc="scan", unit=" tokens", unit_scale=True, delay=1, disable=hidden) as bar:
            for number, file in enumerate(self._files):
                if file in self._unscanned:
                    found.append(self._firsts[number] + self._scan(number, bar))
        return np.sort(np.concatenate(found), kind="stable")

    def _outline(self, with_documents: bool) -> Outline:
        files = np.array(self._firsts, np.int64)
        return Outline((files, self._bounds) if with_documents else (files,), self._checksums)

    def _piece(self, document: int, start: int, stop: int) -> Sample:
        parts = [tokens for _, _, tokens in self._read(start, stop)]
        return {"input_ids": torch.from_numpy(np.concatenate(parts, dtype=np.int64))}

    def _window(self, start: int, stop: int) -> Sample:
        first, last = self._known.searchsorted((start + 1, stop)).tolist()
        bounds, parts = {start, stop, *self._known[first:last].tolist()}, []
        for file, offset, tokens in self._read(start, stop):
            parts.append(tokens)
            if self._delimiter and file in self._unscanned:
                bounds.update((offset + self._bounds_in(tokens)).tolist())
        ids = torch.from_numpy(np.concatenate(parts, dtype=np.int64))
        return {"input_ids": ids, "position_ids": positions(sorted(bounds))}

    def _read(self, start: int, stop: int) -> Iterator[tuple[TokenFile, int, NDArray[Any]]]:
        """Yield each file between two offsets, the offset at which its part starts, and that part."""
        number = bisect.bisect_right(self._firsts, start) - 1
        while start < stop:
            file, first, end = self._files[number], self._firsts[number], min(stop, self._firsts[number + 1])
            yield file, start, file.read(start - first, end - first)
            number, start = number + 1, end

    def _bounds_in(self, tokens: NDArray[Any]) -> Offsets:
        """Return the places after each `eos`, or before each `bos`."""
        if self._eos is None:
            return np.flatnonzero(tokens == self._bos)
        return np.flatnonzero(tokens == self._eos) + 1

    def _scan(self, number: int, bar: Any) -> Offsets:
        """Return the bounds of documents that lie inside a file. Its two ends are bounds in any case."""
        file, found = self._files[number], []
        if not self._delimiter:
            raise ValueError(
                f"{file.path}: it has no index, so eos, bos or lengths must say where its documents are; "
                "only Windows can do without"
            )
        for start in range(0, file.tokens, _CHUNK):
            tokens = file.read(start, min(start + _CHUNK, file.tokens))
            found.append(start + self._bounds_in(tokens))
            bar.update(len(tokens))
        bounds = np.concatenate(found)
        if not len(bounds):
            before = self._files[number - 1]
            if not number or before.read(before.tokens - 1, before.tokens)[0] == self._eos:
                raise ValueError(self._absent(file, file.tokens))
            # A writer that fills its shards exactly may have cut a document in the file before.
            warnings.warn(f"{self._absent(file, file.tokens)}. It is taken as one document", stacklevel=2)
        return bounds[(bounds > 0) & (bounds < file.tokens)]

    def _absent(self, file: TokenFile, tokens: int) -> str:
        return (
            f"{file.path}: {self._delimiter} never occurs in its {'first ' * (tokens < file.tokens)}"
            f"{tokens:,} tokens of {file.dtype.name}; check it against the tokenizer, and check dtype"
        )

    def _doubts(self, dtype: np.dtype[Any] | None) -> Iterator[str]:
        """Look at the start of the data for a wrong `dtype` or delimiter, which no window would reveal."""
        file = next((file for file in self._files if file in self._unscanned), self._files[0])
        if dtype is not None and all(each.dtype != dtype for each in self._files):
            yield f"{file.path}: it says that it holds {file.dtype.name}, so dtype={dtype.name} is not used"
        indexed = {(each.path.parent, each.path.suffix) for each in self._files if each.has_index}
        for each in self._files:
            if not (each.has_index or each.offset) and (each.path.parent, each.path.suffix) in indexed:
                yield f"{each.path}: it has no index, unlike the files beside it, so it is read as raw tokens"
        head = file.head()
        if file.dtype.itemsize == 2 and len(head) >= 64 and head[1::2].max() < 4 <= head.max():
            yield f"{file.path}: every second token is below 4, as when uint32 is read as uint16; check dtype"
        if self._delimiter and file in self._unscanned:
            tokens = file.read(0, min(file.tokens, _CHUNK))
            if len(self._bounds_in(tokens)):
                return
            if len(tokens) == file.tokens:
                raise ValueError(self._absent(file, file.tokens))
            yield self._absent(file, len(tokens))

    def _fitting(self, lengths: Any) -> Offsets:
        """Return a user's lengths, if they account for every token."""
        if isinstance(lengths, numbers.Number):
            length = checks.integer("lengths", lengths, 1)
            lengths = np.full(-(-self._tokens // length), length)
        checked = checked_lengths(lengths)
        if (total := int(checked.sum())) != self._tokens:
            raise ValueError(
                f"lengths must add up to the {self._tokens:,} tokens of {self._files[0].path}"
                f"{' and the files after it' * (len(self._files) > 1)}; found {total:,}"
            )
        return checked


def _as_dtype(value: Any) -> np.dtype[Any] | None:
    if value is None:
        return None
    try:
        dtype = np.dtype(str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value)
        if dtype.kind in "iu":
            return dtype
    except TypeError:
        pass
    raise TypeError(f'dtype must be a type of ints, such as "uint16" or numpy.uint32; found {value!r:.60}')
