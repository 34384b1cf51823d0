"""One source of a blend: the checks and thresholds that turn its arrays into members."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.blend.cuts import Cut, described
from gpusampler.blend.lengths import CUT_THEM, has_fractions, read_lengths
from gpusampler.blend.members import NEVER, Arranged, Keys, Members, arrange, own_copy
from gpusampler.checks import Number
from gpusampler.items.base import Items, SourceOrder
from gpusampler.streams.columns import Column, UserArray, refuse, summarize
from gpusampler.streams.criteria import CRITERIA, MAX_STAGES, Criterion, stages_of
from gpusampler.streams.sorting import flag_all_but, gather, keep_unflagged

_MASKS = (0, 0), (0, 1), (1, 1)  # the least and the most of ints that are meant as bools
_LOSS_TO_WARN_OF = 0.01


class BoundSource(NamedTuple):
    """What stays of a source beside its members and lengths.

    `digest` recognises its arrays, and `largest` is each metric's largest value.
    """

    items: Items
    digest: str = ""
    largest: Sequence[Number] = ()
    labels: Keys | None = None
    lengths_digest: int = 0
    cut: Cut | None = None


def any_fractions(backend: Backend, sources: Iterable[SourceOrder]) -> bool:
    """Return whether a sample that some source keeps has a length that is not whole."""
    return any(
        has_fractions(backend, source.lengths, _kept(backend, source))
        for source in sources
        if source.size and isinstance(source.lengths, UserArray) and source.lengths.data.is_floating_point()
    )


def bytes_to_bind(source: SourceOrder, device: torch.device, *, sorts: bool) -> tuple[int, int]:
    """Return what a source keeps on a device, but for its plans, and what binding it takes at its peak."""

    def moved(*arrays: UserArray | None) -> int:
        return sum(each.data.nbytes for each in arrays if each and each.data.device != device)

    listed = [each for each in (source.ids, source.exclude) if each]
    lengths = source.lengths if isinstance(source.lengths, UserArray) else None
    labels, metrics = source.labels.array if source.labels and sorts else None, bool(source.metrics)
    kept, copies = 4 * bool(listed), 2 * bool(lengths) + 2 * bool(labels)
    sorts, real = sorts and bool(copies), lengths and lengths.data.is_floating_point()
    listing = 14 if any(each.data.dtype == torch.bool for each in listed) else 7 * bool(listed)
    reading = kept + (16 if real else copies)
    sorting = kept + copies + (11 + 2 * metrics if sorts else (7 + kept // 2) * metrics)
    stays = copies + 4 * bool(listed or metrics or sorts)
    return stays * source.size, max(
        listing * source.size + moved(*listed),
        reading * source.size + moved(lengths),
        sorting * source.size + moved(labels, *source.metrics),
    )


def bind_source(
    backend: Backend, source: SourceOrder, items: Items, unit: int
) -> tuple[BoundSource, Arranged, Keys | None]:
    """Check a source's arrays, arrange its members, and copy its lengths. Waits for the device."""
    kept = _kept(backend, source) if source.size else None
    lengths, labels, lost, of_lengths = None, None, 0.0, 0
    if source.size and source.lengths is not None and (kept is None or len(kept)):
        kept, lengths, of_lengths, lost = read_lengths(backend, source, kept, items, unit)
    digests = [of_lengths] if items.reads == "lengths" else []
    if not source.size or (kept is not None and not len(kept)):
        return BoundSource(items), Arranged(Members.of_all(0), warnings=_losses(source, items, lost, 0)), None
    if source.labels and items.reads == "labels":
        column = Column.load(backend, source.labels.array, kept)
        labels = own_copy(backend, column, column.least, column.most)
        digests.append(column.digest)
    if kept is not None:
        digests.append(summarize(backend, sig.Values.unsigned(kept), len(kept))[2])
    metrics = [Column.load(backend, array, kept) for array in source.metrics]
    stages = _stages(backend, source, metrics) if metrics else None
    digest_text = " ".join(f"{each:016x}" for each in [*digests, *(m.digest for m in metrics)] if each)
    largest = [each.value_of(each.most) for each in metrics]
    bound = BoundSource(items, digest_text + described(source.cut), largest, labels, of_lengths, source.cut)
    own = arrange(backend, source.size, kept, stages, items, lengths if items.reads == "lengths" else labels)
    warnings = [*own.warnings, *items.warnings(backend, source.name, kept)]
    warnings += _losses(source, items, lost, own.members.everything.tokens)
    if source.labels and items.reads != "labels":
        warnings.append(f"the labels of source {source.name!r} have no effect without Grouped")
    return bound, own._replace(warnings=warnings), lengths


def _losses(source: SourceOrder, items: Items, lost: float, kept: int) -> list[str]:
    if lost <= _LOSS_TO_WARN_OF * (lost + kept):
        return []
    return [
        f'too_long="{items.too_long}" loses {lost / (lost + kept):.1%} of the tokens of source '
        f"{source.name!r}. To train on them, raise max_tokens or, for text, {CUT_THEM}"
    ]


def _kept(backend: Backend, source: SourceOrder) -> Tensor | None:
    """Return the ids that `ids` and `exclude` leave: ascending, unless the order of `ids` is wanted."""
    if source.ids is None and source.exclude is None:
        return None
    if source.ids is None:
        dropped, listed = backend.zeros(source.size, torch.int16), None
    else:
        listed = _listed(backend, source.ids, source.size)
        dropped = flag_all_but(backend, source.size, listed, len(listed))
        if len(keep_unflagged(backend, dropped)) < len(listed):
            ascending = listed.sort().values
            twice = int(ascending[1:][ascending[1:] == ascending[:-1]][0])
            raise ValueError(f"{source.ids.name} must list each sample once; found {twice} again")
    if source.exclude:
        excluded = _listed(backend, source.exclude, source.size)
        backend.launch(sig.SetFlags(dropped, sig.Ids.of(excluded), value=1), len(excluded))
    return keep_unflagged(backend, dropped, listed if source.shuffle.style == sig.IN_ORDER else None)


def _listed(backend: Backend, array: UserArray, size: int) -> Tensor:
    """Return the ids that a list or a mask names, as int64 on the device."""
    if array.data.dtype == torch.bool:
        return backend.where_equal(backend.take(array.data), True)
    if not len(array.data):
        return backend.empty(0)
    column = Column.load(backend, array)
    if (
        len(array.data) == size > 2
        and (column.value_of(column.least), column.value_of(column.most)) in _MASKS
    ):
        raise ValueError(
            f"{array.name} must be a list of ids, or a mask of bools; found a 0 or a 1 for each sample, so "
            "if it is a mask, convert it to bool"
        )
    if column.value_of(column.least) < 0 or column.value_of(column.most) >= size:
        ids = array.data.double()
        refuse(array, f"be from 0 to {size - 1}", (ids < 0) | (ids >= size))
    return gather(backend, column.values.unbiased())


def _stages(backend: Backend, source: SourceOrder, metrics: list[Column]) -> tuple[Tensor, list[int]]:
    """Return the stage that admits each sample, and the step at which each stage begins."""
    criteria = [CRITERIA[by](column) for by, column in zip(source.by, metrics, strict=True)]
    found: list[tuple[int, Any]] = [
        (step, tuple(map(Criterion.level_if_any, criteria, row))) for step, row in source.changes
    ]
    steps, levels = stages_of(
        (each for each in found if None not in each[1]), MAX_STAGES, of=f" of source {source.name!r}"
    )
    stage = backend.zeros(source.size, torch.int16)
    for criterion, own in zip(criteria, zip(*levels, strict=True), strict=False):
        criterion.unlock(backend, stage, own)
    return stage, [*steps, NEVER]
