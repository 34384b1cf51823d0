"""One source of a blend: its description, and the checks and thresholds that turn its arrays into members."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.blend.members import NEVER, Arranged, Keys, Members, arrange
from gpusampler.checks import Number
from gpusampler.items.rule import MAX_TOKENS, Rule, TokenBudget
from gpusampler.schedules import Change
from gpusampler.streams.columns import Column, UserArray, refuse, summarize
from gpusampler.streams.criteria import CRITERIA, MAX_STAGES, ByValue, Criterion, stages_of
from gpusampler.streams.sorting import flag_all_but, gather, keep_unflagged

SHUFFLED, IN_ORDER = "shuffled", "in order"
_NARROW = 2**16 - 1
_MASKS = (0, 0), (0, 1), (1, 1)  # the least and the most of ints that are meant as bools


class SourceOrder(NamedTuple):
    """`style` is `SHUFFLED`, `IN_ORDER`, or the size and the window of blocks.

    `by` names each metric's criterion, and `changes` are those of their difficulties, which never fall.
    """

    name: str
    size: int
    style: str | tuple[int, int] = SHUFFLED
    ids: UserArray | None = None
    exclude: UserArray | None = None
    lengths: UserArray | None = None
    labels: UserArray | None = None
    metrics: Sequence[UserArray] = ()
    by: Sequence[str] = ()
    changes: Sequence[Change] = ()

    @property
    def arrays(self) -> list[UserArray]:
        return [each for each in (self.ids, self.exclude, self.lengths, self.labels, *self.metrics) if each]


class BoundSource(NamedTuple):
    """What stays of a source's arrays. `sorted_by` is the lengths or the labels that its rule reads.

    `digest` recognises the arrays, and `largest` is each metric's largest value.
    """

    sorted_by: Keys | None = None
    digest: str = ""
    largest: Sequence[Number] = ()
    lengths: Keys | None = None


def bind_source(backend: Backend, source: SourceOrder, rule: Rule | None) -> tuple[BoundSource, Arranged]:
    """Check a source's arrays and arrange its members. Waits for the device."""
    if not source.size or not (rule or source.arrays):
        return BoundSource(), Arranged(Members.of_all(source.size))
    kept, keys, digests = _kept(backend, source), None, []
    if source.lengths and (kept is None or len(kept)):
        kept, keys, digest = _lengths(backend, source.lengths, kept, rule)
        digests.append(digest if isinstance(rule, TokenBudget) else 0)
    if kept is not None and not len(kept):
        return BoundSource(), Arranged(Members.of_all(0))
    sorted_by = keys if isinstance(rule, TokenBudget) else None
    if source.labels:
        labels = Column.load(backend, source.labels, kept)
        sorted_by = _own_copy(backend, labels, labels.least, labels.most)
        digests.append(labels.digest)
    if kept is not None:
        digests.append(summarize(backend, sig.Values.unsigned(kept), len(kept))[2])
    metrics = [Column.load(backend, array, kept) for array in source.metrics]
    stages = _stages(backend, source, metrics) if metrics else None
    digest_text = " ".join(f"{each:016x}" for each in [*digests, *(m.digest for m in metrics)] if each)
    bound = BoundSource(sorted_by, digest_text, [each.value_of(each.most) for each in metrics], keys)
    return bound, arrange(backend, source.size, kept, stages, rule, sorted_by)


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
    return keep_unflagged(backend, dropped, listed if source.style == IN_ORDER else None)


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
    return gather(backend, column.values._replace(kind=sig.SIGNED) if column.values.bias else column.values)


def _lengths(
    backend: Backend, array: UserArray, kept: Tensor | None, rule: Rule | None
) -> tuple[Tensor | None, Keys | None, int]:
    """Check the lengths of the kept samples.

    Return those still kept, our copy of the lengths, and a digest.
    """
    column, mend = Column.load(backend, array, kept), "mend it, or leave the sample out with exclude"
    if column.is_float:
        data = column.values.data
        ints = data.nan_to_num(0, 0, 0).long()
        refuse(array, "be whole numbers", data != ints, kept, mend)
        column = Column.load(backend, array._replace(data=ints), kept)
    least, most = int(column.value_of(column.least)), int(column.value_of(column.most))
    if least < 1:
        refuse(array, "be at least 1", array.data.double() < 1, kept, mend)
    longest = rule._longest if isinstance(rule, TokenBudget) else MAX_TOKENS
    if most > longest:
        if not isinstance(rule, TokenBudget):
            refuse(array, "be at most 2^28", array.data.double() > longest, kept, mend)
        elif rule.too_long == "error":
            way_out = 'raise max_tokens, or pass too_long="drop" or "alone"'
            refuse(
                array, f"be at most {longest} to fit a batch", array.data.double() > longest, kept, way_out
            )
        elif rule.too_long == "drop":
            too_long = backend.zeros(len(array.data), torch.int16)
            ByValue(column).unlock(backend, too_long, [longest - column.values.bias])
            kept = keep_unflagged(backend, too_long, kept)
    return (
        kept,
        _own_copy(backend, column, -column.values.bias, min(most, longest) - column.values.bias),
        column.digest,
    )


def _own_copy(backend: Backend, column: Column, least: int, most: int) -> Keys:
    """Copy how far each key lies above `least`, cut off at `most`, in as few bytes as will do."""
    values, n = column.values.of_ids(None), len(column.values.data)
    if most - least <= _NARROW:
        narrow = backend.empty(n, torch.int16)
        backend.launch(sig.Digits(narrow, values, least, most - least, 0, 16), n)
        return Keys(sig.Values.unsigned(narrow), 0, most - least)
    keys = gather(backend, values).clamp_(least, most)
    if most - least < 2**31:
        return Keys(sig.Values.of(keys.sub_(least).int()), 0, most - least)
    return Keys(sig.Values.of(keys), least, most)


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
