"""The arguments of `DataSampler`, checked against each other and turned into an order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpusampler import checks
from gpusampler.backends import signatures as sig
from gpusampler.blend.stream import BlendOrder
from gpusampler.checks import Number
from gpusampler.deals.balanced import Balanced
from gpusampler.deals.rotated import Deal
from gpusampler.deals.split import Split
from gpusampler.deals.spread import Spread
from gpusampler.items.base import Rule
from gpusampler.items.samples import Counted
from gpusampler.misuse import DatasetLengths
from gpusampler.runtime.global_batch import GlobalBatch
from gpusampler.runtime.ranks import Ranks
from gpusampler.runtime.timeline import Reading, Timeline
from gpusampler.samplers.metrics import describe
from gpusampler.samplers.source import Source
from gpusampler.samplers.weights import weights_row
from gpusampler.schedules import Change, Discrete, Root, abridged, by_name, is_fixed
from gpusampler.streams.base import MAX_SAMPLES

MAX_SOURCES = 1_000_000
_MAX_STRETCH = 2**26
_CLASHES = {
    "exact_epochs": {
        "weights": "they would show some sources more often than others",
        "temperature": "it would show some sources more often than others",
        "metrics": "a curriculum shows some samples more often than others",
        "repeats": "each sample comes once",
        "a ramp": "batch_size and rows must give all epochs equally many steps",
        "split_batches": "a short batch may not split",
        "steps_per_epoch": "the data decides where an epoch ends",
    },
    "balance": {"repeats": "it would part a sample's repeats", "shuffle=False": "it changes the order"},
}


class SourceList(NamedTuple):
    """There may be a million sources, so only those that are more than a size to shuffle are `detailed`."""

    names: list[str]
    sizes: list[int]
    detailed: dict[int, Source]
    datasets: DatasetLengths


class Options(NamedTuple):
    """What a sampler keeps of its arguments. `used` names those of `_CLASHES` that are not the default."""

    rule: Rule
    used: frozenset[str]
    step_items: Sequence[tuple[int, int]]
    shared: dict[str, Any]
    """What all ranks must have in common, beyond what a state checks. Its weights are not yet text."""

    def objection(self, option: str) -> str | None:
        """Return why an option cannot go with the others, if so."""
        if option in self.rule._refuses:
            return f"{option} must be left out under {self.rule._name}"
        for other, why in _CLASHES.get(option, {}).items():
            if other in self.used:
                return f"{option} cannot go with {other}, since {why}; leave one of them out"
        return None


def check(
    sources: SourceList,
    weights: Any,
    rule: Rule,
    ranks: Ranks,
    *,
    temperature: Number,
    repeats: int,
    grad_accum_steps: int,
    steps_per_epoch: int | None,
    split_batches: bool,
    exact_epochs: bool,
    balance: int | None,
) -> tuple[BlendOrder, Deal, Options]:
    orders = {number: source._order(sources.names[number]) for number, source in sources.detailed.items()}
    repeats, temperature = checks.integer("repeats", repeats, 1), checks.positive("temperature", temperature)
    balance = None if balance is None else checks.integer("balance", balance, 1)
    given = {
        "weights": weights is not None,
        "temperature": temperature != 1,
        "metrics": any(order.metrics for order in orders.values()),
        "shuffle=False": any(order.shuffle.style == sig.IN_ORDER for order in orders.values()),
        "repeats": repeats > 1,
        "a ramp": callable(rule._items_a_batch),
        "steps_per_epoch": steps_per_epoch is not None,
        "split_batches": (split := checks.flag("split_batches", split_batches)),
        "exact_epochs": (exact := checks.flag("exact_epochs", exact_epochs)),
        "balance": balance,
    }
    options = Options(rule, frozenset(filter(given.get, given)), step_items=(), shared={})
    for why in filter(None, map(options.objection, sorted(options.used))):
        raise ValueError(why)
    changes = _weight_changes(weights, sources)
    deal, step_items = layout(rule, repeats, grad_accum_steps, ranks, split=split)
    order = BlendOrder(
        sources.names, sources.sizes, orders, changes, temperature, step_items, repeats, rule, exact
    )
    if balance:
        deal, order = Balanced(deal.world_size, deal.accumulation, balance), _in_stretches(order, balance)
    if exact:
        deal = Spread(deal.world_size, deal.accumulation, deal)
    metrics = [
        (i, describe(*each)) for i, source in sources.detailed.items() for each in source._metrics.items()
    ]
    shared = {
        "weights": changes,
        "temperature": float(temperature),
        "batch_size": abridged(str([deal.accumulation, step_items])),
        "shuffle": abridged(
            str([(i, each.shuffle.order) for i, each in orders.items() if each.shuffle.style])
        ),
        "metrics and their schedules": abridged(str(metrics)),
        **{name: given[name] for name in ("split_batches", "exact_epochs", "balance")},
    }
    return order, deal, options._replace(step_items=step_items, shared=shared)


def source_list(sources: Any, rule: Rule) -> SourceList:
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
    counted = isinstance(rule, Counted)
    for number, each in enumerate(named.values()):
        if type(each) is int and each >= 0 and counted:
            found.sizes.append(each)
            continue
        source = each if isinstance(each, Source) else Source(each)
        found.sizes.append(source._size)
        if source._dataset is not None:
            found.datasets.datasets.append((source._dataset, source._size))
        if not (counted and source._is_plain()):
            found.detailed[number] = source
    checks.integer("the sum of the sources' sizes", sum(found.sizes), 1, MAX_SAMPLES)
    return found


def _is_flat_array(value: Any) -> bool:
    return type(value) is not int and getattr(value, "ndim", 0) == 1


def rule_of(batch_size: Any) -> Rule:
    if callable(batch_size) and not is_fixed(batch_size):
        raise TypeError(
            "batch_size must be an int, a Discrete of ints, or a rule such as Packed(4096); found "
            f"{batch_size!r}"
        )
    return batch_size if isinstance(batch_size, Rule) else Counted(batch_size)


def _weight_changes(weights: Any, sources: SourceList) -> list[Change]:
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


def layout(
    rule: Rule, repeats: int, accumulation: int, ranks: Ranks, *, split: bool
) -> tuple[Deal, list[tuple[int, int]]]:
    """Return the deal, and each step at which the items in a step change, with their number."""
    given, shared = rule._items_a_batch, ranks.world_size if split else 1
    changes: list[Any] = list(given._changes()) if is_fixed(given) else [(0, given)]
    step_items, kind = [], Deal
    for step, size in changes:
        batch = GlobalBatch.of(size, accumulation, Ranks(0, ranks.world_size // shared))
        size, at = batch.batch_size, f" at step {step}" if step else ""
        if uneven := [size * each for each in sorted(rule._samples_an_item) if size * each % shared]:
            raise ValueError(
                f"with split_batches, a batch must split evenly among the {shared} ranks; found a "
                f"batch_size of {uneven[0]}{at}"
            )
        step_items.append((step, batch.drawn(repeats, at)))
        kind = Split if size % shared else kind  # Whole items are shared out as they always are.
    return kind(ranks.world_size, batch.accumulation), step_items


def _in_stretches(order: BlendOrder, steps: int) -> BlendOrder:
    """Check an order for `balance`, and return it with its curricula read where stretches begin."""
    most = max(items for _, items in order.step_items)
    checks.integer("balance times the items in a step", steps * most, 1, _MAX_STRETCH)
    for number, (name, size) in enumerate(zip(order.names, order.sizes, strict=True)):
        if size and (number not in order.detailed or order.detailed[number].lengths is None):
            raise ValueError(
                f"under balance, source {name!r} must have lengths; pass Source(data, lengths=...)"
            )
    for what, changes in (("weights", order.weights), ("batch_size", order.step_items)):
        for step, _ in changes:
            if within := step % steps:
                raise ValueError(
                    f"under balance={steps}, {what} must change where a stretch ends; found step {step}, "
                    f"inside the one from step {step - within} to step {step - within + steps}. Change it "
                    "at one of those"
                )
    later = {
        number: each._replace(changes=list({step + -step % steps: row for step, row in each.changes}.items()))
        for number, each in order.detailed.items()
    }
    return dataclasses.replace(order, detailed=later)
