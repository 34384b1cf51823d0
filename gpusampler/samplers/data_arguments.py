"""The arguments of `DataSampler`, checked against each other and turned into an order."""

from __future__ import annotations

import functools
import warnings
from typing import Any, NamedTuple

from gpusampler import checks
from gpusampler.blend.source import SHUFFLED, SourceOrder
from gpusampler.blend.stream import BlendStream
from gpusampler.items.grouped import Grouped
from gpusampler.items.rule import Rule, TokenBudget
from gpusampler.misuse import DatasetLengths
from gpusampler.runtime.global_batch import GlobalBatch
from gpusampler.runtime.ranks import Ranks
from gpusampler.runtime.timeline import Reading, Timeline
from gpusampler.samplers.metrics import wrong_units
from gpusampler.samplers.source import Source
from gpusampler.samplers.weights import weights_row
from gpusampler.schedules import Change, Discrete, Root, by_name, is_fixed
from gpusampler.streams.base import MAX_SAMPLES

MAX_SOURCES = 1_000_000
_LOW_FILL = 0.9


class SourceList(NamedTuple):
    """There may be a million sources, so only those that are more than a size to shuffle are `detailed`."""

    names: list[str]
    sizes: list[int]
    detailed: dict[int, Source]
    datasets: DatasetLengths


def source_list(sources: Any, rule: Rule | None) -> SourceList:
    named = by_name("sources", sources)
    if named is None:
        if _is_flat_array(sources):
            raise TypeError(
                "sources must not be a flat array, which could be sizes or one dataset; pass a list of "
                "sizes, or Source(array)"
            )
        if isinstance(sources, list | tuple) and any(map(_is_flat_array, sources)):
            raise TypeError(
                "sources must not be a list of flat arrays, which could be one dataset or several; pass "
                "Source(list), or a Source of each array"
            )
        named = dict(enumerate(sources if isinstance(sources, list | tuple) else [sources]))
    if not 1 <= len(named) <= MAX_SOURCES:
        raise ValueError(f"the number of sources must be from 1 to {MAX_SOURCES:,}; found {len(named):,}")
    found = SourceList(list(map(str, named)), [], {}, DatasetLengths())
    if len(set(found.names)) < len(named):
        raise ValueError(f"the names of sources must differ as text; found {list(named)[:10]}")
    for number, each in enumerate(named.values()):
        if type(each) is int and each >= 0 and not rule:
            found.sizes.append(each)
            continue
        source = each if isinstance(each, Source) else Source(each)
        found.sizes.append(source._size)
        if source._dataset is not None:
            found.datasets.datasets.append((source._dataset, source._size))
        if rule or source._arrays or source._metrics or source._style != SHUFFLED:
            found.detailed[number] = source
    checks.integer("the sum of the sources' sizes", sum(found.sizes), 1, MAX_SAMPLES)
    return found


def _is_flat_array(value: Any) -> bool:
    return type(value) is not int and getattr(value, "ndim", 0) == 1


def source_order(source: Source, name: str, rule: Rule | None) -> SourceOrder:
    order, must = source._order(name), f"under {type(rule).__name__}, source {name!r} must have"
    if rule and order.style != SHUFFLED:
        raise ValueError(f"{must} shuffle=True, since the rule chooses the neighbours of each sample")
    if isinstance(rule, TokenBudget) and order.size and not order.lengths:
        raise ValueError(f"{must} lengths; pass Source(data, lengths=...)")
    if isinstance(rule, Grouped) and order.metrics:
        raise ValueError(f"{must} no metrics, since small clusters would be mostly filler")
    if order.labels and not isinstance(rule, Grouped):
        warnings.warn(f"the labels of source {name!r} have no effect without Grouped", stacklevel=4)
        return order._replace(labels=None)
    return order


def weight_changes(weights: Any, sources: SourceList) -> list[Change]:
    """Return the changes of the weights; none if they are to follow the sizes."""
    if weights is None:
        return []
    if callable(weights) and (isinstance(weights, Root) or not is_fixed(weights)):
        raise TypeError(
            f"weights must be a list, a dict or a Discrete of those; found {type(weights).__name__}. If they "
            "depend on the step alone, use Discrete.from_function. To react to training, change them with "
            "continue_from, or use MixtureSampler"
        )
    row = functools.partial(_row, sources.names, sources.sizes)
    return Timeline(
        [weights if callable(weights) else Discrete._constant(weights)], len(sources.names), row
    ).changes


def _row(names: list[str], sizes: list[int], step: int, results: list[Any]) -> Reading:
    named = by_name("weights", results[0], names)
    return weights_row(
        step, results[0] if named is None else {str(k): v for k, v in named.items()}, names, sizes
    )


def batch_changes(
    batch_size: Any, repeats: int, accumulation: int, ranks: Ranks
) -> list[tuple[int, GlobalBatch]]:
    """Return each step at which the global batch changes, and what to. Under a rule, it counts rows."""
    changes: Any = [(0, batch_size)]
    if isinstance(batch_size, Rule):
        if repeats > 1:
            raise ValueError(f"repeats must be 1 under {type(batch_size).__name__}; found {repeats}")
        changes = [(0, batch_size._rows_a_batch)]
    elif is_fixed(batch_size):
        changes = batch_size._changes()
    elif callable(batch_size):
        raise TypeError(
            "batch_size must be an int, a Discrete of ints, or a rule such as Packed(4096); found "
            f"{batch_size!r}"
        )
    batches = [(step, GlobalBatch.of(size, accumulation, ranks)) for step, size in changes]
    for step, batch in batches:
        if batch.size % repeats:
            raise ValueError(
                "the global batch, batch_size * world_size * grad_accum_steps, must be a multiple of "
                f"repeats ({repeats}); found {batch.size}{f' at step {step}' if step else ''}"
            )
    return batches


def doubts(sources: SourceList, stream: BlendStream) -> list[str]:
    """Return what is valid about a built stream, but probably not what was meant."""
    found = [
        f"metric {key!r} of source {sources.names[number]!r} {doubt}"
        for number, source in sources.detailed.items()
        for (key, metric), largest in zip(
            source._metrics.items(), stream.sources[number].largest, strict=False
        )
        if (doubt := wrong_units(metric, largest))
    ]
    return [*found, *_low_fill(stream)]


def _low_fill(stream: BlendStream) -> list[str]:
    """Judge the rows of the first lap, in which a curriculum packs each cluster alone."""
    rule = stream.rule
    if not isinstance(rule, TokenBudget):
        return []
    pools = [members.pool_at(stream.schedule.events[-1]) for members in stream.schedule.members]
    room = [pool.items * rule.max_tokens - pool.tokens for pool in pools]
    tokens = sum(pool.tokens for pool in pools)
    if tokens >= _LOW_FILL * (tokens + sum(room)):
        return []
    worst = room.index(max(room))
    pool, members = pools[worst], stream.schedule.members[worst]
    whole, clusters = members.everything, len(members.steps)
    if pool.samples > _LOW_FILL * pool.items * rule._most_samples:
        why = f"max_samples stops most batches at {rule._most_samples} samples; raise it"
    elif clusters > 1 and whole.tokens >= _LOW_FILL * whole.lap_items * rule.max_tokens:
        why = f"its curriculum cuts it into {clusters} clusters, each planned alone; try a larger increment"
    elif pool.items < 50:
        why = f"it has tokens for only {pool.tokens / rule.max_tokens:.1f} batches; try a lower max_tokens"
    else:
        why = "too few of its longer samples fit a batch; try a higher max_tokens"
    return [
        f"batches fill only {tokens / (tokens + sum(room)):.0%} of max_tokens, mostly from source "
        f"{stream.names[worst]!r}: {why}"
    ]
