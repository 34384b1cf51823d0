"""Random histories of all that may happen to a run, against the model of docs/streams.md."""

import functools
import pickle
from random import Random

import pytest

from gpusampler.blend import marks, reports
from gpusampler.runtime import readahead
from gpusampler.streams import base
from tests.blend.model import Model, at
from tests.blend.options import OPTIONS, allowed_ways, pairs_in, random_options, refused, ways_to_write
from tests.blend.random_jobs import changed, random_job
from tests.blend.support import build, endless, saved
from tests.samplers.support import flat

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class History:
    """The samplers of all ranks beside the model. Each public method is something that may happen."""

    def __init__(self, random, options):
        self.random, self.job = random, random_job(random, options)
        self.first_job, self.changes, self.model = self.job, [], Model(self.job)
        self.earliest = 0
        self._launch(self._layout())

    def _layout(self):
        job, shared = self.job, [self.job.batches]
        if job.split_batches and job.rule:
            sizes = job.rule.size.values() if isinstance(job.rule.size, dict) else [job.rule.size]
            shared = [size * job.rule.groups for size in sizes]
        elif job.split_batches:
            shared = [at(job.batch_size, step) for step in range(30)]
        return self.random.choice([size for size in (1, 2, 3, 4) if not any(each % size for each in shared)])

    def _launch(self, world_size, prepare=lambda sampler: None):
        """Only the first launch is told the seed, and each has epochs of another length."""
        options = {"steps_per_epoch": self.job.steps_per_epoch and self.random.choice([None, 1, 5, 100])}
        options |= {"seed": 99} if hasattr(self, "ranks") else {}
        self.ranks = [build(self.job, world_size, rank, **options) for rank in range(world_size)]
        for sampler in self.ranks:
            prepare(sampler)
        self.running = [endless(sampler) for sampler in self.ranks]

    def _batches(self, micro_batches):
        return [next(each) for _ in range(micro_batches) for each in self.running]

    def _step(self):
        batches = self._batches(self.job.accumulation(len(self.ranks)))
        assert batches == self.model.draw(len(self.ranks))
        return flat(batches)

    def _state(self):
        states = [saved(sampler) for sampler in self.ranks]
        assert all(state == states[0] for state in states)
        return states[0]

    def _resume(self, world_size):
        state = self._state()
        assert self.earliest <= state["earliest_step"] <= state["step"]
        self.earliest = state["earliest_step"]
        self._launch(world_size, lambda sampler: sampler.load_state_dict(state))

    def draw(self):
        for _ in range(self.random.randint(1, 5)):
            assert {sampler.step for sampler in self.ranks} == {self.model.step}
            self._step()

    def ask(self):
        step, sampler = self.model.step, self.ranks[-1]
        drawn = {f"{name}/drawn": self.model.drawn(name) for name in self.model.sources}
        pools = {f"{name}/pool": len(each.members.pool(step)) for name, each in self.model.sources.items()}
        batch, stats = sampler.batch_at(step).tolist(), sampler.stats(step)
        assert stats.items() >= {**drawn, **pools, "samples": len(batch)}.items()
        assert batch == self._step()
        assert step in sampler.steps_of(self.random.choice(batch), step + 1)

    def resize(self):
        self._resume(self._layout())

    def die_within_a_step(self):
        """Come back on other ranks too, if each of them then has done a whole number of batches."""
        old, new = len(self.ranks), self._layout()
        before = self._batches(done := self.random.randrange(self.job.accumulation(old)))
        new = old if done * self.job.accumulation(new) % self.job.accumulation(old) else new
        done = done * self.job.accumulation(new) // self.job.accumulation(old)
        self._resume(new)
        expected = self.model.draw(new)
        assert sorted(flat(before)) == sorted(flat(expected[: done * new]))
        assert self._batches(self.job.accumulation(new) - done) == expected[done * new :]

    def seek(self):
        step = self.random.randint(max(self.earliest, self.model.step - 6), self.model.step + 6)
        if self.job.exact_epochs and self.random.random() < 0.7:
            step = max(self.earliest, self.model.span().stop - self.random.randint(1, 3))
        self._seek(step)

    def _seek(self, step):
        if step < self.model.step:
            self.model = Model(self.first_job)
            for when, job, skip in self.changes:
                self._model_to(when)
                self.model.continue_as(job, skip)
        self._model_to(step)
        self.ranks = pickle.loads(pickle.dumps(self.ranks)) if self.random.random() < 0.3 else self.ranks
        for sampler in self.ranks:
            sampler.seek(step)
        self.running = [endless(sampler) for sampler in self.ranks]

    def _model_to(self, step):
        while self.model.step < step:
            self.model.draw()

    def _to_the_end_of_a_span(self):
        span = self.model.span()
        if self.model.step > span.start:
            with pytest.raises(ValueError, match=f"from step {span.start} to step {span.stop}\\."):
                build(self.job).continue_from(self._state())
            self._seek(span.stop)

    def change(self):
        self._to_the_end_of_a_span()
        old, state, step = self.ranks[-1], self._state(), self.model.step
        skip = 0 if self.job.exact_epochs else self.random.choice([0, 0, 0, 1, 3]) * (self.job.balance or 1)
        while not (job := changed(self.random, self.job)).exact_epochs and (
            within := step % (job.balance or 1)
        ):
            with pytest.raises(
                ValueError, match=f"from step {step - within} to step {step - within + job.balance}"
            ):
                build(job).continue_from(old)
        # A state cannot tell how many samples are left in rows of several sizes, if their lap now ends.
        uneven = self.job.budget or isinstance(getattr(self.job.rule, "size", None), dict)
        by_state = self.random.random() < 0.7 and not (uneven and (job.exact_epochs or job.distinct))
        self.job, self.earliest = job, step
        self.changes.append((self.model.step, self.job, skip))
        if self.model.continue_as(self.job, skip):
            with pytest.raises(ValueError, match="only the old sampler can tell"):
                build(self.job).continue_from(state, skip=skip)
        elif by_state:
            old = state
        self._launch(self._layout(), lambda sampler: sampler.continue_from(old, skip=skip))
        if self.random.random() < 0.3:  # as a trainer does that restores its checkpoint
            for sampler in self.ranks:
                sampler.load_state_dict(state)


def play(seed, events=14, options=None):
    random = Random(seed)
    history = History(random, options or random_options(random))
    names = ["draw", "draw", "change", "change", "change", "ask", "resize", "die_within_a_step", "seek"]
    for name in ["draw", *random.choices(names, k=events), "draw", "ask"]:
        getattr(history, name)()


def _covering():
    """Return sets of options, among which is every pair that may go together."""
    random, sets, missing = Random(0), [], {pair for pair in pairs_in(OPTIONS) if allowed_ways(pair)}
    while missing:
        tried = [random_options(random, min(missing), share=0.6) for _ in range(8)]
        sets.append(max(tried, key=lambda options: len(missing & pairs_in(options))))
        missing -= pairs_in(sets[-1])
    return sets


COVERING = _covering()


@pytest.mark.parametrize("number", range(len(COVERING)))
def test_a_random_history_equals_the_model(backend, number):
    seed = number + 100 * ["native", "numpy", "cuda"].index(backend.name)
    play(seed, 1 if backend.name == "numpy" else 8, COVERING[number])


@functools.cache
def _refusal(options):
    with pytest.raises(ValueError, match=r"must|cannot") as error:
        build(random_job(Random(0), set(options)))
    return str(error.value)


def test_every_pair_of_options_is_in_a_history_or_is_refused_by_both_names():
    def word(option):
        return {"Blocks": "shuffle", "shuffle=False": "shuffle"}.get(option, option.split()[0])

    for pair in sorted(pairs_in(OPTIONS).difference(*map(pairs_in, COVERING))):
        for options in ways_to_write(set(pair)):
            message = _refusal(frozenset(options))
            assert any(word(a) in message and word(b) in message for a, b in refused(options)), (
                pair,
                message,
            )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(300, 305))
def test_so_it_does_with_8_byte_ids_and_small_blocks(backend, monkeypatch, seed):
    monkeypatch.setattr(base, "NARROW_IDS", 20)  # so that sources of both widths meet
    monkeypatch.setattr(readahead, "FIRST_BLOCK", 1)
    play(seed, 8)


@pytest.mark.parametrize("seed", range(400, 410))
def test_so_it_does_where_a_lap_is_marked_and_counted_in_many_chunks(monkeypatch, seed):
    monkeypatch.setattr(marks, "_SAMPLES_AT_ONCE", 5)
    monkeypatch.setattr(reports, "_ROWS_AT_ONCE", 2)
    play(seed)
