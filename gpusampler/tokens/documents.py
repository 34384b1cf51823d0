"""Documents laid end to end, which is how `Pieces` and `Windows` see files and other datasets alike."""

from __future__ import annotations

import abc
import hashlib
import itertools
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from gpusampler.arrays import as_lengths, is_sized

Offsets = NDArray[np.int64]
Sample = dict[str, Any]
LOSS_MASKS = ("completion_mask", "assistant_masks")  # as TRL and chat templates name them


class Outline(NamedTuple):
    """What a state recognises documents by. Its digest is a stored format.

    Each of `bounds` runs from 0 to all tokens: those of the files, of the documents, or both. `checksums` has
    one for each file.
    """

    bounds: tuple[Offsets, ...]
    checksums: tuple[int, ...] = ()

    def digest(self, tokens: int) -> str:
        """Recognise the first so many tokens, whatever follows them; "" if they end between two bounds."""
        counts = [int(bounds.searchsorted(tokens)) for bounds in self.bounds]
        summary = list(self.checksums[: counts[0]])
        for bounds, count in zip(self.bounds, counts, strict=True):
            if count == len(bounds) or bounds[count] != tokens:
                return ""
            first = bounds[: count + 1]  # A sum sees any one bound move, in a tenth of a hash's time.
            summary += [count, tokens, int(first.sum()), *first[:: count // 1024 + 1].tolist()]
        return hashlib.blake2b(np.array(summary, "<i8").data, digest_size=8).hexdigest()


class Documents(Dataset[Sample], abc.ABC):
    """Document d holds the tokens from `_bounds[d]` up to `_bounds[d + 1]`, of `_tokens` in all."""

    _tokens: int

    @property
    @abc.abstractmethod
    def _bounds(self) -> Offsets:
        """This may take a scan, which `_window` and `_outline(False)` never do."""

    @abc.abstractmethod
    def _outline(self, with_documents: bool) -> Outline: ...

    @abc.abstractmethod
    def _piece(self, document: int, start: int, stop: int) -> Sample:
        """Return the tokens between two offsets that lie in one document."""

    @abc.abstractmethod
    def _window(self, start: int, stop: int) -> Sample:
        """Return the tokens between any two offsets, with their `position_ids`."""


class DatasetDocuments(Documents):
    """A dataset whose samples are lists of tokens, or dicts with `input_ids`."""

    def __init__(self, dataset: Any, lengths: Any = None) -> None:
        if not is_sized(dataset) or isinstance(dataset, Mapping | IterableDataset):
            raise TypeError(
                "documents must be TokenFiles(paths), or a map-style dataset of tokens; found "
                f"{type(dataset).__name__}"
            )
        self._dataset = dataset
        if lengths is None and "input_ids" in getattr(dataset, "column_names", ()):
            lengths = dataset["input_ids"]
        elif lengths is None:
            lengths = [len(self._columns(document)["input_ids"]) for document in range(len(dataset))]
        lengths = checked_lengths(lengths)
        if len(lengths) != len(dataset):
            raise ValueError(
                f"lengths must have one value for each of the {len(dataset):,} documents; found "
                f"{len(lengths):,}"
            )
        self._known = bounds_of([lengths])
        self._tokens = int(self._known[-1])

    @property
    def _bounds(self) -> Offsets:
        return self._known

    def _outline(self, with_documents: bool) -> Outline:
        return Outline((self._known,))

    def _piece(self, document: int, start: int, stop: int) -> Sample:
        columns, cut = self._cut(document, start, stop)
        return {**columns, **cut}

    def _window(self, start: int, stop: int) -> Sample:
        first, last = self._known.searchsorted((start, stop - 1), "right") - 1
        not_empty = first + np.flatnonzero(np.diff(self._known[first : last + 2]))
        parts = [self._cut(document, start, stop)[1] for document in not_empty.tolist()]
        given, starts = {key for part in parts for key in part}, []
        for (
            part
        ) in parts:  # A document without labels or a mask is all trained on, and the others keep theirs.
            ids = part["input_ids"]
            for key in given.intersection(("labels", *LOSS_MASKS)):
                part.setdefault(key, ids if key == "labels" else torch.ones_like(ids))
            starts += [[True], part.get("position_ids", torch.ones_like(ids)).numpy()[1:] == 0]
        keys = [key for key in parts[0] if all(key in part for part in parts)]
        window = {key: torch.cat([part[key] for part in parts]) for key in keys}
        bounds = np.flatnonzero(np.concatenate([*starts, [True]]))
        return {**window, "position_ids": positions(bounds.tolist())}

    def _cut(self, document: int, start: int, stop: int) -> tuple[Mapping[str, Any], Sample]:
        """Return a document's columns, and the part between two offsets of those with a number a token."""
        columns, (first, end) = self._columns(document), self._known[document : document + 2].tolist()
        if (found := len(columns["input_ids"])) != end - first:
            raise ValueError(f"lengths says that document {document} has {end - first} tokens; found {found}")
        cut = {
            key: torch.from_numpy(np.asarray(value[max(start - first, 0) : stop - first]).copy())
            for key, value in columns.items()
            if key == "input_ids" or (is_sized(value) and len(value) == found and _is_numbers(value))
        }
        for key in ("labels", *LOSS_MASKS):
            if is_sized(columns.get(key)) and key not in cut:
                raise ValueError(
                    f"document {document} must have a number in {key} for each of its {found} tokens; found "
                    f"{len(columns[key])} values"
                )
        return columns, {**cut, "input_ids": cut["input_ids"].long()}

    def _columns(self, document: int) -> Mapping[str, Any]:
        sample = self._dataset[document]
        columns = sample if isinstance(sample, Mapping) else {"input_ids": sample}
        if not _is_numbers(tokens := columns.get("input_ids")) or getattr(tokens, "ndim", 1) != 1:
            found = f"the keys {list(columns)}" if tokens is None else f"{tokens!r:.60}"
            raise TypeError(
                f"document {document} must be a flat list of tokens, or a dict with one as input_ids; "
                f"found {found}"
            )
        return columns


def _is_numbers(value: Any) -> bool:
    return (
        is_sized(value)
        and not isinstance(value, Mapping)
        and (isinstance(value, Tensor) or isinstance(next(iter(value), 0), numbers.Real | np.bool_))
    )


def as_documents(documents: Any, lengths: Any = None) -> Documents:
    if not isinstance(documents, Documents):
        return DatasetDocuments(documents, lengths)
    if lengths is not None:
        raise ValueError("documents that are TokenFiles have their own lengths; give lengths to TokenFiles")
    return documents


def checked_lengths(value: Any) -> Offsets:
    """Return a user's lengths of documents, which may be 0."""
    column = as_lengths(value)
    column.refuse_missing()
    given = column.data.cpu()
    lengths: Offsets = given.long().numpy()
    if (wrong := (lengths < 0) | (lengths != given.double().numpy())).any():
        at = int(wrong.argmax())
        raise ValueError(f"lengths must be whole numbers from 0; found {given[at].item()} at index {at}")
    return lengths


def bounds_of(lengths: Sequence[NDArray[Any]]) -> Offsets:
    """Return 0 and the running totals of these arrays, one after another."""
    bounds = np.concatenate([[0], *lengths], dtype=np.int64)
    return np.cumsum(bounds, out=bounds)


def positions(bounds: Sequence[int]) -> Tensor:
    """Count from 0 between each two bounds: [0, 3, 5] gives 0, 1, 2, 0, 1."""
    lengths = [stop - start for start, stop in itertools.pairwise(bounds)]
    counting = np.arange(max(lengths), dtype=np.int64)
    return torch.from_numpy(np.concatenate([counting[:length] for length in lengths]))


def narrowest(largest: int) -> type[np.signedinteger[Any]]:
    """Return the smallest type that holds lengths up to `largest`."""
    return np.int16 if largest < 2**15 else np.int32 if largest < 2**31 else np.int64


def checked_index(index: Any, size: int) -> int:
    """Return a dataset's index as an int from 0, as a list would take it."""
    if not -size <= (number := operator.index(index)) < size:
        raise IndexError(f"the dataset has {size:,} samples; found index {number}")
    return number % size
