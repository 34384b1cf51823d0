"""`DataSampler`: blends of curricula, in batches of any rule, that can be changed in mid-run."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from gpusampler import checks
from gpusampler.blend import reports, resume, takeover
from gpusampler.blend import state as data_state
from gpusampler.blend.forecast import Forecast, forecast
from gpusampler.blend.stream import BlendOrder, BlendStream
from gpusampler.checks import Number
from gpusampler.items.grouped import Grouped
from gpusampler.items.rule import Rule
from gpusampler.runtime import state as states
from gpusampler.runtime.control import Control
from gpusampler.runtime.cursor import Place
from gpusampler.runtime.global_batch import GlobalBatch
from gpusampler.runtime.placement import Device, Placement
from gpusampler.runtime.ranks import Ranks
from gpusampler.runtime.readahead import Block, Items, read_ahead
from gpusampler.runtime.stepped import SteppedSampler
from gpusampler.samplers import data_arguments as arguments
from gpusampler.schedules import Discrete, abridged
from gpusampler.streams.base import MAX_POSITION


class DataSampler(SteppedSampler):
    """Batches that blend sources, for a `Loader` or `DataLoader(batch_sampler=...)`.

    Indices address the `ConcatDataset` of the sources. Every batch meets the blend, no sample comes again
    until its source's whole pool has come, and no batch depends on what a schedule does later.

    Args:
        sources: A `Source`, or a list or a dict of them. A dataset or a size stands for `Source(it)`.
        weights: A list, a dict or a Series by name, or a `Discrete` of those; by default the sources' sizes.
            Under a token budget they are shares of tokens. A zero pauses a source.
        batch_size: The samples in one rank's batch, a `Discrete` of such numbers, or a rule: `Packed`,
            `Padded` or `Grouped`.
        temperature: Shares are `weights ** (1 / temperature)`, normalised. Above 1 evens them out.
        repeats: Give each drawn sample this many times in a row in the global batch.
        grad_accum_steps: The batches that a rank takes in one step.
        steps_per_epoch: Where passes end, and nothing else. By default an epoch is as long as all the
            sources.
        rank, world_size, group: Both numbers, or the data-parallel group. By default they come from
            `torch.distributed`, or else from `RANK` and `WORLD_SIZE`.
        seed: From 0 to 2^64 - 1, and equal on all ranks.
        device: Where to draw. By default a CUDA input's device, or else a GPU if there is one.
    """

    _kind = "data"
    _placement: Placement[BlendStream]

    def __init__(
        self,
        sources: Any,
        weights: Any = None,
        *,
        batch_size: int | Discrete | Rule,
        temperature: Number = 1.0,
        repeats: int = 1,
        grad_accum_steps: int = 1,
        steps_per_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        seed: int = 0,
        device: Device = None,
    ) -> None:
        rule = self._rule = batch_size if isinstance(batch_size, Rule) else None
        listed, ranks = arguments.source_list(sources, rule), Ranks.find(rank, world_size, group)
        repeats = self._repeats = checks.integer("repeats", repeats, 1)
        batches = arguments.batch_changes(batch_size, repeats, grad_accum_steps, ranks)
        order = BlendOrder(
            listed.names,
            listed.sizes,
            {i: arguments.source_order(each, listed.names[i], rule) for i, each in listed.detailed.items()},
            arguments.weight_changes(weights, listed),
            checks.positive("temperature", temperature),
            [(step, batch.size // repeats) for step, batch in batches],
            repeats,
            rule,
        )
        self._placement = Placement(device, order)
        self._token_budget, self._pads = getattr(rule, "max_tokens", None), hasattr(rule, "multiple_of")
        self._source_names = listed.names
        self._dataset_lengths = listed.datasets
        self._curricula = {
            i: (list(s._metrics), s._timeline) for i, s in listed.detailed.items() if s._timeline
        }
        self._batch, self._ramps = batches[0][1], len(batches) > 1
        self._future = order.weights, float(order.temperature), order.step_items
        with self._placement.using(first_use=False) as stream:
            self._n, self._start = stream.bases[-1], stream.origin
            self._source_sizes = stream.sizes
            self._digests = [source.digest for source in stream.sources]
            pools = [members.everything for members in stream.schedule.members]
            doubts = arguments.doubts(listed, stream)
        self._taken_over: resume.TakenOver | None = None
        self._samples_an_item = max(-(-pool.shown // (pool.lap_items or 1)) for pool in pools) if rule else 1
        steps = self._batch.steps_per_epoch(
            steps_per_epoch, repeats * sum([pool.lap_items for pool in pools])
        )
        super().__init__(ranks, seed, steps, self._batch.accumulation, 1)
        self._last_epoch = max(0, MAX_POSITION // (steps * max(batch.size for _, batch in batches)) - 1)
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=2)

    @property
    def batch_size(self) -> int | None:
        """The samples in one rank's batch, or None if that varies."""
        if isinstance(self._rule, Grouped):
            return self._rule.size * self._rule.groups
        return None if self._rule or self._ramps else self._batch.batch_size

    def seek(self, step: int) -> None:
        """Go to a step, counted from 0 across epochs. Nothing before it is drawn."""
        self._seek(self._reachable("step", step))

    def continue_from(self, old: Any, step: int | None = None, skip: int = 0) -> DataSampler:
        """Take over a run from another `DataSampler`, whatever differs between the two, and return this one.

        The seed and the step count carry on, and no sample that a source's lap has seen comes again in it.

        Args:
            old: A `DataSampler` with the run's global batch, a `Loader` over one, or a state. A state is not
                enough where a source's samples or their grouping have changed.
            step: Where to take over; by default where `old` is.
            skip: Count as seen what `old` would give in this many more steps, with its schedules held at
                `step`. The step count does not move.
        """
        skip = checks.integer("skip", skip, 0)
        with contextlib.ExitStack() as lent:
            if isinstance(old, Mapping):
                saved, old_stream = resume.read(old), None
            else:
                source, place = _sampler_and_place(old)
                old_stream = lent.enter_context(source._using(first_use=False))
                saved = source._saved(old_stream, place, step)
            resume.check_step(saved, step)
            stream = lent.enter_context(self._using(first_use=False))
            self._reachable("step", saved.ledger.step, 0)
            start = resume.take_over(stream, saved, skip, old_stream)
            self._start = stream.start_from(start)
            self._taken_over = resume.TakenOver(resume.fingerprint(saved), self._start)
        self._cursor.load(self._place_of(saved.seed, saved.ledger.step, 0), False)
        return self

    def batch_at(self, step: int) -> Tensor:
        """Return a step's whole global batch, as int64 on the device: each micro-batch in rank order."""
        step, seed = self._reachable("step", step), self.seed
        with self._using() as stream:
            indices = stream.backend.hand_over(stream.steps(seed, step, 1)[0])
        return indices()

    def steps_of(self, index: int, stop: int) -> list[int]:
        """Return the steps before `stop` that show a sample, back to the earliest that can be reached."""
        index, stop = checks.integer("index", index, 0, self._n - 1), self._reachable("stop", stop, beyond=1)
        seed, step, found = self.seed, self._start.ledger.step, []
        while step < stop:
            with self._using() as stream:
                step, steps = reports.search(stream, seed, index, step, stop, self._samples_an_item)
            found += steps
        return found

    def stats(self, step: int) -> dict[str, float]:
        """Return a step's figures for a logger, without any collective.

        `"samples"` and, if all sources have lengths, `"tokens"` are those of its global batch. For each
        source there are `"name/drawn"`, the samples drawn before this step; `"name/laps"`; `"name/pool"`, the
        samples admitted; and each metric's difficulty.
        """
        step, seed = self._reachable("step", step), self.seed
        with self._using() as stream:
            found = reports.step_totals(stream, seed, step)
            for source, name in enumerate(stream.names):
                figures = reports.source_figures(stream, seed, source, step)
                if source in self._curricula:
                    metrics, timeline = self._curricula[source]
                    figures.update(zip(metrics, timeline.at(step), strict=True))
                found.update({f"{name}/{key}": value for key, value in figures.items()})
        return {key: float(value) for key, value in found.items()}

    def _forecast(self, steps: int | None) -> Forecast:
        """Return the run from its earliest step up to `steps`, or to the end of its last change's epoch."""
        first, seed, (weights, _, step_items) = self._start.ledger.step, self.seed, self._future
        with self._using(first_use=False) as stream:
            if steps is None:
                last = max(first, stream.schedule.events[-1], step_items[-1][0])
                steps = (min(last // self._steps_per_epoch, self._last_epoch) + 1) * self._steps_per_epoch
            if (steps := self._reachable("steps", steps, 0, beyond=1)) <= first:
                raise ValueError(
                    f"steps must be above {first}, where this sampler starts, since it counts from the start "
                    f"of the whole run; found {steps}"
                )
            return forecast(stream, seed, first, steps, [step for step, _ in weights])

    @contextlib.contextmanager
    def _using(self, *, first_use: bool = True) -> Iterator[BlendStream]:
        """Lend the stream. One that a forked child has built anew is first brought to this run's start."""
        with self._placement.using(first_use=first_use) as stream:
            if stream.origin is not self._start:
                if [source.digest for source in stream.sources] != self._digests:
                    raise RuntimeError(
                        "a source's arrays changed after the sampler was built; pass it copies"
                    )
                if stream.origin != self._start:
                    stream.start_from(takeover.adopt(stream, self._start))
                self._start = stream.origin
            yield stream

    def _reachable(self, name: str, step: int, earliest: int | None = None, beyond: int = 0) -> int:
        step = checks.integer(name, step, 0, (self._last_epoch + 1) * self._steps_per_epoch - 1 + beyond)
        if step < (earliest := self._start.ledger.step if earliest is None else earliest):
            raise ValueError(
                f"{name} must be at least {earliest}, the earliest step that this sampler can reach since it "
                f"took over from another; found {step}"
            )
        return step

    def _place_of(self, seed: int, step: int, batches: int) -> Place:
        epoch, within = divmod(step, self._steps_per_epoch)
        return Place(seed, epoch, within * self._accumulation + batches)

    def _batches(self, start: Place, count: int, on_device: bool) -> Iterator[Items]:
        first = start.epoch * self._epoch_length + start.position
        return read_ahead(
            self._using, functools.partial(self._draw, start.seed, first, count), count, on_device=on_device
        )

    def _draw(
        self, seed: int, origin: int, count: int, stream: BlendStream, first: int, wanted: int
    ) -> Block:
        """Queue about `wanted` indices of the `count` batches from `origin` on, after the `first` few."""
        step, done = divmod(origin + first, self._accumulation)
        batch, stop = self._batch_of(stream, self._reachable("the step of a pass", step))
        size = batch.batch_size
        batches = min(
            max(wanted // (size * self._samples_an_item), 1),
            count - first,
            (stop - step) * batch.accumulation - done,
        )
        indices, ends = stream.indices(
            seed, stream.draw(seed, step, batch.rank_slice(done * batch.micro_batch), batches * size)
        )
        return Block(
            indices, size if ends is None else np.diff(ends[size - 1 :: size], prepend=0).tolist(), batches
        )

    def _batch_of(self, stream: BlendStream, step: int) -> tuple[GlobalBatch, int]:
        """Return a step's global batch, and the next step at which that changes."""
        items, stop = stream.schedule.sizes.at(step)
        return self._batch._replace(
            batch_size=items * self._repeats // (self.world_size * self._accumulation)
        ), stop

    def _config(self) -> dict[str, Any]:
        with self._using(first_use=False) as stream:
            sources = data_state.text(stream.described())
        return {
            "sources": sources,
            "rule": self._rule._identity() if self._rule else "",
            "repeats": self._repeats,
        }

    def _agreement(self) -> dict[str, Any]:
        curricula = [timeline.changes for _, timeline in self._curricula.values()]
        weights, temperature, step_items = self._future
        own = {
            "weights": abridged(str([(step, list(map(float, row))) for step, row in weights])),
            "temperature": temperature,
            "batch_size": abridged(str([self._accumulation, step_items])),
            "schedules": abridged(str(curricula)),
            "steps_per_epoch": self._steps_per_epoch,
            "continue_from": abridged(data_state.ledger_text(self._start.ledger)),
        }
        shared = super()._agreement()
        return {**shared, "sources": abridged(shared["sources"], 400), **own}

    def _saved(self, stream: BlendStream, place: Place, step: int | None = None) -> data_state.Saved:
        """Return what a state holds at a place or, if given, at the start of a step."""
        here, done = divmod(place.epoch * self._epoch_length + place.position, self._accumulation)
        here, done = self._reachable("step", here if step is None else step, beyond=1), done * (step is None)
        return resume.save(stream, place.seed, here, done, self._accumulation)

    def _state_at(self, place: Place, steered: bool) -> dict[str, Any]:
        with self._using(first_use=False) as stream:
            return data_state.write(super()._state_at(place, steered), self._saved(stream, place))

    def _restore(self, state: Mapping[str, Any]) -> tuple[Place, bool]:
        saved, steered = (
            resume.read(state),
            checks.flag("state['epochs_set']", states.field(state, "epochs_set")),
        )
        step, done = self._reachable("state['step']", saved.ledger.step, 0, beyond=1), 0
        with self._using(first_use=False) as stream:
            if self._taken_over and self._taken_over.fingerprint == resume.fingerprint(saved):
                self._start = self._taken_over.start
            else:
                batch = self._batch_of(stream, step)[0]
                start, done = resume.load(stream, state, saved, self._config(), batch, self._repeats)
                self._start = stream.start_from(start)
        place = self._place_of(saved.seed, step, done)
        if state["finished"] and place.epoch and not place.position:
            place = Place(saved.seed, place.epoch - 1, self._epoch_length)
        return place, steered


def _sampler_and_place(old: Any) -> tuple[DataSampler, Place]:
    """Return the sampler that `old` is or loads from, and where it or its training is."""
    sampler, place = old._sampler_and_place() if hasattr(old, "_sampler_and_place") else (old, None)
    if not isinstance(sampler, DataSampler):
        raise TypeError(
            f"old must be a DataSampler, a Loader over one, or its state; found {type(sampler).__name__}"
        )
    return sampler, place or Control(sampler).reached()
