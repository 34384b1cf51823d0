"""Small runs of every sampler, whose indices `known_answers.txt` pins for every backend and release."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from gpusampler.backends.base import Array
from gpusampler.items.grouped import Grouped
from gpusampler.items.packed import Packed
from gpusampler.items.padded import Padded
from gpusampler.samplers.curriculum import CurriculumSampler
from gpusampler.samplers.data import DataSampler
from gpusampler.samplers.embed import embed_shuffle
from gpusampler.samplers.index import DistributedDeterministicSampler, DistributedRandomSampler
from gpusampler.samplers.metrics import Metric
from gpusampler.samplers.mixture import MixtureSampler
from gpusampler.samplers.priority import PrioritySampler
from gpusampler.samplers.rate import RateSampler
from gpusampler.samplers.source import Blocks, Source
from gpusampler.schedules import Discrete, Linear, Root
from gpusampler.tokens.pieces import Pieces
from gpusampler.tokens.windows import Windows

_N = 3001
_SEED = 0xFEDCBA9876543210


def _ints(modulus: int, n: int = _N) -> Array:
    """Return scattered ints below `modulus`, by a formula that no NumPy release can change."""
    return (np.arange(n, dtype=np.int64) ** 2 * 7919 + 13) % 1_000_003 % modulus


def _shuffle(n: int, epoch: int = 0, **options: Any) -> Iterable[int]:
    sampler = DistributedRandomSampler(n, **{"rank": 0, "world_size": 1, **options})
    sampler.set_epoch(epoch)
    return itertools.chain(itertools.islice(sampler, 600), sampler.indices(-100).tolist())


def _batches(sampler: Any, step: int = 0) -> Iterable[int]:
    sampler.seek(step)
    epochs = itertools.chain.from_iterable(itertools.repeat(sampler))
    return itertools.chain.from_iterable(itertools.islice(epochs, 90))


def _curriculum(schedule: Any, by: str = "value", step: int = 0, **options: Any) -> Iterable[int]:
    metrics = {"length": Metric(_ints(64), schedule, by=by)}
    if options.pop("rarity", False):
        rarity = (_ints(9973) / 128 - 30).astype(np.float32)
        metrics["rarity"] = Metric(rarity, Root(-12.5, 50.0, 60))
    options = {"batch_size": 24, "rank": 1, "world_size": 3, "seed": _SEED, **options}
    return _batches(CurriculumSampler(metrics, **options), step)


def _mixture(sizes: list[int], weights: Any, step: int = 0, **options: Any) -> Iterable[int]:
    return _batches(
        MixtureSampler(sizes, weights, batch_size=16, rank=0, world_size=2, seed=5, **options), step
    )


def _priority() -> Iterable[int]:
    sampler = PrioritySampler(_ints(1000) / 8, batch_size=40, rank=0, world_size=1, seed=_SEED)
    for step in range(12):
        batch = sampler.sample()
        yield from batch.tolist()
        sampler.update(batch, np.ldexp(_ints(97 + step, 40).astype(np.float32), step))
        yield from sampler.probabilities(batch[:2]).cpu().numpy().view(np.int64).tolist()


def _rated(n: int, **options: Any) -> Iterable[int]:
    sampler = RateSampler(
        n, rates=_ints(23, n) / 10, batch_size=24, rank=0, world_size=1, seed=_SEED, **options
    )
    for step, batch in enumerate(
        itertools.islice(itertools.chain.from_iterable(itertools.repeat(sampler)), 60)
    ):
        yield from batch
        yield from sampler.rates(batch).cpu().numpy().view(np.int32).tolist()
        sampler.update(batch, _ints(11 + step, 24) / (3 + step))


def _spread_weights() -> Array:
    """Return weights that grow by 2^10 with each unit of length, so that early pools are faint."""
    weights: Array = np.ldexp(_ints(50).astype(np.float64), (10 * _ints(64) - 400).astype(np.int32))
    return weights


def _labels() -> Iterable[int]:
    return _batches(MixtureSampler.from_labels(_ints(50) // 7 - 2, batch_size=50, rank=0, world_size=1))


class _Quiet(DataSampler):
    _warns = False


def _blend(sources: Any, weights: Any = None, **options: Any) -> DataSampler:
    options = {"batch_size": 12, "rank": 1, "world_size": 2, "grad_accum_steps": 2, "seed": _SEED, **options}
    return _Quiet(sources, weights, **options)


def _corpora(grown: int = 0, exclude: int = 7) -> dict[str, Source]:
    loss = Metric(_ints(64), Linear(5, 100, 30, increment=5), by="percentile")
    return {
        "web": Source(_N, metrics=loss, exclude=range(0, _N, exclude)),
        "log": Source(90, ids=np.arange(70) * 37 % 90, shuffle=False),
        "shards": Source(503 + grown, shuffle=Blocks(20, 3)),
    }


def _taken_over() -> Iterable[int]:
    old = _blend(_corpora(), [5, 1, 2])
    new = _blend(
        {**_corpora(40, 11), "code": 300}, Discrete([[1, 1, 1, 1], [3, 0, 1, 2]], [25]), batch_size=10
    )
    return _batches(new.continue_from(old, step=14, skip=2), 14)


def _texts(rule: Packed | Padded, step: int = 0, n: int = _N) -> DataSampler:
    lengths = 1 + _ints(400, n) ** 2 // 400
    curriculum = Source(_N, lengths=lengths[:_N], metrics=Metric(_ints(64), Discrete([20, 45, 63], [3, 9])))
    sampler = _blend([curriculum, Source(n, lengths=lengths)], [2, 1], batch_size=rule)
    sampler.seek(step)
    return sampler


def _packed_taken_over() -> Iterable[int]:
    grown = _texts(Packed(4096), n=_N + 500).continue_from(_texts(Packed(4096), 5).state_dict())
    return itertools.chain(
        _batches(grown, 5), _batches(_texts(Padded(4096), n=_N + 500).continue_from(grown, 12), 12)
    )


def _distinct(labels: Array, **options: bool) -> Iterable[int]:
    rule = Grouped(2, 5, distinct=True, **options)
    return _batches(_blend([Source(len(labels), labels=labels), 37], [3, 1], batch_size=rule))


def _buckets() -> Iterable[int]:
    shapes = Source(500, labels=np.column_stack([_ints(2, 500), _ints(3, 500)]))
    sizes = {(height, width): 2 + 2 * height + 4 * width for height in range(2) for width in range(3)}
    return _batches(_blend(shapes, batch_size=Grouped(sizes), split_batches=True))


def _measured(rule: int | Packed | Padded, unit: float = 1, **options: Any) -> Iterable[int]:
    lengths = (1 + _ints(400, 403) ** 2 // 400) * unit
    sources = [Source(300, lengths=lengths[:300]), Source(103, lengths=lengths[300:])]
    return _batches(_blend(sources, batch_size=rule, **options))


def _recut() -> Iterable[int]:
    documents = [[0] * length for length in 1 + _ints(50, 90)]
    old = _blend([Pieces(documents, 16), Windows(documents, 9, overlap=1)], batch_size=Packed(32))
    new = _blend([Pieces(documents, 20), Windows(documents, 12)], batch_size=2)
    return _batches(new.continue_from(old, 11), 11)


CASES: dict[str, Callable[[], Iterable[int]]] = {
    "in_order": lambda: DistributedDeterministicSampler(90, rank=2, world_size=3),
    "shuffle_7": lambda: _shuffle(7),
    "shuffle_1000": lambda: _shuffle(1000, epoch=3, seed=_SEED, rank=2, world_size=3),
    "shuffle_10^12": lambda: _shuffle(10**12, seed=1, rank=5, world_size=8),
    "shuffle_2^60": lambda: _shuffle(2**60, epoch=2**40),
    "embed_shuffle": lambda: embed_shuffle(
        DistributedRandomSampler(50, rank=0, world_size=1, seed=9), epoch=2
    ),
    "weighted": lambda: _shuffle(_N, epoch=1, weights=_ints(1000), num_draws=2**40, seed=_SEED),
    "weighted_subnormal": lambda: _shuffle(_N, weights=_ints(1000).astype(np.int32).view(np.float32)),
    "curriculum_value": lambda: _curriculum(Linear(0, 63, 70)),
    "curriculum_percentile": lambda: _curriculum(Root(0.1, 100, 80), "percentile"),
    "curriculum_two_metrics": lambda: _curriculum(Linear(5, 100, 50), "percentile", rarity=True),
    "curriculum_falling": lambda: _curriculum(Discrete([20, 40, 10, 30, 63], [9, 20, 33, 50]), rarity=True),
    "curriculum_feedback": lambda: _curriculum(
        lambda step: (8, 30, 12, 50)[min(step // 7, 3)], grad_accum_steps=3
    ),
    "curriculum_unseen_first": lambda: _curriculum(Discrete([1, 20, 30, 63], [5, 9, 42]), unseen_first=True),
    "curriculum_weighted": lambda: _curriculum(Linear(2, 63, 40), weights=_ints(50)),
    "curriculum_faint_weights": lambda: _curriculum(
        Linear(2, 63, 40, increment=15), weights=_spread_weights()
    ),
    "curriculum_far_step": lambda: _curriculum(
        Linear(0, 63, 10**9, increment=9), step=10**10, steps_per_epoch=50
    ),
    "mixture": lambda: _mixture([5, 0, 300, 10**12], [0.25, 0, 0.5, 1e-3], step=10**9, steps_per_epoch=40),
    "mixture_temperature": lambda: _mixture([10, 200, 3000], None, temperature=3),
    "mixture_scheduled": lambda: _mixture([10, 200, 900], Discrete([[1, 0, 2], [3, 3, 1]], [25])),
    "mixture_feedback": lambda: _mixture(
        [10, 200, 900], lambda step: [1, 5, step // 40], step=50, steps_per_epoch=13
    ),
    "mixture_blocks": lambda: _mixture([900, 10**9], [1, 2], step=10**7 + 90),
    "mixture_labels": _labels,
    "priority": _priority,
    "weighted_shuffle": lambda: _shuffle(
        _N, epoch=2, weights=_spread_weights(), replacement=False, num_draws=2500, seed=_SEED
    ),
    "data": lambda: _batches(_blend(_corpora(), Discrete([[5, 1, 2], [1, 0, 0.3], [2, 2, 1]], [11, 29]))),
    "data_ramp": lambda: _batches(
        _blend([10, 200, 900], temperature=2, batch_size=Discrete([3, 9], [20]), repeats=3)
    ),
    "data_far_step": lambda: _batches(_blend([7, 10**12], [1, 1e-3]), step=10**12),
    "data_taken_over": _taken_over,
    "packed": lambda: _batches(_texts(Packed(4096, max_samples=60))),
    "packed_best_fit": lambda: _batches(_blend(Source(_N, lengths=150 + _ints(350)), batch_size=Packed(999))),
    "packed_later_lap": lambda: _batches(_texts(Packed(4096)), step=10**6),
    "packed_taken_over": _packed_taken_over,
    "padded": lambda: _batches(_texts(Padded(3000, multiple_of=2))),
    "grouped": lambda: _batches(
        _blend([Source(_N, labels=_ints(700)), 50], [3, 1], batch_size=Grouped(4, 3))
    ),
    "rates": lambda: _rated(300, lag=3),
    "rates_short_laps": lambda: _rated(7, repeats=3, grad_accum_steps=2, lag=1),
    "distinct": lambda: _distinct(_ints(40, 700) ** 3 // 1000),
    "distinct_equal_labels": lambda: _distinct(_ints(90, 500), equal_labels=True),
    "split_buckets": _buckets,
    "packed_full_rows": lambda: _measured(Packed(700, max_samples=4)),
    "packed_rows": lambda: _measured(Packed(600, rows=Discrete([1, 3], [5]), mix_lengths=True)),
    "padded_seconds": lambda: _measured(Padded(30.5), 1 / 16),
    "exact_epochs": lambda: _measured(7, exact_epochs=True),
    "exact_epochs_packed": lambda: _measured(Packed(3000), exact_epochs=True, grad_accum_steps=8),
    "balance": lambda: _measured(3, balance=1),
    "balance_packed": lambda: _measured(Packed(900, rows=2), balance=3),
    "balance_exact_padded": lambda: _measured(Padded(1500, multiple_of=8), balance=4, exact_epochs=True),
    "recut": _recut,
}


def answer(name: str) -> str:
    """Return a case's line in the file: its first indices, and a hash of them all as int64."""
    indices = np.array(list(CASES[name]()), "<i8")
    return f"{name} {hashlib.sha256(indices.tobytes()).hexdigest()[:32]} {' '.join(map(str, indices[:6]))}"


def known_answers() -> dict[str, str]:
    lines = Path(__file__).with_name("known_answers.txt").read_text(encoding="ascii").splitlines()
    return {line.split()[0]: line for line in lines if not line.startswith("#")}


def failures() -> list[str]:
    """Return the cases that the backend now in use gets wrong."""
    known = known_answers()
    return [name for name in CASES if answer(name) != known[name]]
