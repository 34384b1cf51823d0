"""`DataSampler`: blends of curricula, in batches of any rule, that can be changed in mid-run."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpusampler import checks
from gpusampler.blend import resume, takeover
from gpusampler.blend import state as blend_state
from gpusampler.blend.ledger import Ledger
from gpusampler.blend.state import Saved
from gpusampler.blend.stream import BlendStream
from gpusampler.checks import Number
from gpusampler.deals.rotated import Seats
from gpusampler.items.base import Rule
from gpusampler.runtime import state as states
from gpusampler.runtime.control import Control
from gpusampler.runtime.cursor import Place
from gpusampler.runtime.global_batch import GlobalBatch
from gpusampler.runtime.placement import Device, Placement
from gpusampler.runtime.ranks import Ranks
from gpusampler.runtime.readahead import Block, Handful, read_ahead
from gpusampler.runtime.stepped import SteppedSampler
from gpusampler.samplers import data_arguments as arguments
from gpusampler.samplers import data_questions as questions
from gpusampler.samplers import data_warnings
from gpusampler.schedules import Discrete, abridged
from gpusampler.streams.base import MAX_POSITION


class _Start(NamedTuple):
    """Where a run begins. Its epoch e begins at step `e * steps_per_epoch + shift`."""

    ledger: Ledger
    shift: int = 0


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
        split_batches: `batch_size` is that of all ranks together, and each takes an equal slice.
        exact_epochs: Each epoch shows every kept sample once, and its last two steps share what is left.
        balance: Sort the items of each stretch of so many steps by cost, so that ranks finish together.
            With 1, every step keeps its samples.
        rank, world_size, group: Both numbers, or the data-parallel group. By default they come from
            `torch.distributed`, or else from `RANK` and `WORLD_SIZE`.
        seed: From 0 to 2^64 - 1, and equal on all ranks.
        device: Where to draw. By default a CUDA input's device, or else a GPU if there is one.
    """

    _kind = "data"
    _placement: Placement[BlendStream]
    _warns = True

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
        split_batches: bool = False,
        exact_epochs: bool = False,
        balance: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        seed: int = 0,
        device: Device = None,
    ) -> None:
        rule = arguments.rule_of(batch_size)
        listed, ranks = arguments.source_list(sources, rule), Ranks.find(rank, world_size, group)
        order, self._deal, self._options = arguments.check(
            listed,
            weights,
            rule,
            ranks,
            temperature=temperature,
            repeats=repeats,
            grad_accum_steps=grad_accum_steps,
            steps_per_epoch=steps_per_epoch,
            split_batches=split_batches,
            exact_epochs=exact_epochs,
            balance=balance,
        )
        self._placement, self._repeats = Placement(device, order), order.repeats
        self._source_names, self._source_sizes, self._dataset_lengths = (
            listed.names,
            listed.sizes,
            listed.datasets,
        )
        self._curricula = {
            i: (list(s._metrics), s._timeline) for i, s in listed.detailed.items() if s._timeline
        }
        self._taken_over: tuple[str, _Start] | None = None  # the old run's fingerprint, and what came of it
        first, most = order.step_items[0][1], max(items for _, items in order.step_items)
        with self._placement.using(first_use=False) as stream:
            self._n, self._start = stream.bases[-1], _Start(stream.history.start)
            self._digests, self._samples_an_item = [x.digest for x in stream.sources], stream.samples_an_item
            self._pads = stream.items.padded(np.ones(0)) is not None
            if stream.items.budget and stream.unit == 1:
                self._token_budget = stream.items.budget * most // self._deal.batches
            step_0 = GlobalBatch(first * order.repeats, accumulation=1, rank=0, world_size=1)
            steps = step_0.steps_per_epoch(steps_per_epoch, stream.all_items * order.repeats)
            found = list(data_warnings.about(stream, self._deal, listed, self._options, steps))
        super().__init__(ranks, seed, steps, self._deal.accumulation, 1)
        self._last_epoch = max(0, MAX_POSITION // (steps * order.repeats * most) - 1)
        self._told_of_filler = False
        self._warn(
            *found, *self._about_filler("exact_epochs" in self._options.used and self._warns and self._filler)
        )

    @property
    def batch_size(self) -> int | None:
        """The samples in one rank's batch, or None if that varies."""
        sizes, (first, *later) = self._options.rule._samples_an_item, self._options.step_items
        if len(sizes) != 1 or later or "exact_epochs" in self._options.used:
            return None
        return first[1] * self._repeats * min(sizes) // self._deal.batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. The epoch of a loaded state goes on where it stopped."""
        before = self.step
        super().set_epoch(epoch)
        if before == self._start.ledger.step:
            self._warn(*self._about_leaving_the_takeover())

    def seek(self, step: int) -> None:
        """Go to a step, counted from 0 across epochs. Nothing before it is drawn."""
        self._seek(self._reachable("step", step) - self._start.shift)

    def continue_from(self, old: Any, step: int | None = None, skip: int = 0) -> DataSampler:
        """Take over a run from another `DataSampler`, whatever differs between the two, and return this one.

        The seed and the step count carry on, and no sample that a source's lap has seen comes again in it.
        Where that cannot be, there is a warning.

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
                saved, old_stream = blend_state.read(old), None
            else:
                source, place = _sampler_and_place(old)
                old_stream = lent.enter_context(source._using(first_use=False))
                saved = source._saved(old_stream, place, step)
            resume.check_step(saved, step, skip)
            stream = lent.enter_context(self._using(first_use=False))
            step = self._reachable("step", saved.ledger.step, 0)
            started = resume.take_over(stream, saved, skip, old_stream)
            resume.check_span("new", self._deal.dealt(started, step), step)
            self._begin(stream, started, saved)
            self._taken_over = resume.fingerprint(saved), self._start
        self._cursor.load(self._place_of(saved.seed, step, 0), False)
        self._warn(*data_warnings.merged(started.warnings), *self._about_leaving_the_takeover())
        return self

    def batch_at(self, step: int) -> Tensor:
        """Return a step's whole global batch, as int64 on the device: each micro-batch in rank order."""
        step, seed = self._reachable("step", step), self.seed
        with self._using() as stream:
            indices = stream.backend.hand_over(self._deal.whole_steps(stream, seed, step, 1)[0])
        return indices()

    def steps_of(self, index: int, stop: int) -> list[int]:
        """Return the steps before `stop` that show a sample, back to the earliest that can be reached."""
        index, stop = checks.integer("index", index, 0, self._n - 1), self._reachable("stop", stop, beyond=1)
        seed, step, found = self.seed, self._start.ledger.step, []
        while step < stop:
            with self._using() as stream:
                step, steps = questions.search(
                    stream, self._deal, seed, index, step, stop, self._samples_an_item
                )
            found += steps
        return found

    def stats(self, step: int) -> dict[str, float]:
        """Return a step's figures for a logger, without any collective.

        `"samples"` and, if all sources have lengths, `"tokens"` are those of its global batch. For each
        source there are `"name/drawn"`, the samples drawn before this step; `"name/laps"`; `"name/pool"`, the
        samples admitted; `"name/tokens"`, its part of `"tokens"`; and each metric's difficulty.
        """
        step, seed = self._reachable("step", step), self.seed
        with self._using() as stream:
            found, sources = questions.figures(stream, self._deal, seed, step)
            read_at = self._deal.stretch(stream, step).start
        for source, (metrics, timeline) in self._curricula.items():
            sources[source].update(zip(metrics, timeline.at(read_at), strict=True))
        for name, figures in zip(self._source_names, sources, strict=True):
            found.update({f"{name}/{key}": value for key, value in figures.items()})
        return {key: float(value) for key, value in found.items()}

    def _warn(self, *messages: str) -> None:
        for message in messages if self._warns else ():
            warnings.warn(message, stacklevel=3)

    def _about_leaving_the_takeover(self) -> Iterator[str]:
        place, start = self._cursor.selected(), self._start.ledger.step
        if self._taken_over and (step := self._step_at(place)) != start:
            yield (
                f"set_epoch({place.epoch}) goes to step {step}, but this sampler took over at step {start}, "
                f"and its epochs have {self._steps_per_epoch} steps. To go on from there, count epochs on "
                "from sampler.epoch"
            )

    def _about_filler(self, filler: object) -> Iterator[str]:
        if filler and not self._told_of_filler:
            self._told_of_filler = True
            yield (
                "exact_epochs leaves one of an epoch's last steps fewer samples than its "
                f"{self._deal.batches} batches, so some come twice to fill it. Use larger batches, and "
                "fewer of them in a step"
            )

    @property
    def _filler(self) -> set[int]:
        """The first epoch's batches, counted through the ranks, that only repeat a sample."""
        deal, last, seed = self._deal, self._steps_per_epoch, self.seed
        with self._using(first_use=False) as stream:
            steps = range(max(last - 2, 0), last)
            return {step * deal.batches + i for step in steps for i in deal.filler(stream, seed, step)}

    @contextlib.contextmanager
    def _using(self, *, first_use: bool = True) -> Iterator[BlendStream]:
        """Lend the stream. One that a forked child has built anew is first brought to this run's start."""
        with self._placement.using(first_use=first_use) as stream:
            if stream.history.start is not self._start.ledger:
                if [source.digest for source in stream.sources] != self._digests:
                    raise RuntimeError(
                        "a source's arrays changed after the sampler was built; pass it copies"
                    )
                if stream.history.start != self._start.ledger:
                    stream.become(takeover.going_on(stream, self._start.ledger, stream.described()))
                self._start = self._start._replace(ledger=stream.history.start)
            yield stream

    def _begin(self, stream: BlendStream, started: BlendStream, saved: Saved) -> None:
        """Make a stream that goes on from a state this sampler's. Exact epochs keep the state's numbers."""
        epoch = started.history.sizes.epoch_of(saved.ledger.step)
        stream.become(started)
        shift = epoch.start - saved.epoch * self._steps_per_epoch if epoch else 0
        self._start = _Start(stream.history.start, shift)

    def _reachable(self, name: str, step: int, earliest: int | None = None, beyond: int = 0) -> int:
        step = checks.integer(
            name, step, min(self._start.shift, 0), (self._last_epoch + 1) * self._steps_per_epoch - 1 + beyond
        )
        if step < (earliest := self._start.ledger.step if earliest is None else earliest):
            raise ValueError(
                f"{name} must be at least {earliest}, the earliest step that this sampler can reach since it "
                f"took over from another; found {step}"
            )
        return step

    def _place_of(self, seed: int, step: int, batches: int) -> Place:
        epoch, within = divmod(step - self._start.shift, self._steps_per_epoch)
        return Place(seed, epoch, within * self._accumulation + batches)

    def _step_at(self, place: Place) -> int:
        return super()._step_at(place) + self._start.shift

    def _batches(self, start: Place, count: int, on_device: bool) -> Iterator[Handful]:
        first = self._step_at(start) * self._accumulation + start.position % self._accumulation
        return read_ahead(
            self._using, functools.partial(self._draw, start.seed, first, count), count, on_device=on_device
        )

    def _draw(
        self, seed: int, origin: int, count: int, stream: BlendStream, first: int, wanted: int
    ) -> Block:
        """Queue about `wanted` indices of the `count` batches from `origin` on, after the `first` few."""
        step, done = divmod(origin + first, self._accumulation)
        slots = self._deal.slots_a_batch(stream, self._reachable("the step of a pass", step))
        filler = self._deal.filler(stream, seed, step)  # Each epoch has other last rows.
        self._warn(*self._about_filler(filler))
        batches = min(max(wanted // (slots * self._samples_an_item), 1), count - first)
        return self._deal.draw(
            stream, seed, step, Seats(done * self.world_size + self.rank, self.world_size), batches
        )

    def _config(self) -> dict[str, Any]:
        with self._using(first_use=False) as stream:
            rule = ", ".join(filter(None, [stream.items.identity, self._deal.identity(stream)]))
            return {"sources": blend_state.text(stream.described()), "rule": rule, "repeats": self._repeats}

    def _agreement(self) -> dict[str, Any]:
        shared, start = super()._agreement(), self._start
        with self._using(first_use=False) as stream:
            lengths = stream.lengths_digest if "balance" in self._options.used else ""
        return {
            **shared,
            **self._options.shared,
            "weights": abridged(
                str([(step, list(map(float, row))) for step, row in self._options.shared["weights"]])
            ),
            "steps_per_epoch": self._steps_per_epoch,
            "sources": abridged(shared["sources"], 400),
            "lengths": lengths,
            "continue_from": abridged(f"{start.shift} {blend_state.ledger_text(start.ledger)}"),
        }

    def _saved(self, stream: BlendStream, place: Place, step: int | None = None) -> Saved:
        """Return what a state holds at a place or, if given, at the start of a step."""
        done = place.position % self._accumulation if step is None else 0
        step = self._reachable("step", self._step_at(place) if step is None else step, beyond=1)
        ledger = takeover.signed_ledger(stream, step)
        return Saved(
            seed=place.seed,
            sources=stream.described(),
            start=resume.earliest_ledger(stream, self._deal.stretch(stream, step)),
            ledger=ledger,
            setting=takeover.signed_setting(stream, ledger),
            dealt=self._deal.dealt(stream, step),
            epoch=self._place_of(place.seed, step, 0).epoch,
            done=done,
            accumulation=self._accumulation,
        )

    def _state_at(self, place: Place, steered: bool) -> dict[str, Any]:
        with self._using(first_use=False) as stream:
            return blend_state.write(super()._state_at(place, steered), self._saved(stream, place))

    def _restore(self, state: Mapping[str, Any]) -> tuple[Place, bool]:
        saved = blend_state.read(state)
        steered = checks.flag("state['epochs_set']", states.field(state, "epochs_set"))
        step, done = self._reachable("state['step']", saved.ledger.step, 0, beyond=1), 0
        with self._using(first_use=False) as stream:
            if self._taken_over and self._taken_over[0] == resume.fingerprint(saved):
                self._start = self._taken_over[1]
            else:
                started = resume.load(stream, state, saved, self._config(), self._advice(stream, saved))
                done = resume.batches_done(saved, self._deal.dealt(started, step), self._accumulation)
                self._begin(stream, started, saved)
        place = self._place_of(saved.seed, step, done)
        if state["finished"] and place.epoch and not place.position:
            place = Place(saved.seed, place.epoch - 1, self._epoch_length)
        return place, steered

    def _advice(self, stream: BlendStream, saved: Saved) -> str:
        """Return how to get the global batch of a state, if that can be said."""
        slots, own = saved.setting.items, stream.schedule.sizes.at(saved.ledger.step)[0]
        if slots == own or "split_batches" in self._options.used:
            return ""
        if "exact_epochs" in self._options.used:
            return ". Keep batch_size * world_size * grad_accum_steps as it was"
        slots, own = slots * self._repeats, own * self._repeats
        batch = GlobalBatch(own // self._deal.batches, self._accumulation, self.rank, self.world_size)
        if stream.items.reads:
            return f". It needs world_size * grad_accum_steps = {slots // batch.batch_size}"
        return batch.advice(slots)


def _sampler_and_place(old: Any) -> tuple[DataSampler, Place]:
    """Return the sampler that `old` is or loads from, and where it or its training is."""
    sampler, place = old._sampler_and_place() if hasattr(old, "_sampler_and_place") else (old, None)
    if not isinstance(sampler, DataSampler):
        raise TypeError(
            f"old must be a DataSampler, a Loader over one, or its state; found {type(sampler).__name__}"
        )
    return sampler, place or Control(sampler).reached()
